"""What all commands share: their common flags, and errors as one message with no traceback."""

import argparse
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from chexds.errors import ChexdsError

SPLIT_HELP = "random (70/10/20 by patient), official, synthensemble, or a CSV with the columns image,split"
CONFIG_HELP = "a YAML file, or the name of a config that ships with chexds"
WAIT_FOR_MAIN_RANK = 30  # seconds


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text}")
    return int(text)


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


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="config values, such as train.epochs=5")


def execute(
    parser: argparse.ArgumentParser, action: Callable[[argparse.Namespace], None], argv: Sequence[str] | None
) -> None:
    """Parse the command line and call `action` with it."""
    try:
        action(parser.parse_intermixed_args(argv))
    except (ChexdsError, OSError) as error:
        if os.environ.get("RANK", "0") != "0":
            # Rank 0 usually has the same error, and the launcher ends this process once rank 0 has reported it.
            time.sleep(WAIT_FOR_MAIN_RANK)
        about_file = isinstance(error, OSError) and error.filename
        sys.exit(f"error: {error.filename}: {error.strerror}." if about_file else f"error: {error}")  # type: ignore[union-attr]
    except KeyboardInterrupt:
        print("Interrupted. Run the same command to continue.", file=sys.stderr)
        sys.exit(130)
