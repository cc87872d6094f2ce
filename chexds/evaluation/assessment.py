"""Every score of one set of predictions, with its interval, overall and by subgroup."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from chexds.data.cores import core_count, in_order
from chexds.data.labels import IGNORED, Labels, is_finding
from chexds.data.predictions import are_probabilities
from chexds.evaluation.bootstrap import RESAMPLES, PatientBootstrap, estimate, mean_over, over_sources
from chexds.evaluation.intervals import Bounds, class_intervals, mean_interval
from chexds.evaluation.metrics import scorable, within_sources
from chexds.evaluation.subgroups import LEAST_PATIENTS, pooled, subgroups

FEW = 10
"""With cases from fewer patients than this, a class is marked, and not compared."""


def assess(
    labels: Labels,
    scores: np.ndarray,
    thresholds: Mapping[str, float | None] | None = None,
    by: Sequence[str] = (),
    resamples: int = RESAMPLES,
    shared: bool = False,
) -> dict[str, Any]:
    """scores (images, classes). The result is what `chexds evaluate --json` prints.

    What is `shared` has no group of a few patients.
    """
    groups = {column: subgroups(labels, column) for column in by}
    if shared:
        groups = {column: merged for column in groups if len(merged := pooled(labels, groups[column])) > 1}
    score = partial(
        _assess, thresholds=thresholds, resamples=resamples, calibrated=bool(are_probabilities(scores).all())
    )
    result = score(labels, scores, _scorable(labels))
    if sources := labels.by_source():
        together = replace(labels, metadata={})
        result["pooled"] = score(together, scores, _scorable(labels))
        result["sources"] = {}
        for source, rows in sources.items():
            part = together.take(rows.tolist())
            if (known := (part.targets != IGNORED).any(axis=0)).any() and not (
                shared and len(set(part.patients)) < LEAST_PATIENTS
            ):
                part = part.with_classes(list(compress(part.classes, known)), source)
                result["sources"][source] = score(part, scores[rows][:, known], _scorable(part))
    for column, members in groups.items():
        parts = {name: labels.take(rows) for name, rows in members.items()}
        common = _common_classes(list(parts.values()))
        result.setdefault("by", {})[column] = {
            name: score(part, scores[members[name]], common if set(common) <= set(_scorable(part)) else [])
            for name, part in parts.items()
        }
    return result


def _scorable(labels: Labels) -> list[str]:
    return list(compress(labels.classes, scorable(labels.targets, labels.sources())))


def _common_classes(groups: Sequence[Labels]) -> list[str]:
    """Those that the groups' means are over. A group that would take over a quarter away has no mean."""
    each = sorted(map(_scorable, groups), key=len, reverse=True)
    common = each[0]
    for classes in each:
        both = [name for name in common if name in classes]
        if sum(map(is_finding, both)) >= 0.75 * sum(map(is_finding, each[0])):
            common = both
    return common


def _assess(
    labels: Labels,
    scores: np.ndarray,
    averaged: list[str],
    thresholds: Mapping[str, float | None] | None,
    resamples: int,
    calibrated: bool,
) -> dict[str, Any]:
    """Means are over the classes `averaged`. Scores that are no probabilities are not `calibrated`."""
    bootstrap, sources = PatientBootstrap(labels.patients, resamples), labels.sources()

    def of_class(column: int) -> tuple[dict[str, np.ndarray], dict[str, Bounds]]:
        truth, score, flagged = labels.targets[:, column], scores[:, column], None
        ranked, ranked_bounds = _ranking(bootstrap, truth, score, sources)
        found = bootstrap.calibration(truth, score) if calibrated else {}
        if thresholds:
            flagged = score >= ((threshold := thresholds[labels.classes[column]]) or 0)
            found |= bootstrap.decisions(truth if threshold is not None else np.full_like(truth, -1), flagged)
        return ranked | found, ranked_bounds | class_intervals(found, bootstrap, truth, score, flagged)

    pairs = zip(*in_order(of_class, range(len(labels.classes)), core_count()), strict=True)
    found, bounds = (dict(zip(labels.classes, values, strict=True)) for values in pairs)
    findings = list(filter(is_finding, averaged))
    result: dict[str, Any] = {
        "images": len(labels.images),
        "patients": int(bootstrap.patient_of.max()) + 1,
        "resamples": resamples,
        "findings": len(findings),
        "means_over": findings,
        "positives": dict(zip(found, labels.positives().tolist(), strict=True)),
        "labelled": dict(zip(found, (labels.targets != IGNORED).sum(axis=0).tolist(), strict=True)),
        "few_cases": few_cases(labels, bootstrap),
    }
    for metric in next(iter(found.values())):
        result[metric] = {name: estimate(values[metric]) for name, values in found.items()}
        result[f"{metric}_ci"] = {name: ends[metric] for name, ends in bounds.items()}
    means = {f"mean_{key}": (key, findings) for key in ["auroc", "average_precision", "brier"] if key in result}
    if not all(map(is_finding, found)):
        means["mean_auroc_with_no_finding"] = "auroc", averaged
    for key, (metric, names) in means.items():
        classes = [found[name][metric] for name in names]
        result[key] = estimate(mean_over(classes))
        result[f"{key}_ci"] = mean_interval(classes, [bounds[name][metric] for name in names])
    if thresholds:
        result["threshold"] = {name: thresholds[name] for name in found}
    return result


def mean_auroc_interval(labels: Labels, scores: np.ndarray) -> tuple[Bounds, list[str]]:
    """The interval, and the classes with few cases."""
    bootstrap = PatientBootstrap(labels.patients)
    findings = [column for column, name in enumerate(labels.classes) if is_finding(name)]
    sources = labels.sources()
    ranked = list(
        in_order(
            lambda n: _ranking(bootstrap, labels.targets[:, n], scores[:, n], sources, False), findings, core_count()
        )
    )
    bounds = mean_interval([found["auroc"] for found, _ in ranked], [ends["auroc"] for _, ends in ranked])
    return bounds, few_cases(labels, bootstrap)


def _ranking(
    bootstrap: PatientBootstrap,
    truth: np.ndarray,
    score: np.ndarray,
    sources: np.ndarray | None,
    precision: bool = True,
) -> tuple[dict[str, np.ndarray], dict[str, Bounds]]:
    """One class's AUROC and average precision with their intervals, as means over the `sources`."""
    truths = within_sources(truth, sources)
    each = [bootstrap.ranking(own, score, precision) for own in truths]
    bounds = [class_intervals(found, bootstrap, own, score) for found, own in zip(each, truths, strict=True)]
    if len(each) == 1:
        return each[0], bounds[0]
    values = {metric: [found[metric] for found in each] for metric in each[0]}
    means = {metric: over_sources(values[metric]) for metric in values}
    return means, {metric: mean_interval(values[metric], [ends[metric] for ends in bounds]) for metric in values}


def few_cases(labels: Labels, bootstrap: PatientBootstrap) -> list[str]:
    return [
        name
        for name, truth in zip(labels.classes, labels.targets.T, strict=True)
        if min(len(np.unique(bootstrap.patient_of[truth == value])) for value in (0, 1)) < FEW
    ]
