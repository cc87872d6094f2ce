"""Bringing MLflow up to date with a run folder. Repeating it adds nothing twice.

Only settings, numbers, plots and weights are sent. Predictions and error messages stay behind, since they name images.
"""

import math
import os
import re
import sqlite3
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from chexds.ownership import HIDDEN, STATE
from chexds.redaction import without_paths
from chexds.reporting.tracking import QUIET_MLFLOW, server_uri, sqlite_uri, tracking_uri
from chexds.runs.member_folder import MemberFolder
from chexds.runs.run_folder import STORE, RunFolder, repeats_lock
from chexds.runs.weights_metadata import stored_checksum, stored_description
from chexds.storage import checksum, fingerprint, locked, yaml_text

STATUS = {"running": "RUNNING", "finished": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}
ARTIFACTS, PARENT, LONGEST_PARAM = "mlflow-artifacts", "mlflow.parentRunId", 6000
DATABASES = ("sqlite", "postgresql", "mysql", "mssql")
HEADLINE = ("val_mean_auroc", "test_mean_auroc")


def sync(run: RunFolder, live: bool = False, viewer: Path | None = None, experiment: str | None = None) -> None:
    """Mirror `run`, whose job may still be `live`. A `viewer` is a temporary store's folder. It gets no weights."""
    for name, value in QUIET_MLFLOW.items():
        os.environ.setdefault(name, value)
    with locked(
        (viewer or run.home) / HIDDEN / "mlflow.lock"
    ):  # Processes that create the database at once would race.
        if not (viewer or server_uri()):
            _own_store(run)
        metrics = run.read_metrics()
        view = _View(run, metrics, viewer, experiment or run.config_values()["name"])
        states = {view.member(folder) for folder in run.members() if folder.record()}
        if metrics:
            view.ensemble()
        if trial := run.trial():
            view.trial(trial)
        elif live or "running" in states:
            view.finish("RUNNING")
        else:  # Without an ensemble it has yet to finish, even if no member is at fault.
            view.finish(
                "FINISHED" if metrics else next((STATUS[s] for s in ("failed", "stopped") if s in states), "SCHEDULED")
            )


def _own_store(run: RunFolder) -> None:
    with run.lock(), nullcontext() if run.home == run.path else repeats_lock(run.home):
        STATE.claim([store := run.home / STORE])
        store.touch()
        STATE.adopt([store])


