"""The run folder: the record of an experiment, which never mixes results of different data or settings."""

import platform
import time
import uuid
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from chexds import __version__
from chexds.data.index import index_text, read_index
from chexds.data.labels import Labels, is_finding
from chexds.data.shards import Shards
from chexds.data.splits import make_split, split_name
from chexds.errors import ChexdsError
from chexds.experiment.config import RECORD, config_values, parse_config, read_yaml
from chexds.experiment.member_folder import MemberFolder
from chexds.experiment.settings import Config
from chexds.storage import check_version, fingerprint, locked, read_json, write_text

FORMAT_VERSION = 1
LIBRARIES = {"torch", "timm", "accelerate", "numpy", "scipy", "pillow"}


@dataclass(frozen=True)
class RunData:
    """The classes and split that a run uses, row for row with the index of its shards."""

    labels: Labels
    parts: np.ndarray
    split: str
    fingerprint: str

    def rows(self, part: str) -> np.ndarray:
        return np.flatnonzero(self.parts == part)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.shards = path / "shards"
        self.ensemble = path / "ensemble"
        self.metrics = path / "metrics.json"
        self._config = path / "config.yaml"
        self._labels = path / "labels.csv"

    def member(self, name: str) -> MemberFolder:
        return MemberFolder(self.path / "members" / name)

    def members(self) -> list[MemberFolder]:
        """All that have a folder, whether or not the config still lists them."""
        return [MemberFolder(path) for path in sorted(self.path.glob("members/*/"))]

    def record(self) -> dict[str, Any]:
        if not self._config.is_file():
            raise ChexdsError(f"{self.path} is not a run folder: it has no config.yaml.")
        return check_version(self._config, read_yaml(self._config).get(RECORD), FORMAT_VERSION)

    def config(self) -> Config:
        self.record()
        return parse_config(read_yaml(self._config))

    def data(self) -> RunData:
        record = self.record()
        labels, parts = read_index(self._labels, record["classes"])
        return RunData(labels, parts, record["split"], record["data"])

    def lock(self) -> AbstractContextManager[None]:
        return locked(self.path / ".lock")

    def results(self) -> dict[str, Any]:
        """The contents of metrics.json, or nothing if a member has been trained anew since it was written."""
        results = read_json(self.metrics, FORMAT_VERSION) if self.metrics.exists() else {}
        current = all(self.member(name).record().get("id") == id for name, id in results.get("attempts", {}).items())
        return results if current else {}

    def open(self, config: Config, shards: Shards, split: str | None, names: Sequence[str]) -> RunData:
        """Start or continue the run, to train the members `names`. With no `split`, it keeps its own or the shards'."""
        if shards.size < config.data.size:
            raise ChexdsError(
                f"{shards.folder} holds {shards.size} px images, and data.size is {config.data.size}. "
                f"Pass data.size={shards.size}, or shard with --size {config.data.size}."
            )
        self.path.mkdir(parents=True, exist_ok=True)
        with self.lock():
            if self._labels.exists() and not self._config.exists():
                raise ChexdsError(f"{self._labels} would be replaced by the run's own. Choose another --out.")
            old = self.record() if self._config.exists() else {}
            data = self._choose_data(config, shards, split, old)
            begun = {
                folder.name: folder for folder in self.members() if folder.has_results() or folder.state() == "running"
            }
            if any(folder.record()["data"] != data.fingerprint for folder in begun.values()):
                what = "other shards" if old.get("shards") != shards.fingerprint else "another split or other classes"
                raise ChexdsError(f"{self.path} holds members trained on {what}. Choose another --out.")
            for name in names:
                self.member(name).check(config.members[name])
            # Overrides meant for one member must not rewrite what the others were trained with.
            members = {name: begun[name].settings() if name in begun else own for name, own in config.members.items()}
            size = max(config.data.size, *(member.size for member in members.values()))
            resolved = replace(config, members=members, data=replace(config.data, size=size))
            same = old.get("data") == data.fingerprint and self._labels.exists()
            record = {
                "format_version": FORMAT_VERSION,
                "id": old["id"] if same else uuid.uuid4().hex,
                "started": old["started"] if same else time.time(),
                "shards": shards.fingerprint,
                "shard_size": shards.size,
                "resize": shards.manifest["resize"],
                "data": data.fingerprint,
                "split": data.split,
                "classes": data.labels.classes,
                "versions": versions(),
            }
            if not same:
                self._labels.unlink(missing_ok=True)
            write_text(
                self._config,
                yaml.safe_dump({**config_values(resolved), RECORD: record}, sort_keys=False, allow_unicode=True),
            )
            if not same:
                write_text(self._labels, index_text(data.labels, data.parts))
        return data

    def _choose_data(self, config: Config, shards: Shards, split: str | None, old: dict[str, Any]) -> RunData:
        labels = shards.labels
        continued = old.get("shards") == shards.fingerprint and self._labels.exists()
        seed_before = self.config().data.split_seed if continued else shards.manifest["split"]["seed"]
        if split is not None:
            parts, name = make_split(labels, split, config.data.split_seed, shards.folder), split_name(split)
        elif config.data.split_seed not in {0, seed_before}:
            raise ChexdsError("data.split_seed changes nothing unless the run splits anew. Add --split.")
        elif continued:
            parts, name = self.data().parts, old["split"]
        else:
            parts, name = shards.parts, shards.manifest["split"]["name"]
        if not config.data.no_finding:
            labels = labels.with_classes(list(filter(is_finding, labels.classes)), "data.no_finding")
        return RunData(labels, parts, name, fingerprint(shards.fingerprint, labels.classes, parts.tolist()))


def versions() -> dict[str, str]:
    found = {name: dist.version for name in sorted(LIBRARIES) for dist in metadata.distributions(name=name)}
    return {"chexds": __version__, "python": platform.python_version(), **found}
