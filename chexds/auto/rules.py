"""The rules by which `auto` chooses. They see counts and speeds, and never a data set's name or a score."""

import math
import textwrap
from collections.abc import Collection, Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

from chexds.auto.catalogue import BACKBONES
from chexds.auto.survey import DataSurvey, Means
from chexds.config import Member
from chexds.errors import ChexdsError
from chexds.storage import yaml_text
from chexds.training import costs
from chexds.training.stages import GROWTH


class Rung(NamedTuple):
    size: int
    backbones: tuple[str, ...]
    epochs: float = 0.9
    """The share of the usual epochs that its members must get. With fewer, the rung below does better."""
    fewest_images: int = 0
    """To train on. With fewer, more pixels and parameters only overfit."""


SMALL = ("resnet18", "resnet18_pyramid", "densenet121", "dinov2_probe", "convnext_tiny")
LARGE = ("convnext_v2_base", "dinov2_base", "convnext_tiny", "densenet121")
LADDER = [
    Rung(32, SMALL[:1], 0),
    Rung(64, SMALL[:1], 0.25),
    Rung(96, SMALL[:1], 0.5),
    Rung(128, SMALL[:1], 0.6),
    Rung(128, SMALL[:2], 0.6),
    Rung(128, SMALL[:3], 0.7),
    Rung(128, SMALL[:4], 0.75),
    Rung(160, SMALL[:4]),
    Rung(224, SMALL[:4]),
    Rung(224, SMALL, 1.4),
    Rung(320, SMALL, fewest_images=5_000),
    Rung(320, LARGE, 0.7, 20_000),
    Rung(384, LARGE, 0.7, 20_000),
    Rung(512, LARGE, 0.7, 50_000),
]
"""From the cheapest to the best."""
FEW_IMAGES, MANY_IMAGES = 1_000, 50_000
FEW_CASES, MANY_CASES = 10, 100
START_UP = {"cuda": 30.0, "cpu": 6.0}
"""Seconds for a member to build its network and to measure its speed."""
RARE = 0.15
"""A prevalence."""
SCORING_SHARE = 0.2
"""Of the time, which test-time augmentation may not take the final scoring beyond."""
AUGMENTATION = {"zoom": 0.4, "rotate": 1.0, "degrees": 15.0, "brightness": 0.1, "contrast": 0.3, "gamma": 0.3}


@dataclass
class Choices:
    """A config, as groups of settings that share a reason."""

    heading: str
    backbones: list[str] = field(default_factory=list)
    groups: list[tuple[str, str, dict[str, Any]]] = field(default_factory=list)

    def add(self, section: str, reason: str, **settings: Any) -> None:
        self.groups.append((section, reason, settings))

    def text(self) -> str:
        parts, current = [_comment(self.heading)], ""
        for section, reason, settings in self.groups:
            parts += [f"{section}:\n"] * (section != current and bool(section))
            lines = "".join(
                yaml_text({key: value}, default_flow_style=None if isinstance(value, dict) else False, width=200)
                for key, value in settings.items()
            )
            parts.append(textwrap.indent(_comment(reason) + lines, "  " * bool(current := section)))
        return "".join(parts)


def _comment(text: str) -> str:
    return "".join(f"# {line}\n" for line in textwrap.wrap(text, 112))


def usual_epochs(images: int) -> int:
    """More images need fewer passes: 22 for 140 images, 12 for 7,000 and 7 for 280,000."""
    return round(12 * (7_000 / images) ** 0.15)


