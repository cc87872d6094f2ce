"""The manuscript's figures, at the width of a journal's column."""

import io
import math
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from chexds.evaluation.bootstrap import calibration_bins
from chexds.evaluation.metrics import corners, roc_curve
from chexds.manuscript.blocks import Study
from chexds.manuscript.cohort import exclusions, readable, set_counts
from chexds.reporting.figures import COLOURS

MILLIMETRES = 85
WIDTH = MILLIMETRES / 25.4
MOST_CURVES = 6
STYLE: Any = {
    "font.size": 7,
    "pdf.fonttype": 42,  # Journals refuse the default Type 3 fonts.
    "svg.fonttype": "none",
    "svg.hashsalt": "chexds",
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "lines.linewidth": 1,
    "legend.frameon": False,
}
GUIDE: Any = {"color": "0.6", "linewidth": 0.6, "linestyle": "--"}
MARKERS, DASHES = "osD^v<>p", ["-", "--", "-."]
"""So that the figures can be read in grey."""


@matplotlib.rc_context(STYLE)
def drawn(draw: Callable[..., Figure], *arguments: Any) -> dict[str, bytes]:
    """The figure's files, by suffix."""
    figure, files = draw(*arguments), {}
    for kind, metadata in {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}.items():
        figure.savefig(content := io.BytesIO(), format=kind, dpi=600, metadata=metadata)
        files[kind] = content.getvalue()
    return files


def flow(study: Study) -> Figure:
    sets, (left_out, _) = list(set_counts(study.results).values()), exclusions(study.results)
    images, patients = (sum(own[key] for _, own in sets) for key in ("images", "patients"))
    height = 1.25 + (0.85 + 0.11 * len(left_out)) * bool(left_out)
    figure = Figure((WIDTH, height))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, 1), ylim=(0, height))
    axes.set_axis_off()

    def box(x: float, y: float, text: str) -> Any:
        frame = {"boxstyle": "square,pad=0.5", "facecolor": "white", "linewidth": 0.6}
        return axes.text(x, y, text, ha="center", va="center", bbox=frame, zorder=3)

    def arrow(start: tuple[float, float], end: tuple[float, float]) -> None:
        style = {"arrowstyle": "-|>", "color": "black", "linewidth": 0.6, "shrinkA": 0, "shrinkB": 0}
        axes.annotate("", end, start, arrowprops=style, zorder=2)

    box(0.5, 1.03, f"{images:,} images of {patients:,} patients")
    for number, (title, own) in enumerate(sets):
        axes.plot([0.5, 0.5, x := (number + 0.5) / len(sets)], [1.03, 0.72, 0.72], color="black", linewidth=0.6)
        arrow((x, 0.72), (x, 0.49))
        box(x, 0.28, f"{title}\n{own['images']:,} images\n{own['patients']:,} patients")
    if left_out:
        box(0.35, top := height - 0.15, f"{images + sum(left_out.values()):,} labelled images")
        arrow((0.35, top), (0.35, 1.13))
        arrow((0.35, middle := (top + 1.03) / 2), (0.425, middle))
        text = "Excluded\n" + "\n".join(f"{count:,} {reason}" for reason, count in left_out.items())
        box(0.44, middle, text).set(ha="left", fontsize=6.5)
    return figure


def forest(studies: Sequence[Study]) -> Figure:
    main = studies[0].scores
    names = sorted(main["means_over"], key=lambda name: -main["auroc"][name])
    rows = len(names) + (len(names) > 1)
    figure = Figure(
        (WIDTH, 0.55 + rows * (0.09 + 0.055 * len(studies)) + 0.12 * len(studies) * (len(studies) > 1)),
        layout="constrained",
    )
    axes, lowest = figure.add_subplot(xlabel="AUROC (95% CI)"), 0.5
    for number, (name, _, scores) in enumerate(studies):
        points = [(scores["auroc"].get(one), scores["auroc_ci"].get(one)) for one in names]
        # A mean over other findings is no match for the main model's.
        points += [(scores["mean_auroc"], scores["mean_auroc_ci"])] * (
            rows > len(names) and set(scores["means_over"]) == set(names)
        )
        known = [
            (row + 0.7 * ((number + 0.5) / len(studies) - 0.5), area, *ends)
            for row, (area, ends) in enumerate(points)
            if ends
        ]
        if known:
            places, areas, lows, highs = np.array(known).T
            colour, lowest = COLOURS[number % len(COLOURS)], min(lowest, lows.min())
            axes.hlines(places, lows, highs, colour, linewidth=0.8)
            axes.plot(
                areas,
                places,
                MARKERS[number % len(MARKERS)],
                color=colour,
                markersize=2.8,
                label=f" {name}",
                clip_on=False,
            )
    titles = [_short(name) + " *" * (name in main["few_cases"]) for name in names]
    axes.set_yticks(range(rows), [*titles, "Mean"][:rows])
    axes.set(xlim=(math.floor(10 * lowest) / 10 - 0.01, 1), ylim=(rows - 0.5, -0.5))
    axes.axvline(0.5, **GUIDE)
    axes.tick_params(axis="y", length=0)
    if len(studies) > 1:
        figure.legend(loc="outside upper center", ncols=min(2, len(studies)))
    return figure


def commonest(study: Study) -> list[str]:
    return sorted(study.scores["means_over"], key=lambda name: -study.scores["positives"][name])[:MOST_CURVES]


def roc(study: Study) -> Figure:
    figure, axes = _square("1 \N{MINUS SIGN} specificity", "Sensitivity")
    for number, (name, truth, score) in enumerate(_columns(study)):
        style = {"color": COLOURS[number], "linestyle": DASHES[number % 3]}
        axes.plot(*corners(*roc_curve(truth, score)), label=f" {_short(name)}", **style)
    axes.set(xlim=(0, 1), ylim=(0, 1.005))
    axes.legend(loc="lower right")
    return figure


def calibration(study: Study) -> Figure:
    (figure, axes), most = _square("Predicted probability", "Observed frequency"), 0.0
    for number, (name, truth, score) in enumerate(_columns(study)):
        bins = calibration_bins(score)
        predicted, observed = ([values[bins == one].mean() for one in np.unique(bins)] for values in (score, truth))
        style = {"color": COLOURS[number], "marker": MARKERS[number], "markersize": 2.5, "linewidth": 0.7}
        axes.plot(predicted, observed, label=f" {_short(name)}", clip_on=False, **style)
        most = max(most, *predicted, *observed)
    axes.set(xlim=(0, min(1, 1.08 * most)), ylim=(0, min(1, 1.08 * most)))
    axes.legend(loc="lower right")
    return figure


def _square(x_label: str, y_label: str) -> tuple[Figure, Any]:
    figure = Figure((WIDTH, WIDTH), layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label, aspect="equal")
    axes.plot([0, 1], [0, 1], **GUIDE)
    return figure, axes


def _columns(study: Study) -> list[tuple[str, np.ndarray, np.ndarray]]:
    """The commonest findings, with their labels and calibrated probabilities."""
    labels, scores = study.results.labels("test"), study.results.calibration().apply(study.results.scores())
    columns = {name: labels.classes.index(name) for name in commonest(study)}
    known = labels.targets >= 0
    return [(name, labels.targets[known[:, n], n], scores[known[:, n], n]) for name, n in columns.items()]


def _short(name: str) -> str:
    return textwrap.shorten(readable(name), 28, placeholder="…") if " " in readable(name)[:27] else readable(name)[:28]
