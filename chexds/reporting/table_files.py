"""One table as CSV, Markdown and LaTeX."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from chexds.data.tables import csv_text
from chexds.runs.run_folder import TABLE_SUFFIXES
from chexds.storage import write_text

LATEX_WORDS = {
    "\\": "textbackslash",
    "~": "textasciitilde",
    "^": "textasciicircum",
    "<": "textless",
    ">": "textgreater",
    "|": "textbar",
}


def write_table(path: Path, rows: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> None:
    """Write `path` with each suffix. Columns that no row fills are left out, and only the CSV keeps every digit."""
    cells = {name: [row.get(name) for row in rows] for name in columns}
    cells = {name: values for name, values in cells.items() if any(value is not None for value in values)}
    numeric = [all(not isinstance(value, str) for value in values) for values in cells.values()]
    lines = [
        list(cells),
        *zip(*([_shown(name, value) for value in values] for name, values in cells.items()), strict=True),
    ]
    texts = [csv_text(cells), _markdown(lines, numeric), latex_tabular([lines[:1], lines[1:]], numeric)]
    for suffix, text in zip(TABLE_SUFFIXES, texts, strict=True):
        write_text(path.with_suffix(suffix), text)


def class_title(name: str, taken: Sequence[str]) -> str:
    """Of a class's column, in a table that has other columns."""
    return f"{name} (class)" if name in taken else name


def _shown(column: str, value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.1f}" if column.endswith(("(M)", "(%)")) else f"{value:.4f}"
    return "" if value is None else f"{value:,}" if isinstance(value, int) else value


def _markdown(lines: list[Sequence[str]], numeric: list[bool]) -> str:
    header, *body = ([re.sub(r"([|*\\<])", r"\\\1", cell) for cell in line] for line in lines)
    rule = ["---:" if right else "---" for right in numeric]
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, rule, *body])


def latex_escaped(text: str) -> str:
    return re.sub(
        r"[&%$#_{}\\~^<>|]", lambda m: rf"\{LATEX_WORDS[m[0]]}{{}}" if m[0] in LATEX_WORDS else "\\" + m[0], text
    )


def latex_tabular(groups: Sequence[Sequence[Sequence[str]]], numeric: Sequence[bool]) -> str:
    """Groups of rows, with booktabs' rules between them."""

    def line(cells: Sequence[str]) -> str:
        # At the start of a row, [ and * would belong to the command that ends the row before.
        return "{}" * cells[0].startswith(("[", "*")) + " & ".join(map(latex_escaped, cells)) + r" \\"

    body = "\n\\midrule\n".join("\n".join(map(line, rows)) for rows in groups if rows)
    begin = rf"\begin{{tabular}}{{{''.join('r' if right else 'l' for right in numeric)}}}"
    return "\n".join(
        [r"% Needs \usepackage{booktabs}.", begin, r"\toprule", body, r"\bottomrule", r"\end{tabular}", ""]
    )
