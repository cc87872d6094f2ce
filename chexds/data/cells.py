"""The cells of a text table, an Excel sheet or a DataFrame, as text."""

import bz2
import csv
import datetime
import gzip
import io
import lzma
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from chexds.data import limits
from chexds.data.names import is_stray
from chexds.errors import ChexdsError, first_line, suggestion

type TableSource = Path | pd.DataFrame
IsHeader = Callable[[Sequence[str]], bool]
HEADER_WITHIN = 50  # lines
VERBATIM = {"dtype": object, "na_filter": False, "skip_blank_lines": False, "skipinitialspace": True}
OPENERS: dict[str, Callable[[Path], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


class NoHeader(ChexdsError):
    def __init__(self, lines: Iterable[Sequence[str]]) -> None:
        self.likeliest = max(([cell.strip() for cell in cells if cell.strip()] for cells in lines), key=len, default=[])


def path_of(source: TableSource) -> Path:
    """What messages call it. The files that go with a DataFrame are looked for in the current folder."""
    return source if isinstance(source, Path) else Path("DataFrame")


def read_cells(source: TableSource, is_header: IsHeader, sheet: str | None = None, own: bool = False) -> pd.DataFrame:
    """The header and the rows after it, indexed by their number in the file. Cells that a short row lacks are None.

    chexds's `own` tables are UTF-8, and may exceed the limits by the columns that it adds.
    """
    if own and isinstance(source, Path):
        return pd.read_csv(source, header=None, **VERBATIM)
    if isinstance(source, pd.DataFrame):
        frame = source.reset_index() if any(name not in {None, *source} for name in source.index.names) else source
        rows = np.vstack([np.array(list(map(str, frame.columns)), object), frame.to_numpy(object)])
        return _from_header({"": pd.DataFrame(rows, range(-1, len(frame)), dtype=object)}, is_header, source)
    limits.check(source.stat().st_size, limits.FILE_BYTES, f"{source.name} has {{}} bytes")
    if source.suffix.casefold() in {".xlsx", ".xlsm", ".xls"}:
        return _from_header(_read_sheets(source, sheet), is_header, source)
    if sheet is not None:
        raise ChexdsError(f"{source} is no Excel workbook, so it has no sheet to choose. Drop --sheet.")
    try:
        return _read_text(source, _text_of(source), is_header)
    except (csv.Error, ValueError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, OSError) as error:
        if getattr(error, "filename", None):
            raise
        raise ChexdsError(f"{source} is damaged: {first_line(error)}.") from error


@contextmanager
def _unpacked(path: Path) -> Iterator[IO[bytes]]:
    if path.suffix.casefold() != ".zip":
        with OPENERS.get(path.suffix.casefold(), lambda path: path.open("rb"))(path) as file:
            yield file
        return
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/") and not is_stray(name)]
        if len(names) != 1 or archive.getinfo(names[0]).flag_bits & 1:
            raise ChexdsError(f"{path} holds {len(names)} files, or has a password. Unpack it, and name the table.")
        with archive.open(names[0]) as file:
            yield file


def _text_of(path: Path) -> IO[str]:
    """Its size is checked before anything is parsed, so that a file over the limits is refused in seconds."""
    from bs4.dammit import UnicodeDammit

    with _unpacked(path) as file:
        content = file.read(limits.FILE_BYTES + 1)
    limits.check(len(content), limits.FILE_BYTES, f"{path.name} has at least {{}} bytes")
    limits.check(content.count(b"\n") - HEADER_WITHIN, limits.ROWS, f"{path.name} has at least {{}} rows")
    content = (UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or "").encode()
    if b"\0" in content:  # pandas would end a cell there.
        line = content.count(b"\n", 0, content.index(b"\0")) + 1
        raise ChexdsError(f"{path}, line {line} has a NUL character: it is damaged, or no text file. Save it anew.")
    return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig", newline="")


def _read_text(path: Path, file: IO[str], is_header: IsHeader) -> pd.DataFrame:
    def lines_from(start: int) -> IO[str]:
        file.seek(0)
        list(islice(file, start))
        return file

    tried = {
        (start, delimiter): next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        for start, line in enumerate(islice(lines_from(0), HEADER_WITHIN))
        for delimiter in ",;\t"
    }
    if not (found := [place for place, cells in tried.items() if is_header(cells)]):
        raise NoHeader(tried.values())
    start, delimiter = found[0]
    # pandas pads short rows with empty cells, which would pass a file that was cut off.
    widths = np.fromiter(map(len, csv.reader(lines_from(start), delimiter=delimiter, skipinitialspace=True)), int)
    limits.check(widest := int(widths.max()), limits.COLUMNS, f"{path} has {{}} columns")
    limits.check(widest * len(widths), limits.FILE_BYTES, f"{path} has {{}} cells")
    limits.check(int(np.count_nonzero(widths)) - 1, limits.ROWS, f"{path} has {{}} rows")
    cells = pd.read_csv(lines_from(start), sep=delimiter, names=range(widths.max()), **VERBATIM)
    return cells.mask(widths[:, None] <= np.arange(widths.max()), None).set_axis(cells.index + start + 1)


def _read_sheets(path: Path, wanted: str | None) -> dict[str, pd.DataFrame]:
    try:
        if zipfile.is_zipfile(path):
            unpacked = sum(member.file_size for member in zipfile.ZipFile(path).infolist())
            limits.check(unpacked, limits.FILE_BYTES, "Unpacked, the workbook has {} bytes")
        with warnings.catch_warnings(action="ignore"):  # about styles and validation rules
            sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False)
    except (ChexdsError, PermissionError):
        raise
    except Exception as error:  # The readers raise many types on damaged files.
        raise ChexdsError(f"{path} is damaged, or no Excel workbook: {first_line(error)}.") from error
    if wanted is not None and wanted not in sheets:
        raise ChexdsError(f'{path} has no sheet "{wanted}".{suggestion(wanted, sheets)}')
    return {
        name: rows.map(_as_stored).set_axis(rows.index + 1) for name, rows in sheets.items() if wanted in {None, name}
    }


def _as_stored(cell: object) -> str:
    """pandas gives a formula that failed as NaN, and a number that Excel has rounded as a whole one."""
    return "#N/A" if pd.isna(cell) else _text(float(cell) if type(cell) is int else cell)


def _from_header(sheets: dict[str, pd.DataFrame], is_header: IsHeader, source: TableSource) -> pd.DataFrame:
    tops = {name: rows.head(HEADER_WITHIN).map(_text).to_numpy().tolist() for name, rows in sheets.items()}
    if not (found := [name for name, top in tops.items() if any(map(is_header, top))]):
        raise NoHeader(cells for top in tops.values() for cells in top)
    if len(found) > 1:
        raise ChexdsError(f"{path_of(source)} has tables in the sheets {', '.join(found)}. Choose one with --sheet.")
    rows = sheets[found[0]].iloc[list(map(is_header, tops[found[0]])).index(True) :]
    limits.check(len(rows) - 1, limits.ROWS, f"{path_of(source)} has {{}} rows")
    limits.check(rows.shape[1], limits.COLUMNS, f"{path_of(source)} has {{}} columns")
    return rows.map(_text).astype(object)


def _text(cell: object) -> str:
    if isinstance(cell, list | tuple | set | np.ndarray):
        return "|".join(map(str, cell))
    if pd.isna(cell):
        return ""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e15:  # Above that, digits may have been lost.
        return str(int(cell))
    return cell.isoformat(" ").removesuffix(" 00:00:00") if isinstance(cell, datetime.datetime) else str(cell)
