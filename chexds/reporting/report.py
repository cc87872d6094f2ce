"""The tables and figures of both papers, for a run."""

from collections.abc import Callable, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from chexds.data.formats.nih import NIH_CLASSES
from chexds.data.labels import OUT, is_finding
from chexds.errors import ChexdsError
from chexds.evaluation.metrics import common_findings, mean_auroc, scorable, within_sources
from chexds.ownership import RESULT
from chexds.redaction import without_paths
from chexds.reporting.audit import count_images, count_splits
from chexds.reporting.figures import distribution_figure, roc_figure, save_figure
from chexds.reporting.page import write_page
from chexds.reporting.published import IMAGENET_PARAMETERS, MEAN, MEAN_OF_ALL, published_rows
from chexds.reporting.results_table import row_note
from chexds.reporting.summary import write_summary
from chexds.reporting.table_files import class_title, write_table
from chexds.runs.results import METHOD_TITLES, RunResults, current_metrics
from chexds.runs.run_data import RunData, read_config
from chexds.runs.run_folder import RunFolder, repeats_lock, runs_in
from chexds.runs.together import results_in

WHOSE = ["model", "source", "split", "findings", "note"]
AS_PUBLISHED = "as published, over 14 findings"
SCORES = [MEAN, MEAN_OF_ALL, AS_PUBLISHED]
HELD_OUT = "cross-validated val mean"
# Each table's kind of row, and its columns.
TABLES = {
    "networks": ("network", [*WHOSE, "backbone", "loss", "parameters (M)", IMAGENET_PARAMETERS, *SCORES]),
    "classical": ("classical", [*WHOSE, "method", "features", *SCORES]),
    "ensembles": ("ensemble", [*WHOSE, "loss", HELD_OUT, *SCORES]),
}


def report_repeats(path: Path, beside: Sequence[Path], show: Callable[[str], None]) -> None:
    """Write the report of a run, or of each of its repeats."""
    for run in runs_in(path):
        results = RunResults(run)
        with run.lock():
            write_report(results, [repeat for folder in beside for repeat in runs_in(folder)])
        show(f"Wrote {run.path / 'report.html'}, {run.tables} and {run.figures}.")
    if run.path != path:
        show(write_summary(path))
        if RunFolder(path).read_metrics():  # An earlier release fitted no ensemble of the repeats.
            with repeats_lock(path):
                write_page(results_in(path))
            show(f"Wrote {RunFolder(path).report}, of all repeats together.")


def write_report(results: RunResults, beside: Sequence[RunFolder] = ()) -> None:
    """Write the run's report, tables and figures. The tables also show the runs `beside`, and published figures."""
    run, metrics, data = results.run, results.metrics, results.data
    RESULT.claim(run.report_files())
    rows = _rows(run, metrics, "this run")
    for neighbour in beside:
        rows += _rows(neighbour, current_metrics(neighbour), f"run {neighbour.name}")
    if not (findings := common_findings(rows)) and beside:
        raise ChexdsError(f"{run.path} and the runs --beside it score no finding in common.")
    rows = [_averaged(row, findings) for row in [*rows, *published_rows(read_config(run).paper)]]

    run.tables.mkdir(exist_ok=True)
    titles = {name: class_title(name, [*WHOSE, *SCORES]) for name in data.labels.classes}
    by_class = [
        row | {title: row["auroc"].get(name) for name, title in titles.items()}
        for row in rows
        if row["auroc"].keys() & titles
    ]
    write_table(run.tables / "auroc", by_class, [*WHOSE, *SCORES, *titles.values()])
    for name, (kind, columns) in TABLES.items():
        if of_kind := [row for row in rows if row["kind"] == kind]:
            write_table(run.tables / name, of_kind, columns)
    counts = count_splits(data.labels, data.splits)
    _write_counts(run, data, counts)
    _write_figures(results, counts)
    write_page(results)


