"""The time from `chexds review` to its first cases in Chromium, with 25,000 test and 12,500 validation images."""

import re
import shutil
import signal
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import large_run
from playwright.sync_api import Page, sync_playwright
from timing import CHEXDS, output


def seconds_to_open(run: Path, shards: Path, page: Page) -> float:
    started = time.perf_counter()
    command = [*CHEXDS, "review", run, "--shards", shards]
    # The server would log that the first made-up case has no heat map.
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        address = re.search(r"http://\S+", server.stdout.readline())[0]
        page.goto(address, wait_until="commit")
        page.wait_for_selector("#case")
        seconds = time.perf_counter() - started
        server.send_signal(signal.SIGINT)
    return seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        run, shards = large_run.write(Path(folder), 125_000)
        output([*CHEXDS, "ensemble", run, "--method=mean"])
        no_pictures = ["--blink-settings=imagesEnabled=false"]  # The made-up cases have none.
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=no_pictures)
        print(f"{statistics.median(seconds_to_open(run, shards, browser.new_page()) for _ in range(3)):.2f} s")


if __name__ == "__main__":
    main()
