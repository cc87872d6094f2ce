"""Fitting an ensemble on validation predictions, then scoring it on test predictions."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from chexds.config import Ensemble, Member
from chexds.config_files import find_member
from chexds.data.alignment import AlignedPredictions, align_predictions, align_with_label_file, name_members
from chexds.data.formats import read_label_file
from chexds.data.labels import MASKED, Labels
from chexds.data.options import LabelOptions
from chexds.data.predictions import Predictions, predictions_text
from chexds.data.splits import check_patients
from chexds.ensembling.methods import METHODS, Stack, fit, held_out
from chexds.ensembling.weights import Weights
from chexds.errors import ChexdsError, refuse
from chexds.evaluation.assessment import mean_auroc_interval
from chexds.evaluation.calibration import fit_calibration
from chexds.evaluation.metrics import scorable, summarise
from chexds.ownership import RESULT, Owner
from chexds.reporting.results_table import results_table
from chexds.reporting.summary import write_summary
from chexds.reporting.tracking import Tracker
from chexds.runs.opening import FOLD
from chexds.runs.results import CALIBRATION, RunResults, calibration_text, contamination
from chexds.runs.run_data import read_config, read_data
from chexds.runs.run_folder import ENSEMBLE_FILES, FORMAT_VERSION, RunFolder, repeats_lock, runs_in
from chexds.runs.together import attempts_of, averaged, results_in
from chexds.storage import json_text, write_together

SCORED = ("val", "test")


class FittedEnsemble(NamedTuple):
    fitted: Weights | Stack
    scores: dict[str, np.ndarray]
    """Its predictions for each split."""


def ensemble_repeats(
    path: Path, names: Sequence[str] | None, changes: Mapping[str, Any], show: Callable[[str], None]
) -> None:
    """Ensemble a run, or each of its repeats, with these `changes` to its settings."""
    runs = runs_in(path)
    with Tracker(runs[0].config_values()["track"]) as tracker:
        for run in runs:
            metrics = ensemble_run(run, names, replace(read_config(run).ensemble, **changes))
            tracker.update(run, done=True)
        show(results_table(metrics) if runs[0].path == path else ensemble_together(path))


def ensemble_together(path: Path) -> str:
    """Fit one ensemble of all repeats on their out-of-fold predictions, as they were fitted. Return the tables."""
    from chexds.reporting.page import write_page  # Ensembles of files need no Matplotlib.

    summary, repeats = write_summary(path), list(map(RunResults, runs_in(path)))
    first, home = repeats[0].metrics, RunFolder(path)
    settings = Ensemble(**first["settings"]) if "settings" in first else read_config(repeats[0].run).ensemble
    sets = {split: averaged(repeats, split) for split in SCORED}
    metrics, ensemble = _fit_methods(list(first["members"]), set(first["weights"]), sets, settings, seed=0)
    _add_masked(ensemble, [results.run for results in repeats], list(metrics["weights"]), sets["test"].labels)
    metrics |= {"split": first["split"].partition(FOLD)[0], "repeats": attempts_of(repeats)}
    metrics |= {key: first[key] for key in ("possibly_contaminated", "sensitivity", "settings") if key in first}
    files = _run_files(metrics, ensemble, sets, home, settings) | {home.metrics: json_text(metrics).encode()}
    with repeats_lock(path):
        write_together(files, stale=[*home.ensemble_files(), home.report, home.evaluation])
        write_page(results_in(path))
    title = (
        f"All {len(repeats)} repeats predict together. Their weights and calibration come from out-of-fold predictions."
    )
    return f"{summary}\n\n{title}\n{results_table(metrics)}"


def ensemble_run(
    run: RunFolder, names: Sequence[str] | None = None, settings: Ensemble | None = None
) -> dict[str, Any]:
    """Ensemble these members of a run, or those that its config names. Return what metrics.json then holds.

    Every finished member is reported, whether or not it is in the ensemble.
    """
    from chexds.reporting.report import write_report  # Ensembles of files need no Matplotlib.

    run.refuse_trial()
    config, data, started = read_config(run), read_data(run), time.time()
    settings = settings or config.ensemble
    usual = [name for name, member in config.members.items() if settings.classical or isinstance(member, Member)]
    chosen = {find_member(config, name) for name in names or usual}
    folders = [folder for folder in map(run.member, config.members) if folder.finished()]
    unfinished = sorted(chosen - {folder.name for folder in folders})
    refuse("These members have not finished. Train them, or name the others with --members", unfinished)
    foreign = [folder.name for folder in folders if folder.record()["data"] != data.fingerprint]
    refuse(f"These members were trained on other data than {run.path} has", foreign)
    sets = align_predictions(
        data.labels, {split: [folder.predictions(split) for folder in folders] for split in SCORED}
    )
    for split, aligned in sets.items():
        odd = set(aligned.labels.images) ^ {data.labels.images[row] for row in data.rows(split)}
        refuse(f"{folders[0].predictions(split)} and the run's {split} set differ in these images", sorted(odd))
    attempts = {folder.name: folder.record()["id"] for folder in folders}
    metrics, ensemble = _fit_methods(list(attempts), chosen, sets, settings, config.seed)
    _add_masked(ensemble, [run], list(metrics["weights"]), sets["test"].labels)
    metrics |= {"split": data.split, "attempts": attempts}
    metrics |= contamination(run, attempts, [image for split in SCORED for image in sets[split].labels.images])
    if settings.sensitivity:
        metrics["sensitivity"] = settings.sensitivity
    metrics["settings"] = asdict(settings)
    files = _run_files(metrics, ensemble, sets, run, settings)
    with run.lock():
        RESULT.claim([*run.ensemble_files(), *run.report_files()])
        earlier = run.read_metrics()
        same = earlier.keys() > metrics.keys() and all(earlier[key] == value for key, value in metrics.items())
        metrics["times"] = earlier["times"] if same and "times" in earlier else [started, time.time()]
        files[run.metrics] = json_text(metrics).encode()
        write_together(files, stale=[*run.ensemble_files(), *([] if same else run.report_files())])
        write_report(RunResults(run, metrics, data))
    return metrics


def ensemble_files(
    label_file: Path,
    options: LabelOptions,
    val: Sequence[Path],
    test: Sequence[Path],
    out: Path,
    settings: Ensemble,
) -> str:
    """Ensemble anyone's prediction files into `out`, and return the table of results."""
    members = name_members(val, test)
    owner, outputs = Owner("ensemble"), [out / name for name in (*ENSEMBLE_FILES[:-2], "metrics.json")]
    if {path.resolve() for path in outputs} & {path.resolve() for path in [label_file, *val, *test]}:
        raise ChexdsError(f"{out} holds input files, which the results would replace. Choose another --out.")
    if (out / "config.yaml").exists() and (out / "members").is_dir():
        raise ChexdsError(f"{out} holds a run. Choose another --out.")
    owner.claim(outputs)
    sets = align_with_label_file(
        read_label_file(label_file, options),
        dict(zip(SCORED, zip(*members.values(), strict=True), strict=True)),
    )
    patients = [patient for aligned in sets.values() for patient in aligned.labels.patients]
    splits = [split for split, aligned in sets.items() for _ in aligned.labels.patients]
    check_patients(patients, splits, "The split of --val and --test")
    metrics, ensemble = _fit_methods(list(members), set(members), sets, settings, seed=0)
    metrics["split"] = "given by the files"
    files = _files(metrics, ensemble, sets, out) | {out / "metrics.json": json_text(metrics).encode()}
    write_together(files, outputs, owner)
    return results_table(metrics)