class _Candidate:
    """A rung with its folds, and what it would cost."""

    def __init__(self, data: DataSurvey, means: Means, size: int, backbones: Collection[str], folds: int) -> None:
        self.means, self.size, self.backbones, self.folds = means, size, list(backbones), folds
        self.counts, outside = dict(data.counts), data.counts["train"] + data.counts["val"]
        if folds > 1:
            self.counts |= {"train": outside - outside // folds, "val": outside // folds}
        images, on_gpus = self.counts["train"], bool(means.machine.gpus)
        self.device, self.devices = ("cuda", len(means.machine.gpus)) if on_gpus else ("cpu", means.machine.cores)
        self.batch = 16 if images < FEW_IMAGES else 64 if on_gpus and images >= MANY_IMAGES else 32
        self.mode = "probe_finetune" if images < FEW_IMAGES else "finetune"
        self.start_size = GROWTH * (size // 2 // GROWTH) if size >= 3 * GROWTH and self.mode == "finetune" else None
        self.start_size = self.start_size and max(2 * GROWTH, self.start_size)
        self.usual = usual_epochs(images)

    def side(self, name: str) -> int:
        return self.size - self.size % BACKBONES[name].patch

    def seconds(self, epochs: int, flip_average: bool = False) -> float:
        repeats = self.folds * self.means.seeds
        width = max(1, self.devices // (len(self.backbones) * repeats))
        width = min(width, self.batch // costs.FEWEST_IMAGES) if self.device == "cuda" else width
        each = []
        for name in self.backbones:
            settings: dict[str, Any] = {"mode": self.mode, "start_size": self.start_size, "flip_average": flip_average}
            settings |= BACKBONES[name].settings
            member = Member(backbone=name, size=self.side(name), epochs=epochs, batch_size=self.batch, **settings)
            work = BACKBONES[name].work_at(member.size)
            whole = costs.training_seconds(member, work, self.counts, self.device, width) - costs.START_UP[self.device]
            each.append(self.means.slowness * whole + START_UP[self.device])
        return sum(each) * repeats / min(len(each) * repeats, self.devices / width)

    def epochs(self, flip_average: bool = False) -> int:
        """The most that fit, or 0."""
        fitting = (n for n in range(self.most, 0, -1) if self.seconds(n, flip_average) <= self.means.seconds)
        return next(fitting, 0)

    @property
    def most(self) -> int:
        return round(1.5 * self.usual)

    def is_affordable(self, share: float) -> bool:
        return self.seconds(math.ceil(share * self.usual)) <= self.means.seconds


def _rungs(data: DataSurvey, missing: Collection[str]) -> Iterator[Rung]:
    """Those that the data can use, with the next of the small backbones in the place of one that is missing."""
    for rung in LADDER:
        if data.counts["train"] >= rung.fewest_images:
            usable = [*rung.backbones, *SMALL] if data.side >= GROWTH else SMALL[:2]  # The others halve once too often.
            names = [name for name in dict.fromkeys(usable) if name not in missing]
            if not any(BACKBONES[name].lr for name in names):
                raise ChexdsError(
                    "auto cannot get any pretrained weights. Run it once with --dry-run on a machine that reaches "
                    "huggingface.co and shares this HF_HOME, or give a config with weights files."
                )
            size = data.side if data.fixed_size else min(rung.size, data.side)
            yield rung._replace(size=size, backbones=tuple(names[: len(rung.backbones)]))


def _climb(data: DataSurvey, means: Means, folds: int | None, missing: Collection[str]) -> tuple[_Candidate, str]:
    """The highest rung that the time allows, and the reason for its folds."""
    rungs = list(_rungs(data, missing))

    def climbed(count: int) -> list[_Candidate]:
        steps = ((_Candidate(data, means, rung.size, rung.backbones, count), rung.epochs) for rung in rungs)
        return [step for step, _ in takewhile(lambda pair: not pair[1] or pair[0].is_affordable(pair[1]), steps)]

    if folds:
        return climbed(folds)[-1], "As you asked."
    if data.val_cases < FEW_CASES and data.counts["train"] < FEW_IMAGES and len(reached := climbed(5)) > 3:
        return reached[-1], (
            f"The median finding has {data.val_cases} validation case(s), too few to calibrate on. With folds, every "
            "patient outside the test set is validated on once."
        )
    for count in (5, 4, 3) if data.val_cases < MANY_CASES else ():
        if len(reached := climbed(count)) == len(rungs):
            return reached[-1], "Time is left after the best members that these data can use. Folds predict together."
    return climbed(1)[-1], "Larger members and longer training gain more here than repeating them would."


def choose(data: DataSurvey, means: Means, folds: int | None = None, missing: Collection[str] = ()) -> Choices:
    """`folds` is the user's choice, if any, and `missing` are the backbones whose weights cannot be had."""
    plan, folds_reason = _climb(data, means, folds, missing)
    counts, epochs = data.counts, max(1, plan.epochs())
    mirrored = 2 * (plan.seconds(1, True) - plan.seconds(1)) <= SCORING_SHARE * means.seconds
    epochs = max(1, plan.epochs(mirrored))
    devices = ("GPU" if means.machine.gpus else "CPU core") + "s" * (plan.devices > 1)
    sources = f" from {data.sources} data sets" * (data.sources > 1)
    choices = Choices(
        f"Chosen by `chexds run auto` for {counts['train']:,} training, {counts['val']:,} validation and "
        f"{counts['test']:,} test images{sources}, on {plan.devices} {devices}. "
        "It is an ordinary config: copy it, change it, and run it.",
        plan.backbones,
    )
    choices.add("", "The MLflow experiment, and the whole command's time.", name="auto", budget=means.budget)
    choices.add("", folds_reason, folds=plan.folds)
    size_reason = (
        "You gave it, or the run's shards have it."
        if data.fixed_size
        else "The images have no more detail than this."
        if plan.size == data.side
        else f"The images have {data.side} px. This is the most that the time, and so many images, can use."
    )
    choices.add("data", size_reason, size=plan.size)
    _add_training(choices, data, plan, epochs, mirrored)
    by_class = data.val_cases >= MANY_CASES and counts["classes"] > 2 and len(plan.backbones) > 1
    choices.add(
        "ensemble",
        "Weights leave equality only as far as held-out patients support. The validation set has "
        f"{'enough' if by_class else 'too few'} cases for weights per class.",
        method="weighted",
        shrink=True,
        per_class=by_class,
    )
    reason = (
        "The best set that the time allows at this size. Members of different families err differently. None was "
        "pretrained on radiographs, so none has seen these images. Learning rates are each family's usual ones."
    )
    if missing:
        reason += f" The weights of {', '.join(sorted(missing))} could not be had."
    choices.add("members", reason, **{name: _member(name, plan) for name in plan.backbones})
    return choices


def _add_training(choices: Choices, data: DataSurvey, plan: _Candidate, epochs: int, mirrored: bool) -> None:
    def add(reason: str, **settings: Any) -> None:
        choices.add("train", reason, **settings)

    images = plan.counts["train"]
    add(
        f"About {epochs} epoch(s) should fit, and each member sizes its own from its measured speed. So many images "
        f"usually need {plan.usual}, and overfit beyond {plan.most}.",
        epochs=epochs,
        max_epochs=plan.most,
    )
    if plan.mode != "finetune":
        add(
            "With few images, a random head's gradients would spoil the features, so a probe comes first.",
            mode=plan.mode,
        )
    if plan.start_size:
        add("Early epochs on smaller images cost a fraction, and learn as much.", start_size=plan.start_size)
    batch_reason = {16: "Few images need small batches to give enough steps.", 64: "Many images, and GPUs to fill."}
    add(batch_reason.get(plan.batch, "Small batches learn more in each epoch."), batch_size=plan.batch)
    rare = data.prevalence < RARE
    add(
        f"The median finding is in {data.prevalence:.1%} of the training images"
        + (", so easy negatives are weighted down." if rare else ", which is not rare enough to reweight."),
        loss="weighted_asymmetric" if rare else "bce",
        prior=plan.mode == "finetune",
    )
    add("Framing and exposure differ between hospitals, and must not be learned.", **AUGMENTATION)
    steps = epochs * max(1, images // plan.batch)
    add(
        "Regularisation. The EMA spans the last few percent of the steps.",
        weight_decay=0.05,
        ema=round(min(0.9995, max(0.9, 1 - 25 / steps)), 4),
    )
    if data.val_cases >= MANY_CASES and data.counts["val"] >= 5_000:
        add("The validation set is large enough to choose an epoch by.", keep_by="auroc", patience=plan.most)
    else:
        add("The validation set is too small to choose an epoch, so the cycle's last is kept.", keep_by="last")
    add(
        "Test-time augmentation " + ("is cheap here." if mirrored else "would take too much of the time."),
        flip_average=mirrored,
    )


def _member(name: str, plan: _Candidate) -> dict[str, Any]:
    backbone = BACKBONES[name]
    lr = {"lr": float(f"{backbone.lr * math.sqrt(plan.batch / 32):.2g}")} if backbone.lr else {}
    member = {"backbone": backbone.weights, **lr, **deepcopy(backbone.settings)}
    return member | ({"size": plan.side(name)} if plan.side(name) != plan.size else {})
