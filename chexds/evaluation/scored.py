"""A finished run's predictions, lined up with its labels."""

from dataclasses import asdict, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from chexds.data.labels import Labels
from chexds.data.panel import read_panels
from chexds.errors import ChexdsError
from chexds.evaluation.calibration import Calibration, fit_calibration
from chexds.experiment.run_folder import FORMAT_VERSION, RunData, RunFolder
from chexds.storage import read_json, write_json

CALIBRATION = "calibration.json"


def finished_results(run: RunFolder) -> dict[str, Any]:
    run.record()
    if results := run.results():
        return results
    raise ChexdsError(f"{run.path} has no current ensemble. Run `chexds ensemble {run.path}` first.")


def write_calibration(folder: Path, classes: list[str], calibration: Calibration) -> None:
    write_json(folder / CALIBRATION, {"format_version": FORMAT_VERSION, "classes": classes, **asdict(calibration)})


def parse_calibration(stored: dict[str, Any]) -> Calibration:
    return Calibration(*(stored[field.name] for field in fields(Calibration)))


class Scored:
    def __init__(self, run: RunFolder, results: dict[str, Any] | None = None, data: RunData | None = None) -> None:
        self.run, self.results = run, results or finished_results(run)
        self._data, self._labels = data, dict[str, Labels]()
        self._read: dict[Path, np.ndarray] = {}

    @cached_property
    def data(self) -> RunData:
        return self._data or self.run.data()

    def labels(self, split: str) -> Labels:
        if split not in self._labels:
            self._labels[split] = self.data.labels.take(self.data.rows(split).tolist())
        return self._labels[split]

    def best_member(self) -> str:
        """By validation AUROC. Choosing it on the test set would flatter it."""
        members = self.results["members"]
        return max(members, key=lambda name: members[name]["val"]["mean_auroc"] or 0)

    def scores(self, split: str = "test") -> np.ndarray:
        """The ensemble's, as (images, classes)."""
        return self._file(self.run.ensemble / f"{split}.csv", split)

    def member_scores(self, name: str) -> np.ndarray:
        return self._file(self.run.member(name).predictions("test"), "test")

    def mean_scores(self) -> np.ndarray:
        """The plain mean of the ensemble's members."""
        return np.mean([self.member_scores(name) for name in self.results["weights"]], axis=0)

    def _file(self, path: Path, split: str) -> np.ndarray:
        if path not in self._read:
            labels = self.labels(split)
            panel = read_panels(labels, {split: [path]})[split]
            if (panel.labels.images, panel.labels.classes) != (labels.images, labels.classes):
                raise ChexdsError(f"{path} does not hold the run's {split} set. Restore it.")
            self._read[path] = panel.scores[0]
        return self._read[path]

    def calibration(self, sensitivity: float | None = None) -> Calibration:
        """The stored one, unless its thresholds are to aim for another `sensitivity`."""
        if (path := self.run.ensemble / CALIBRATION).exists() and sensitivity is None:
            return parse_calibration(read_json(path, FORMAT_VERSION))
        # Run folders of version 1 store none.
        return fit_calibration(self.scores("val"), self.labels("val").targets, sensitivity)
