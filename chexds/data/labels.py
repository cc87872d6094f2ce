"""Label files: NIH's, or a table with `image`, `patient` and a column of 0 and 1 per class."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from chexds.data.names import image_key, patient_key
from chexds.data.tables import Table, find_name, fraction, plain, read_table
from chexds.errors import ChexdsError, refuse, suggestion

NO_FINDING = "No Finding"
NIH_CLASSES = (
    "Atelectasis",
    "Cardiomegaly",
    "Effusion",
    "Infiltration",
    "Mass",
    "Nodule",
    "Pneumonia",
    "Pneumothorax",
    "Consolidation",
    "Edema",
    "Emphysema",
    "Fibrosis",
    "Pleural_Thickening",
    "Hernia",
    NO_FINDING,
)
TRUTH = {"false": 0, "f": 0, "no": 0, "n": 0, "true": 1, "t": 1, "yes": 1, "y": 1}
# Columns that describe an image and are no class, even when they are coded as 0 and 1, with their names in the index.
DETAILS = {
    **dict.fromkeys(["age", "patientage"], "age"),
    **dict.fromkeys(["sex", "gender", "patientsex", "patientgender"], "sex"),
    **dict.fromkeys(["view", "viewposition"], "view"),
    **{name: name for name in ["site", "fold"]},
    **{name: f"label_{name}" for name in ["split", "shard", "offset"]},  # the index has its own
    "followup": "follow_up",
}
NIH_GEOMETRY = re.compile(r"originalimage.*|height\]|y\]")  # its header has unquoted commas


def is_finding(name: str) -> bool:
    return plain(name) not in {"nofinding", "nofindings"}


@dataclass(frozen=True)
class Labels:
    images: list[str]
    patients: list[str]
    classes: list[str]
    targets: np.ndarray
    """(images, classes) of 0 and 1."""
    details: dict[str, list[str]]
    """Columns that ride along, such as sex, age and view."""

    def take(self, rows: Sequence[int]) -> "Labels":
        return Labels(
            [self.images[row] for row in rows],
            [self.patients[row] for row in rows],
            self.classes,
            self.targets[list(rows)],
            {name: [values[row] for row in rows] for name, values in self.details.items()},
        )

    def with_classes(self, names: Sequence[str], source: object) -> "Labels":
        """Only these classes, in this order. `source` is what asked for them."""
        column = {plain(name): number for number, name in enumerate(self.classes)}
        unknown = [f'"{name}".{suggestion(name, self.classes)}' for name in names if plain(name) not in column]
        refuse(f"{source} names classes that the labels do not have", unknown)
        kept = list(dict.fromkeys(column[plain(name)] for name in names))
        return replace(self, classes=[self.classes[number] for number in kept], targets=self.targets[:, kept])

    def rows_of(self, images: Sequence[str], source: object) -> list[int]:
        """Where these images are. `source` is what named them."""
        row = {image_key(image): number for number, image in enumerate(self.images)}
        rows = [row.get(image_key(image), -1) for image in images]
        unknown = [image for image, number in zip(images, rows, strict=True) if number < 0]
        refuse(f"{source} names images that the labels do not have", unknown)
        return rows


def read_labels(path: Path, classes: Sequence[str] | None = None) -> Labels:
    """Read a label file, sorted by image name so that the order of its rows changes nothing."""
    table = read_table(path)
    columns = dict(table.columns)
    patient_column = find_name(columns, ["patient", "patientid"])
    if patient_column is None:
        raise ChexdsError(f'{path} has no column named "patient" (or "Patient ID"), and splits are by patient.')
    patients = columns.pop(patient_column)
    faults = [f"{table.at(row)}: no patient" for row, patient in enumerate(patients) if not patient]

    if findings_column := find_name(columns, ["findinglabels"]):
        found = list(NIH_CLASSES)
        targets = _listed_findings(table, columns.pop(findings_column), faults)
        for name, listed in zip(found, targets.T, strict=True):  # Prepared copies often add a column per class.
            if column := find_name(columns, [plain(name)]):
                differing = np.flatnonzero(_class_column(table, column, columns.pop(column), faults) != listed)
                faults += [f"{table.at(row)}: {column} contradicts {findings_column}." for row in differing.tolist()]
    else:
        found = _class_columns(path, columns, classes)
        targets = np.stack([_class_column(table, name, columns.pop(name), faults) for name in found], axis=1)
    refuse(f"{path} has rows that cannot be read", faults)

    labels = Labels(table.images, patients, found, targets, _details(columns))
    labels = labels.take(_distinct_rows(table, labels))
    return labels.with_classes(classes, "--classes") if classes else labels


def _listed_findings(table: Table, cells: list[str], faults: list[str]) -> np.ndarray:
    """NIH's `Effusion|Mass` as (images, classes). Each distinct cell is parsed once."""
    column = {plain(name): number for number, name in enumerate(NIH_CLASSES)}
    distinct = {cell: number for number, cell in enumerate(dict.fromkeys(cells))}
    targets = np.zeros((len(distinct), len(NIH_CLASSES)), np.uint8)
    wrong = {}
    for cell, number in distinct.items():
        for finding in filter(None, map(str.strip, cell.split("|"))):
            if plain(finding) in column:
                targets[number, column[plain(finding)]] = 1
            else:
                wrong[cell] = f'finding "{finding}" is not one of the 14 classes.{suggestion(finding, NIH_CLASSES)}'
        if not targets[number].any():
            wrong.setdefault(cell, f'no label. Write "{NO_FINDING}" for a normal image.')
        elif targets[number, -1] and targets[number].sum() > 1:
            wrong.setdefault(cell, f'"{cell}" has both a finding and "{NO_FINDING}".')
    faults += [f"{table.at(row)}: {wrong[cell]}" for row, cell in enumerate(cells) if cell in wrong]
    return targets[[distinct[cell] for cell in cells]]


