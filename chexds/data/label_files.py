"""The one reader of label files: NIH's, CheXpert's, MIMIC's, and any table of images, patients and labels."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from chexds.data import dialects, limits
from chexds.data.findings import FindingLists, column_targets, holds_labels
from chexds.data.labels import NIH_CLASSES, PIXEL_HASH, Labels
from chexds.data.names import image_key, patient_key
from chexds.data.reading import Reading
from chexds.data.tables import IMAGE_COLUMNS, NoKeyColumn, Table, find_name, plain, read_table
from chexds.errors import ChexdsError, refuse, suggestion

Columns = dict[str, list[str]]
PATIENT_COLUMNS = ("patient", "patientid", "subjectid", "subject", "mrn", "patientnumber", "patientno", "pid")
LIST_COLUMNS = ("findinglabels", "findings", "finding", "labels", "label", "diagnoses", "diagnosis")
INDEX_COLUMNS = ("image", "patient", "split", "shard", "offset", PIXEL_HASH)
# Columns that describe an image and are no class, even when they are coded as 0 and 1, with their names in the index.
DETAILS = {
    **dict.fromkeys(["age", "patientage"], "age"),
    **dict.fromkeys(["sex", "gender", "patientsex", "patientgender"], "sex"),
    **dict.fromkeys(["view", "viewposition", "ap/pa"], "view"),
    **{name: name for name in ["site", "fold"]},
    **{plain(name): f"label_{name}" for name in INDEX_COLUMNS},  # the index has its own
    "followup": "follow_up",
}
ROW_NUMBERS = {"unnamed:0", "index", "row", "no", "nr", "id"}
NIH_GEOMETRY = re.compile(r"originalimage.*|height\]|y\]")  # its header has unquoted commas
ROUNDED = re.compile(r"\d[.,]\d+[eE]\+\d+")


class LabelFile(NamedTuple):
    path: Path
    labels: Labels
    """Sorted by image name, so that the order of rows changes nothing."""
    has_patients: bool
    """If not, each image stands in for its patient."""
    filtered: list[str]
    """The images that `where` dropped."""
    reading: Reading
    """With the policies that applied."""

    def require_patients(self) -> None:
        if not self.has_patients:
            raise ChexdsError(
                f'{self.path} has no column named "patient", and splits are by patient. Name the column with '
                "--patient-column, or pass --patient-per-image if no two images are of one person."
            )


def read_label_file(path: Path, reading: Reading = Reading()) -> LabelFile:
    whole = _read_table(path, reading)
    table, filtered = _filtered(whole, reading.where or [])
    columns, faults = dict(table.columns), list[str]()
    if dialects.chexpert_columns(columns):
        reading = dialects.with_usual_policy(reading)
    patients = _patients(table, columns, reading, faults)
    classes, targets = _targets(table, columns, reading, faults)
    refuse(f"{path} has rows that cannot be read", faults)
    taken = [name for name in classes if plain(name) in map(plain, INDEX_COLUMNS)]
    refuse(f"{path} has classes with names that the index needs. Rename them", taken)

    labels = Labels(table.images, patients or table.images, classes, targets, _details(columns))
    labels = labels.take(_distinct_rows(table, labels))
    labels = labels.with_classes(reading.classes, "--classes") if reading.classes else labels
    return LabelFile(path, labels, patients is not None, filtered, reading)


def _read_table(path: Path, reading: Reading) -> Table:
    if reading.image_column:
        return read_table(path, [plain(reading.image_column)], reading.sheet)
    try:
        return read_table(path, IMAGE_COLUMNS, reading.sheet)
    except NoKeyColumn as error:
        try:
            studies = read_table(path, [dialects.MIMIC_STUDY], reading.sheet)
        except NoKeyColumn:
            raise error from None
        if not (find_name(studies.columns, ["subjectid"]) and dialects.chexpert_columns(studies.columns)):
            raise
    return dialects.by_image(studies)


def _column(path: Path, columns: Columns, name: str) -> str:
    if found := find_name(columns, [plain(name)]):
        return found
    raise ChexdsError(f'{path} has no column "{name}".{suggestion(name, columns) or " It has " + ", ".join(columns)}')


def _filtered(table: Table, conditions: Sequence[str]) -> tuple[Table, list[str]]:
    if not conditions:
        return table, []
    columns, kept = {**table.columns, **_details(table.columns)}, np.ones(len(table.images), bool)
    for condition in conditions:
        if not (match := re.fullmatch(r"(.+?)(!?=)(.*)", condition)):
            raise ChexdsError(f'--where "{condition}" must look like view=PA,AP or view!=LATERAL.')
        cells = columns[_column(table.path, columns, match[1])]
        key = {cell: patient_key(cell) for cell in set(cells)}
        values = {patient_key(value.strip()) for value in match[3].split(",")}
        if not values & set(key.values()):
            some = ", ".join(f'"{cell}"' for cell in sorted(key)[:12])
            raise ChexdsError(f'--where "{condition}" names no value of that column in {table.path}, which has {some}.')
        kept &= np.array([key[cell] in values for cell in cells]) == (match[2] == "=")
    if not (rows := np.flatnonzero(kept).tolist()):
        raise ChexdsError(f"No row of {table.path} meets --where.")

    def take(cells: Sequence) -> list:
        return [cells[row] for row in rows]

    own = Table(table.path, take(table.images), {n: take(c) for n, c in table.columns.items()}, take(table.rows))
    return own, sorted(set(table.images) - set(own.images))


def _patients(table: Table, columns: Columns, reading: Reading, faults: list[str]) -> list[str] | None:
    named = reading.patient_column and _column(table.path, columns, reading.patient_column)
    name = named or find_name(columns, PATIENT_COLUMNS)
    patients = columns.pop(name) if name else dialects.patients_in_paths(table.images)
    if patients is None:
        return table.images if reading.patient_per_image else None
    if reading.patient_per_image:
        raise ChexdsError(f"{table.path} names patients, so --patient-per-image would let them cross splits. Drop it.")
    wrong = {
        id: f"a spreadsheet has rounded the patient to {id}. Export IDs as text."
        for id in set(patients)
        if ROUNDED.fullmatch(id)
    }
    wrong[""] = "no patient"
    faults += [f"{table.at(row)}: {wrong[patient]}" for row, patient in enumerate(patients) if patient in wrong]
    return patients


def _targets(table: Table, columns: Columns, reading: Reading, faults: list[str]) -> tuple[list[str], np.ndarray]:
    """The classes and (images, classes). Their columns leave `columns`."""
    path, named = table.path, reading.classes or []
    if reading.findings_column:
        return _from_list(table, columns, _column(path, columns, reading.findings_column), reading, faults)
    lists = [name for name, cells in columns.items() if plain(name) in LIST_COLUMNS and not holds_labels(cells)]
    listed = find_name(lists, LIST_COLUMNS)
    if listed and plain(listed) == LIST_COLUMNS[0]:
        return _from_list(table, columns, listed, reading, faults)
    if named:
        found = [find_name(columns, [plain(name)]) for name in named]
        classes = [] if listed and not all(found) else list(dict.fromkeys(_column(path, columns, n) for n in named))
    else:
        classes = _class_columns(columns)
        if (
            listed
            and classes
            and any(columns[listed])
            and not any(map(FindingLists(columns[listed]).mentions, classes))
        ):
            raise ChexdsError(
                f'{path} has both a column "{listed}" and columns of 0 and 1 ({", ".join(classes)}). '
                f"Say which holds the labels, with --findings-column or --classes."
            )
    if listed and not classes:
        return _from_list(table, columns, listed, reading, faults)
    if not classes:
        raise ChexdsError(
            f"{path} has neither a column of 0 and 1 per class nor a list of findings. --findings-column names one."
        )
    limits.check(len(classes), limits.CLASSES, f"{path} has {{}} classes")
    return classes, np.stack([column_targets(table, n, columns.pop(n), reading, faults) for n in classes], axis=1)


def _class_columns(columns: Columns) -> list[str]:
    usual = dialects.chexpert_columns(columns)  # In a part of CheXpert, a whole column may be blank.
    no_class = {*DETAILS, *ROW_NUMBERS}
    return [
        name
        for name, cells in columns.items()
        if name in usual or (plain(name) not in no_class and holds_labels(cells))
    ]


def _from_list(
    table: Table, columns: Columns, name: str, reading: Reading, faults: list[str]
) -> tuple[list[str], np.ndarray]:
    lists = FindingLists(columns.pop(name))
    nih = not reading.findings_column and plain(name) == LIST_COLUMNS[0] and lists.is_nih()
    if not (classes := list(NIH_CLASSES) if nih else lists.own_classes(table.path)):
        raise ChexdsError(f'{table.path} lists no finding in its column "{name}".')
    targets = lists.targets(table, classes, {} if nih else lists.slips(classes, reading.classes or []), reading, faults)
    for finding, listed in zip(classes, targets.T, strict=True):  # Prepared copies often add a column per class.
        if column := find_name(columns, [plain(finding)]):
            own = column_targets(table, column, columns.pop(column), replace(reading, blank="negative"), faults)
            faults += [
                f"{table.at(row)}: {column} contradicts {name}." for row in np.flatnonzero(own != listed).tolist()
            ]
    return classes, targets


def _details(columns: Columns) -> Columns:
    details: Columns = {}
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
