"""A finished run of any size, without the training: two tiny members, with made-up scores."""

import shutil
from pathlib import Path

import numpy as np
from inputs import CLASSES
from timing import CHEXDS, output

from chexds.data.index import index_text
from chexds.data.labels import Labels
from chexds.data.predictions import Predictions, write_predictions
from chexds.data.tables import csv_text
from chexds.runs.run_folder import RunFolder

CONFIG = """track: false
data: {size: 32}
train: {epochs: 1}
members: {a: {backbone: test_resnet, pretrained: false}, b: {backbone: test_vit, pretrained: false}}
"""


def write(folder: Path, count: int) -> tuple[Path, Path]:
    """Return the run and its shards."""
    from chexds.data.phantoms import write_phantoms

    rng = np.random.default_rng(0)
    images, labels = write_phantoms(folder, 100, 32)
    names = sorted(path.name for path in images.iterdir())
    labels.write_text(csv_text({"image": names, "patient": names, **{name: np.arange(100) % 2 for name in CLASSES}}))
    (folder / "config.yaml").write_text(CONFIG)
    run = RunFolder(folder / "run")
    output([*CHEXDS, "run", folder / "config.yaml", "--images", images, "--labels", labels, "--out", run.path])
    shutil.move(run.shards, folder)

    targets = (rng.random((count, len(CLASSES))) < np.geomspace(0.005, 0.18, len(CLASSES))).astype(np.int8)
    splits = np.array(["train"] * 7 + ["val"] + ["test"] * 2).repeat(count // 10)
    metadata = {
        "sex": ["FM"[row // 4 % 2] for row in range(count)],
        "age": [str(row // 4 % 90) for row in range(count)],
    }
    made = Labels(
        [f"{row:08d}.png" for row in range(count)], [str(row // 4) for row in range(count)], CLASSES, targets, metadata
    )
    (run.path / "labels.csv").write_text(index_text(made, splits))
    for member in run.members():
        for split in ("val", "test", "test-masked"):
            subset = made.take(np.flatnonzero(splits == split.removesuffix("-masked")).tolist())
            scores = 1 / (1 + np.exp(2 - subset.targets - rng.normal(size=subset.targets.shape)))
            write_predictions(member.predictions(split), Predictions(subset.images, CLASSES, scores))
    return run.path, folder / "shards"
