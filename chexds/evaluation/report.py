"""The tables and figures of both papers, for a run."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from chexds.data.labels import is_finding
from chexds.data.splits import OUT, SPLITS
from chexds.evaluation.audit import count_images, count_splits
from chexds.evaluation.formats import SUFFIXES, write_table
from chexds.evaluation.page import write_page
from chexds.evaluation.plots import distribution_figure, roc_figure, save_figure
from chexds.evaluation.published import IMAGENET_PARAMETERS, MEAN, MEAN_OF_ALL, published_rows
from chexds.evaluation.scored import Scored, finished_results
from chexds.evaluation.table import METHOD_TITLES
from chexds.experiment.run_folder import RunData, RunFolder

WHOSE = ["model", "source", "split", "findings"]
SCORES = [MEAN, MEAN_OF_ALL]
HELD_OUT = "cross-validated val mean"
# Each table's kind of row, and its columns.
TABLES = {
    "networks": ("network", [*WHOSE, "backbone", "loss", "parameters (M)", IMAGENET_PARAMETERS, *SCORES]),
    "classical": ("classical", [*WHOSE, "method", "features", *SCORES]),
    "ensembles": ("ensemble", [*WHOSE, "loss", HELD_OUT, *SCORES]),
}


def write_report(scored: Scored, beside: Sequence[RunFolder] = ()) -> None:
    """Write the run's report, tables and figures. The tables also show the runs `beside`, and published figures."""
    run, results, data = scored.run, scored.results, scored.data
    rows = _rows(run, results, "this run")
    for other in beside:
        rows += _rows(other, finished_results(other), f"run {other.name}")
    rows += published_rows(run.config().paper)

    run.tables.mkdir(exist_ok=True)
    classes = data.labels.classes
    write_table(run.tables / "auroc", [row for row in rows if row.keys() & classes], [*WHOSE, *SCORES, *classes])
    for name, (kind, columns) in TABLES.items():
        own = [row for row in rows if row["kind"] == kind]
        if own:
            write_table(run.tables / name, own, columns)
        for suffix in () if own else SUFFIXES:
            (run.tables / name).with_suffix(suffix).unlink(missing_ok=True)
    _write_counts(run, data)
    _write_figures(scored)
    write_page(scored)


def _rows(run: RunFolder, results: dict[str, Any], source: str) -> list[dict[str, Any]]:
    def row(kind: str, model: str, scores: dict[str, Any]) -> dict[str, Any]:
        test = scores["test"]
        findings = sum(value is not None and is_finding(name) for name, value in test["auroc"].items())
        means = {MEAN: test["mean_auroc"], MEAN_OF_ALL: test.get("mean_auroc_with_no_finding")}
        whose = {"kind": kind, "model": model, "source": source, "split": results["split"], "findings": findings}
        return {**test["auroc"], **whose, **means}

    rows, losses = [], set()
    for name, scores in results["members"].items():
        record = run.member(name).record()
        settings, setup = record["settings"], record["setup"]
        if "source" in settings:
            method = f"{settings['model']} on {settings['source']}"
            rows.append({**row("classical", name, scores), "method": method, "features": setup["feature_count"]})
        else:
            sizes = {
                "parameters (M)": setup["parameters"] / 1e6,
                IMAGENET_PARAMETERS: setup["imagenet_parameters"] / 1e6,
            }
            rows.append(
                {**row("network", name, scores), "backbone": settings["backbone"], "loss": settings["loss"], **sizes}
            )
            losses |= {settings["loss"]} if name in results["weights"] else set()
    for method, scores in results["ensembles"].items():
        held_out = scores["val"]["mean_auroc"] if results["cross_validated"] else None
        rows.append(
            {**row("ensemble", METHOD_TITLES[method], scores), "loss": ", ".join(sorted(losses)), HELD_OUT: held_out}
        )
    return rows


def _write_counts(run: RunFolder, data: RunData) -> None:
    groups = {"all": count_images(data.labels, np.flatnonzero(data.parts != OUT))}
    groups |= count_splits(data.labels, data.parts)
    rows = [{"count": kind, **{name: own[kind] for name, own in groups.items()}} for kind in ("images", "patients")]
    for finding, share in groups["all"]["prevalence"].items():
        counts = {name: own["positives"][finding] for name, own in groups.items()}
        rows.append({"count": finding, **counts, "of all images (%)": 100 * share})
    write_table(run.tables / "data", rows, ["count", *groups, "of all images (%)"])


def _write_figures(scored: Scored) -> None:
    run, results, data = scored.run, scored.results, scored.data
    run.figures.mkdir(exist_ok=True)
    labels = data.labels
    counts = {split: (labels.targets[data.rows(split)] == 1).sum(axis=0) for split in SPLITS}
    title = f"Classes in {len(labels.images):,} images, split {data.split}"
    save_figure(distribution_figure(title, labels.classes, counts), run.figures / "class_distribution")

    curves = {f"roc_member_{name}": (name, scored.member_scores(name)) for name in results["weights"]}
    curves["roc_ensemble"] = (f"Ensemble ({METHOD_TITLES[results['method']]})", scored.scores())
    for stale in run.figures.glob("roc_member_*"):
        if stale.stem not in curves and stale.suffix in {".png", ".pdf"}:
            stale.unlink()
    targets = scored.labels("test").targets
    for stem, (name, scores) in curves.items():
        title = f"{name}: {len(targets):,} test images, split {data.split}"
        save_figure(roc_figure(title, labels.classes, targets, scores), run.figures / stem)
