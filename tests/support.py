"""Running chexds as users do, and reading what it wrote without its help."""

import csv
import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from chexds import cli

REPO = Path(__file__).parents[1]
TINY = """
name: tiny
track: false
data: {size: 32}
train: {epochs: 2, batch_size: 16, lr: 1e-3, precision: fp32}
members:
  resnet: {backbone: test_resnet, pretrained: false}
  vit: {backbone: test_vit, pretrained: false}  # no batch norm and no dropout
"""


def chexds(*arguments):
    cli.main([str(argument) for argument in arguments])


def error_of(*arguments):
    """The one message with which the command exits."""
    with pytest.raises(SystemExit) as ended:
        chexds(*arguments)
    assert str(ended.value).startswith("error: ")
    return str(ended.value)


def start(*arguments, **options):
    command = [sys.executable, "-m", "chexds", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def launch(ranks, script, *arguments, device="cpu", check=True):
    """Run a script under the real launcher, with the shipped launch configs."""
    name = "gpu" if ranks == 1 else "cpu" if device == "cpu" else "multi-gpu"
    command = [sys.executable, "-m", "accelerate.commands.launch", f"--config_file={REPO}/launch/{name}.yaml"]
    command += [f"--num_processes={ranks}", str(REPO / script), *map(str, arguments)]
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    done = subprocess.run(command, capture_output=True, text=True, timeout=3600, env={**os.environ, **hidden})
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


def spoil_step(monkeypatch, number, fault):
    """Call `fault(model)` before that training step. An epoch of the test shards has five."""
    from chexds.training import loop

    calls, real = itertools.count(1), loop.train_step

    def step(model, *rest):
        if next(calls) == number:
            fault(model)
        return real(model, *rest)

    monkeypatch.setattr(loop, "train_step", step)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def read_json(path):
    return json.loads(Path(path).read_text())


def read_rows(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def read_scores(path):
    return np.array([[float(cell) for name, cell in row.items() if name != "image"] for row in read_rows(path)])


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Noise:
    """Seeded random pixels, in the place of shards."""

    size = 32

    def __init__(self, count):
        rng = np.random.default_rng(0)
        self.pixels = rng.integers(0, 256, (count, self.size, self.size), np.uint8)
        self.targets = rng.integers(0, 2, (count, 3))

    def read(self, rows, out=None):
        return np.take(self.pixels, rows, axis=0, out=out)

    def images(self, device):
        from chexds.training.batches import Images

        return Images(self, np.arange(len(self.pixels)), self.targets, device)
