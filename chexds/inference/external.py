"""Scoring a run on another data set, with its weights, calibration and thresholds frozen."""

import tempfile
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from chexds.data.cells import NoHeader, read_rows
from chexds.data.cores import core_count
from chexds.data.gathering import Gatherer, progress
from chexds.data.images import decode
from chexds.data.intake import take_in
from chexds.data.label_files import read_label_file
from chexds.data.labels import IGNORED, Labels
from chexds.data.reading import Reading, Sharding
from chexds.data.spool import Spool
from chexds.data.tables import plain
from chexds.errors import ChexdsError, refuse, suggestion
from chexds.evaluation.assessment import subgroups
from chexds.evaluation.scored import Scored
from chexds.experiment.config import read_yaml
from chexds.inference.card import card_of


def score_external(
    scored: Scored,
    images: Sequence[Path],
    label_file: Path,
    class_map: Path | None,
    by: Sequence[str],
    options: Sharding,
    reading: Reading,
) -> tuple[Labels, np.ndarray, dict[str, str]]:
    """The labels under the run's class names, raw scores (images, the run's classes), and the images left out."""
    card, file = card_of(scored), read_label_file(label_file, reading)
    sources = match_classes(card.classes, file.labels.classes, class_map)
    for column in by:  # A wrong one must not wait until all images are scored.
        subgroups(_renamed(file.labels, sources), column)
    gatherer = Gatherer(images, file.labels.images, file.filtered, options.workers or core_count())
    with tempfile.TemporaryDirectory() as folder, closing(Spool(Path(folder), card.size, card.resize)) as spool:
        gathered = gatherer.gather(spool, partial(decode, size=card.size, resize=card.resize))
        intake = take_in(file, gathered, spool, options.skip_bad, None)
        labels = _renamed(intake.labels, sources)
        refuse(
            f"{scored.run.path} was trained or calibrated on these images or their patients. Remove their labels",
            scored.data.seen(labels, ["train", "val"]),
        )
        from chexds.inference.model import Model

        model, scores = Model(card), []
        for start in progress(range(0, len(intake.places), model.batch), "Predicting", None, " batches"):
            pixels = b"".join(spool.picture(place).pixels for place in intake.places[start : start + model.batch])
            scores.append(model.score(np.frombuffer(pixels, np.uint8).reshape(-1, card.size, card.size), raw=True))
    return labels, np.concatenate(scores), intake.left_out


def match_classes(ours: Sequence[str], theirs: Sequence[str], class_map: Path | None) -> dict[str, list[int]]:
    """For each of the run's classes that the labels have, its columns there. Equal names match without a map."""
    run, column = {plain(name): name for name in ours}, {plain(name): number for number, name in enumerate(theirs)}
    pairs = _read_pairs(class_map, {*run, *column}) if class_map else []
    fits = [
        sum(plain(pair[0]) in column and plain(pair[1]) in run for pair in own)
        for own in (pairs, [p[::-1] for p in pairs])
    ]
    pairs = pairs if fits[0] >= fits[1] else [pair[::-1] for pair in pairs]
    unknown = [f'the labels have no "{old}".{suggestion(old, theirs)}' for old, _ in pairs if plain(old) not in column]
    unknown += [f'the run has no "{new}".{suggestion(new, ours)}' for _, new in pairs if plain(new) not in run]
    refuse(f"{class_map} names unknown classes", unknown)
    mapped = defaultdict(list)
    for old, new in pairs:
        mapped[plain(new)].append(column[plain(old)])
    found = {name: mapped.get(key) or [column[key]] for key, name in run.items() if key in mapped or key in column}
    if not found:
        raise ChexdsError(
            f"The run predicts {', '.join(ours)}, and the labels have {', '.join(theirs)}. Pair them with --class-map."
        )
    return found


def _read_pairs(path: Path, known: set[str]) -> list[tuple[str, ...]]:
    if path.suffix in {".yaml", ".yml", ".json"}:
        lists = {name: own if isinstance(own, list) else [own] for name, own in read_yaml(path).items()}
        return [(str(name), str(other)) for name, own in lists.items() for other in own]

    def cells_of(row: Sequence[str]) -> tuple[str, ...]:
        return tuple(filter(None, map(str.strip, row)))

    try:
        rows = {number: cells_of(row) for number, row in read_rows(path, lambda row: len(cells_of(row)) == 2)}
    except NoHeader:
        raise ChexdsError(f"{path} must have two columns: a class of the labels, and the run's name for it.") from None
    refuse(
        f"{path} has rows that are no pair of names", [f"row {n}" for n, own in rows.items() if len(own) not in {0, 2}]
    )
    pairs = list(filter(None, rows.values()))
    return pairs if known & set(map(plain, pairs[0])) else pairs[1:]  # A header names no class.


def _renamed(labels: Labels, sources: dict[str, list[int]]) -> Labels:
    """A class with several sources is positive if any is, and otherwise ignored if any is."""
    parts = [labels.targets[:, columns] for columns in sources.values()]
    targets = [np.where((own == 1).any(axis=1), 1, np.where((own == IGNORED).any(axis=1), IGNORED, 0)) for own in parts]
    return replace(labels, classes=list(sources), targets=np.stack(targets, axis=1).astype(np.int8))
