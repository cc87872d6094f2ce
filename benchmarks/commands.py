"""Time whole commands against their baselines, side by side, and print a Markdown table."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from chexds.data.predictions import Predictions, write_predictions
from chexds.data.tables import csv_text

DATA = Path(os.environ.get("CHEXDS_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
CHEXDS = [sys.executable, "-m", "chexds"]
BASELINE = [sys.executable, Path(__file__).with_name("baselines.py")]


def compare(work: str, ours: Sequence[object], theirs: Sequence[object], out: Path, repeats: int) -> str:
    """Take turns, so that a noisy machine slows both alike. Return what the baseline printed; `out` has our files."""
    times: list[list[float]] = [[], []]
    printed = []
    for _ in range(repeats):
        for command, own in zip([theirs, ours], times, strict=True):
            shutil.rmtree(out, ignore_errors=True)
            started = time.perf_counter()
            printed.append(subprocess.run([*map(str, command)], check=True, capture_output=True, text=True).stdout)
            own.append(time.perf_counter() - started)
    baseline, chexds = map(statistics.median, times)
    print(f"| {work} | {baseline:.2f} s | {chexds:.2f} s | {baseline / chexds:.1f} |", flush=True)
    return printed[0]


def link_images(folder: Path, source: str, count: int) -> list[str]:
    """Fill `folder` with `count` links to real images, repeated as needed, and a label file of made-up labels."""
    (images := folder / "images").mkdir()
    files = sorted((DATA / source / "images").resolve().iterdir())
    names = [f"{number}{files[0].suffix}" for number in range(count)]
    for number, name in enumerate(names):
        (images / name).symlink_to(files[number % len(files)])
    (folder / "labels.csv").write_text(
        csv_text({"image": names, "patient": range(count), "Mass": np.arange(count) % 2})
    )
    return names


def sharding(folder: Path, source: str, count: int, repeats: int) -> None:
    link_images(folder, source, count)
    images = folder / "images"
    ours = [*CHEXDS, "shard", "--images", images, "--labels", folder / "labels.csv", "--out", out := folder / "out"]
    compare(f"shard {count:,} of {source}", ours, [*BASELINE, "resize", images, out], out, repeats)


def training(folder: Path, batches: int, repeats: int) -> None:
    """From PNG files to a test score. Ours also shards, saves weights, draws figures and logs to MLflow."""
    parts = ["train"] * 32 * batches + ["val"] * 4 * batches + ["test"] * 8 * batches
    names = link_images(folder, "nih-originals", len(parts))
    (folder / "split.csv").write_text(csv_text({"image": names, "split": parts}))
    (config := folder / "config.yaml").write_text(
        "train: {epochs: 1, batch_size: 32, loss: bce}\nmembers: {dense: {backbone: densenet121, pretrained: false}}"
    )
    ours = [*CHEXDS, "run", config, "--images", folder / "images", "--labels", folder / "labels.csv"]
    ours += ["--split", folder / "split.csv", "--out", out := folder / "out"]
    compare(f"run DenseNet121, an epoch of {32 * batches:,}", ours, [*BASELINE, "train", folder, 1], out, repeats)


def ensembling(folder: Path, members: int, count: int, repeats: int) -> None:
    """Generated predictions of 14 classes, whose errors are partly shared between members, as real ones are."""
    rng = np.random.default_rng(members)
    names, classes = [f"{number}.png" for number in range(3 * count)], [f"class {number}" for number in range(14)]
    targets = rng.random((len(names), 14)) < np.geomspace(0.005, 0.18, 14)
    columns = dict(zip(classes, targets.T.astype(int), strict=True))
    (folder / "labels.csv").write_text(csv_text({"image": names, "patient": range(len(names)), **columns}))
    shared = 1.5 * targets + rng.normal(size=targets.shape) - 3
    for member in range(members):
        scores = 1 / (1 + np.exp(-shared - rng.uniform(0.4, 0.8) * rng.normal(size=targets.shape)))
        (folder / f"m{member}").mkdir()
        for split, rows in [("val", slice(count)), ("test", slice(count, None))]:
            write_predictions(folder / f"m{member}/{split}.csv", Predictions(names[rows], classes, scores[rows]))
    ours = [*CHEXDS, "ensemble", "--labels", folder / "labels.csv", "--out", out := folder / "out"]
    ours += ["--val", *sorted(folder.glob("*/val.csv")), "--test", *sorted(folder.glob("*/test.csv"))]
    work = f"ensemble {members} members, {count:,} validation images"
    reached = float(compare(work, ours, [*BASELINE, "ensemble", folder], out, repeats))
    found = json.loads((out / "metrics.json").read_text())["ensembles"]["weighted"]["val"]["mean_auroc"]
    print(f"| its validation AUROC | {reached:.6f} | {found:.6f} | |", flush=True)


CASES = {
    "shard-large": (sharding, "nih-originals", 1000, 3),
    "shard-small": (sharding, "nih-10k", 5000, 3),
    "ensemble-small": (ensembling, 2, 1000, 3),
    "ensemble-large": (ensembling, 6, 11_220, 1),
    "run": (training, 16, 1),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)} (default: all)")
    names = parser.parse_args().cases or CASES
    if unknown := set(names) - set(CASES):
        parser.error(f"no case is named {', '.join(unknown)}")
    print("| work | baseline | chexds | ratio |\n| --- | ---: | ---: | ---: |")
    for case, *arguments in map(CASES.get, names):
        with tempfile.TemporaryDirectory() as folder:
            case(Path(folder), *arguments)


if __name__ == "__main__":
    main()
