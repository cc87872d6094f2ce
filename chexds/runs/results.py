"""A finished run's predictions, lined up with its labels."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from chexds.data.alignment import align_predictions
from chexds.data.labels import MASKED, Labels
from chexds.data.predictions import Predictions
from chexds.data.public_sets import sets_among
from chexds.data.studies import per_study
from chexds.errors import ChexdsError
from chexds.evaluation.assessment import assess
from chexds.evaluation.calibration import Calibration, fit_calibration
from chexds.evaluation.comparison import paired_comparison
from chexds.evaluation.shortcuts import audit_shortcuts
from chexds.runs.run_data import RunData, read_data
from chexds.runs.run_folder import FORMAT_VERSION, RunFolder
from chexds.storage import json_text, read_json

CALIBRATION = "calibration.json"
METHOD_TITLES = {"mean": "plain mean", "weighted": "weighted mean", "stacking": "stacking"}


def current_metrics(run: RunFolder) -> dict[str, Any]:
    run.record()
    run.refuse_trial()
    if metrics := run.read_metrics():
        return metrics
    raise ChexdsError(f"{run.path} has no current ensemble. Run `chexds ensemble {run.path}` first.")


def contamination(run: RunFolder, members: Iterable[str], images: Sequence[str]) -> dict[str, Any]:
    """What to add to these members' scores on these images, if their starting weights may have seen them."""
    seen = {name: sets_among(images, run.member(name).record().get("pretrained_on", [])) for name in members}
    return {"possibly_contaminated": {name: sets for name, sets in seen.items() if sets}} if any(seen.values()) else {}


def calibration_text(classes: list[str], calibration: Calibration) -> str:
    scales = {
        "raw_thresholds": calibration.raw_thresholds(),
        "applies_to": {
            "thresholds": "calibrated probabilities, as `chexds predict` writes them",
            "raw_thresholds": "raw scores, as in val.csv and test.csv beside this file",
        },
    }
    return json_text({"format_version": FORMAT_VERSION, "classes": classes, **asdict(calibration), **scales})


def parse_calibration(stored: dict[str, Any]) -> Calibration:
    return Calibration(*(stored[field.name] for field in fields(Calibration)))


class RunResults:
    def __init__(self, run: RunFolder, metrics: dict[str, Any] | None = None, data: RunData | None = None) -> None:
        self.run, self.metrics = run, metrics or current_metrics(run)
        self.home, self.runs = run, [run]
        """The folder that holds the ensemble, and those that hold its members."""
        self._data, self._labels = data, dict[str, Labels]()
        self._read: dict[Path, np.ndarray] = {}

    @cached_property
    def data(self) -> RunData:
        return self._data or read_data(self.run)

    def labels(self, split: str) -> Labels:
        if split not in self._labels:
            self._labels[split] = self.data.labels.take(self.data.rows(split).tolist())
        return self._labels[split]

    def best_member(self) -> str:
        """By validation AUROC. Choosing it on the test set would flatter it."""
        members = self.metrics["members"]
        return max(members, key=lambda name: members[name]["val"]["mean_auroc"] or 0)

    def scores(self, split: str = "test") -> np.ndarray:
        """The ensemble's, as (images, classes)."""
        return self._file(self.home.ensemble / f"{split}.csv", split)

    def member_scores(self, name: str, split: str = "test") -> np.ndarray:
        return self._file(self.run.member(name).predictions(split), split)

    def frame(self, scores: np.ndarray, split: str) -> pd.DataFrame:
        return Predictions(self.labels(split).images, self.labels(split).classes, scores).to_frame()

    def mean_scores(self) -> np.ndarray:
        """The plain mean of the ensemble's members."""
        return np.mean([self.member_scores(name) for name in self.metrics["weights"]], axis=0)

    def _file(self, path: Path, split: str) -> np.ndarray:
        if path not in self._read:
            labels = self.labels(split)
            aligned = align_predictions(labels, {split: [path]})[split]
            if (aligned.labels.images, aligned.labels.classes) != (labels.images, labels.classes):
                raise ChexdsError(f"{path} does not hold the run's {split} set. Restore it.")
            self._read[path] = aligned.scores[0]
        return self._read[path]

    def calibration(self, sensitivity: float | None = None) -> Calibration:
        """The stored one, unless its thresholds are to aim for another `sensitivity`."""
        if (path := self.home.ensemble / CALIBRATION).exists() and sensitivity is None:
            return parse_calibration(read_json(path, FORMAT_VERSION))
        # Run folders of version 1 store none.
        return fit_calibration(self.scores("val"), self.labels("val").targets, sensitivity)

    def assess(
        self,
        by: Sequence[str],
        sensitivity: float | None = None,
        resamples: int = 1000,
        shared: bool = False,
        per: str | None = None,
    ) -> dict[str, Any]:
        """The calibrated ensemble on the test set. What is `shared` has no group of a few patients."""
        masked = self._file(path, "test") if (path := self.home.ensemble / f"{MASKED}.csv").exists() else None
        known = self.data.labels.take(np.flatnonzero(np.isin(self.data.splits, ["train", "val"])).tolist())
        audit = {"masked": masked, "training": known}
        scores = self.assess_on(self.labels("test"), self.scores(), by, sensitivity, resamples, shared, per, **audit)
        return scores | {"split": self.metrics["split"]}

    def assess_on(
        self,
        labels: Labels,
        raw: np.ndarray,
        by: Sequence[str],
        sensitivity: float | None,
        resamples: int,
        shared: bool = False,
        per: str | None = None,
        **audit: Any,
    ) -> dict[str, Any]:
        """`raw` is the ensemble's scores (images, its classes), of which `labels` may have only some."""
        calibration, classes = self.calibration(sensitivity), self.metrics["classes"]
        scores = calibration.apply(raw)[:, [classes.index(name) for name in labels.classes]]
        thresholds = dict(zip(classes, calibration.thresholds, strict=True))
        raw_thresholds = dict(zip(classes, calibration.raw_thresholds(), strict=True))
        units = per_study(labels, scores) if per == "study" else (labels, scores)
        found = assess(*units, thresholds, by, resamples, shared)
        if per != "study":
            found["shortcuts"] = audit_shortcuts(labels, scores, found, **audit)
        return found | {
            "per": per or "image",
            "raw_threshold": {name: raw_thresholds[name] for name in labels.classes},
            "threshold_rule": calibration.rule(),
            **contamination(self.run, self.metrics["weights"], labels.images),
        }

    def usual_comparisons(self, resamples: int = 2000) -> list[dict[str, Any]]:
        """The ensemble against the member that validated best, and against the plain mean."""
        ensemble, rivals = {f"the {METHOD_TITLES[self.metrics['method']]} ensemble": self.scores()}, {}
        if len(self.metrics["members"]) > 1:
            rivals[f"its best member ({self.best_member()})"] = self.member_scores(self.best_member())
        if self.metrics["method"] != "mean" and not np.allclose(self.scores(), self.mean_scores(), rtol=0, atol=1e-9):
            rivals["the plain mean"] = self.mean_scores()
        labels = self.labels("test")
        marks = contamination(self.run, [*self.metrics["weights"], self.best_member()], labels.images)
        return [paired_comparison(labels, ensemble | {name: rivals[name]}, resamples) | marks for name in rivals]
