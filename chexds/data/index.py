"""The index: labels and their split in one table, as shard folders and run folders keep it."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from chexds.data.labels import Labels
from chexds.data.tables import csv_text, read_table


def index_text(labels: Labels, parts: np.ndarray, **more: Collection[object]) -> str:
    classes = dict(zip(labels.classes, labels.targets.T.tolist(), strict=True))
    names = {"image": labels.images, "patient": labels.patients, "split": parts.tolist()}
    return csv_text({**names, **classes, **labels.details, **more})


def read_index(path: Path, classes: Sequence[str]) -> tuple[Labels, np.ndarray]:
    """The labels, with every further column as a detail, and each image's split."""
    table = read_table(path)
    columns = table.columns
    patients, parts = columns.pop("patient"), np.array(columns.pop("split"), "U5")
    targets = np.stack([np.frombuffer("".join(columns.pop(name)).encode(), np.uint8) for name in classes], axis=1)
    return Labels(table.images, patients, list(classes), targets - ord("0"), columns), parts
