"""The shortcut audit: how much of a finding's AUROC could come from something other than the finding."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from chexds.data.labels import SOURCE, Labels, is_finding
from chexds.errors import ChexdsError
from chexds.evaluation.bootstrap import PatientBootstrap, filled
from chexds.evaluation.metrics import auroc, auroc_of_groups
from chexds.evaluation.subgroups import subgroups
from chexds.wording import listed

COLUMNS = ("view", "sex", "age", "site", "source")
TOGETHER, PERIPHERY = "all", "periphery"
LOST_IN_STRATA, KEPT_WHEN_MASKED = 0.2, 0.5
"""Shares of the AUROC's lead over chance, from which a finding is named."""
LEAST_AUROC = 0.6
"""Below it there is no score to owe."""
LEAST_FROM_METADATA = 0.55
"""A column that predicts less for new patients is linked to the finding only by chance."""
FOLDS = 5


def audit_shortcuts(
    labels: Labels,
    scores: np.ndarray,
    assessed: Mapping[str, Any],
    masked: np.ndarray | None = None,
    training: Labels | None = None,
) -> dict[str, Any]:
    """`masked` is the scores with the images' centres hidden, and `assessed` what `assess` gave for the `scores`.

    The metadata predict by the `training` labels, or without those by other patients among `labels`.
    """
    strata, known_strata = _strata(labels, training)
    sources = labels.sources()
    base = np.zeros(len(scores), int) if sources is None else pd.factorize(sources)[0]
    within = {
        column: [
            _within(truth, score, groups * (base.max() + 1) + base)
            for truth, score in zip(labels.targets.T, scores.T, strict=True)
        ]
        for column, groups in strata.items()
    }
    sets = {column: [column] for column in strata} | ({TOGETHER: list(strata)} if len(strata) > 1 else {})
    alone = {
        name: auroc(
            labels.targets,
            _from_metadata(labels, training, *([each[c] for c in columns] for each in (strata, known_strata))),
        )
        for name, columns in sets.items()
    }
    hidden = None if masked is None else auroc(labels.targets, masked, sources)

    causes: dict[str, list[str]] = {}
    bootstrap = None
    for number, name in enumerate(labels.classes):
        truth, score = labels.targets[:, number], scores[:, number]
        if not is_finding(name) or name in assessed["few_cases"] or (assessed["auroc"][name] or 0) < LEAST_AUROC:
            continue
        lead = (_within(truth, score, base) or 0.5) - 0.5
        suspects = [
            column for column in strata if lead + 0.5 - (within[column][number] or 0.5) >= LOST_IN_STRATA * lead > 0
        ]
        suspects = [column for column in suspects if (alone[column][number] or 0) >= LEAST_FROM_METADATA]
        suspects += [PERIPHERY] * bool(
            hidden and (hidden[number] or 0) - 0.5 >= KEPT_WHEN_MASKED * (assessed["auroc"][name] - 0.5)
        )
        for suspect in suspects:  # Few get this far, so the resamples are seldom needed.
            bootstrap = bootstrap or PatientBootstrap(labels.patients, assessed["resamples"])
            if suspect == PERIPHERY:
                assert masked is not None
                effect = _resampled(bootstrap, truth, masked[:, number], base) - 0.5
            else:
                nested = strata[suspect] * (base.max() + 1) + base
                effect = _resampled(bootstrap, truth, score, base) - _resampled(bootstrap, truth, score, nested)
            if np.quantile(filled(effect)[1:], 0.025) > 0:
                causes.setdefault(name, []).append(suspect)

    def by_class(values: list[float | None]) -> dict[str, float | None]:
        return dict(zip(labels.classes, values, strict=True))

    found = {
        "metadata_auroc": {column: by_class(values) for column, values in alone.items()},
        "within_auroc": {column: by_class(values) for column, values in within.items()},
        "masked_auroc": hidden and by_class(hidden),
        "flagged": causes,
    }
    return found | {"verdict": _verdict(found)}


def _strata(labels: Labels, training: Labels | None) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Each image's group by column, numbered alike in both sets. A column with one value tells nothing."""
    both = [labels, *filter(None, [training])]
    strata: tuple[dict[str, np.ndarray], dict[str, np.ndarray]] = {}, {}
    for column in COLUMNS:
        name = SOURCE if column == "source" and SOURCE in labels.metadata else column
        if name in labels.metadata:
            cells = [cell for own in both for cell in own.metadata[name]]
            with suppress(ChexdsError):  # It has too many values.
                groups = np.empty(len(cells), int)
                for number, rows in enumerate(
                    subgroups(Labels([], [], [], np.empty((0, 0)), {column: cells}), column).values()
                ):
                    groups[rows] = number
                if len(set(groups[: len(labels.images)].tolist())) > 1:
                    strata[0][column], strata[1][column] = np.split(groups, [len(labels.images)])
    return strata


