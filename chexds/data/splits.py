"""Splitting patients into training, validation and test sets."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.sparse import coo_array, csgraph

from chexds.data.cells import TableSource, path_of
from chexds.data.conditions import CONDITION, meeting
from chexds.data.formats import official_split
from chexds.data.formats.generic import METADATA_COLUMNS, read_split
from chexds.data.formats.nih import NIH_PATIENTS
from chexds.data.labels import OUT, SOURCE, SPLITS, Labels
from chexds.data.names import image_key, patient_key
from chexds.errors import ChexdsError, refuse, suggestion

type SplitSource = str | TableSource
"""One of `NAMED_SPLITS`, a condition for the test set, or a table of images and their splits."""
NAMED_SPLITS = ("random", "official", "synthensemble", "folders")
FOLDER_SPLIT = "label_split"
"""The metadata column with the split of an image's folder."""
ENOUGH_TO_CHOOSE_BY = 100
"""Validation images. A tenth of the training set is enough too."""


def split_name(split: SplitSource) -> str:
    """What reports call a split: its keyword, or its file's name."""
    return str(split) if is_condition(split) else (Path(split) if isinstance(split, str) else path_of(split)).name


def is_condition(split: SplitSource) -> bool:
    return not isinstance(split, pd.DataFrame) and bool(CONDITION.fullmatch(str(split))) and not Path(split).is_file()


def make_split(labels: Labels, split: SplitSource, seed: int, lists: Path) -> np.ndarray:
    """Each image's split, as (images,) of `train`, `val`, `test` and `OUT`. `lists` is where the official files are."""
    if not 0 <= seed < 2**32:
        raise ChexdsError(f"The split's seed must be from 0 to {2**32 - 1}, not {seed}.")
    name = split_name(split) if isinstance(split, pd.DataFrame) else str(split)
    if name == "random":
        splits = _draw(labels, {"train": 0.7, "test": 0.2, "val": 0.1}, seed)
    else:
        splits = _given(labels, split, name, lists)
        check_patients(labels.patients, splits.tolist(), f"The split {name}")
        drop_copies(labels, splits)
        if name == "folders" and _too_few_to_choose_by(labels, splits):
            _draw_validation(labels, splits, splits == "train", seed)
    complete_validation(labels, splits, seed)
    if name == "folders" and "test" not in splits:
        raise ChexdsError("The images have no test folder. Add one, or pass --split random.")
    if empty := [subset for subset in SPLITS if subset not in splits]:
        patients = len(set(map(patient_key, labels.patients)))
        raise ChexdsError(
            f"The split {name} leaves no {' or '.join(empty)} image among these {patients:,} patient(s). "
            "Each of train, val and test needs a patient."
        )
    return splits


def complete_validation(labels: Labels, splits: np.ndarray, seed: int) -> None:
    """Each data set that is trained on gets a validation set, if it has none."""
    for source in list(labels.by_source()) or [""]:
        own = labels.sources() == source if source else np.ones(len(splits), bool)
        if "val" not in splits[own]:
            _draw_validation(labels, splits, own & (splits == "train"), seed)


def _too_few_to_choose_by(labels: Labels, splits: np.ndarray) -> bool:
    val = labels.targets[splits == "val"]
    mixed = ((val == 0).any(axis=0) & (val == 1).any(axis=0)).any()
    return not mixed or len(val) < min(ENOUGH_TO_CHOOSE_BY, (splits == "train").sum() / 10)


def _draw_validation(labels: Labels, splits: np.ndarray, among: np.ndarray, seed: int) -> None:
    """An eighth of these images' patients, with their training images in any data set."""
    if among.any():
        rows = np.flatnonzero(among)
        drawn = rows[_draw(labels.take(rows.tolist()), {"train": 7 / 8, "val": 1 / 8}, seed) == "val"]
        groups = patient_groups(labels) if SOURCE in labels.metadata else np.arange(len(splits))
        splits[np.isin(groups, groups[drawn]) & (splits == "train")] = "val"


def keep_last(groups: np.ndarray, splits: np.ndarray) -> None:
    """A group stays only in the last of train, val and test that has it."""
    stage = pd.Series(pd.Index(SPLITS).get_indexer(splits))
    splits[stage < stage.groupby(groups, sort=False).transform("max")] = OUT


def drop_copies(labels: Labels, splits: np.ndarray) -> None:
    keep_last(np.array(labels.pictures(), object), splits)


def patient_groups(labels: Labels) -> np.ndarray:
    """Each image's patient, as (images,) of numbers from 0. Patients who share a picture count as one."""
    patient_of = pd.factorize(np.array(list(map(patient_key, labels.patients)), object), sort=True)[0]
    pictures = np.array(labels.pictures(), object)
    first_with_picture = pd.Series(patient_of).groupby(pictures, sort=False).transform("first")
    links = coo_array((np.ones(len(pictures)), (patient_of, first_with_picture)), [patient_of.max() + 1] * 2)
    return csgraph.connected_components(links, directed=False)[1][patient_of]


def check_patients(patients: Sequence[str], splits: Sequence[str], source: str) -> None:
    """Refuse a patient who is in two splits."""
    rows = pd.DataFrame({"key": list(map(patient_key, patients)), "patient": patients, "split": splits})
    pairs = rows[rows["split"] != OUT].drop_duplicates(["key", "split"])
    groups = pairs[pairs["key"].duplicated(keep=False)].groupby("key", sort=False)
    leaks = [f"patient {group['patient'].min()}: {', '.join(group['split'])}" for _, group in groups]
    refuse(f"{source} has patients in more than one set. Move all of a patient's images into one", leaks)