def _fit_methods(
    names: list[str], chosen: set[str], sets: Mapping[str, AlignedPredictions], settings: Ensemble, seed: int
) -> tuple[dict[str, Any], FittedEnsemble]:
    """The results of all members and methods, and the ensemble to write. Nothing fitted or chosen sees `test`."""
    used = [number for number, name in enumerate(names) if name in chosen]
    labels = {split: aligned.labels for split, aligned in sets.items()}
    val, classes = AlignedPredictions(labels["val"], sets["val"].scores[used]), labels["val"].classes
    if len(used) > 1 and not scorable(val.labels.targets, val.labels.sources()).any():
        raise ChexdsError("No class has both label values among the validation images, so no weights can be fitted.")
    compare = settings.compare or settings.method in {"stacking", "best"}
    by_method, ensembles = {}, {}
    for method in METHODS if compare else ["mean", "weighted"]:
        fitted = fit(method, val.scores, val.labels, seed, settings)
        scores = {
            "val": held_out(method, val, seed, settings) if compare else fitted.predict(val.scores),
            "test": fitted.predict(sets["test"].scores[used]),
        }
        ensembles[method] = _scored(labels, scores)
        # Trees learn their rows by heart, so their val.csv holds the held-out predictions.
        by_method[method] = FittedEnsemble(
            fitted, scores if method == "stacking" else {**scores, "val": fitted.predict(val.scores)}
        )
    method = settings.method
    if method == "best":
        method = max(["weighted", "mean", "stacking"], key=lambda name: ensembles[name]["val"]["mean_auroc"] or 0)
    mix = by_method["weighted" if method == "stacking" else method].fitted
    assert isinstance(mix, Weights)
    metrics: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "classes": classes,
        "images": {split: len(subset.images) for split, subset in labels.items()},
        "positives": {
            split: dict(zip(classes, subset.positives().tolist(), strict=True)) for split, subset in labels.items()
        },
        "method": method,
        "cross_validated": compare,
        "weights": {names[number]: weight for number, weight in zip(used, mix.weights.tolist(), strict=True)},
        "search": {"generations": mix.generations, "converged": mix.converged, "step": mix.step, "seed": seed},
        "members": {
            name: _scored(labels, {split: aligned.scores[number] for split, aligned in sets.items()})
            for number, name in enumerate(names)
        },
        "ensembles": ensembles,
    }
    for source, rows in labels["test"].by_source().items():
        positives = dict(zip(classes, labels["test"].take(rows.tolist()).positives().tolist(), strict=True))
        metrics.setdefault("test_sources", {})[source] = {"images": len(rows), "positives": positives}
    bounds, few_cases = mean_auroc_interval(labels["test"], by_method[method].scores["test"])
    metrics |= {"test_mean_auroc_ci": bounds, "few_cases": few_cases}
    if mix.by_class is not None and method == "weighted":
        metrics["class_weights"] = {
            name: dict(zip(classes, weights, strict=True))
            for name, weights in zip(metrics["weights"], mix.by_class.tolist(), strict=True)
        }
    return metrics, by_method[method]


