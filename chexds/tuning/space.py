"""The search space: which config keys are tried, and with which values."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from chexds.config import Config
from chexds.config_files import config_values, load_config
from chexds.errors import ChexdsError
from chexds.storage import load_yaml

Space = dict[str, BaseDistribution]
USUAL_RANGES = {
    "lr": "3e-5..3e-3",
    "first_layer_lr": "0.02..1",
    "weight_decay": "0.003..0.3",
    "zoom": "0..0.5",
    "degrees": "0..25",
    "drop_path": "0..0.4",
    "brightness": "0..0.3",
    "contrast": "0..0.5",
    "gamma": "0..0.5",
    "warmup": "0.05..0.4",
    "batch_size": "16,32,64,128",
    "loss": "bce,weighted_bce,asymmetric,weighted_asymmetric",
    "flip": "0,0.5",
}
PER_MEMBER, SHARED = ("lr", "first_layer_lr"), ("weight_decay", "zoom")
"""What is searched where nothing is named."""
FIXED = {"data.split_seed", "data.no_finding", "folds", "budget", "name", "track", "paper"}
"""With these, trials would be scored on different images or classes, or would not differ."""


def search_space(config: Config, searches: Sequence[str]) -> Space:
    """Each search is `key=low..high`, `key=a,b,c`, or a key alone for its usual range. Every end is checked."""
    space: Space = {}
    for search in searches or _usual_keys(config):
        key, _, text = search.partition("=")
        if key in FIXED or key.startswith("job."):
            raise ChexdsError(f"{key} cannot be searched: trials must differ in their models, and in nothing else.")
        if key in space:
            raise ChexdsError(f"--search names {key} twice.")
        if not (text := text or USUAL_RANGES.get(key.rpartition(".")[2], "")):
            raise ChexdsError(f"{key} has no usual range. Give one, as {key}=LOW..HIGH or {key}=A,B,C.")
        values = [load_yaml(value, search) for value in text.split(".." if is_range(text) else ",")]
        checked = [_value_of(load_config(config, {key: value}), key) for value in values]
        space[key] = _range(search, checked) if is_range(text) else _choices(search, values)
    return space


def is_range(text: str) -> bool:
    return ".." in text and "/" not in text  # A choice may be a relative path.


def own_values(config: Config, space: Space) -> dict[str, Any]:
    """The config's, where each is one that Optuna can record. It is the first trial, which the others must beat."""
    own = {key: _value_of(config, key) for key in space}

    def fits(value: Any, distribution: BaseDistribution) -> bool:
        if isinstance(distribution, CategoricalDistribution):
            return value in distribution.choices
        return isinstance(value, int | float) and distribution.low <= value <= distribution.high  # type: ignore[attr-defined]

    return own if all(fits(own[key], distribution) for key, distribution in space.items()) else {}


def _usual_keys(config: Config) -> list[str]:
    """Backbones differ most in the learning rates that suit them."""
    tuned = [name for name, member in config.networks.items() if member.mode != "probe"]
    if not tuned:
        raise ChexdsError("Probes choose their own penalty. Name what to --search, such as their size or backbone.")
    own = config_values(config)["members"]
    keys = [f"members.{name}.{key}" for name in tuned for key in PER_MEMBER]
    return keys + [f"train.{key}" for key in SHARED if any(key not in own[name] for name in tuned)]


def _value_of(config: Config, key: str) -> Any:
    def within(section: Any, name: str) -> Any:
        return section.get(name) if isinstance(section, Mapping) else getattr(section, name, None)

    return reduce(within, key.split("."), config)


def _range(search: str, ends: list[Any]) -> BaseDistribution:
    """One that spans a factor of ten or more is searched on a log scale."""
    if len(ends) != 2 or not all(type(end) in {int, float} for end in ends) or ends[0] >= ends[1]:
        raise ChexdsError(f"--search {search} needs two numbers, the lower first.")
    kind = IntDistribution if all(isinstance(end, int) for end in ends) else FloatDistribution
    return kind(ends[0], ends[1], log=0 < 10 * ends[0] <= ends[1])


def _choices(search: str, values: list[Any]) -> BaseDistribution:
    if len(values) < 2 or any(isinstance(value, list | dict) for value in values):
        raise ChexdsError(
            f"--search {search} needs two plain values or more. One value is an override, without the flag."
        )
    return CategoricalDistribution(values)
