"""Fitting an ensemble on validation predictions, then scoring it on test predictions."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from chexds.data.label_files import read_label_file
from chexds.data.labels import Labels
from chexds.data.panel import Panel, name_members, read_panels, read_scored
from chexds.data.predictions import Predictions, write_predictions
from chexds.data.reading import Reading
from chexds.data.splits import check_patients
from chexds.errors import ChexdsError, refuse
from chexds.evaluation.assessment import mean_auroc_interval
from chexds.evaluation.calibration import fit_calibration
from chexds.evaluation.metrics import summarise
from chexds.evaluation.report import write_report
from chexds.evaluation.scored import Scored, write_calibration
from chexds.experiment.config import find_member
from chexds.experiment.run_folder import FORMAT_VERSION, RunFolder
from chexds.experiment.settings import Ensemble, Member
from chexds.fusion.evolution import Weights
from chexds.fusion.methods import METHODS, Stack, fit, held_out
from chexds.storage import replacing, write_json

SCORED = ("val", "test")


class Fusion(NamedTuple):
    fitted: Weights | Stack
    scores: dict[str, np.ndarray]
    """Its predictions for each split."""


def ensemble_run(
    run: RunFolder, names: Sequence[str] | None = None, settings: Ensemble | None = None
) -> dict[str, Any]:
    """Ensemble these members of a run, or those that its config names. Return what metrics.json then holds.

    Every finished member is reported, whether or not it is in the ensemble.
    """
    config, data = run.config(), run.data()
    settings = settings or config.ensemble
    usual = [name for name, member in config.members.items() if settings.classical or isinstance(member, Member)]
    chosen = {find_member(config, name) for name in names or usual}
    folders = [folder for folder in map(run.member, config.members) if folder.finished()]
    unfinished = sorted(chosen - {folder.name for folder in folders})
    refuse("These members have not finished. Train them, or name the others with --members", unfinished)
    foreign = [folder.name for folder in folders if folder.record()["data"] != data.fingerprint]
    refuse(f"These members were trained on other data than {run.path} has", foreign)
    panels = read_panels(data.labels, {split: [folder.predictions(split) for folder in folders] for split in SCORED})
    for split, panel in panels.items():
        odd = set(panel.labels.images) ^ {data.labels.images[row] for row in data.rows(split)}
        refuse(f"{folders[0].predictions(split)} and the run's {split} set differ in these images", sorted(odd))
    attempts = {folder.name: folder.record()["id"] for folder in folders}
    results, fusion = _fuse(list(attempts), chosen, panels, settings, config.seed)
    results |= {"split": data.split, "attempts": attempts}
    if settings.sensitivity:
        results["sensitivity"] = settings.sensitivity
    with run.lock(), _publishing(results, run.metrics):
        _write(results, fusion, panels, run.ensemble)
        calibration = fit_calibration(fusion.scores["val"], panels["val"].labels.targets, settings.sensitivity)
        write_calibration(run.ensemble, results["classes"], calibration)
        write_report(Scored(run, results, data))
    return results


def ensemble_files(
    label_file: Path, reading: Reading, val: Sequence[Path], test: Sequence[Path], out: Path, settings: Ensemble
) -> dict[str, Any]:
    """Ensemble anyone's prediction files into `out`, and return what metrics.json then holds."""
    members = name_members(val, test)
    outputs = {(out / f"{split}.csv").resolve() for split in SCORED}
    if (out / "config.yaml").exists() or outputs & {path.resolve() for path in [label_file, *val, *test]}:
        raise ChexdsError(f"{out} holds a run or input files, which the results would replace. Choose another --out.")
    if any(path.exists() for path in outputs) and not (out / "weights.json").exists():
        raise ChexdsError(f"{out} holds a val.csv or test.csv that is no ensemble's. Choose another --out.")
    panels = read_scored(
        read_label_file(label_file, reading),
        dict(zip(SCORED, zip(*members.values(), strict=True), strict=True)),
    )
    patients = [patient for panel in panels.values() for patient in panel.labels.patients]
    parts = [split for split, panel in panels.items() for _ in panel.labels.patients]
    check_patients(patients, parts, "The split of --val and --test")
    results, fusion = _fuse(list(members), set(members), panels, settings, seed=0)
    results["split"] = "given by the files"
    with _publishing(results, out / "metrics.json"):
        _write(results, fusion, panels, out)
    return results


