"""Simulated speed-ups over one GPU: the scheduler's plans for both papers on all of ChestX-ray14. It times nothing."""

import tempfile
from dataclasses import replace
from pathlib import Path

from chexds.cluster.machine import Gpu, Machine
from chexds.cluster.planning import Demands, Plan
from chexds.cluster.preflight import inspect_network
from chexds.cluster.scheduler import length
from chexds.config import Member
from chexds.config_files import load_config
from chexds.runs.repeats import Repeats

IMAGES = {"train": 78_484, "val": 11_212, "test": 22_424}
GPUS = (2, 4, 8, 16)


def main() -> None:
    print("| config | folds | jobs | " + " | ".join(f"{count} GPUs" for count in GPUS) + " |")
    print("| --- " + "| ---: " * (2 + len(GPUS)) + "|")
    for paper in ("chexds", "synthensemble"):
        config = load_config(paper)
        networks = {name: member for name, member in config.members.items() if isinstance(member, Member)}
        works = {name: inspect_network(member, pretrained=False) for name, member in networks.items()}
        for folds in (1, 5):
            seconds = []
            for count in (1, *GPUS):
                machine = Machine(8 * count, 1e11 * count, tuple(Gpu(str(n), "H100", 8e10) for n in range(count)))
                with tempfile.TemporaryDirectory() as folder:
                    repeats = Repeats(Path(folder), replace(config, folds=folds))
                    seconds.append(length(Plan(repeats, [IMAGES] * folds, works, machine, Demands()).placed))
            speed_ups = " | ".join(f"{seconds[0] / each:.1f}" for each in seconds[1:])
            print(f"| `{paper}` | {folds} | {folds * len(config.members)} | {speed_ups} |", flush=True)


if __name__ == "__main__":
    main()
