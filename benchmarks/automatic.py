"""`chexds run auto` against the nih-10k config, in two folds without the test patients, and its use of short budgets.

Each is a whole command on the folds of recipes.py. Finished runs are kept, so this can be stopped and repeated.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from recipes import FOLDS, Experiment
from timing import DATA

import chexds
from chexds.evaluation.bootstrap import PatientBootstrap, interval, mean_over


def fold_shards(out: Path, fold: int) -> Path:
    """The other fold's patients are their test set."""
    if not (out / f"fold{fold}/dataset.json").exists():
        data = Experiment(out).folds[fold]
        split = pd.DataFrame({"image": data.labels.images, "split": data.splits}).query("split != 'out'")
        labels = pd.read_csv(DATA / "nih-10k/labels.csv", dtype=str)
        labels = labels[labels["Image Index"].isin(split["image"])]
        chexds.make_shards(DATA / "nih-10k/images", labels, out / f"fold{fold}", size=128, split=split)
    return out / f"fold{fold}"


def run(out: Path, config: str, fold: int, budget: str | None = None) -> chexds.Run:
    folder = out / f"{config}-{budget or 'whole'}-fold{fold}"
    if not (timing := folder.with_suffix(".minutes")).exists():
        command = [sys.executable, "-m", "chexds", "run", config, "--shards", fold_shards(out, fold), "--out", folder]
        started = time.monotonic()
        with folder.with_suffix(".log").open("w") as log:
            subprocess.run([*command, *(["--budget", budget] if budget else [])], stdout=log, check=True)
        timing.write_text(f"{(time.monotonic() - started) / 60:.2f}")
    auroc = chexds.evaluate(folder).mean_auroc
    print(f"| {config} | {budget or ''} | {fold} | {timing.read_text()} | {auroc:.4f} |", flush=True)
    return chexds.Run(folder)


def resampled(run: chexds.Run) -> np.ndarray:
    labels, scores = run.labels("test"), run.predictions("test").drop(columns="No Finding")
    bootstrap = PatientBootstrap(labels["patient"].tolist())
    return mean_over(bootstrap.aurocs(labels[scores.columns].to_numpy(int), scores.to_numpy()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["folds", "budgets"])
    parser.add_argument("--out", type=Path, default=Path("runs/recipes"))
    args = parser.parse_args()
    print("| config | budget | fold | minutes | AUROC |\n" + "| --- " * 5 + "|", flush=True)
    if args.part == "budgets":
        for budget in ("2m", "5m", "10m"):
            run(args.out, "auto", 0, budget)
        return
    auto, usual = (
        np.mean([resampled(run(args.out, config, fold, budget)) for fold in range(FOLDS)], axis=0)
        for config, budget in [("auto", "20m"), ("nih-10k", None)]
    )
    low, high = interval(auto - usual)
    print(f"auto {auto[0]:.4f}, nih-10k {usual[0]:.4f}: {auto[0] - usual[0]:+.4f} ({low:+.4f} to {high:+.4f})")


if __name__ == "__main__":
    main()
