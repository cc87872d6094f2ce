"""Tables with a row per image: label, split, index and prediction files."""

import csv
import io
import math
import re
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO

from chexds.data import limits
from chexds.data.cells import NoHeader, Row, read_rows
from chexds.errors import ChexdsError, refuse

IMAGE_COLUMNS = (
    *("image", "imageindex", "imageid", "imagename", "filename", "file", "path"),
    *("imagepath", "imagefile", "filepath", "dicomid", "dicom", "dicomfile", "dicompath", "sopinstanceuid"),
)
CHUNK = 2000  # rows
FORMULA = re.compile(r"'*[=+\-@\t\r].", re.DOTALL)
"""What a spreadsheet would run. Such text is written after an apostrophe, which reading takes off again."""


def plain(name: str) -> str:
    """A column or class name without its case, spaces and separators, for comparing."""
    return re.sub(r"[\s_.#-]+", "", name).casefold()


def find_name(names: Iterable[str], wanted: Sequence[str]) -> str | None:
    """The first of the `wanted` plain names that is among `names`, as it is spelled there."""
    spelled = {plain(name): name for name in names}
    return next((spelled[name] for name in wanted if name in spelled), None)


def fraction(cell: str) -> float:
    """A label or probability, or NaN. Neither has thousands, so a comma is its decimal mark."""
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan


class NoKeyColumn(ChexdsError):
    pass


@dataclass(frozen=True)
class Table:
    path: Path
    images: list[str]
    columns: dict[str, list[str]]
    """Every named column besides that of the images."""
    rows: Sequence[int]
    """Each image's line in the file."""

    def at(self, position: int) -> str:
        return f"row {self.rows[position]}"


def read_table(path: Path, keys: Sequence[str] = IMAGE_COLUMNS, sheet: str | None = None) -> Table:
    """Read a text or Excel table. Its header is the first row with one of the `keys`, which then names the images."""

    def is_header(cells: Sequence[str]) -> bool:
        return sum(bool(cell.strip()) for cell in cells) > 1 and bool(find_name(cells, keys))

    rows = read_rows(path, is_header, sheet)
    try:
        header = as_read(next(rows)[1])
    except NoHeader as error:
        seen = f" Its fullest row has: {', '.join(error.likeliest)[:300]}." if error.likeliest else ""
        raise NoKeyColumn(
            f'{path} has no header with a column named "{keys[0]}" and a column beside it.{seen} '
            "In a label file, --image-column names another."
        ) from None
    while not header[-1]:
        header.pop()
    limits.check(len(header), limits.COLUMNS, f"{path} has {{}} columns")
    repeats = Counter(plain(name) for name in header)
    refuse(f"{path} has a column twice", [name for name in header if plain(name) and repeats[plain(name)] > 1])

    numbers, by_column = _columns(path, rows, len(header))
    if not numbers:
        raise ChexdsError(f"{path} has a header and no rows.")
    columns = {name: cells for name, cells in zip(header, by_column, strict=True) if plain(name)}
    images = columns.pop(find_name(columns, keys) or "")
    unnamed = [f"row {row}" for row, image in zip(numbers, images, strict=True) if not image]
    refuse(f"{path} has rows with no image name", unnamed)
    return Table(path, images, columns, numbers)


def _columns(path: Path, rows: Iterator[Row], width: int) -> tuple[Sequence[int], list[list[str]]]:
    numbers, misfits = array("q"), []
    columns: list[list[str]] = [[] for _ in range(width)]
    while chunk := list(islice(rows, CHUNK)):
        chunk = [row for row in chunk if (row[1] and row[1][0].strip()) or "".join(row[1]).strip()]
        misfits += [
            f"row {number}: {len(cells)} cells"
            for number, cells in chunk
            if len(cells) != width and (len(cells) < width or "".join(cells[width:]).strip())
        ]
        numbers.extend(number for number, _ in chunk)
        for column, cells in zip(columns, zip(*(cells for _, cells in chunk), strict=False), strict=False):
            column += as_read(cells)
    refuse(f"{path} has rows that do not fit its header of {width} columns", misfits)
    return numbers, columns


def as_read(cells: Sequence[str]) -> list[str]:
    """Equal cells become one string, which is most of a large table's memory."""
    texts = list(map(str.strip, cells))
    if "'" in "".join(texts):
        texts = [text[1:] if text.startswith("'") and FORMULA.match(text) else text for text in texts]
    shared: dict[str, str] = {}
    return list(map(shared.setdefault, texts, texts))


def _as_written(cells: Iterable[object]) -> Iterator[object]:
    for cell in cells:
        yield f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) and math.isnan(fraction(cell)) else cell


def write_csv(file: IO[str], columns: Mapping[str, Collection[object]]) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(_as_written(columns))
    # Few columns need a look at each cell.
    safe = (_as_written(own) if _has_formula(own) else own for own in columns.values())
    writer.writerows(zip(*safe, strict=True))


def _has_formula(cells: Collection[object]) -> bool:
    return str in set(map(type, cells)) and any(isinstance(cell, str) and FORMULA.match(cell) for cell in set(cells))


def csv_text(columns: Mapping[str, Collection[object]]) -> str:
    text = io.StringIO()
    write_csv(text, columns)
    return text.getvalue()
