"""What all commands share: their common flags, and errors as one message with no traceback."""

import argparse
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from chexds import stopping
from chexds.errors import ChexdsError, describe

SPLIT_HELP = "random (70/10/20 by patient), official, synthensemble, or a CSV with the columns image,split"
CONFIG_HELP = "a YAML file, or the name of a config that ships with chexds"
WAIT_FOR_MAIN_RANK = 30  # seconds


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text}")
    return int(text)


def count(text: str) -> int:
    return 0 if text == "0" else positive(text)


def add_source(parser: argparse.ArgumentParser, required: bool) -> None:
    """The flags that name images and their labels."""
    parser.add_argument(
        "--images", nargs="+", type=Path, required=required, metavar="PATH", help="folders to search, at any depth"
    )
    parser.add_argument("--labels", type=Path, required=required, metavar="FILE", help="NIH's label file, or a table")
    parser.add_argument(
        "--classes", nargs="+", metavar="NAME", help="the classes to keep (default: every column of 0 and 1)"
    )
    parser.add_argument("--split", help=SPLIT_HELP)
    parser.add_argument("--workers", type=positive, metavar="N", help="images decoded at once (default: all cores)")


def add_run(parser: argparse.ArgumentParser) -> None:
    """The flags of a whole run, which `run` and `submit` share."""
    parser.add_argument("config", metavar="CONFIG", help=CONFIG_HELP)
    add_source(parser, required=False)
    parser.add_argument("--shards", metavar="DIR", help="existing shards, instead of --images and --labels")
    parser.add_argument("--out", type=Path, required=True, metavar="RUN", help="the run folder")
    add_repeats(parser)
    add_overrides(parser)


def require_one_source(args: argparse.Namespace) -> None:
    if any([args.images, args.labels, args.classes]) if args.shards else not (args.images and args.labels):
        raise ChexdsError("Give either --shards, or both --images and --labels.")


def add_repeats(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seeds", type=positive, default=1, metavar="N", help="repeat the run with N training seeds")
    parser.add_argument(
        "--folds", type=positive, default=1, metavar="K", help="repeat it with K validation folds, and one test set"
    )


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="config values, such as train.epochs=5")


def execute(
    parser: argparse.ArgumentParser, action: Callable[[argparse.Namespace], None], argv: Sequence[str] | None
) -> None:
    """Parse the command line and call `action` with it."""
    is_main = os.environ.get("RANK", "0") == "0"
    try:
        with stopping.listening(defer=False):
            action(parser.parse_intermixed_args(argv))
    except (ChexdsError, OSError) as error:
        if not is_main:
            # Rank 0 usually has the same error, and the launcher ends this process once rank 0 has reported it.
            time.sleep(WAIT_FOR_MAIN_RANK)
        sys.exit(f"error: {describe(error)}")
    except stopping.Stopped:
        if is_main:  # The others end quietly, or the launcher would kill rank 0 in the midst of its records.
            print("Stopped. Run the same command to continue.", file=sys.stderr)
            sys.exit(stopping.EXIT_CODE)
    except KeyboardInterrupt:
        print("Interrupted. Run the same command to continue.", file=sys.stderr)
        sys.exit(130)
    finally:
        stopping.forget()
