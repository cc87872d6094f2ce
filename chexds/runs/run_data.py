"""The config, the labels and the split that a run folder holds."""

from dataclasses import dataclass

import numpy as np

from chexds.config import Config
from chexds.config_files import parse_config
from chexds.data.index import read_index
from chexds.data.labels import Labels, split_sizes
from chexds.runs.run_folder import RunFolder


@dataclass(frozen=True)
class RunData:
    """The classes and split that a run uses, row for row with the index of its shards."""

    labels: Labels
    splits: np.ndarray
    split: str
    split_seed: int
    fingerprint: str
    lineage_id: str = ""
    """For the weights that are trained on it."""

    def rows(self, split: str) -> np.ndarray:
        return np.flatnonzero(self.splits == split)

    def counts(self) -> dict[str, int]:
        return split_sizes(self.labels, self.splits)


def read_config(run: RunFolder) -> Config:
    return parse_config(run.config_values())


def read_data(run: RunFolder) -> RunData:
    record = run.record()
    labels, splits = read_index(run.labels_file, record["classes"])
    return RunData(labels, splits, record["split"], read_config(run).data.split_seed, record["data"])