class _View:
    def __init__(self, run: RunFolder, metrics: dict[str, Any], viewer: Path | None, experiment: str) -> None:
        from mlflow import MlflowClient

        self.run, self.metrics, self.record, self.viewer = run, metrics, run.record(), viewer
        self.uri = sqlite_uri(viewer) if viewer else tracking_uri(run)
        self.client = MlflowClient(self.uri)
        self.experiment = self._experiment(experiment)
        self.data = {
            "split": self.record["split"],
            "classes": len(self.record["classes"]),
            "data": self.record["data"],
        }
        if sources := self.record.get("pooling", {}).get("sources"):
            self.data["sources"] = ", ".join(sources)
        self.place, self.renames = fingerprint(str(run.path.resolve())), True
        self.known, self.seen = self._find(), set[str]()
        self.parent = self._entry(self.record["id"], run.name, self.record["started"], {"role": "run"})
        if self.renames:
            self._tag(self.parent, "chexds.place", self.place)

    def _find(self) -> dict[str, Any]:
        """The entries of this run, by their IDs. A copy that has another ensemble than its original is another run."""
        families: dict[str, dict[str, Any]] = defaultdict(dict)
        for entry in self.client.search_runs([self.experiment], f"tags.`chexds.run` = '{self.record['id']}'"):
            families[entry.data.tags.get(PARENT, entry.info.run_id)][entry.data.tags["chexds.id"]] = entry
        whole = [family for family in families.values() if self.record["id"] in family]
        for family in whole:
            place = family[self.record["id"]].data.tags.get("chexds.place", self.place)
            if place == self.place or (self.uri == sqlite_uri(self.run.home) and len(whole) == 1):
                return family
        for family in [] if self.viewer else whole:
            if (ensembles := {id for id in family if family[id].data.tags["role"] == "ensemble"}) <= {
                self._ensemble_id()
            }:
                self.renames = not ensembles
                return family
        return {}

    def member(self, folder: MemberFolder) -> str:
        state = folder.state()
        record = folder.record()
        if state == "waiting":
            return state
        entry = self._child(record["id"], folder.name, record["started"], "member")
        self._log_params(entry, {**asdict(folder.settings()), **self.data, **record.get("setup", {})})
        self._mark(entry, record.get("possibly_contaminated", []))
        logged, history = entry.data.metrics.get("epoch", 0), folder.history()
        self._log_metrics(
            entry,
            [
                (name, value, row["time"], int(row["epoch"]))
                for row in history
                for name, value in row.items()
                if row["epoch"] > logged and name != "time"
            ],
        )
        files = []
        if state == "finished":
            weight = self.metrics["weights"].get(folder.name, 0.0) if self.metrics else None
            summary = {"best_epoch": record.get("best_epoch"), "weight": weight, **_score_metrics(record["scores"])}
            self._log_summary(entry, summary)
            # Weights from before version 3 of the run folder may name local paths.
            shared = not (self.viewer or self.run.trial_file.exists())
            shared = shared and without_paths(about := stored_description(folder.weights)) == about
            files = [*[folder.weights] * shared, *folder.range_tests()]
        self._set_status(entry, STATUS[state], files, _ended(folder))
        return state

    def _ensemble_id(self) -> str | None:
        if not (metrics := self.metrics):
            return None
        options = [metrics[key] for key in ("sensitivity", "class_weights") if key in metrics]
        options += ["shrink"] * bool(metrics.get("settings", {}).get("shrink"))
        return fingerprint(
            metrics["attempts"], metrics["weights"], metrics["method"], list(metrics["ensembles"]), *options
        )

    def ensemble(self) -> None:
        metrics, run = self.metrics, self.run
        started, ended = metrics.get("times") or [self._trained()] * 2
        entry = self._child(str(self._ensemble_id()), f"{run.name}/ensemble", started, "ensemble")
        members = {name: without_paths(asdict(run.member(name).settings())) for name in metrics["weights"]}
        chosen = {"members": ", ".join(members), "method": metrics["method"], "per_class": "class_weights" in metrics}
        chosen["shrink"] = bool(metrics.get("settings", {}).get("shrink"))
        self._log_params(entry, {**_merged(members), **chosen, "sensitivity": metrics.get("sensitivity"), **self.data})
        seen = metrics.get("possibly_contaminated", {})
        for marked in (entry, self.parent):
            self._mark(marked, sorted({title for name in metrics["weights"] for title in seen.get(name, [])}))
        summary = {
            **_score_metrics(metrics["ensembles"][metrics["method"]]),
            **{f"weight/{name}": weight for name, weight in _metric_names(metrics["weights"]).items()},
            **{
                f"{split}_mean_auroc_by_method/{method}": score["mean_auroc"]
                for method, scores in metrics["ensembles"].items()
                for split, score in scores.items()
            },
        }
        self._log_summary(entry, summary)
        self._log_summary(self.parent, {name: summary[name] for name in HEADLINE})
        drawn = [path for path in run.report_files() if path.suffix in {".html", ".csv", ".png"} and path.exists()]
        self._set_status(entry, "FINISHED", [run.ensemble / "weights.json", run.metrics, *drawn], ended)

    def trial(self, trial: dict[str, Any]) -> None:
        self._log_params(self.parent, trial["params"])
        self._log_summary(self.parent, {"trial_val_mean_auroc": trial.get("value")})
        self._tag(self.parent, "trial", trial["state"])
        self.finish({"complete": "FINISHED", "failed": "FAILED", "running": "RUNNING"}.get(trial["state"], "KILLED"))

    def finish(self, status: str) -> None:
        for id in self.known.keys() - self.seen:  # an ensemble or an attempt that the folder no longer holds
            self.client.delete_run(self.known[id].info.run_id)
        if not self.metrics:
            stale = [name for name in HEADLINE if math.isfinite(self.parent.data.metrics.get(name, math.nan))]
            self._log_summary(self.parent, dict.fromkeys(stale, math.nan))
        self._log_params(self.parent, {**self.data, **self.record["versions"]})
        with tempfile.TemporaryDirectory() as folder:
            config = Path(folder, "config.yaml")
            config.write_text(yaml_text(without_paths(self.run.config_values())), encoding="utf-8")
            self._set_status(self.parent, status, [config], self._trained())

    def _trained(self) -> float:
        """When its last member ended. An ensemble may be fitted days later."""
        return max([self.record["started"], *(_ended(folder) for folder in self.run.members() if folder.record())])

    def _experiment(self, name: str) -> str:
        # Left to itself, a database keeps artifacts in the current folder.
        database = Path(unquote(self.uri.removeprefix("sqlite:///"))) if self.uri.startswith("sqlite:///") else None
        artifacts = ((database.parent if database else self.run.home) / ARTIFACTS).resolve().as_uri()
        if found := self.client.get_experiment_by_name(name):
            if database and self.uri == sqlite_uri(self.run.home) and found.artifact_location != artifacts:
                _relocate(database, found.artifact_location, artifacts)
            return found.experiment_id
        # Without this tag, the UI opens on its pages for language models.
        tags = {"mlflow.experimentKind": "custom_model_development"}
        return self.client.create_experiment(name, artifacts if self.uri.startswith(DATABASES) else None, tags)

    def _child(self, id: str, name: str, started: float, role: str) -> Any:
        return self._entry(id, name, started, {"role": role, PARENT: self.parent.info.run_id})

    def _entry(self, id: str, name: str, started: float, tags: dict[str, str]) -> Any:
        self.seen.add(id)
        if id not in self.known:
            tags = {**tags, "chexds.run": self.record["id"], "chexds.id": id}
            self.known[id] = self.client.create_run(self.experiment, int(started * 1000), tags, name)
        elif self.renames and self.known[id].info.run_name != name:
            self.client.update_run(self.known[id].info.run_id, name=name)
        return self.known[id]

    def _tag(self, entry: Any, name: str, text: str) -> None:
        if text != entry.data.tags.get(name, ""):
            self.client.set_tag(entry.info.run_id, name, text)

    def _mark(self, entry: Any, data_sets: list[str]) -> None:
        self._tag(entry, "possibly_contaminated", ", ".join(data_sets))

    def _log_params(self, entry: Any, params: dict[str, Any]) -> None:
        from mlflow.entities import Param

        if new := [
            Param(name, str(value)) for name, value in without_paths(params).items() if name not in entry.data.params
        ]:
            self.client.log_batch(entry.info.run_id, params=new)

    def _log_summary(self, entry: Any, values: dict[str, float | None]) -> None:
        new = {name: value for name, value in values.items() if value not in {None, entry.data.metrics.get(name)}}
        self._log_metrics(entry, [(name, value, time.time(), 0) for name, value in new.items()])

    def _log_metrics(self, entry: Any, points: list[tuple[str, Any, float, int]]) -> None:
        from mlflow.entities import Metric

        if points:
            metrics = [Metric(name, value, int(moment * 1000), step) for name, value, moment, step in points]
            self.client.log_batch(entry.info.run_id, metrics=metrics)

    def _set_status(self, entry: Any, status: str, files: Sequence[Path], ended: float) -> None:
        """The files' digest comes after them, so that an upload that was cut short is made again."""
        digest = fingerprint({file.name: stored_checksum(file) or checksum(file) for file in files}) if files else ""
        if files and digest != entry.data.tags.get("chexds.files"):
            for file in files:
                self.client.log_artifact(entry.info.run_id, str(file))
            self._tag(entry, "chexds.files", digest)
        if status == "RUNNING":
            if entry.info.status != status:
                self.client.update_run(entry.info.run_id, status)
        elif (entry.info.status, entry.info.end_time) != (status, int(ended * 1000)):
            self.client.set_terminated(entry.info.run_id, status, int(ended * 1000))


