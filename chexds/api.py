"""The public functions. A fault in their input raises `ChexdsError`, whose message names a keyword by its flag."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import pandas as pd

from chexds.config import Config
from chexds.config_files import blank_config, changes_in, is_auto, load_config
from chexds.data.alignment import align_with_label_file
from chexds.data.cells import TableSource, path_of
from chexds.data.formats import LabelFile, read_label_file
from chexds.data.options import LabelOptions, ShardOptions
from chexds.data.patients import NO_IDS_IN_SCORES
from chexds.errors import ChexdsError, ChexdsWarning
from chexds.evaluation.assessment import assess
from chexds.evaluation.shortcuts import audit_shortcuts
from chexds.results import Comparison, Evaluation, Run, ShardFolder
from chexds.runs.pairing import check_label_flags, compare_sides
from chexds.runs.together import results_in

if TYPE_CHECKING:
    from chexds.inference.predictor import Model

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]
type Table = PathLike | pd.DataFrame


def make_shards(
    images: Paths,
    labels: Table | None = None,
    out: PathLike | None = None,
    *,
    size: int = 224,
    resize: str = "stretch",
    split: Table | None = None,
    seed: int = 0,
    skip_bad: bool = False,
    workers: int | None = None,
    **label_options: Any,
) -> ShardFolder:
    """Turn images and their labels into WebDataset shards, or keep those in `out` if they hold this very input.

    Args:
        images: Folders, archives or files.
        labels: A label file, or a DataFrame with the same columns. The image may be its named index. Without it,
            the images lie in `CLASS/` or `train|val|test/CLASS/`.
        out: The folder for the shards.
        size: The side of the stored images, in pixels.
        resize: How an image that is not square becomes so: `stretch`, `pad` or `crop`.
        split: `random` (the default), `official`, `synthensemble`, a condition for the test set such as `site=B`, or
            a table with the columns `image` and `split`.
        seed: The split's seed.
        skip_bad: Go on without missing and unreadable images, and record them.
        workers: Images decoded at once. By default, one per core.
        **label_options: The flags on reading a label file, such as `classes=["Mass"]` or `patient_column="mrn"`.
    """
    from chexds.data.sharding import ShardRequest
    from chexds.reporting.audit import shard_and_audit

    _require_counts(size=size, workers=workers)
    if out is None:
        raise ChexdsError("Name the folder for the shards, as out=.")
    options = ShardOptions(int(size), resize, _optional(split), int(seed), skip_bad, workers)
    request = ShardRequest(_paths(images), _optional(labels), _path(out), options, _label_options(label_options))
    return ShardFolder(request.out.absolute(), shard_and_audit(request))


def fit(
    config: PathLike | Mapping[str, Any] | Config,
    shards: Paths,
    out: PathLike,
    overrides: Mapping[str, Any] | Sequence[str] | None = None,
    *,
    split: Table | None = None,
    seeds: int = 1,
    folds: int | None = None,
    budget: str | None = None,
    start_from: PathLike | None = None,
    class_map: PathLike | Mapping[str, str] | None = None,
    same_patients: bool = False,
    other_patients: bool = False,
    ranks: int | None = None,
    at_once: int | None = None,
    verbose: bool = True,
) -> Run:
    """Train a config's members side by side on all local GPUs, or on the CPU, and fit their ensemble.

    The work runs in other processes. An interrupt saves it, and the same call continues it or returns the finished run.

    Args:
        config: A shipped config's name, a YAML file, a dict of the same keys, or a `Config`. `"auto"` chooses one
            from the data, the hardware and the budget.
        shards: What `make_shards` returned, or its folder. Several are pooled.
        out: The run folder.
        overrides: Config values by their dotted keys, such as `{"train.epochs": 3}`.
        split: Split the shards anew, as in `make_shards`.
        seeds: Repeat the run with this many training seeds.
        folds: Repeat it with this many validation folds, and one test set.
        budget: Size the schedules to this time, such as `"45m"` or `"2h"`.
        start_from: A finished run. Each member starts from the member of the same name there.
        class_map: For pooled shards, the name under which a class joins the others.
        same_patients: Equal IDs in pooled shards are the same people.
        other_patients: They are not. Nor have the starting weights seen the scored patients, though IDs coincide or
            their run's record is lost.
        ranks: Processes for each member. By default, the scheduler chooses.
        at_once: The most jobs that run at a time.
        verbose: Print the progress and the table of results.
    """
    from chexds.auto import run_automatically
    from chexds.cluster.detached import call_detached
    from chexds.cluster.experiment import Demands, run_experiment
    from chexds.data.pool import Pooling
    from chexds.runs.experiment import Experiment

    _require_counts(seeds=seeds, folds=folds, ranks=ranks, at_once=at_once)
    flags = {
        key: value for key, value in {"folds": folds and int(folds), "budget": budget}.items() if value is not None
    }
    changes = [*changes_in(overrides or ()), *flags.items()]
    settings = blank_config(changes, start_from) if is_auto(config) else load_config(config, changes, start_from)
    sources = [os.path.expanduser(source) for source in _list(shards)]  # noqa: PTH111
    pooling = Pooling(_class_map(class_map), "same" if same_patients else None)
    experiment = Experiment(settings, _path(out), sources, _optional(split), int(seeds), other_patients, pooling)
    work = partial(run_automatically, changes) if is_auto(config) else run_experiment
    call_detached(work, experiment, Demands(ranks, at_once), verbose=verbose)
    return Run(experiment.out)


def evaluate(
    source: Table,
    labels: Table | None = None,
    *,
    by: str | Sequence[str] = (),
    sensitivity: float | None = None,
    resamples: int = 1000,
    per: str | None = None,
    images: Paths | None = None,
    boxes: Table | None = None,
    box_size: int | str | tuple[int, int] | None = None,
    shards: Paths | None = None,
    class_map: PathLike | Mapping[str, str] | None = None,
    skip_bad: bool = False,
    workers: int | None = None,
    trust_code: bool = False,
    same_patients: bool = False,
    other_patients: bool = False,
    **label_options: Any,
) -> Evaluation:
    """Score a run or anyone's predictions, with 95% intervals from a patient-level bootstrap.

    Args:
        source: A run, which is scored on its test set after calibration. Or predictions, as a file or a DataFrame.
        labels: For predictions, or for `images`.
        by: Columns of the labels whose subgroups to score, such as `sex`, `age` or `view`.
        sensitivity: Choose a run's thresholds for this sensitivity on its validation set.
        resamples: Of the bootstrap, from 200 to 20,000.
        per: `study` scores each study by the maximum over its images. That is the default where the predictions, or a
            test set's labels, have a row per study, and otherwise it is `image`.
        images: Score the run on these, such as another hospital's. Without `labels`, they lie in class folders.
        boxes: A table with a row per box. The run's heat maps are scored against them, on the `images` or else on its
            test set. With `images` and no `labels`, nothing else is scored.
        box_size: The side, or the width and height, in which the boxes are measured. By default, each image's own.
        shards: With `boxes` and no `images`, the run's shards, if they have moved.
        class_map: With `images` or `boxes`, the run's name for each class of the labels that it names otherwise.
        skip_bad: With `images`, go on without those that are missing or unreadable.
        workers: With `images`, those decoded at once.
        trust_code: With `images`, as in `load`.
        same_patients: With `images`, equal IDs are the same people, and so are refused. That is the default.
        other_patients: With `images`, as in `fit`.
        **label_options: As in `make_shards`.
    """
    source, options, by = _table(source), _label_options(label_options), _list(by)
    _require_counts(workers=workers)
    _require_resamples(resamples)
    if sensitivity is not None and not 0 < sensitivity <= 1:
        raise ChexdsError(f"--sensitivity is a share such as 0.9, not {sensitivity}.")
    _require_unit(per)
    if same_patients and other_patients:
        raise ChexdsError("Give --same-patients or --other-patients, and not both.")
    if isinstance(source, Path) and not source.exists():
        raise ChexdsError(f"{source} does not exist. Give a run folder or a prediction file.")
    run = source if isinstance(source, Path) and source.is_dir() else None
    folders, table = [] if images is None else _paths(images), _optional(labels)
    if boxes is None and (box_size is not None or shards):
        raise ChexdsError("--box-size and --shards are for --boxes.")
    if boxes is not None and (run is None or (shards and folders)):
        raise ChexdsError(
            "--boxes needs a run, whose heat maps it scores on --images, or on the test set in its shards."
        )
    for_images = (class_map and boxes is None) or skip_bad or workers or same_patients or other_patients
    if for_images and not (run and images):
        raise ChexdsError("--class-map, --skip-bad, --workers and the flags on patients need a run and --images.")
    if run is None:
        if (table is None) == (images is None) or sensitivity:
            raise ChexdsError(
                "A prediction file needs either --labels or class folders as --images, and no --sensitivity."
            )
        return _evaluate_file(source, read_label_file(table, options, folders), by, resamples, per)
    if images is None and (labels is not None or options.flags()):
        raise ChexdsError(f"A run has its own labels. Add --images, or score {source}/ensemble/test.csv.")
    results, pairs, located = results_in(run), _class_map(class_map), {}
    if images is None:
        if boxes is not None:
            from chexds.inference.boxes import score_test_set

            places = None if shards is None else list(map(str, _paths(shards)))
            located = score_test_set(results, _table(boxes), box_size, places, pairs, trust_code, resamples)
        scores = results.assess(by, sensitivity, resamples, per=per) | located
        return Evaluation(scores, f"{source}, calibrated, on the test set of the split {scores['split']}")

    from chexds.inference.boxes import read_boxes, score_new_images
    from chexds.inference.external import External, assess_external

    def external(file: LabelFile) -> External:
        return External(folders, file, pairs, skip_bad, workers, trust_code, other_patients)

    if boxes is not None and labels is None:
        if by or sensitivity or per:
            raise ChexdsError("--by, --sensitivity and --per need the images' --labels, beside their boxes.")
        located = score_new_images(results, external(read_boxes(_table(boxes), options)), None, box_size, resamples)
        found = located["localisation"]
        return Evaluation({"images": found["images"], "patients": found["all"]["patients"], **located}, str(source))
    file = read_label_file(table, options, folders)
    if boxes is not None:
        located = score_new_images(results, external(read_boxes(_table(boxes))), file, box_size, resamples)
    scores = assess_external(results, external(file), by, sensitivity, resamples, per) | located
    if scores["unlabelled"]:
        _warn(f"the labels have no class for {', '.join(scores['unlabelled'])}. See --class-map.")
    if scores["left_out"]:
        _warn(f"{len(scores['left_out']):,} bad image(s) were left out. --json lists them.")
    return Evaluation(scores, f"{source}, calibrated, on {file.path}")


def _evaluate_file(source: TableSource, file: LabelFile, by: list[str], resamples: int, per: str | None) -> Evaluation:
    aligned = align_with_label_file(file, {"test": [source]}, probabilities=False, per=per)["test"]
    scores = assess(aligned.labels, aligned.scores[0], None, by, resamples)
    scores["per"] = "study" if aligned.of_studies else "image"
    scores["notes"] = [*file.notes, *[NO_IDS_IN_SCORES] * (not file.names_patients)]
    audit = {} if aligned.of_studies else audit_shortcuts(aligned.labels, aligned.scores[0], scores)
    return Evaluation(scores | ({"shortcuts": audit} if audit.get("within_auroc") else {}), str(path_of(source)))


@overload
def compare(first: PathLike, *, resamples: int = 2000) -> list[Comparison]: ...
@overload
def compare(
    first: Table,
    second: Table,
    labels: Table | None = None,
    *,
    resamples: int = 2000,
    per: str | None = None,
    **label_options: Any,
) -> Comparison: ...
def compare(
    first: Table,
    second: Table | None = None,
    labels: Table | None = None,
    *,
    resamples: int = 2000,
    per: str | None = None,
    **label_options: Any,
) -> Comparison | list[Comparison]:
    """Say whether two models differ by more than noise, by a paired bootstrap on the same test patients.

    Args:
        first: A run, `"RUN:MEMBER"`, `"RUN:mean"`, `"RUN:best"`, or predictions as a file or a DataFrame.
        second: The same. Without it, a list compares the run's ensemble with its best member and the plain mean.
        labels: For predictions, unless the other side is a run.
        resamples: Of the bootstrap, from 200 to 20,000.
        per: For two models, as in `evaluate`.
        **label_options: As in `make_shards`.
    """
    _require_unit(per)
    options, label_table = _label_options(label_options), None if labels is None else _table(labels)
    _require_resamples(resamples)
    if second is not None:
        return Comparison(compare_sides(_table(first), _table(second), label_table, options, resamples, per))
    if isinstance(run := _table(first), Path) and run.is_dir() and per != "study":
        check_label_flags(False, label_table, options)
        if comparisons := results_in(run).usual_comparisons(resamples):
            return list(map(Comparison, comparisons))
    raise ChexdsError("Give two models, or one run that has several members and no --per study.")


def load(run: PathLike, device: str | None = None, precision: str = "auto", *, trust_code: bool = False) -> "Model":
    """The ensemble of a finished run, ready to predict.

    Args:
        run: A `Run`, or its folder.
        device: Such as `cpu` or `cuda:1`. By default, a GPU if there is one.
        precision: `bf16` or `fp32`. By default, each member's in training, where the device has it.
        trust_code: Run the Python code that the run stored for a network of its own. It can do anything that you can.
    """
    from chexds.inference.bundle import bundle_of
    from chexds.inference.predictor import Model

    return Model(bundle_of(results_in(_path(run).absolute()), trust_code), device, precision)


def _path(path: PathLike) -> Path:
    return Path(path).expanduser()


def _list(values: Any) -> list[Any]:
    return [values] if isinstance(values, str | os.PathLike) else list(values)


def _paths(paths: Paths) -> list[Path]:
    return list(map(_path, _list(paths)))


def _table(table: Table) -> TableSource:
    return table if isinstance(table, pd.DataFrame) else _path(table)


def _optional(table: Table | None) -> TableSource | None:
    return None if table is None else _table(table)


def _class_map(pairs: PathLike | Mapping[str, str] | None) -> Path | Mapping[str, str] | None:
    return pairs if pairs is None or isinstance(pairs, Mapping) else _path(pairs)


def _require_unit(per: str | None) -> None:
    if per not in {None, "image", "study"}:
        raise ChexdsError(f'--per must be image or study, not "{per}".')


def _label_options(values: dict[str, Any]) -> LabelOptions:
    lists: dict[str, Any] = {name: _list(values[name]) for name in ("classes", "where") if values.get(name) is not None}
    return LabelOptions(**values | lists)


def _require_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not (pd.api.types.is_integer(count) and count > 0):
            raise ChexdsError(f"{name} must be a whole number above 0, not {count!r}.")


def _require_resamples(count: int) -> None:
    if count not in range(200, 20_001):
        raise ChexdsError(f"--resamples must be from 200 to 20000, not {count}.")


def _warn(message: str) -> None:
    warnings.warn(message, ChexdsWarning, stacklevel=3)
