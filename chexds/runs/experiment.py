"""What a user asks for: a config, its data, and how often to repeat it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from chexds.config import Config
from chexds.data.cells import TableSource
from chexds.data.options import LabelOptions, ShardOptions
from chexds.data.pool import Pool, Pooling
from chexds.data.sharding import ShardRequest
from chexds.data.shards import Shards
from chexds.data.splits import SplitSource
from chexds.errors import ChexdsError
from chexds.runs.repeats import Repeats


@dataclass(frozen=True)
class Experiment:
    config: Config
    out: Path
    source: Sequence[str] | ShardRequest
    """The folders or URLs of finished shards, or the images that the run shards first."""
    split: SplitSource | None = None
    """To split finished shards anew."""
    seeds: int = 1
    other_patients: bool = False
    """The user's word that the starting weights have seen none of these patients, where that cannot be checked."""
    pooling: Pooling = field(default_factory=Pooling)
    started: float = field(default_factory=time.time)
    """From when its budget counts."""

    def __post_init__(self) -> None:
        if self.pooling.class_map and len(self.shards) < 2:
            raise ChexdsError("--class-map joins the classes of several --shards.")
        if self.other_patients and self.pooling.patients == "same":
            raise ChexdsError("Give --same-patients or --other-patients, and not both.")

    @cached_property
    def repeats(self) -> Repeats:
        config = _choosing_by_auroc(self.config) if len(self.shards) > 1 else self.config
        return Repeats(self.out, config, self.seeds, self.other_patients)

    @property
    def shards(self) -> Sequence[str]:
        return [str(self.source.out)] if isinstance(self.source, ShardRequest) else self.source

    def join(self, parts: Sequence[Shards]) -> Shards:
        """Its `shards` as one data set, as its run has pooled them if it has begun."""
        if len(parts) == 1:
            return parts[0]
        records = (repeat.run.record() for repeat in self.repeats if repeat.run.config_file.exists())
        recorded = self.pooling.recorded or next(records, {}).get("pooling", {})
        patients = "other" if self.other_patients and not self.pooling.recorded else self.pooling.patients
        return Pool(parts, self.shards, replace(self.pooling, patients=patients, recorded=recorded))


def _choosing_by_auroc(config: Config) -> Config:
    """A pooled validation loss rewards telling the data sets apart."""

    def changed(section: Any) -> Any:
        return replace(section, keep_by="auroc") if getattr(section, "keep_by", "") == "loss" else section

    return replace(config, train=changed(config.train), members={n: changed(m) for n, m in config.members.items()})


def shard_request(
    config: Config,
    out: Path,
    images: Sequence[Path],
    labels: TableSource | None,
    options: ShardOptions = ShardOptions(),
    label_options: LabelOptions = LabelOptions(),
) -> ShardRequest:
    """For a run's own shards."""
    options = replace(options, size=config.data.size, seed=config.data.split_seed)
    return ShardRequest(images, labels, out / "shards", options, label_options)
