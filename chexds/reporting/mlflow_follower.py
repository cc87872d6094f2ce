"""Keeping MLflow up to date: once for `chexds track`, or as the process that a job's `Tracker` starts."""

import json
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from chexds import stopping
from chexds.errors import ChexdsError
from chexds.reporting.mlflow_sync import sync
from chexds.reporting.tracking import END, behind, how_to_open, without_password
from chexds.runs.run_folder import RunFolder, runs_in

WORKERS_END_WITHIN = 30
"""Seconds after their job was killed. A member that runs for longer belongs to another job."""


def track_repeats(path: Path) -> str:
    """Return how to open MLflow."""
    for run in (runs := runs_in(path)):
        if run.path == path or run.path.exists():  # A repeat may not have begun.
            _sync(run)
    return how_to_open(runs[0])


def follow() -> None:
    """Update MLflow on each line from a job's `Tracker`, and once more when the job has ended."""
    for number in stopping.SIGNALS:  # SLURM signals every process of a job, and this one has yet to record the stop.
        signal.signal(number, signal.SIG_IGN)
    waiting: dict[str, bool] = {}  # the runs that need a last update, and whether their job has said that it is done
    rest = b""
    # One read takes all the news that came during the last update. An empty one means that the job has ended.
    while news := os.read(sys.stdin.fileno(), 2**16):
        *lines, rest = (rest + news).split(b"\n")
        waiting |= (changed := dict(map(json.loads, lines)))
        for path, done in changed.items():
            with suppress(ChexdsError):  # The last update reports a fault that lasts.
                _sync(RunFolder(Path(path)), live=not done)
                if done:
                    del waiting[path]
    try:
        if rest != END:
            _wait_for_workers([RunFolder(Path(path)) for path in waiting])
        for path in waiting:
            _sync(RunFolder(Path(path)))
    except ChexdsError as error:
        print(f"warning: {error}", file=sys.stderr)
    os._exit(0)  # The job waits for this process, and unloading MLflow takes half a second.


def _wait_for_workers(runs: list[RunFolder]) -> None:
    """Those of a killed job take a moment to end, and until then their members look as if they were running."""
    deadline = time.monotonic() + WORKERS_END_WITHIN
    while time.monotonic() < deadline and any(member.state() == "running" for run in runs for member in run.members()):
        time.sleep(0.2)


def _sync(run: RunFolder, live: bool = False) -> None:
    run.record()
    try:
        sync(run, live)
    except ChexdsError:
        raise
    except Exception as error:  # MLflow's stores and their drivers share no error type.
        raise ChexdsError(behind(run, without_password(str(error).strip().partition("\n")[0]))) from error


if __name__ == "__main__":
    follow()
