"""The parts of a manuscript, which LaTeX and Word set in their own ways."""

from typing import Any, NamedTuple

from chexds.reporting.sheets import Sheet
from chexds.runs.results import RunResults


class Study(NamedTuple):
    """A run, under the name that the paper gives it."""

    name: str
    results: RunResults
    scores: dict[str, Any]
    """What `chexds evaluate --json` prints."""


class Heading(NamedTuple):
    text: str


class Reference(NamedTuple):
    """To a table or a figure, by its `name`."""

    name: str


class Paragraph(NamedTuple):
    parts: list[str | Reference]


class Table(NamedTuple):
    name: str
    caption: str
    sheet: Sheet


class Picture(NamedTuple):
    name: str
    caption: str
    files: dict[str, bytes]
    """By suffix: `pdf`, `svg` and `png`."""


Block = Heading | Paragraph | Table | Picture
