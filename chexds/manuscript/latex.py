"""The manuscript as LaTeX: results.tex for the user's own document, a file per table, and main.tex to compile them."""

import re
from collections.abc import Sequence

from chexds.manuscript.blocks import Block, Heading, Paragraph, Reference, Table
from chexds.manuscript.figures import MILLIMETRES
from chexds.reporting.table_files import latex_escaped, latex_tabular

ROWS_ON_A_PAGE = 42
MAIN = r"""\documentclass[10pt]{article}
\usepackage[a4paper, margin=22mm]{geometry}
\usepackage{booktabs, graphicx, iftex}
\ifPDFTeX
UNKNOWN\else
\usepackage{fontspec}
\fi
\emergencystretch=3em
\begin{document}
\input{results}
\end{document}
"""
KNOWN = re.compile("[ -~\n°“”…µ±À-ÏÑ-Ýß-ïñ-ýÿ]")
"""What pdfLaTeX sets with no further package."""


def files(blocks: Sequence[Block]) -> dict[str, str]:
    tables = {f"{block.name}.tex": _table(block) for block in blocks if isinstance(block, Table)}
    body = "% Needs \\usepackage{booktabs, graphicx}.\n" + "\n\n".join(map(_block, blocks)) + "\n"
    # Other characters need LuaLaTeX and a font that has them. pdfLaTeX shows their code, and does not stop.
    unknown = sorted(set(KNOWN.sub("", body + "".join(tables.values()))))
    declared = "".join(f"\\DeclareUnicodeCharacter{{{ord(one):04X}}}{{[U+{ord(one):04X}]}}\n" for one in unknown)
    return {**tables, "results.tex": body, "main.tex": MAIN.replace("UNKNOWN", declared)}


def _block(block: Block) -> str:
    if isinstance(block, Heading):
        return rf"\section*{{{latex_escaped(block.text)}}}"
    if isinstance(block, Paragraph):
        return "".join(map(_inline, block.parts)).strip()
    if isinstance(block, Table):
        return rf"\input{{{block.name}}}"
    lines = [rf"\includegraphics[width={MILLIMETRES}mm]{{{block.name}.pdf}}", _caption(block.caption, block.name)]
    return "\n".join([r"\begin{figure}[htbp]", r"\centering", *lines, r"\end{figure}"])


def _inline(part: str | Reference) -> str:
    if isinstance(part, str):
        return _with_minus(latex_escaped(part))
    return rf"{part.name.partition('-')[0].capitalize()}~\ref{{{part.name}}}"


def _with_minus(text: str) -> str:
    return re.sub(r"(?<![\w.])-(?=0\.\d)", "$-$", text)


def _caption(text: str, label: str) -> str:
    return rf"\caption{{{latex_escaped(text)}}}\label{{{label}}}"


def _table(table: Table) -> str:
    """A long one goes on in further floats, and a wide one shrinks to the line."""
    sheet, floats = table.sheet, []
    for start in range(0, len(sheet.body), ROWS_ON_A_PAGE):
        foot = sheet.foot * (start + ROWS_ON_A_PAGE >= len(sheet.body))
        rows = [[sheet.head], sheet.body[start : start + ROWS_ON_A_PAGE], foot]
        tabular = _with_minus(latex_tabular(rows, [False, *[True] * (len(sheet.head) - 1)]))
        caption = rf"Table~\ref{{{table.name}}}, continued.\par" if start else _caption(table.caption, table.name)
        fitted = rf"\resizebox{{\ifdim\width>\linewidth\linewidth\else\width\fi}}{{!}}{{{tabular}}}"
        floats.append(
            "\n".join(
                [r"\begin{table*}[tbp]", r"\centering\small", caption, r"\smallskip", fitted, r"\end{table*}", ""]
            )
        )
    return "\n".join(floats)