def _fuse(
    names: list[str], chosen: set[str], panels: Mapping[str, Panel], settings: Ensemble, seed: int
) -> tuple[dict[str, Any], Fusion]:
    """The results of all members and methods, and the ensemble to write. Nothing fitted or chosen sees `test`."""
    used = [number for number, name in enumerate(names) if name in chosen]
    labels = {split: panel.labels for split, panel in panels.items()}
    val, classes = Panel(labels["val"], panels["val"].scores[used]), labels["val"].classes
    compare = settings.compare or settings.method in {"stacking", "best"}
    fusions, ensembles = {}, {}
    for method in METHODS if compare else ["mean", "weighted"]:
        fitted = fit(method, val.scores, val.labels.targets, seed, settings.per_class)
        scores = {
            "val": held_out(method, val, seed, settings.per_class) if compare else fitted.predict(val.scores),
            "test": fitted.predict(panels["test"].scores[used]),
        }
        ensembles[method] = _scored(labels, scores)
        # Trees learn their rows by heart, so their val.csv holds the held-out predictions.
        fusions[method] = Fusion(
            fitted, scores if method == "stacking" else {**scores, "val": fitted.predict(val.scores)}
        )
    method = settings.method
    if method == "best":
        method = max(["weighted", "mean", "stacking"], key=lambda name: ensembles[name]["val"]["mean_auroc"] or 0)
    mix = fusions["weighted" if method == "stacking" else method].fitted
    assert isinstance(mix, Weights)
    results: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "classes": classes,
        "images": {split: len(own.images) for split, own in labels.items()},
        "positives": {
            split: dict(zip(classes, own.positives().tolist(), strict=True)) for split, own in labels.items()
        },
        "method": method,
        "cross_validated": compare,
        "weights": {names[number]: weight for number, weight in zip(used, mix.weights.tolist(), strict=True)},
        "search": {"generations": mix.generations, "converged": mix.converged, "seed": seed},
        "members": {
            name: _scored(labels, {split: panel.scores[number] for split, panel in panels.items()})
            for number, name in enumerate(names)
        },
        "ensembles": ensembles,
        "test_mean_auroc_ci": mean_auroc_interval(labels["test"], fusions[method].scores["test"]),
    }
    if mix.by_class is not None and method == "weighted":
        results["class_weights"] = {
            name: dict(zip(classes, own, strict=True))
            for name, own in zip(results["weights"], mix.by_class.tolist(), strict=True)
        }
    return results, fusions[method]


@contextmanager
def _publishing(results: dict[str, Any], metrics: Path) -> Iterator[None]:
    """metrics.json goes first and comes back last, so it never describes half of another ensemble."""
    metrics.unlink(missing_ok=True)
    yield
    write_json(metrics, results)


def _write(results: dict[str, Any], fusion: Fusion, panels: Mapping[str, Panel], out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    keys = ["format_version", "method", "weights", "class_weights", "search"]
    write_json(out / "weights.json", {key: results[key] for key in keys if key in results})
    if isinstance(fusion.fitted, Stack):
        with replacing(out / "stacking.ubj") as draft:
            draft.write_bytes(fusion.fitted.trees.arrays["booster"].tobytes())
    else:
        (out / "stacking.ubj").unlink(missing_ok=True)
    for split, scores in fusion.scores.items():
        write_predictions(out / f"{split}.csv", Predictions(panels[split].labels.images, results["classes"], scores))


def _scored(labels: Mapping[str, Labels], scores: Mapping[str, np.ndarray]) -> dict[str, Any]:
    return {split: summarise(own.classes, own.targets, scores[split]) for split, own in labels.items()}