def _averaged(row: dict[str, Any], findings: list[str]) -> dict[str, Any]:
    """With means over these findings alone, which all runs in the tables have."""
    own = set(common_findings([row])) or set(filter(is_finding, NIH_CLASSES))  # A paper may give only the mean.
    if own == set(findings):
        return {**row, "findings": len(findings)}
    published = {AS_PUBLISHED: row[MEAN]} if row["source"].startswith("published") else {}
    if not (findings and row["auroc"].keys() >= set(findings)):
        return {**row, **published, MEAN: None, MEAN_OF_ALL: None}
    rest = [name for name, value in row["auroc"].items() if value is not None and not is_finding(name)]
    means = {MEAN: mean_auroc(row, findings), MEAN_OF_ALL: mean_auroc(row, findings + rest) if rest else None}
    return {**row, **published, **means, "findings": len(findings)}


def _rows(run: RunFolder, metrics: dict[str, Any], source: str) -> list[dict[str, Any]]:
    def row(kind: str, model: str, scores: dict[str, Any]) -> dict[str, Any]:
        test = scores["test"]
        means = {MEAN: test["mean_auroc"], MEAN_OF_ALL: test.get("mean_auroc_with_no_finding")}
        whose = {"kind": kind, "model": model, "source": source, "split": metrics["split"]}
        return {"auroc": test["auroc"], **whose, **means, **row_note(metrics, model)}

    rows, losses = [], set()
    for name, scores in metrics["members"].items():
        record = run.member(name).record()
        settings, setup = without_paths(record["settings"]), record["setup"]
        if "source" in settings:
            method = f"{settings['model']} on {settings['source']}"
            rows.append({**row("classical", name, scores), "method": method, "features": setup["feature_count"]})
        else:
            counts = {"parameters (M)": setup["parameters"], IMAGENET_PARAMETERS: setup["imagenet_parameters"]}
            sizes = {column: count / 1e6 for column, count in counts.items() if count}
            rows.append(
                {**row("network", name, scores), "backbone": settings["backbone"], "loss": settings["loss"], **sizes}
            )
            losses |= {settings["loss"]} if name in metrics["weights"] else set()
    for method, scores in metrics["ensembles"].items():
        held_out = scores["val"]["mean_auroc"] if metrics["cross_validated"] else None
        rows.append(
            {**row("ensemble", METHOD_TITLES[method], scores), "loss": ", ".join(sorted(losses)), HELD_OUT: held_out}
        )
    return rows


def _write_counts(run: RunFolder, data: RunData, splits: dict[str, Any]) -> None:
    groups = {"all": count_images(data.labels, np.flatnonzero(data.splits != OUT))}
    groups |= splits
    rows = [{"count": kind, **{name: group[kind] for name, group in groups.items()}} for kind in ("images", "patients")]
    for finding, share in groups["all"]["prevalence"].items():
        counts = {name: group["positives"][finding] for name, group in groups.items()}
        rows.append({"count": finding, **counts, "of all images (%)": 100 * share})
    write_table(run.tables / "data", rows, ["count", *groups, "of all images (%)"])


def _write_figures(results: RunResults, splits: dict[str, Any]) -> None:
    run, metrics, data = results.run, results.metrics, results.data
    run.figures.mkdir(exist_ok=True)
    labels = data.labels
    counts = {split: np.array(list(count["positives"].values())) for split, count in splits.items()}
    title = f"Classes in {len(labels.images):,} images, split {data.split}"
    save_figure(distribution_figure(title, labels.classes, counts), run.figures / "class_distribution")

    curves = {f"roc_member_{name}": (name, results.member_scores(name)) for name in metrics["weights"]}
    curves["roc_ensemble"] = (f"Ensemble ({METHOD_TITLES[metrics['method']]})", results.scores())
    targets, sources = results.labels("test").targets, results.labels("test").sources()
    # A pooled run has a curve for each class in each source that has it.
    names = [f"{name}, {source}" for source in results.labels("test").by_source() for name in labels.classes]
    targets = np.hstack(each := within_sources(targets, sources))
    drawn = scorable(targets) if names else np.ones(len(labels.classes), bool)
    names = list(compress(names or labels.classes, drawn))
    for stem, (name, scores) in curves.items():
        title = f"{name}: {len(targets):,} test images, split {data.split}"
        title += "\nPossibly contaminated by pretraining" * bool(row_note(metrics, name))
        save_figure(
            roc_figure(title, names, targets[:, drawn], np.tile(scores, len(each))[:, drawn]), run.figures / stem
        )