def _class_columns(path: Path, columns: dict[str, list[str]], named: Sequence[str] | None) -> list[str]:
    """The named columns, or those that are mostly 0 and 1: a typing slip must not turn a class into a detail."""
    if named:
        found = {name: find_name(columns, [plain(name)]) for name in named}
        refuse(
            f"{path} has no column for", [f'"{name}".{suggestion(name, columns)}' for name in named if not found[name]]
        )
        return list(dict.fromkeys(filter(None, found.values())))
    classes = []
    for name, cells in columns.items():
        counts = Counter(filter(None, cells))
        binary = sum(count for cell, count in counts.items() if _value(cell) in {0, 1, -1})
        if plain(name) not in DETAILS and 2 * binary > counts.total():
            classes.append(name)
    if not classes:
        raise ChexdsError(f'{path} has neither NIH\'s "Finding Labels" column nor a column of 0 and 1 per class.')
    return classes


def _class_column(table: Table, name: str, cells: list[str], faults: list[str]) -> np.ndarray:
    value = {cell: _value(cell) for cell in set(cells)}
    values = np.array([value[cell] for cell in cells])
    faults += [
        f'{table.at(row)}: {name} is "{cells[row]}", not 0 or 1. If it is no class, name the classes with --classes.'
        for row in np.flatnonzero((values != 0) & (values != 1)).tolist()
    ]
    return (values == 1).astype(np.uint8)


def _value(cell: str) -> float:
    return TRUTH.get(cell.casefold(), fraction(cell))


def _details(columns: dict[str, list[str]]) -> dict[str, list[str]]:
    details: dict[str, list[str]] = {}
    for name, cells in columns.items():
        short = DETAILS.get(plain(name), name)
        if not NIH_GEOMETRY.fullmatch(plain(name)):
            taken = short in details or (short != name and short in columns)
            details[name if taken else short] = cells
    if "age" in details:
        years = {age: _years(age) for age in set(details["age"])}
        details["age"] = [years[age] for age in details["age"]]
    return details


def _years(age: str) -> str:
    """DICOM's ages (060Y, 013M, 001D), which Kaggle's copy keeps, in whole years."""
    match = re.fullmatch(r"(\d+)([YMWD])", age)
    return str(int(match[1]) // {"Y": 1, "M": 12, "W": 52, "D": 365}[match[2]]) if match else age


def _distinct_rows(table: Table, labels: Labels) -> list[int]:
    """One row per image, in the order of their names. A repeated row must agree with the first."""
    first: dict[str, int] = {}
    conflicts = []
    for row, image in enumerate(labels.images):
        earlier = first.setdefault(image_key(image), row)
        if earlier != row and (
            patient_key(labels.patients[earlier]) != patient_key(labels.patients[row])
            or (labels.targets[earlier] != labels.targets[row]).any()
        ):
            conflicts.append(f"{image}: {table.at(earlier)} and {table.at(row)}")
    refuse(f"{table.path} gives one image two different patients or labels", conflicts)
    return [first[key] for key in sorted(first)]
