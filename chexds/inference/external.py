"""Scoring a run on another data set, with its weights, calibration and thresholds frozen."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from chexds.data.class_map import match_classes, renamed
from chexds.data.cores import core_count
from chexds.data.decode_cache import DecodeCache
from chexds.data.formats import LabelFile
from chexds.data.gathering import Gatherer, progress
from chexds.data.images import Picture
from chexds.data.intake import Intake, take_in
from chexds.data.patients import NO_IDS_IN_SCORES
from chexds.data.signatures import stored_signatures
from chexds.data.studies import study_names
from chexds.errors import ChexdsError, refuse
from chexds.evaluation.subgroups import subgroups
from chexds.inference.bundle import ModelBundle, bundle_of
from chexds.runs import lineage
from chexds.runs.leaks import Checked, check_leaks
from chexds.runs.results import RunResults


class External(NamedTuple):
    images: Sequence[Path]
    file: LabelFile
    class_map: Path | Mapping[str, str] | None
    skip_bad: bool
    workers: int | None
    trust_code: bool
    other_patients: bool


def assess_external(
    results: RunResults,
    external: External,
    by: Sequence[str],
    sensitivity: float | None,
    resamples: int,
    per: str | None,
) -> dict[str, Any]:
    """As `RunResults.assess`, with the images that were `left_out` and the classes that are `unlabelled`."""
    bundle, file = bundle_of(results, external.trust_code), external.file
    sources = match_classes(bundle.classes, file.labels.classes, external.class_map)
    used = {column for columns in sources.values() for column in columns}
    refuse(
        "--classes names classes that the run does not predict. Pair them with --class-map",
        [name for column, name in enumerate(file.labels.classes) if file.options.classes and column not in used],
    )
    if file.options.score_columns:
        raise ChexdsError("--score-columns is for prediction files.")
    if (per := per or ("study" if file.per_study else "image")) == "study":
        study_names(file.labels)
    for column in by:  # A wrong one must not wait until all images are scored.
        subgroups(renamed(file.labels, sources), column)
    with unseen_images(results, bundle, external, bundle.decode) as (intake, pixels_of, checked):
        from chexds.inference.predictor import Model

        labels, model, scores = renamed(intake.labels, sources), Model(bundle), []
        for start in progress(range(0, len(intake.places), model.batch), "Predicting", None, " batches"):
            pixels = np.stack([pixels_of(place) for place in intake.places[start : start + model.batch]])
            scores.append(model.score(pixels, raw=True))
    found = results.assess_on(labels, np.concatenate(scores), by, sensitivity, resamples, per=per)
    found["notes"] = [*file.notes, *[NO_IDS_IN_SCORES] * bool(intake.counts["without_patient"])]
    found |= {"other_patients": checked.other_patients, "not_checked": checked.notes}
    return found | {"left_out": intake.left_out, "unlabelled": [name for name in bundle.classes if name not in sources]}


@contextmanager
def unseen_images(
    results: RunResults, bundle: ModelBundle, external: External, decode: Callable[[bytes], Picture]
) -> Iterator[tuple[Intake, Callable[[int], np.ndarray], Checked]]:
    """Decode them, and refuse those that the run's weights have seen. The function gives a place's pixels."""
    file, size = external.file, bundle.size
    ancestors = list({one.id: one for run in results.runs for one in lineage.seen_by(run)}.values())
    gatherer = Gatherer(external.images, file.labels.images, file.filtered, external.workers or core_count())
    with tempfile.TemporaryDirectory() as folder, closing(DecodeCache(Path(folder), size, bundle.resize)) as cache:
        intake = take_in(file, gatherer.gather(cache, decode), cache, external.skip_bad, None)
        checked = check_leaks(
            ancestors,
            lineage.cohort("", intake.labels, np.full(len(intake.places), "test"), "", intake.signatures),
            lambda side: stored_signatures(map(cache.pixels, intake.places), size, min(side, size)),
            external.other_patients,
            "Remove their labels",
        )
        yield intake, lambda place: np.frombuffer(cache.pixels(place), np.uint8).reshape(size, size), checked
