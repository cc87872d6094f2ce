"""The `chexds` command. Each subcommand parses its arguments, makes one library call and prints.

The library is imported once the arguments have been parsed, so that `--help` answers at once.
"""

import argparse
import sys
from collections.abc import Sequence

from chexds import __version__
from chexds.cli import inference, results, training
from chexds.cli.execution import exit_on_error, skip_teardown
from chexds.cli.parser import Parser

COMMANDS = {
    "run": (training.run, "shard, train every member and fit the ensemble, on this machine"),
    "submit": (training.submit, "queue the same steps on a SLURM cluster"),
    "tune": (training.tune, "search a config's settings with Optuna, on the validation set"),
    "status": (training.status, "show how far each member of a run has come"),
    "doctor": (training.doctor, "check that this machine can train, and time the fast paths on it"),
    "shard": (training.shard, "turn images and labels into WebDataset shards"),
    "train": (training.train, "train one member"),
    "ensemble": (results.ensemble, "fit ensemble weights to a run, or to anyone's prediction files"),
    "evaluate": (
        results.evaluate,
        "score a run or a prediction file, with intervals; or a run on another hospital's data",
    ),
    "compare": (results.compare, "say whether two models differ by more than noise"),
    "predict": (inference.predict, "give probabilities and heat maps for new images"),
    "embed": (inference.embed, "write a backbone's or a run's features for images to Parquet"),
    "export": (inference.export, "write the ensemble as an ONNX file or an MLflow model"),
    "distill": (inference.distill, "train one small network to imitate a run's ensemble"),
    "report": (results.report, "write a run's report, tables and figures again, with other runs beside it"),
    "review": (results.review, "look at a run's worst errors in a browser, with their images and heat maps"),
    "paper": (results.paper, "write the results section, as LaTeX and Word, with figures and a CLAIM checklist"),
    "track": (results.track, "bring MLflow up to date with a run folder"),
    "ui": (results.ui, "open MLflow on run folders"),
    "demo": (training.demo, "run the whole flow on synthetic chest phantoms"),
    "schema": (training.schema, "print the config's JSON Schema, for editors"),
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
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command, _ = COMMANDS[name := parser.parse_args(argv[:1] or ["--help"]).command]
    with exit_on_error():
        command(Parser(f"chexds {name}", command.__doc__, argv[1:]))
    if name == "train":
        skip_teardown()
