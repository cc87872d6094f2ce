"""Fitting an ensemble on validation predictions, then scoring it on test predictions."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from chexds.data.labels import Labels, read_labels
from chexds.data.predictions import Predictions, write_predictions
from chexds.data.splits import check_patients
from chexds.errors import ChexdsError, refuse
from chexds.evaluation.metrics import summarise
from chexds.experiment.config import find_member
from chexds.experiment.run_folder import FORMAT_VERSION, RunFolder
from chexds.fusion.evolution import fit_weights, weighted_mean
from chexds.fusion.panel import Panel, name_members, read_panels
from chexds.storage import write_json

SCORED = ("val", "test")


def ensemble_run(run: RunFolder, names: Sequence[str] | None = None) -> dict[str, Any]:
    """Ensemble these members of a run, or all of them, and return what metrics.json then holds."""
    config, data = run.config(), run.data()
    chosen = {find_member(config, name) for name in names or config.members}
    folders = [run.member(name) for name in config.members if name in chosen]
    unfinished = [folder.name for folder in folders if not folder.finished()]
    refuse("These members have not finished. Train them, or name the others with --members", unfinished)
    foreign = [folder.name for folder in folders if folder.record()["data"] != data.fingerprint]
    refuse(f"These members were trained on other data than {run.path} has", foreign)
    panels = read_panels(data.labels, {split: [folder.predictions(split) for folder in folders] for split in SCORED})
    for split, panel in panels.items():
        odd = set(panel.labels.images) ^ {data.labels.images[row] for row in data.rows(split)}
        refuse(f"{folders[0].predictions(split)} and the run's {split} set differ in these images", sorted(odd))
    attempts = {folder.name: folder.record()["id"] for folder in folders}
    with run.lock():
        about = {"split": data.split, "attempts": attempts}
        return _ensemble(list(attempts), panels, config.seed, about, run.ensemble, run.metrics)


def ensemble_files(label_file: Path, val: Sequence[Path], test: Sequence[Path], out: Path, seed: int) -> dict[str, Any]:
    """Ensemble anyone's prediction files into `out`, and return what metrics.json then holds."""
    members = name_members(val, test)
    outputs = {(out / f"{split}.csv").resolve() for split in SCORED}
    if (out / "config.yaml").exists() or outputs & {path.resolve() for path in [label_file, *val, *test]}:
        raise ChexdsError(f"{out} holds a run or input files, which the results would replace. Choose another --out.")
    if any(path.exists() for path in outputs) and not (out / "weights.json").exists():
        raise ChexdsError(f"{out} holds a val.csv or test.csv that is no ensemble's. Choose another --out.")
    panels = read_panels(read_labels(label_file), dict(zip(SCORED, zip(*members.values(), strict=True), strict=True)))
    patients = [patient for panel in panels.values() for patient in panel.labels.patients]
    parts = [split for split, panel in panels.items() for _ in panel.labels.patients]
    check_patients(patients, parts, "The split of --val and --test")
    return _ensemble(list(members), panels, seed, {"split": "given by the files"}, out, out / "metrics.json")


def _ensemble(
    names: list[str], panels: Mapping[str, Panel], seed: int, about: dict[str, Any], out: Path, metrics: Path
) -> dict[str, Any]:
    fit = fit_weights(panels["val"].scores, panels["val"].labels.targets, seed)
    weights = dict(zip(names, fit.weights.tolist(), strict=True))
    methods = {"mean": np.full(len(names), 1 / len(names)), "weighted": fit.weights}
    combined = {
        method: {split: weighted_mean(mix, panel.scores) for split, panel in panels.items()}
        for method, mix in methods.items()
    }
    labels = {split: panel.labels for split, panel in panels.items()}
    classes = labels["val"].classes
    search = {"generations": fit.generations, "converged": fit.converged, "seed": seed}
    results = {
        "format_version": FORMAT_VERSION,
        **about,
        "classes": classes,
        "images": {split: len(own.images) for split, own in labels.items()},
        "positives": {
            split: dict(zip(classes, own.targets.sum(0).tolist(), strict=True)) for split, own in labels.items()
        },
        "method": "weighted",
        "weights": weights,
        "search": search,
        "members": {
            name: _scored(labels, {split: panel.scores[number] for split, panel in panels.items()})
            for number, name in enumerate(names)
        },
        "ensembles": {method: _scored(labels, scores) for method, scores in combined.items()},
    }

    out.mkdir(parents=True, exist_ok=True)
    metrics.unlink(missing_ok=True)  # It comes back last, so it never describes half of another ensemble.
    write_json(out / "weights.json", {"format_version": FORMAT_VERSION, "weights": weights, **search})
    for split, scores in combined["weighted"].items():
        write_predictions(out / f"{split}.csv", Predictions(labels[split].images, classes, scores))
    write_json(metrics, results)
    return results


def _scored(labels: Mapping[str, Labels], scores: Mapping[str, np.ndarray]) -> dict[str, Any]:
    return {split: summarise(own.classes, own.targets, scores[split]) for split, own in labels.items()}