def _from_metadata(
    labels: Labels, training: Labels | None, groups: list[np.ndarray], known: list[np.ndarray]
) -> np.ndarray:
    """Scores (images, classes), from a ridge regression on the groups that saw none of these patients' labels."""
    sizes = [max(own.max(), other.max(initial=0)) + 1 for own, other in zip(groups, known, strict=True)]

    def design(columns: list[np.ndarray]) -> np.ndarray:
        return np.hstack([np.eye(size, dtype=np.float32)[column] for size, column in zip(sizes, columns, strict=True)])

    def fitted(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Centred, so that a fold's own prevalence does not enter its scores. An ignored label is the prevalence."""
        counted = targets >= 0
        centred = (targets - (targets == 1).sum(axis=0) / counted.sum(axis=0).clip(1)) * counted
        return np.linalg.solve(inputs.T @ inputs + np.eye(inputs.shape[1]), inputs.T @ centred.astype(np.float32))

    # Equal groups must tie exactly, which a product of many rows need not give.
    inputs = design(groups)
    if training:
        return (inputs @ fitted(design(known), training.targets)).round(9)
    folds, scores = (
        pd.factorize(np.array(labels.patients, object), sort=True)[0] % FOLDS,
        np.empty(labels.targets.shape),
    )
    for fold in range(FOLDS):
        scores[folds == fold] = inputs[folds == fold] @ fitted(inputs[folds != fold], labels.targets[folds != fold])
    return scores.round(9)


def _within(truth: np.ndarray, score: np.ndarray, groups: np.ndarray) -> float | None:
    """The covariate-adjusted AUROC: each case against the controls of its own group, or 0.5 where that has none."""
    cases, controls, wins = truth == 1, truth == 0, 0.0
    for group in np.unique(groups[cases]):
        own, rivals = score[cases & (groups == group)], score[controls & (groups == group)]
        wins += len(own) * (auroc_of_groups(own, rivals) if len(rivals) else 0.5)
    return wins / int(cases.sum()) if cases.any() and controls.any() else None


@np.errstate(invalid="ignore")
def _resampled(bootstrap: PatientBootstrap, truth: np.ndarray, score: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """`_within`, as (1 + resamples,)."""
    rows = np.flatnonzero(truth == 1)
    present, group_of = np.unique(groups[rows], return_inverse=True)
    areas = [bootstrap.ranking(np.where(groups == group, truth, -1), score, False)["auroc"] for group in present]
    cases = bootstrap.sums(rows, group_of, len(present))
    return (cases * np.nan_to_num(areas, nan=0.5)).sum(axis=0) / cases.sum(axis=0)


def _verdict(found: Mapping[str, Any]) -> str:
    """One sentence on the findings, and one on what could not be checked."""
    titles = {
        "view": "the view",
        "site": "the site",
        "source": "the data set",
        PERIPHERY: "what lies outside the lungs, such as markers",
    }
    checked = [*found["within_auroc"], *[PERIPHERY] * bool(found["masked_auroc"])]
    causes_of: dict[tuple[str, ...], list[str]] = {}
    for cause in checked:
        if names := tuple(name for name, own in found["flagged"].items() if cause in own):
            causes_of.setdefault(names, []).append(f"to {titles.get(cause, cause)}")
    sentences = []
    if causes_of:
        parts = [
            f"{listed(names)} {'owe much of their scores' if names[1:] else 'owes much of its score'} {listed(causes)}"
            for names, causes in causes_of.items()
        ]
        sentences.append("; ".join(parts) + ".")
    elif checked:
        causes = listed([titles.get(cause, cause).partition(",")[0] for cause in checked], word="or")
        sentences.append(f"No finding was shown to owe much of its score to {causes}.")
    if not found["within_auroc"]:
        sentences.append("View, sex, age and site were not checked, since the labels do not tell them apart.")
    if not found["masked_auroc"]:
        sentences.append("Markers and borders were not checked, since no scores with the centre hidden are stored.")
    return " ".join(sentences)
