"""Bring MLflow up to date with a run folder. MLFLOW_TRACKING_URI selects a server."""

import argparse
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from chexds import command
from chexds.errors import ChexdsError


def track(args: argparse.Namespace) -> None:
    from chexds.experiment.mlflow_view import sync
    from chexds.experiment.run_folder import RunFolder
    from chexds.experiment.tracking import DONE, how_to_open, without_password

    run = RunFolder(args.run)
    run.record()
    status = None
    if args.follow:
        heard = b""
        # One read takes all the news that came during the last update. An empty one means that the job has ended.
        while not heard.endswith(DONE) and (news := os.read(sys.stdin.fileno(), 2**16)):
            heard += news
            if not heard.endswith(DONE):
                with suppress(Exception):  # The last update reports a fault that lasts.
                    sync(run, "RUNNING")
        status = None if heard.endswith(DONE) else "FAILED"
    try:
        sync(run, status)
    except Exception as error:  # MLflow's stores and their drivers share no error type.
        reason = without_password(str(error).strip().partition("\n")[0])
        message = f"MLflow is not up to date ({reason}). Nothing is lost: `chexds track {run.path}` catches up."
        if not args.follow:
            raise ChexdsError(message) from error
        print(f"warning: {message}", file=sys.stderr)
    if not args.follow:
        print(how_to_open(run))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="chexds track", description=__doc__)
    parser.add_argument("run", type=Path, metavar="RUN")
    parser.add_argument("--follow", action="store_true", help=argparse.SUPPRESS)  # for Tracker
    command.execute(parser, track, argv)


if __name__ == "__main__":
    main()
