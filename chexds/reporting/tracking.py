"""Where MLflow's store is, and the process that keeps it up to date while a job runs."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from urllib.parse import quote

from chexds.processes import same_imports
from chexds.runs.run_folder import STORE, RunFolder

QUIET_MLFLOW = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # With the defaults, a dead server holds each call for four minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}
PATIENCE = {"finished": 90, "cut short": 10}
"""Seconds that a job's end waits for a server."""
END = b"end"
"""What a job tells the tracking process last, unless it is killed."""


def server_uri() -> str | None:
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def tracking_uri(run: RunFolder) -> str:
    return server_uri() or sqlite_uri(run.home)


def sqlite_uri(folder: Path) -> str:
    return f"sqlite:///{quote(str(folder.resolve()))}/{STORE}"


def safe_to_share(run: RunFolder) -> bool:
    """Whether this process may write to the store. SQLite corrupts when array tasks on several nodes do."""
    return not ("SLURM_ARRAY_TASK_ID" in os.environ and tracking_uri(run).startswith("sqlite"))


def without_password(text: str) -> str:
    return re.sub(r"://[^/@\s]+@", "://", text)


def behind(run: RunFolder, reason: str) -> str:
    return f"MLflow is not up to date ({reason}). Nothing is lost: `chexds track {run.home}` catches up."


def how_to_open(run: RunFolder) -> str:
    """The address of the server, or the command that starts the UI."""
    uri = without_password(tracking_uri(run))
    if uri.startswith("http"):
        return f"MLflow: {uri}"
    if not server_uri():
        return f"Open MLflow with:\n  {shlex.join(['chexds', 'ui', str(run.home)])}"
    program = "mlflow" if shutil.which("mlflow") else str(Path(sys.executable).with_name("mlflow"))
    return (
        f"Open MLflow with:\n  MLFLOW_DISABLE_TELEMETRY=true {shlex.join([program, 'ui', '--backend-store-uri', uri])}"
    )


class Tracker:
    """Has a second process mirror run folders in MLflow.

    Training thus never waits on MLflow, and a job that is killed outright shows as failed: its end closes the pipe.
    """

    def __init__(self, enabled: bool = True) -> None:
        self._enabled = enabled
        self._process: subprocess.Popen[bytes] | None = None
        self._runs: dict[Path, tuple[RunFolder, bool]] = {}
        self._updating = threading.Lock()

    def update(self, run: RunFolder, done: bool = False) -> None:
        """Say that the folder has changed, and whether for the last time. Returns at once."""
        if not (self._enabled and safe_to_share(run)):
            return
        with self._updating, suppress(BrokenPipeError):
            if self._process is None:
                # In a session of its own, it outlives the signals that end the job. The path is for `ps`.
                command = [sys.executable, "-m", "chexds.reporting.mlflow_follower", str(run.home.resolve())]
                self._process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, bufsize=0, env=os.environ | same_imports(), start_new_session=True
                )
            self._runs[run.path] = run, done
            assert self._process.stdin
            self._process.stdin.write(json.dumps([str(run.path.resolve()), done]).encode() + b"\n")

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        for run, done in list(self._runs.values()):
            if error is None and not done:
                self.update(run, done=True)
        if self._process:
            remote = not tracking_uri(run).startswith("sqlite")
            try:
                self._process.communicate(END, PATIENCE["cut short" if error else "finished"] if remote else None)
            except subprocess.TimeoutExpired:
                self._process.kill()
                self._process.wait()
                print(f"warning: {behind(run, 'the server is slow')}", file=sys.stderr)
