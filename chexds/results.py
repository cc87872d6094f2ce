"""What the public functions return. Each prints as its command does, and shows as a table in a notebook."""

import os
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd

from chexds.cluster.overview import overview
from chexds.config import Config
from chexds.config_files import find_member
from chexds.data.shards import Shards
from chexds.errors import ChexdsError
from chexds.reporting.results_table import results_parts
from chexds.reporting.score_tables import assessment_parts, comparison_parts, localisation_parts
from chexds.reporting.sheets import Sheet, as_text
from chexds.reporting.summary import summary_parts
from chexds.runs.run_data import read_config, read_data
from chexds.runs.run_folder import RunFolder, runs_in
from chexds.runs.together import results_in

Interval = tuple[float, float]


class _Shown:
    def _parts(self) -> Iterable[str | Sheet]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return as_text(self._parts())

    def _repr_html_(self) -> str:
        paragraph = '<p style="white-space: pre-wrap">{}</p>'.format
        return "".join(paragraph(escape(part)) if isinstance(part, str) else part.html() for part in self._parts())


@dataclass(frozen=True, repr=False)
class ShardFolder(_Shown):
    """Finished shards. It serves wherever a path does."""

    path: Path
    summary: str
    """What its audit found."""

    def to_frame(self) -> pd.DataFrame:
        """Each image's patient, split, labels and metadata. An ignored label is missing."""
        shards = Shards(self.path)
        return shards.labels.to_frame(shards.splits)

    def __fspath__(self) -> str:
        return str(self.path)

    def _parts(self) -> list[str]:
        return [self.summary]


class Run(_Shown):
    """A run folder, finished or not. It serves wherever a path does, and reads the folder anew each time."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path: Path = Path(path).expanduser().absolute()
        """The folder."""
        self._name, self._folder = Path(path).expanduser(), RunFolder(self.path)
        runs_in(self.path)[0].record()

    @property
    def config(self) -> Config:
        """Every setting, with the defaults filled in."""
        return read_config(runs_in(self.path)[0])

    @property
    def repeats(self) -> list["Run"]:
        """A run for each seed and fold, or this one alone."""
        return [Run(run.path) for run in runs_in(self.path)]

    @property
    def weights(self) -> dict[str, float]:
        """Each member's weight in the ensemble."""
        return results_in(self.path).metrics["weights"]

    @property
    def report(self) -> Path:
        """Its `report.html`."""
        results_in(self.path)
        return self.path / "report.html"

    def predictions(self, split: str = "test", raw: bool = False) -> pd.DataFrame:
        """The ensemble's calibrated probabilities for `val` or `test`, or its `raw` scores, indexed by image."""
        results = results_in(self.path)
        scores = results.scores(_scored(split))
        return results.frame(scores if raw else results.calibration().apply(scores), split)

    def member_predictions(self, member: str, split: str = "test") -> pd.DataFrame:
        """One member's raw scores, indexed by image. Only the ensemble is calibrated."""
        results = results_in(self.path)
        return results.frame(results.member_scores(find_member(self.config, member), _scored(split)), split)

    def labels(self, split: str | None = None) -> pd.DataFrame:
        """Each image's patient, split, labels and metadata, in the order of `predictions`."""
        data = read_data(self._folder) if self._folder.config_file.exists() else results_in(self.path).data
        frame = data.labels.to_frame(data.splits)
        return frame if split is None else frame[data.splits == _scored(split, "train")]

    def history(self) -> pd.DataFrame:
        """A row for each member and epoch, with its losses, validation AUROC, learning rate and speed."""
        self._folder.record()
        rows = [{"member": folder.name, **row} for folder in self._folder.members() for row in folder.history()]
        return pd.DataFrame(rows).astype({"epoch": int} if rows else {})

    def __fspath__(self) -> str:
        # Messages and comparisons name it as it was given, for as long as that means the same folder.
        return str(self._name if self._name.absolute() == self.path else self.path)

    def _parts(self) -> list[str | Sheet]:
        runs = runs_in(self.path)
        if not all(run.read_metrics() for run in runs):
            return [f"The run {self._name} has not finished.", overview(self.path)]
        return results_parts(runs[0].read_metrics()) if runs[0].path == self.path else summary_parts(self.path)


@dataclass(frozen=True, repr=False)
class _Scores(_Shown):
    _scores: dict[str, Any]

    @property
    def possibly_contaminated(self) -> dict[str, list[str]]:
        """By member, the public data sets among the scored images that trained its starting weights."""
        return self._scores.get("possibly_contaminated", {})

    def to_dict(self) -> dict[str, Any]:
        """Everything, as the command's `--json` prints it."""
        return deepcopy(self._scores)

    def _marked(self, frame: pd.DataFrame) -> pd.DataFrame:
        return frame.assign(possibly_contaminated=True) if self.possibly_contaminated else frame


