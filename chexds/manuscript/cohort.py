"""Who is in each set, and who was left out."""

from collections import Counter
from contextlib import suppress
from typing import Any

import numpy as np

from chexds.data.labels import OUT, SPLITS
from chexds.data.shards import FORMAT_VERSION, MANIFEST
from chexds.data.tables import fraction
from chexds.errors import ChexdsError
from chexds.evaluation.subgroups import AGE_BANDS, pooled, subgroups
from chexds.reporting.audit import count_splits
from chexds.reporting.sheets import Sheet
from chexds.runs.own_shards import find_shards
from chexds.runs.results import RunResults
from chexds.storage import read_json

REASONS = {
    "filtered": "outside the selection",
    "bad": "missing or unreadable",
    "copies": "copies of images in another set",
    "out": "left out by the split",
}


def set_counts(results: RunResults) -> dict[str, tuple[str, dict[str, Any]]]:
    """By split, its title and its counts. In cross-validation every training image is also validated on."""
    counts = count_splits(results.data.labels, results.data.splits)
    titles = {
        "train": "Training",
        "val": "Validation" if counts["train"]["images"] else "Cross-validation",
        "test": "Test",
    }
    return {split: (titles[split], counts[split]) for split in SPLITS if counts[split]["images"]}


def exclusions(results: RunResults) -> tuple[dict[str, int], bool]:
    """Images by reason, and whether those from before sharding are known, which takes the shards."""
    counts, known = Counter({"out": int((results.data.splits == OUT).sum())}), False
    with suppress(ChexdsError):
        intakes = [read_json(folder / MANIFEST, FORMAT_VERSION).get("intake") for folder in find_shards(results.run)]
        known = None not in intakes
        for intake in filter(None, intakes):
            counts.update({key: intake.get(key, 0) for key in REASONS})
    return {reason: counts[key] for key, reason in REASONS.items() if counts[key]}, known


def cohort_sheet(results: RunResults) -> Sheet:
    labels, sets = results.data.labels, set_counts(results)
    members = [results.data.splits == split for split in sets]

    def shares(title: str, among: np.ndarray) -> list[str]:
        return [title, *(f"{(among & own).sum():,} ({(among & own).sum() / own.sum():.1%})" for own in members)]

    body = [[key.capitalize(), *(f"{counts[key]:,}" for _, counts in sets.values())] for key in ("patients", "images")]
    if "age" in labels.metadata:
        ages = np.array(list(map(fraction, labels.metadata["age"])))
        known = [ages[own & (ages >= 0) & (ages < max(AGE_BANDS.values()))] for own in members]
        cells = [
            "{1:.0f} ({0:.0f} to {2:.0f})".format(*np.percentile(own, [25, 50, 75])) if len(own) else "n/a"
            for own in known
        ]
        body += [["Age in years, median (IQR)", *cells]] * any(map(len, known))
    for column in ("sex", "view", "site", "source"):
        with suppress(ChexdsError):  # It has too many values.
            for value, rows in (
                pooled(labels, subgroups(labels, column)) if column in labels.columns() else {}
            ).items():
                body.append(shares(f"{column.capitalize()}: {value}", np.isin(np.arange(len(labels.images)), rows)))
    for name in labels.classes:
        cells = [f"{own['positives'][name]:,} ({own['prevalence'][name]:.1%})" for _, own in sets.values()]
        body.append([readable(name), *cells])
    return Sheet(["", *(title for title, _ in sets.values())], body, [])


def readable(name: str) -> str:
    """A class's name in print."""
    return name.replace("_", " ")
