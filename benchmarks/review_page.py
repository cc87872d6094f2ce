"""The time from `chexds review` to its first list of cases, on a run with 25,000 test and 12,500 validation images."""

import json
import re
import signal
import statistics
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

import large_run
from timing import CHEXDS, output


def seconds_to_open(run: Path, shards: Path) -> float:
    started, direct = time.perf_counter(), urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen([*CHEXDS, "review", run, "--shards", shards], stdout=subprocess.PIPE, text=True) as server:
        address = re.search(r"http://\S+", server.stdout.readline())[0]
        assert json.load(direct.open(f"{address}val/cases"))["cases"]
        seconds = time.perf_counter() - started
        server.send_signal(signal.SIGINT)
    return seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        run, shards = large_run.write(Path(folder), 125_000)
        output([*CHEXDS, "ensemble", run, "--method=mean"])
        print(f"{statistics.median(seconds_to_open(run, shards) for _ in range(3)):.2f} s")


if __name__ == "__main__":
    main()
