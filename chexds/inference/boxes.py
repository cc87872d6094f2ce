"""Scoring a run's heat maps against boxes, on new images or on its own test set."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from chexds.data.cells import TableSource
from chexds.data.class_map import join_classes, match_classes
from chexds.data.formats import LabelFile, read_label_file
from chexds.data.formats.boxes import BOXES
from chexds.data.gathering import progress
from chexds.data.images import Picture, picture_of, read_grey, square_box, square_in
from chexds.data.labels import PIXEL_HASH, Labels
from chexds.data.matching import Matcher
from chexds.data.options import LabelOptions
from chexds.data.patients import NO_IDS_IN_SCORES
from chexds.data.sources import Sources
from chexds.data.tables import plain
from chexds.errors import ChexdsError, refuse
from chexds.evaluation.localisation import Pointing, hottest_point, point_accuracy
from chexds.inference.bundle import ModelBundle, bundle_of
from chexds.inference.external import External, unseen_images
from chexds.runs.own_shards import find_shards, open_shards
from chexds.runs.results import RunResults, contamination

Frame = tuple[int, int]
Size = int | str | Sequence[int] | None
OVERHANG = 0.02
"""Of the frame. Drawn boxes often cross the image's edge by a few pixels."""


class Boxed(NamedTuple):
    image: str
    patient: str
    boxes: str
    """The cell of the labels' column."""
    frame: Frame
    """The width and height in which the boxes are measured."""
    square: Sequence[float]
    """The part of the image that the model sees."""
    pixels: Callable[[], np.ndarray]


def read_boxes(source: TableSource, options: LabelOptions = LabelOptions()) -> LabelFile:
    """A public data set's file, or any table with a row per box."""
    try:
        file = read_label_file(source, options)
    except ChexdsError:
        file = None
    if not file or BOXES not in file.labels.metadata:
        file = read_label_file(source, replace(options, format="row-per-finding"))
    if not any(file.labels.metadata.get(BOXES, [])):
        raise ChexdsError(
            f"{file.path} has no boxes. It needs x, y, width and height, or x_min, y_min, x_max and y_max."
        )
    return file


def _frame_of(size: Size) -> Frame | None:
    text = "x".join(map(str, size)) if isinstance(size, list | tuple) else str(size)
    if match := re.fullmatch(r"([1-9]\d*)(?:[x,]([1-9]\d*))?", text):
        return int(match[1]), int(match[2] or match[1])
    if size is not None:
        raise ChexdsError(f'--box-size is a side such as 1024, or WIDTHxHEIGHT, and not "{size}".')
    return None


def score_new_images(
    results: RunResults, external: External, labels: LabelFile | None, size: Size, resamples: int
) -> dict[str, Any]:
    """`external` has the boxes as its labels. The images' own `labels`, if any, choose among them and name patients."""
    bundle, file, frame = bundle_of(results, external.trust_code), external.file, _frame_of(size)
    boxed = _with_boxes(file.labels)
    _pair_classes(bundle, file, external.class_map)
    if labels:
        rows = _rows_among(boxed, labels.labels.images)
        chosen = replace(
            labels.labels.take(list(rows.values())), metadata={BOXES: [boxed.metadata[BOXES][row] for row in rows]}
        )
        file = replace(
            labels, labels=chosen, filtered=[*labels.filtered, *set(labels.labels.images) - set(chosen.images)]
        )
    else:
        chosen = boxed.take(list(_rows_among(boxed, Sources(external.images).paths())))
        options = replace(file.options, patient_per_image=not file.names_patients)
        file = replace(file, labels=chosen, options=options, filtered=[*set(file.labels.images) - set(chosen.images)])
    if not chosen.images:
        raise ChexdsError(f"No image that has a box in {external.file.path} is among these.")
    shapes: dict[str, tuple[Frame, Sequence[float]]] = {}

    def decode(content: bytes) -> Picture:
        image, patient = read_grey(content)
        picture = picture_of(image, patient, bundle.size, bundle.resize, bundle.physical)
        shapes[picture.hash] = frame or image.size, square_in(image, bundle.resize, bundle.physical)
        return picture

    with unseen_images(results, bundle, external._replace(file=file), decode) as (intake, pixels_of, checked):
        found, metadata = intake.labels, intake.labels.metadata
        images = [
            Boxed(
                found.images[row],
                found.patients[row],
                metadata[BOXES][row],
                *shapes[metadata[PIXEL_HASH][row]],
                partial(pixels_of, place),
            )
            for row, place in enumerate(intake.places)
        ]
        notes = [*checked.notes, *[NO_IDS_IN_SCORES] * bool(intake.counts["without_patient"])]
        return _score(
            results, bundle, external.file, external.class_map, images, resamples, notes, "are not among the images"
        )


