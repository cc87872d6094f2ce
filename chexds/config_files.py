"""Reading a config: defaults, then YAML, then `key=value` overrides."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from chexds import user_code
from chexds.config import Classical, Config, Data, Ensemble, Job, Member, Train, inherited, member_kind
from chexds.errors import ChexdsError, suggestion
from chexds.storage import json_text, load_yaml, read_yaml

Overrides = Mapping[str, Any] | Sequence[str | tuple[str, Any]]
RECORD = "record"
"""The section that a run adds to its config.yaml. It is no setting, so that file can be given as a config again."""
SECTIONS = {"train.": Train, "data.": Data, "": Config, "ensemble.": Ensemble, "job.": Job, "members.NAME.": Member}
CODE_KEYS = ("loss", "augment", "backbone")
TYPES = {"boolean": "true or false", "integer": "a whole number", "number": "a number", "string": "text"}
TYPES |= {"object": "`key: value` pairs", "null": "null"}


def shipped(folder: str) -> Path:
    """`configs`, `launch` or `slurm`: inside the package when it came from a wheel, and beside it in a checkout."""
    package = Path(__file__).parent
    return package / folder if (package / folder).is_dir() else package.parent / folder


def load_config(
    source: str | os.PathLike[str] | Mapping[str, Any] | Config,
    overrides: Overrides = (),
    start_from: str | os.PathLike[str] | None = None,
) -> Config:
    """Check a config, and fill in its defaults.

    Args:
        source: A shipped config's name, a YAML file, a dict of the same keys, or a `Config`.
        overrides: `{"train.epochs": 3}`, or as on the command line `["train.epochs=3"]`.
        start_from: A finished run. Each network starts from the member of the same name there.
    """
    folders = [Path()]
    if isinstance(source, Config | Mapping):
        values = config_values(source) if isinstance(source, Config) else _plain_values(source)
    else:
        values = {"name": (path := _find(os.fspath(source))).stem, **read_yaml(path)}
        folders.insert(0, path.parent)
    changes = changes_in(overrides)
    for number, (key, value) in enumerate(changes):
        for later, other in changes[number + 1 :]:
            if (key == later and value != other) or (key.startswith(f"{later}.") and other is not None):
                raise ChexdsError(f"{key} is given twice, and the later {later} would replace it.")
        _apply(values, key, value)
    config = _with_code_read(parse_config(values), folders)
    for key, _ in changes:
        section, _, name = key.partition(".")
        takers = [network for network, member in config.networks.items() if (member.mode, name) != ("probe", "lr")]
        if section == "train" and all(name in values["members"].get(network, {}) for network in takers):
            raise ChexdsError(f"{key} would change nothing, as every member sets its own. Use members.NAME.{name}.")
    for name, member in config.networks.items() if start_from else []:
        config.members[name] = replace(
            member, pretrained=str(_earlier_weights(Path(start_from or "").expanduser(), name))
        )
    return config


def changes_in(overrides: Overrides) -> list[tuple[str, Any]]:
    if isinstance(overrides, Mapping):
        return list(_plain_values(overrides).items())
    each = [overrides] if isinstance(overrides, str) else overrides
    return [_split_override(change) if isinstance(change, str) else change for change in each]


def is_auto(source: object) -> bool:
    return isinstance(source, str) and source == "auto"


def blank_config(overrides: Overrides, start_from: object = None) -> Config:
    """What is known of `auto` before it has chosen its members: the user's settings, checked."""
    if start_from:
        raise ChexdsError("auto chooses its own members. To fine-tune a run, give its config.yaml with --from.")
    changes = {key: value for key, value in changes_in(overrides) if key.partition(".")[0] != "members"}
    size = {"data": {"size": 512}}  # the most that it chooses
    return load_config({**size, "members": {"any": {"backbone": "resnet18"}}}, changes)


def parse_config(values: dict[str, Any]) -> Config:
    """Sections may be left empty. Of several faults, an unknown key is named first, as it often causes the others."""
    if RECORD in values and isinstance(values.get("ensemble"), dict):  # A run from before shrinking keeps its method.
        values = values | {"ensemble": {"shrink": False, **values["ensemble"]}}
    values = {key: value for key, value in values.items() if key != RECORD}
    values |= {key: {} for key, value in values.items() if value is None and f"{key}." in SECTIONS}
    try:
        return TypeAdapter(Config).validate_python(values)
    except ValidationError as error:
        fault = min(error.errors(), key=lambda fault: fault["type"] != "unexpected_keyword_argument")
        raise ChexdsError(_explain(fault, values)) from None


def parse_member(values: dict[str, Any], source: object) -> Member | Classical:
    """From the settings that a run stored."""
    try:
        return member_kind(values)(**values)
    except ValidationError as error:
        fault = error.errors()[0]
        raise ChexdsError(f'{source} has a setting "{fault["loc"][0]}" that this release cannot read.') from None


def config_values(config: Config) -> dict[str, Any]:
    """The inverse of `parse_config`: every default spelled out, and for each member what sets it apart."""
    values = asdict(config)
    for name, member in config.members.items():
        shared = inherited(type(member), vars(config)).items()
        values["members"][name] = dict(setting for setting in asdict(member).items() if setting not in shared)
    return values


def store_code(config: Config, folder: Path) -> None:
    """Beside a copy of the config, which then works wherever the user's files are."""
    sections = [config.train, *config.networks.values()]
    user_code.store((value for section in sections for value in _code_in(section).values()), folder)