def _ended(folder: MemberFolder) -> float:
    """One that was killed is last known to have run at the end of an epoch."""
    record = folder.record()
    return record.get("ended") or max([record.get("started", 0), *(row["time"] for row in folder.history())])


def _merged(members: dict[str, dict[str, Any]]) -> dict[str, str]:
    """Each setting of these members: its one value, or each member's."""
    merged = {}
    for key in dict.fromkeys(key for settings in members.values() for key in settings):
        values = {name: str(settings[key]) for name, settings in members.items() if key in settings}
        each = ", ".join(f"{name}: {value}" for name, value in values.items())
        merged[key] = each[:LONGEST_PARAM] if len(set(values.values())) > 1 else next(iter(values.values()))
    return merged


def _relocate(database: Path, old: str, new: str) -> None:
    """Follow a run folder that was moved or copied. MLflow keeps absolute paths, and has no call to change them."""
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("UPDATE experiments SET artifact_location = replace(artifact_location, ?, ?)", (old, new))
        connection.execute("UPDATE runs SET artifact_uri = replace(artifact_uri, ?, ?)", (old, new))


def _score_metrics(scores: dict[str, Any]) -> dict[str, float | None]:
    """The same names for members and ensembles, so that the Compare view lines them up."""
    metrics: dict[str, float | None] = {}
    for split, score in scores.items():
        metrics |= {f"{split}_{name}": value for name, value in score.items() if not isinstance(value, dict)}
        parts = {f"{split}_by_source/{name}": own for name, own in _metric_names(score.get("sources", {})).items()}
        for prefix, own in (parts | ({f"{split}_pooled": score["pooled"]} if "pooled" in score else {})).items():
            metrics[f"{prefix}/mean_auroc"] = own["mean_auroc"]
            metrics |= {f"{prefix}/auroc/{name}": value for name, value in _metric_names(own["auroc"]).items()}
        metrics |= {f"{split}_auroc/{name}": value for name, value in _metric_names(score["auroc"]).items()}
    return metrics


def _metric_names(values: dict[str, Any]) -> dict[str, Any]:
    """Users' names in the few characters that MLflow allows, still distinct."""
    renamed: dict[str, Any] = {}
    for name, value in values.items():
        allowed = re.sub(r"[^\w -]", "_", name)[:200]
        while allowed in renamed:
            allowed += "_"
        renamed[allowed] = value
    return renamed
