"""Several members' prediction files, lined up with each other and with the labels."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from chexds.data.label_files import LabelFile
from chexds.data.labels import Labels
from chexds.data.names import image_key
from chexds.data.predictions import Predictions, read_predictions
from chexds.data.tables import plain
from chexds.errors import ChexdsError, refuse


@dataclass(frozen=True)
class Panel:
    """What all members predict for one set of images."""

    labels: Labels
    scores: np.ndarray
    """(members, images, classes), in the order of `labels`."""


def read_panels(
    labels: Labels, files: Mapping[str, Sequence[Path]], dropped: Sequence[str] = (), chosen: bool = False
) -> dict[str, Panel]:
    """A panel per split, from its members' files. Rows and columns are matched by name, never by position.

    Predictions for `dropped` images are passed over, and if the classes were `chosen`, those for other classes.
    """
    panels = {}
    wanted: tuple[Path, Labels] | None = None
    for split, paths in files.items():
        scores: list[np.ndarray] = []
        for path in paths:
            predictions = read_predictions(path, labels.classes)
            if dropped or chosen:
                predictions = _without(predictions, dropped, labels.classes if chosen else None)
            if not predictions.images:
                raise ChexdsError(f"No image of {path} meets --where.")
            own = labels.with_classes(predictions.classes, path).classes
            if not own or len(own) < len(predictions.classes):
                raise ChexdsError(f"{path} must have one column for each class that it predicts.")
            wanted = wanted or (path, labels.with_classes(sorted(own, key=labels.classes.index), path))
            classes = wanted[1].classes
            refuse(f"{wanted[0]} and {path} differ in these classes", sorted(set(own) ^ set(classes)))
            rows = np.array(labels.rows_of(predictions.images, path))
            if not scores:
                common = np.sort(rows)
            odd = np.setxor1d(rows, common).tolist()
            refuse(f"{paths[0]} and {path} differ in these images", [labels.images[row] for row in odd])
            scores.append(predictions.scores[rows.argsort()][:, [own.index(name) for name in classes]])
        assert wanted
        panels[split] = Panel(wanted[1].take(common.tolist()), np.stack(scores))
    return panels


def read_scored(file: LabelFile, files: Mapping[str, Sequence[Path]]) -> dict[str, Panel]:
    """Predictions with the labels of a label file. Rows and classes that its flags drop are dropped here too."""
    file.require_patients()
    return read_panels(file.labels, files, file.filtered, bool(file.reading.classes))


def _without(predictions: Predictions, dropped: Sequence[str], classes: Sequence[str] | None) -> Predictions:
    keys, known = set(map(image_key, dropped)), set(map(plain, classes or predictions.classes))
    rows = [row for row, image in enumerate(predictions.images) if not keys or image_key(image) not in keys]
    columns = [column for column, name in enumerate(predictions.classes) if plain(name) in known]
    names = [predictions.images[row] for row in rows], [predictions.classes[column] for column in columns]
    return Predictions(*names, predictions.scores[rows][:, columns])


def name_members(val: Sequence[Path], test: Sequence[Path]) -> dict[str, tuple[Path, Path]]:
    """Pair each --val file with its --test file, under its stem, or its folder's name where stems repeat."""
    if len(val) != len(test):
        raise ChexdsError(f"There are {len(val)} --val and {len(test)} --test files. Give one of each per member.")
    names = _names(val)
    twice = [str(path) for path, name in zip(val, names, strict=True) if names.count(name) > 1]
    refuse("These --val files give their members the same name. Rename them", twice)
    # Files are paired in the order given, unless their names show that the two lists are in different orders.
    own, other = ([re.sub(r"val(id(ation)?)?|test", "", name) for name in group] for group in (names, _names(test)))
    if sorted(own) == sorted(other) and len(set(own)) == len(own):
        test = [test[other.index(name)] for name in own]
    return dict(zip(names, zip(val, test, strict=True), strict=True))


def _names(paths: Sequence[Path]) -> list[str]:
    stems = [Path(path.name.removesuffix(".gz")).stem for path in paths]
    return [
        path.absolute().parent.name if stems.count(stem) > 1 else stem for path, stem in zip(paths, stems, strict=True)
    ]
