"""Point accuracy: how often a heat map's hottest point lies in a box that was drawn for its finding."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from chexds.evaluation.bootstrap import PatientBootstrap, estimate, filled, interval
from chexds.evaluation.intervals import korn_graubard

BASELINES = ("centre", "usual_place", "shuffled")
GRID = 64
"""Points along each side, among which a finding's usual place is looked for."""


class Pointing(NamedTuple):
    """One finding in one image. Places are shares of the whole image's width and height."""

    finding: str
    patient: str
    boxes: np.ndarray
    """(boxes, 4): left, top, right and bottom. A point in any of them is a hit."""
    point: tuple[float, float]


def hottest_point(heat: np.ndarray, square: Sequence[float]) -> tuple[float, float]:
    """Of a map (side, side) that lies over this part of the image. Padding is no place in the image."""
    left, top, right, bottom = square
    centres = (np.arange(len(heat)) + 0.5) / len(heat)
    across, down = left + centres * (right - left), top + centres * (bottom - top)
    inside = (np.abs(down - 0.5) <= 0.5)[:, None] & (np.abs(across - 0.5) <= 0.5)
    row, column = np.unravel_index(np.where(inside, heat, -np.inf).argmax(), heat.shape)
    return float(across[column]), float(down[row])


def point_accuracy(pointings: Sequence[Pointing], resamples: int) -> dict[str, Any]:
    """By finding and over all, beside the baselines, and with the paired gain over each."""
    bootstrap = PatientBootstrap([one.patient for one in pointings], resamples)
    findings = np.array([one.finding for one in pointings], object)
    rows_of = {name: np.flatnonzero(findings == name) for name in sorted(set(findings))}
    hits = {key: np.empty(len(pointings)) for key in ("maps", *BASELINES)}
    for rows in rows_of.values():
        for key, values in _hits([pointings[row] for row in rows.tolist()], bootstrap.patient_of[rows]).items():
            hits[key][rows] = values

    @np.errstate(invalid="ignore")
    def share(rows: np.ndarray, values: np.ndarray) -> np.ndarray:
        known = rows[np.isfinite(values[rows])]
        total, count = bootstrap.totals(known, np.zeros(len(known), int), 1, values[known], None)[:, 0]
        return total / count

    def summary(rows: np.ndarray) -> dict[str, Any]:
        patients = len(np.unique(bootstrap.patient_of[rows]))
        found: dict[str, Any] = {"boxes": len(rows), "patients": patients}
        for key, values in hits.items():
            found[key] = estimate(shares := share(rows, values))
            found[f"{key}_ci"] = None if found[key] is None else korn_graubard(filled(shares), len(rows), patients)
        for key in BASELINES:
            gains = share(rows, hits["maps"] - hits[key])
            found |= {f"gain_over_{key}": estimate(gains), f"gain_over_{key}_ci": interval(gains)}
        return found

    return {
        "findings": {name: summary(rows) for name, rows in rows_of.items()},
        "all": summary(np.arange(len(pointings))),
        "resamples": resamples,
    }


def _hits(pointings: Sequence[Pointing], patient_of: np.ndarray) -> dict[str, list[float]]:
    """For one finding. The last two baselines use other patients alone, and are NaN where there are none."""
    centres = (np.arange(GRID) + 0.5) / GRID
    grid, points = (
        np.stack(np.meshgrid(centres, centres), axis=-1).reshape(-1, 2),
        np.array([one.point for one in pointings]),
    )
    covered = np.array([_inside(grid, one.boxes) for one in pointings])
    everyone, hits = covered.sum(axis=0), {key: list[float]() for key in ("maps", *BASELINES)}
    for number, one in enumerate(pointings):
        others, landed = patient_of != patient_of[number], _inside(points, one.boxes)
        votes = everyone - covered[~others].sum(axis=0)
        hits["maps"].append(landed[number])
        hits["centre"].append(_inside(np.array([[0.5, 0.5]]), one.boxes)[0])
        hits["usual_place"].append(covered[number, votes == votes.max()].mean() if others.any() else np.nan)
        # The mean over all shuffles, which takes no random numbers.
        hits["shuffled"].append(landed[others].mean() if others.any() else np.nan)
    return hits


def _inside(points: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """(points, 2) gives (points,)."""
    within = (boxes[:, :2] <= points[:, None]) & (points[:, None] <= boxes[:, 2:])
    return (within.sum(axis=2) == 2).any(axis=1)
