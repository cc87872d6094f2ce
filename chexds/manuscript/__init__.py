"""`chexds paper`: a results section, with its methods paragraph, its figures and a CLAIM checklist."""

from collections.abc import Sequence
from pathlib import Path

from chexds.errors import ChexdsError
from chexds.manuscript import claim, content, latex, word
from chexds.manuscript.blocks import Picture, Study
from chexds.ownership import LOCK, Owner
from chexds.runs.run_folder import FORMAT_VERSION
from chexds.runs.together import results_in
from chexds.storage import json_text, locked, write_together

PAPER = Owner("paper")


def write_manuscript(runs: Sequence[Path], out: Path, names: Sequence[str] | None = None) -> str:
    """The first run is the main model. Return what was written."""
    results = list(map(results_in, runs))
    names = names or [own.home.name for own in results]
    if not len(set(names)) == len(names) == len(runs):
        raise ChexdsError(f"Give --names with {len(runs)} different name(s), one for each run.")
    studies = [Study(name, own, own.assess([])) for name, own in zip(names, results, strict=True)]
    comparisons, notes = content.compare(studies)
    blocks = content.blocks(studies, comparisons)

    files = {out / name: text.encode() for name, text in latex.files(blocks).items()}
    for figure in (block for block in blocks if isinstance(block, Picture)):
        files |= {out / f"{figure.name}.{kind}": data for kind, data in figure.files.items()}
    files[out / "results.docx"] = word.document(blocks)
    files[out / "claim.md"] = claim.checklist(studies).encode()
    numbers = {"runs": {study.name: study.scores for study in studies}, "comparisons": comparisons}
    files[out / "numbers.json"] = json_text({"format_version": FORMAT_VERSION, **numbers}).encode()
    PAPER.claim(files)
    with locked(out / LOCK):
        write_together(files, [*out.glob("table-*.tex"), *out.glob("figure-*.*")], PAPER)
    return "\n".join(
        [
            *notes,
            f"Wrote results.tex, results.docx, their tables and figures, and claim.md to {out}.",
            f"Compile with `cd {out} && pdflatex main && pdflatex main`. claim.md lists what is left for you to write.",
        ]
    )