def score_test_set(
    results: RunResults,
    boxes: TableSource,
    size: Size,
    shards: Sequence[str] | None,
    class_map: Path | Mapping[str, str] | None,
    trust_code: bool,
    resamples: int,
) -> dict[str, Any]:
    file, frame = read_boxes(boxes), _frame_of(size)
    bundle, boxed, test = bundle_of(results, trust_code), _with_boxes(file.labels), results.labels("test")
    if not (rows := _rows_among(boxed, test.images)):
        raise ChexdsError(f"No image that has a box in {file.path} is in the run's test set. Give their --images.")
    if not frame:
        raise ChexdsError("Shards do not know how large their images were. Give --box-size, or the --images.")
    source, places = open_shards(results.run, find_shards(results.run, shards)), results.data.rows("test")
    square = [edge / side for edge, side in zip(square_box(*frame, bundle.resize), frame * 2, strict=True)]

    def pixels_of(place: int) -> np.ndarray:
        return source.read(places[[place]])[0]

    images = [
        Boxed(
            test.images[place],
            test.patients[place],
            boxed.metadata[BOXES][row],
            frame,
            square,
            partial(pixels_of, place),
        )
        for row, place in rows.items()
    ]
    return _score(results, bundle, file, class_map, images, resamples, [], "are not in the test set")


def _with_boxes(labels: Labels) -> Labels:
    return labels.take([row for row, cell in enumerate(labels.metadata[BOXES]) if cell])


def _rows_among(boxed: Labels, names: Sequence[str]) -> dict[int, int]:
    """For each row whose image is among these names or paths, its place there."""
    matches = Matcher(boxed.images).match(["/" + name.lstrip("/") for name in names])
    return {row: places[0] for row, places in enumerate(matches) if places}


def _pair_classes(bundle: ModelBundle, file: LabelFile, class_map: Path | Mapping[str, str] | None) -> dict[str, str]:
    """By the plain name of a boxes' finding, the run's class. NIH's own two files differ in one name."""
    theirs = file.labels.classes
    if class_map:
        columns = match_classes(bundle.classes, theirs, class_map)
        return {plain(theirs[column]): name for name, own in columns.items() for column in own}
    ours, pooled = join_classes([bundle.classes, theirs], None)
    named = {joined: name for name, joined in ours.items()}
    if not (pairs := {plain(name): named[joined] for name, joined in pooled.items() if joined in named}):
        raise ChexdsError(f"The run predicts none of the findings in {file.path}. Pair them with --class-map.")
    return pairs


def _score(
    results: RunResults,
    bundle: ModelBundle,
    file: LabelFile,
    class_map: Path | Mapping[str, str] | None,
    images: Sequence[Boxed],
    resamples: int,
    notes: Sequence[str],
    absent: str,
) -> dict[str, Any]:
    class_of, marked, outside, unknown = _pair_classes(bundle, file, class_map), [], [], set()
    for image in images:
        boxes = defaultdict(list)
        for finding, x, y, width, height in json.loads(image.boxes):
            box = np.array([x, y, x + width, y + height]) / (image.frame * 2)
            if np.abs(box - 0.5).max() > 0.5 + OVERHANG or min(width, height) <= 0:
                outside.append(
                    f"{image.image}, {image.frame[0]} x {image.frame[1]} px: {finding} at {x}, {y}, {width} x {height}"
                )
            if plain(finding) in class_of:
                boxes[class_of[plain(finding)]].append(box)
            else:
                unknown.add(finding)
        marked += [(image, boxes)] * bool(boxes)
    refuse(
        "These boxes are empty, or lie outside their images. If those were resized, give the boxes' --box-size", outside
    )
    if not marked:
        raise ChexdsError(f"The run predicts none of the findings that these images have boxes for in {file.path}.")

    from chexds.inference.predictor import ENSEMBLE, Model

    model, pointings = Model(bundle), []
    for image, boxes in progress(marked, "Locating", len(marked)):
        maps = model.member_heatmaps(image.pixels()[None], bundle.columns_of(list(boxes)))[ENSEMBLE][0]
        pointings += [
            Pointing(name, image.patient, np.array(own), hottest_point(heat, image.square))
            for (name, own), heat in zip(boxes.items(), maps, strict=True)
        ]
    left_out = len(_with_boxes(file.labels).images) - len(images)
    notes = [
        *notes,
        *[f"{left_out:,} image(s) with boxes {absent}, and were left out."] * bool(left_out),
        *[f"The run has no class for {', '.join(sorted(unknown))}. See --class-map."] * bool(unknown),
    ]
    seen = contamination(results.run, results.metrics["weights"], [image.image for image in images])
    return {"localisation": point_accuracy(pointings, resamples) | {"images": len(marked), "notes": notes, **seen}}
