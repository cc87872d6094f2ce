"""The `chexds` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from chexds import __version__

COMMANDS = {
    "run": "shard, train every member and fit the ensemble, on this machine",
    "submit": "queue the same steps on a SLURM cluster",
    "status": "show how far each member of a run has come",
    "shard": "turn images and labels into WebDataset shards",
    "train": "train one member",
    "ensemble": "fit ensemble weights to a run, or to anyone's prediction files",
    "report": "write a run's tables and figures again, with other runs beside it",
    "track": "bring MLflow up to date with a run folder",
    "demo": "run the whole flow on synthetic chest phantoms",
}


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="chexds",
        description="Train chest X-ray classifiers and ensemble them. Research software, not a medical device.",
        epilog="`chexds COMMAND --help` describes a command.",
    )
    parser.add_argument("--version", action="version", version=f"chexds {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1] or ["--help"]).command
    importlib.import_module(f"chexds.{command}").main(argv[1:])
