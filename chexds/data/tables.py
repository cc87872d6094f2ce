"""Tables with a row per image: label, split, index and prediction files."""

import csv
import gzip
import io
import math
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from chexds.errors import ChexdsError, refuse

IMAGE_COLUMNS = ("image", "imageindex", "imageid", "imagename", "filename", "file", "path")
HEADER_WITHIN = 50  # lines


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


@dataclass(frozen=True)
class Table:
    path: Path
    images: list[str]
    columns: dict[str, list[str]]
    """Every named column besides that of the images."""
    rows: list[int]
    """Each image's line in the file."""

    def at(self, position: int) -> str:
        return f"row {self.rows[position]}"


def read_table(path: Path) -> Table:
    """Read a table split by commas, semicolons or tabs. Its header is the first line that names an image column."""
    opener = gzip.open if path.suffix == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
            lines = file.readlines()
        start, delimiter = _find_header(path, lines)
        reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
        records = {start + reader.line_num: cells for cells in reader if "".join(cells).strip()}  # noqa: B035
    except UnicodeDecodeError as error:
        raise ChexdsError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from error
    except (csv.Error, gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise ChexdsError(f"{path} is damaged: {error}.") from error

    header = [name.strip() for name in records.pop(next(iter(records)))]
    while not header[-1]:
        header.pop()
    width = len(header)
    repeats = Counter(plain(name) for name in header)
    refuse(f"{path} has a column twice", [name for name in header if plain(name) and repeats[plain(name)] > 1])
    refuse(
        f"{path} has rows that do not fit its header of {width} columns",
        [
            f"row {row}: {len(cells)} cells"
            for row, cells in records.items()
            if len(cells) < width or "".join(cells[width:]).strip()
        ],
    )
    if not records:
        raise ChexdsError(f"{path} has a header and no rows.")

    by_column = zip(header, zip(*records.values(), strict=False), strict=False)
    columns = {name: list(map(str.strip, cells)) for name, cells in by_column if plain(name)}
    images = columns.pop(find_name(columns, IMAGE_COLUMNS) or "")
    unnamed = [f"row {row}" for row, image in zip(records, images, strict=True) if not image]
    refuse(f"{path} has rows with no image name", unnamed)
    return Table(path, images, columns, list(records))


def _find_header(path: Path, lines: list[str]) -> tuple[int, str]:
    for number, line in enumerate(lines[:HEADER_WITHIN]):
        for delimiter in ",;\t":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if sum(bool(cell.strip()) for cell in cells) > 1 and find_name(cells, IMAGE_COLUMNS):
                return number, delimiter
    raise ChexdsError(f'{path} has no header with a column named "image" (or "Image Index") and a column beside it.')


def csv_text(columns: Mapping[str, Collection[object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows(zip(*columns.values(), strict=True))
    return text.getvalue()