@dataclass(frozen=True, repr=False)
class Evaluation(_Scores):
    """Scores with 95% intervals. Means leave out No Finding, and a score that does not exist is None."""

    title: str

    @property
    def mean_auroc(self) -> float | None:
        """Over the findings."""
        return self._scores.get("mean_auroc")

    @property
    def mean_auroc_ci(self) -> Interval | None:
        """Its 95% interval."""
        return _interval(self._scores.get("mean_auroc_ci"))

    @property
    def images(self) -> int:
        """How many were scored, or how many studies."""
        return self._scores["images"]

    @property
    def patients(self) -> int:
        """How many those belong to."""
        return self._scores["patients"]

    @property
    def by(self) -> dict[str, dict[str, "Evaluation"]]:
        """The subgroups, as in `result.by["sex"]["F"]`."""
        return {
            column: {value: self._part(group, f"{column} {value}") for value, group in groups.items()}
            for column, groups in self._scores.get("by", {}).items()
        }

    @property
    def sources(self) -> dict[str, "Evaluation"]:
        """For a run on pooled data sets, each one's scores. This evaluation's AUROCs are their means."""
        each = self._scores.get("sources", {})
        return {name: self._part(own, f"source {name}") for name, own in each.items()}

    @property
    def pooled(self) -> "Evaluation":
        """The scores of all images together, which among pooled data sets also reward telling them apart."""
        return self._part(self._scores["pooled"], "pooled") if "pooled" in self._scores else self

    @property
    def shortcuts(self) -> dict[str, list[str]]:
        """The findings that owe much of their score to something else, each with its causes, such as `view`."""
        return self._scores.get("shortcuts", {}).get("flagged", {})

    @property
    def point_accuracy(self) -> pd.DataFrame:
        """With `boxes`, a row for each finding and one for `all`: the maps' point accuracy, and the baselines'."""
        if not (found := self._scores.get("localisation")):
            raise ChexdsError("Point accuracy needs boxes=.")
        rows = {**found["findings"], "all": found["all"]}
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("finding")

    def _part(self, scores: dict[str, Any], title: str) -> "Evaluation":
        shared = self._scores.keys() & {"possibly_contaminated", "threshold_rule", "per"}
        return Evaluation(scores | {key: self._scores[key] for key in shared}, f"{self.title}, {title}")

    def to_frame(self) -> pd.DataFrame:
        """A row per class. Each score's interval is in the columns `NAME_low` and `NAME_high`."""
        if "auroc" not in self._scores:  # of boxes alone
            return self.point_accuracy
        keys = [key for key in self._scores if f"{key}_ci" in self._scores and not key.startswith("mean_")]
        frame = _by_class(self._scores, ["positives", *keys, *self._scores.keys() & {"threshold"}])
        return self._marked(frame.assign(few_cases=frame.index.isin(self._scores["few_cases"])))

    def _parts(self) -> list[str | Sheet]:
        scores = assessment_parts(self._scores, self.title) if "auroc" in self._scores else []
        return [*scores, *(localisation_parts(self._scores["localisation"]) if "localisation" in self._scores else [])]


@dataclass(frozen=True, repr=False)
class Comparison(_Scores):
    """The first model's AUROC less the second's, on the same patients."""

    @property
    def models(self) -> tuple[str, str]:
        """Their names."""
        return tuple(self._scores["models"])

    @property
    def mean_difference(self) -> float | None:
        """In mean AUROC over the findings."""
        return self._scores["mean_difference"]

    @property
    def mean_difference_ci(self) -> Interval | None:
        """Its 95% interval."""
        return _interval(self._scores["mean_difference_ci"])

    @property
    def significant(self) -> bool:
        """Whether that interval excludes 0."""
        return self._scores["significant"]

    @property
    def verdict(self) -> str:
        """The result in words."""
        return self._scores["verdict"]

    def to_frame(self) -> pd.DataFrame:
        """A row per class. The intervals hold for all classes together."""
        aurocs = pd.DataFrame(self._scores["auroc"], ["first_auroc", "second_auroc"], dtype=float).T
        frame = aurocs.join(_by_class(self._scores, ["difference"])).rename_axis("class")
        return self._marked(frame.assign(significant=frame.index.isin(self._scores["differing"])))

    def _parts(self) -> list[str | Sheet]:
        return comparison_parts(self._scores)


def _scored(split: str, *more: str) -> str:
    if split not in (known := [*more, "val", "test"]):
        raise ChexdsError(f'The split must be {" or ".join(known)}, not "{split}".')
    return split


def _interval(bounds: list[float] | None) -> Interval | None:
    return (bounds[0], bounds[1]) if bounds else None


def _by_class(scores: dict[str, Any], keys: Iterable[str]) -> pd.DataFrame:
    columns = {}
    for key in keys:
        columns[key] = pd.Series(scores[key], dtype=int if key == "positives" else float)
        for side, end in enumerate(["low", "high"] if f"{key}_ci" in scores else []):
            ends = {name: bounds and bounds[side] for name, bounds in scores[f"{key}_ci"].items()}
            columns[f"{key}_{end}"] = pd.Series(ends, dtype=float)
    return pd.DataFrame(columns).rename_axis("class")