def make_folds(labels: Labels, count: int, seed: int) -> np.ndarray:
    """Each image's fold, as (images,) of numbers from 0. Patients stay whole, and rare findings spread out."""
    return _draw(labels, {str(fold): 1 / count for fold in range(count)}, seed).astype(int)


def with_fold(labels: Labels, splits: np.ndarray, fold: int, count: int, seed: int) -> np.ndarray:
    """`splits` with the same test set. Of all other patients, one of `count` folds validates and the rest train."""
    splits, rest = splits.copy(), np.flatnonzero(np.isin(splits, ["train", "val"]))
    folds = make_folds(labels.take(rest.tolist()), count, seed)
    if len(set(folds.tolist())) < count:
        raise ChexdsError(f"The patients outside the test set are too few for {count} folds.")
    splits[rest] = np.where(folds == fold, "val", "train")
    return splits


def _draw(labels: Labels, shares: dict[str, float], seed: int) -> np.ndarray:
    """Assign patients by their rarest class first, each to the split that is furthest below its share of that class.

    A split with no case of the class is served first, so a class that three patients have reaches three splits.
    """
    patient_of = patient_groups(labels)
    marks, names = labels.targets == 1, [*labels.classes, ""]
    if (sources := labels.sources()) is not None:  # Each data set gets its share, of its patients and of each class.
        marks = np.hstack(
            [np.c_[marks, np.ones(len(marks), bool)] & (sources == name)[:, None] for name in labels.by_source()]
        )
        names = [f"{source}/{name}" for source in labels.by_source() for name in names] + [""]
    # The last column, which every patient has, assigns those with no class and evens the totals.
    has = np.zeros((patient_of.max() + 1, len(names)), bool)
    has[:, -1] = True
    images, classes = marks.nonzero()
    has[patient_of[images], classes] = True

    # RandomState's stream is frozen, so a seed gives the same split under every NumPy release.
    order = np.random.RandomState(seed).permutation(len(has))
    share = list(shares.values())
    place = np.full(len(has), -1)
    cases = has.sum(axis=0)
    for column in sorted(range(len(names)), key=lambda column: (cases[column], not names[column], names[column])):
        counts = np.bincount(place[has[:, column] & (place >= 0)], minlength=len(share)).tolist()
        for patient in order[has[order, column] & (place[order] < 0)]:
            needs = [count and (count + 0.5) / part for count, part in zip(counts, share, strict=True)]
            place[patient] = chosen = needs.index(min(needs))
            counts[chosen] += 1
    for empty in np.setdiff1d(range(len(share)), place):  # as when each of a few patients has a class of their own
        if max(counts := np.bincount(place).tolist()) > 1:
            place[order[place[order] == counts.index(max(counts))][-1]] = empty
    return np.array(list(shares), "U5")[place[patient_of]]


def _given(labels: Labels, split: SplitSource, name: str, lists: Path) -> np.ndarray:
    if name == "synthensemble":
        return _synthensemble(labels)
    if name == "folders":
        if not set(given_splits := labels.metadata.get(FOLDER_SPLIT, [""])) <= set(SPLITS):
            raise ChexdsError("The split folders is for images that lay in train, val and test folders.")
        return np.array(given_splits, "U5")
    if is_condition(split):
        columns = labels.columns()
        columns |= {alias: columns[short] for alias, short in METADATA_COLUMNS.items() if short in columns}
        held_out = np.where(meeting(name, columns, "--split", "the table of labels"), "test", "train")
        keep_last(patient_groups(labels), held_out)
        return held_out
    if name != "official" and not isinstance(split, pd.DataFrame) and not (split := Path(split)).is_file():
        hint = suggestion(name, NAMED_SPLITS)
        raise ChexdsError(
            f'The split "{name}" is no file, no condition such as site=B, and none of {", ".join(NAMED_SPLITS)}.{hint}'
        )
    given = official_split(lists) if name == "official" else read_split(split)
    split_of: dict[str, str] = {}
    twice = [image for image, subset in given.items() if split_of.setdefault(image_key(image), subset) != subset]
    refuse(f"The split {name} puts images in two sets", twice)
    splits = [split_of.get(image_key(image), "") for image in labels.images]
    for source, rows in labels.by_source().items():  # Pooled images may have gained their data set's name.
        for row in rows:
            splits[row] = splits[row] or split_of.get(image_key(labels.images[row].removeprefix(f"{source}/")), "")
    unplaced = [image for image, subset in zip(labels.images, splits, strict=True) if not subset]
    refuse(f"The split {name} does not place these labelled images. Add them, or remove their labels", unplaced)
    return np.array(splits, "U5")


def _synthensemble(labels: Labels) -> np.ndarray:
    """The paper's test patients: scikit-learn's train_test_split(test_size=0.2, random_state=85) of NIH's IDs."""
    everyone = [str(number + 1) for number in np.random.RandomState(85).permutation(NIH_PATIENTS)]
    test = set(everyone[: math.ceil(0.2 * NIH_PATIENTS)])
    patients = [patient_key(patient) for patient in labels.patients]
    refuse("The split synthensemble is for NIH's patients, and these are not", sorted(set(patients) - set(everyone)))
    return np.array(["test" if patient in test else "train" for patient in patients], "U5")
