"""Run the whole flow on synthetic chest phantoms. It downloads nothing."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from chexds import command, run

PHANTOMS = 3000


def demo(args: argparse.Namespace) -> None:
    from chexds.data.phantoms import write_phantoms
    from chexds.experiment.config import load_config, shipped

    config = str(shipped("configs") / "demo.yaml")
    load_config(config, args.overrides)
    folder = args.out / "phantoms"
    print(f"Drawing {PHANTOMS:,} synthetic chest phantoms with planted findings in {folder}", flush=True)
    images, labels = write_phantoms(folder, PHANTOMS)
    run.main([config, f"--images={images}", f"--labels={labels}", f"--out={args.out}", *args.overrides])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="chexds demo", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/demo"), metavar="RUN", help="default: runs/demo")
    command.add_overrides(parser)
    command.execute(parser, demo, argv)
