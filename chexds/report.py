"""Write a run's tables (CSV, Markdown, LaTeX) and figures (PNG, PDF) again, with other runs beside it."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from chexds import command


def report(args: argparse.Namespace) -> None:
    from chexds.evaluation.report import finished_results, write_report
    from chexds.experiment.run_folder import RunFolder

    run = RunFolder(args.run)
    results = finished_results(run)
    with run.lock():
        write_report(run, results, [RunFolder(path) for path in args.beside])
    print(f"Wrote {run.tables} and {run.figures}.")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="chexds report", description=__doc__)
    parser.add_argument("run", type=Path, metavar="RUN")
    parser.add_argument(
        "--beside", nargs="+", type=Path, default=[], metavar="RUN", help="other runs to show in the tables"
    )
    command.execute(parser, report, argv)
