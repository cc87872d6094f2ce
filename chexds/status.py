"""Show each member's state, stage, epoch, best score, speed and time left, and the error of one that failed."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from chexds import command


def status(args: argparse.Namespace) -> None:
    from chexds.cluster.overview import overview

    print(overview(args.run))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="chexds status", description=__doc__)
    parser.add_argument("run", type=Path, metavar="RUN")
    command.execute(parser, status, argv)