def schema_text() -> str:
    return json_text(TypeAdapter(Config).json_schema()).rstrip()


def find_member(config: Config, name_or_index: str) -> str:
    names = list(config.members)
    if name_or_index in names:
        return name_or_index
    if name_or_index.isdecimal() and int(name_or_index) < len(names):
        return names[int(name_or_index)]
    known = ", ".join(f"{name} ({index})" for index, name in enumerate(names))
    raise ChexdsError(f'There is no member "{name_or_index}" among {known}.{suggestion(name_or_index, names)}')


def _code_in(section: Train) -> dict[str, str]:
    return {key: value for key in CODE_KEYS if user_code.is_reference(value := getattr(section, key, ""))}


def _with_code_read(config: Config, folders: Sequence[Path]) -> Config:
    read = cache(lambda reference: user_code.read(reference, folders))

    def resolved(section: Any) -> Any:
        return replace(section, **{key: read(reference) for key, reference in _code_in(section).items()})

    members = {name: resolved(member) for name, member in config.members.items()}
    return replace(config, train=resolved(config.train), members=members)


def _find(source: str) -> Path:
    known = {path.stem: path for path in shipped("configs").glob("*.yaml")}
    if Path(source).expanduser().is_file():
        return Path(source).expanduser()
    if (name := source.removesuffix(".yaml")) in known:
        return known[name]
    if is_auto(source):
        raise ChexdsError("Only run and submit choose a config. Give this command the auto.yaml that they write.")
    names = ", ".join(sorted(known))
    raise ChexdsError(
        f'The config "{source}" is neither a file nor one of {names}.{suggestion(Path(source).stem, known)}'
    )


def _earlier_weights(run: Path, name: str) -> Path:
    found = {path.parent.name: path.absolute() for path in sorted(run.glob("members/*/model.safetensors"))}
    if name not in found:
        has = f"It has {', '.join(found)}" if found else "It is no run folder with trained members"
        raise ChexdsError(f'--from {run} has no weights for the member "{name}". {has}.')
    return found[name]


def _plain_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """A copy that YAML can hold, with paths as text and NumPy's numbers as Python's."""

    def convert(value: Any) -> Any:
        if hasattr(value, "tolist"):
            return value.tolist()
        if isinstance(value, Mapping | os.PathLike):
            return dict(value) if isinstance(value, Mapping) else os.fspath(value)
        remedy = ' Save your code in a file, and name it as "file.py:name".' * callable(value)
        raise ChexdsError(f"A config holds numbers, text, lists and dicts, and not {value!r}.{remedy}")

    return to_jsonable_python(dict(values), fallback=convert)


def _split_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals:
        raise ChexdsError(f'"{override}" is not an override, which looks like train.epochs=5.')
    return key, load_yaml(text, override)


def _apply(values: dict[str, Any], key: str, value: Any) -> None:
    *sections, last = key.split(".")
    for section in sections:
        if not isinstance(values.get(section) or {}, dict):
            raise ChexdsError(f"{key}: {section} is a value, with no keys under it.")
        values[section] = dict(values.get(section) or {})  # a copy, since YAML anchors share sections
        values = values[section]
    if sections == ["members"] and value is None and last not in values:
        raise ChexdsError(f'There is no member "{last}" to leave out.{suggestion(last, values)}')
    values[last] = value


def _explain(fault: Mapping[str, Any], values: dict[str, Any]) -> str:
    """pydantic's finding, in the config's own terms."""
    path = list(map(str, fault["loc"]))
    if path[0] == "members" and len(path) > 2:
        kind, prefix, keys = Classical if path[2] == "Classical" else Member, f"members.{path[1]}.", path[3:]
    else:
        prefix = f"{path[0]}." if f"{path[0]}." in SECTIONS else ""
        kind, keys = SECTIONS[prefix], path[bool(prefix) :]  # type: ignore[assignment]
    if not keys:
        return f"{prefix[:-1]} must hold `key: value` settings, not {fault['input']!r}."
    if fault["type"] == "missing":
        return f"{prefix[:-1]} has no {keys[0]}.{suggestion(path[1], set(map(str, values['members'])) - {path[1]})}"
    if keys[0] in (schema := TypeAdapter(kind).json_schema()["properties"]):
        return f"{prefix}{keys[0]} must be {_allowed(schema[keys[0]])}, not {fault['input']!r}."
    # The right key is often spelled well and in the wrong section.
    homes = {field.name: home for home, section in reversed(SECTIONS.items()) for field in fields(section)}
    homes |= dict.fromkeys(schema, prefix)
    hint = suggestion(keys[0], homes, spell=lambda name: homes[name] + name)
    return f'Unknown config key "{prefix}{keys[0]}".{hint or " The keys here are " + ", ".join(schema) + "."}'


def _allowed(schema: dict[str, Any]) -> str:
    """A key's JSON Schema in words."""
    if "anyOf" in schema:
        return " or ".join(map(_allowed, schema["anyOf"]))
    if "pattern" in schema:
        return schema["title"]
    if "items" in schema:
        return f"a list of {schema.get('minItems', 'any number')}, each {_allowed(schema['items'])}"
    if "enum" in schema or "const" in schema:
        return " or ".join(schema.get("enum") or [schema["const"]])
    if "exclusiveMinimum" in schema:
        return f"{TYPES[schema['type']]} above {schema['exclusiveMinimum']}"
    limits = " from {minimum} to {maximum}" if "maximum" in schema else " of at least {minimum}" * ("minimum" in schema)
    return TYPES[schema["type"]] + limits.format_map(schema)