def _add_masked(ensemble: FittedEnsemble, runs: Sequence[RunFolder], names: Sequence[str], test: Labels) -> None:
    """Its predictions with the images' centres hidden, if every member has stored its own."""
    files = [run.member(name).predictions(MASKED) for run in runs for name in names]
    if all(map(Path.exists, files)):
        aligned = align_predictions(test, {MASKED: files})[MASKED]
        if aligned.labels.images != test.images:
            raise ChexdsError(f"{files[0]} does not hold the run's test set. Restore it.")
        members = aligned.scores.reshape(len(runs), len(names), *test.targets.shape).mean(axis=0)
        ensemble.scores[MASKED] = ensemble.fitted.predict(members)


def _run_files(
    metrics: dict[str, Any],
    ensemble: FittedEnsemble,
    sets: Mapping[str, AlignedPredictions],
    run: RunFolder,
    settings: Ensemble,
) -> dict[Path, bytes]:
    calibration = fit_calibration(ensemble.scores["val"], sets["val"].labels.targets, settings.sensitivity)
    files = _files(metrics, ensemble, sets, run.ensemble)
    return files | {run.ensemble / CALIBRATION: calibration_text(metrics["classes"], calibration).encode()}


def _files(
    metrics: dict[str, Any], ensemble: FittedEnsemble, sets: Mapping[str, AlignedPredictions], out: Path
) -> dict[Path, bytes]:
    keys = ["format_version", "method", "weights", "class_weights", "search"]
    files = {out / "weights.json": json_text({key: metrics[key] for key in keys if key in metrics}).encode()}
    if isinstance(ensemble.fitted, Stack):
        files[out / "stacking.ubj"] = ensemble.fitted.trees.arrays["booster"].tobytes()
    for split, scores in ensemble.scores.items():
        predictions = Predictions(sets["test" if split == MASKED else split].labels.images, metrics["classes"], scores)
        files[out / f"{split}.csv"] = predictions_text(predictions).encode()
    return files


def _scored(labels: Mapping[str, Labels], scores: Mapping[str, np.ndarray]) -> dict[str, Any]:
    return {
        split: summarise(subset.classes, subset.targets, scores[split], subset.sources())
        for split, subset in labels.items()
    }
