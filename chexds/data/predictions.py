"""Prediction files: `image`, then a probability column per class."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from chexds.data.names import image_key
from chexds.data.tables import Table, csv_text, fraction, plain, read_table
from chexds.errors import refuse
from chexds.storage import write_text

NOT_CLASSES = {"patient", "patientid", "split", "unnamed:0", "index", "row", "no"}


@dataclass(frozen=True)
class Predictions:
    images: list[str]
    classes: list[str]
    scores: np.ndarray
    """(images, classes) of probabilities."""


def write_predictions(path: Path, predictions: Predictions) -> None:
    # Every digit is kept: rounding would tie scores, and the file would no longer give the reported AUROC.
    columns = dict(zip(predictions.classes, predictions.scores.T.tolist(), strict=True))
    write_text(path, csv_text({"image": predictions.images, **columns}))


def read_predictions(path: Path, classes: Iterable[str]) -> Predictions:
    """A column without a single number is a remark, unless it is named after one of the labels' `classes`."""
    table = read_table(path)
    first: dict[str, int] = {}
    twice = [
        f"{image}: {table.at(first[image_key(image)])} and {table.at(row)}"
        for row, image in enumerate(table.images)
        if first.setdefault(image_key(image), row) != row
    ]
    refuse(f"{path} scores images twice", twice)
    known = set(map(plain, classes))
    columns = {name: _numbers(table, name) for name in table.columns if plain(name) not in NOT_CLASSES}
    names = [
        name for name in columns if plain(name.removeprefix("prob_")) in known or not np.isnan(columns[name]).all()
    ]
    scores = np.array([columns[name] for name in names]).reshape(len(names), len(table.images)).T
    wrong = np.argwhere(~((scores >= 0) & (scores <= 1))).tolist()
    refuse(
        f"{path} has values that are not probabilities between 0 and 1",
        [f'{table.at(row)}: {names[column]} is "{table.columns[names[column]][row]}"' for row, column in wrong],
    )
    return Predictions(table.images, [name.removeprefix("prob_") for name in names], scores)


def _numbers(table: Table, name: str) -> list[float]:
    try:
        return list(map(float, table.columns[name]))
    except ValueError:
        return list(map(fraction, table.columns[name]))
