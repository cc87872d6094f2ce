"""A run's errors, each one finding in one image, and the marks on labels that the reader doubts."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from chexds.data.labels import is_finding
from chexds.data.tables import csv_text, read_table
from chexds.errors import ChexdsError
from chexds.evaluation.calibration import logit
from chexds.evaluation.subgroups import subgroups
from chexds.ownership import LOCK, STATE
from chexds.runs.results import RunResults
from chexds.storage import locked, write_text

PAGE = 48
MARK_COLUMNS = ("image", "finding", "patient", "split", "label", "probability")
Mark = tuple[str, str]
"""An image and a finding."""


class Marks:
    """Kept in a CSV file, which is read anew each time, so two readers of one run lose nothing of each other's."""

    def __init__(self, results: RunResults) -> None:
        self.path = results.home.path / "review" / "marks.csv"
        STATE.claim([self.path])
        self.read()

    def read(self) -> dict[Mark, dict[str, Any]]:
        if not self.path.exists():
            return {}
        table = read_table(self.path)
        if not table.has("finding"):
            raise ChexdsError(f'{self.path} has lost its column "finding". Restore it, or move the file away.')
        rows = table.columns.assign(image=table.images).to_dict("records")
        return {(row["image"], row["finding"]): row for row in rows}

    def set(self, row: Mapping[str, Any], doubtful: bool) -> None:
        self.path.parent.mkdir(exist_ok=True)
        with locked(self.path.parent / LOCK):
            marks, key = self.read(), (row["image"], row["finding"])
            if doubtful:
                marks.setdefault(key, dict(row))
            else:
                marks.pop(key, None)
            if marks:
                write_text(self.path, self.text(marks), STATE)
            else:
                STATE.remove(self.path)

    @staticmethod
    def text(marks: Mapping[Mark, Mapping[str, Any]]) -> str:
        """Columns that the reader has added to the file stay."""
        columns = dict.fromkeys([*MARK_COLUMNS, *(name for row in marks.values() for name in row)])
        return csv_text({name: [row.get(name, "") for row in marks.values()] for name in columns})


class Cases:
    """Of one split."""

    def __init__(self, results: RunResults, split: str) -> None:
        self.split, self.labels, calibration = split, results.labels(split), results.calibration()
        self.rows = results.data.rows(split)
        """Each image's row in the shards."""
        self.probabilities = calibration.apply(results.scores(split))
        self.thresholds = np.array([0.5 if own is None else own for own in calibration.thresholds])
        self.flagged = self.probabilities >= self.thresholds
        # In logits, so that an error in a rare finding weighs as one in a common finding does.
        self._margins = np.abs(logit(self.probabilities) - logit(self.thresholds))
        self._columns = self.labels.columns()

    @cached_property
    def groups(self) -> dict[str, dict[str, list[int]]]:
        """The metadata that can be filtered by."""
        found, bare = {}, replace(self.labels, classes=[], targets=self.labels.targets[:, :0])
        for column in self._columns:
            with suppress(ChexdsError):  # It has too many values.
                found[column] = subgroups(bare, column)
        return {column: groups for column, groups in found.items() if len(groups) > 1}

    def select(
        self, kind: str, finding: int | None, filters: Mapping[str, str], order: str, marks: Mapping[Mark, Any]
    ) -> np.ndarray:
        """(cases, 2) of images and classes."""
        targets = self.labels.targets
        misses, alarms = (targets == 1) & ~self.flagged, (targets == 0) & self.flagged
        chosen = {"errors": misses | alarms, "misses": misses, "alarms": alarms, "all": targets >= 0}.get(kind)
        if chosen is None:
            chosen, place = np.zeros(targets.shape, bool), {image: row for row, image in enumerate(self.labels.images)}
            for image, name in marks:
                if image in place and name in self.labels.classes:
                    chosen[place[image], self.labels.classes.index(name)] = True
        classes = self.labels.classes
        if finding is not None:
            chosen &= np.arange(len(classes)) == finding
        elif kind != "marked" and any(map(is_finding, classes)):  # An error in No Finding repeats one in a finding.
            chosen &= np.array(list(map(is_finding, classes)))
        for column, value in filters.items():
            chosen &= np.isin(np.arange(len(targets)), self.groups.get(column, {}).get(value, []))[:, None]
        wrongness = np.where(misses | alarms, self._margins, -self._margins)
        keys = {"worst": -wrongness, "highest": -self.probabilities, "lowest": self.probabilities}
        if order == "worst" and kind == "errors":  # False alarms far outnumber misses, so the two take turns.
            keys["worst"] = np.zeros(targets.shape)
            for own in (misses & chosen, alarms & chosen):
                keys["worst"][own] = (-wrongness[own]).argsort(kind="stable").argsort()
        key = keys[order][chosen] if order in keys else np.array(self.labels.images)[chosen.nonzero()[0]]
        return np.argwhere(chosen)[key.argsort(kind="stable")]

    def mark_of(self, row: int, column: int) -> dict[str, Any]:
        labels = self.labels
        values = labels.images[row], labels.classes[column], labels.patients[row], self.split
        scored = int(labels.targets[row, column]), round(float(self.probabilities[row, column]), 6)
        return dict(zip(MARK_COLUMNS, (*values, *scored), strict=True))

    def describe(self, row: int, column: int, marks: Mapping[Mark, Any]) -> dict[str, Any]:
        case, labels = self.mark_of(row, column), self.labels
        outcomes = [["rightly cleared", "false alarm"], ["miss", "found"], ["not labelled"] * 2]
        return case | {
            "row": row,
            "column": column,
            "outcome": outcomes[case["label"]][int(self.flagged[row, column])],
            "threshold": float(self.thresholds[column]),
            "labels": [name for name, target in zip(labels.classes, labels.targets[row], strict=True) if target == 1],
            "metadata": [[name, cells[row]] for name, cells in self._columns.items() if cells[row]],
            "doubtful": (case["image"], case["finding"]) in marks,
        }
