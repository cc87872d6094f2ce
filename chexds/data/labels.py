"""Images with their patients and labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from chexds.data.matching import Matcher
from chexds.data.tables import plain
from chexds.errors import refuse, suggestion

NO_FINDING = "No Finding"
SPLITS = ("train", "val", "test")
MASKED = "test-masked"
"""In the place of a split, for the test set with the centre of each image hidden."""
OUT = "out"
"""In the place of a split, for a copy of a picture that a later split has."""
IGNORED = -1
"""The target of a label that counts in no loss and no metric."""
PIXEL_HASH = "pixel_hash"
COPY_OF = "copy_of"
"""The metadata columns by which identical pictures are known, and other copies: by the hash of the first among them."""
SOURCE = "shard_source"
"""The metadata column that says which of several pooled data sets an image is from."""
HEALTHY = {"normal", "healthy", "nofinding", "nofindings"}


def is_finding(name: str) -> bool:
    return plain(name) not in {"nofinding", "nofindings"}


def prevalence(targets: np.ndarray) -> np.ndarray:
    """Each class's share of positives among its labels that are not ignored. (images, classes) gives (classes,)."""
    return targets.clip(0).sum(axis=0) / (targets != IGNORED).sum(axis=0).clip(1)


@dataclass(frozen=True)
class Labels:
    images: list[str]
    patients: list[str]
    classes: list[str]
    targets: np.ndarray
    """(images, classes) of 0, 1 and `IGNORED`."""
    metadata: dict[str, list[str]]
    """Columns that ride along, such as sex, age and view."""

    def positives(self) -> np.ndarray:
        """(classes,) counts."""
        return (self.targets == 1).sum(axis=0)

    def pictures(self) -> list[str]:
        """For each image, what it shares with its copies alone."""
        hashes = self.metadata.get(PIXEL_HASH, self.images)
        return (
            [first or own for first, own in zip(self.metadata[COPY_OF], hashes, strict=True)]
            if COPY_OF in self.metadata
            else hashes
        )

    def sources(self) -> np.ndarray | None:
        """(images,) of names, if data sets were pooled."""
        return np.array(self.metadata[SOURCE], object) if SOURCE in self.metadata else None

    def by_source(self) -> dict[str, np.ndarray]:
        """Each pooled data set's rows."""
        return {name: np.flatnonzero(self.sources() == name) for name in sorted(set(self.metadata.get(SOURCE, [])))}

    def columns(self) -> dict[str, list[str]]:
        """The metadata that a user may name. Among pooled data sets, `source` is the data set."""
        hidden = {PIXEL_HASH, COPY_OF, SOURCE}
        shown = {name: cells for name, cells in self.metadata.items() if name not in hidden}
        return shown | ({"source": self.metadata[SOURCE]} if SOURCE in self.metadata else {})

    def without_complement(self) -> "Labels":
        """Normal and one finding, of which each image has one, are a single output."""
        findings = [name for name in self.classes if plain(name) not in HEALTHY]
        opposite = (self.targets.sum(axis=1) == 1) | (self.targets == IGNORED).all(axis=1)
        return (
            self.with_classes(findings, "") if (len(self.classes), len(findings)) == (2, 1) and opposite.all() else self
        )

    def to_frame(self, splits: np.ndarray) -> pd.DataFrame:
        """Indexed by image. An ignored label is missing."""
        classes = pd.DataFrame(self.targets, columns=self.classes, dtype="Int8").mask(self.targets == IGNORED)
        metadata = pd.DataFrame(self.columns(), classes.index)
        frame = pd.concat([pd.DataFrame({"patient": self.patients, "split": splits}), classes, metadata], axis=1)
        return frame.set_axis(pd.Index(self.images, name="image"))

    def take(self, rows: Sequence[int]) -> "Labels":
        return Labels(
            [self.images[row] for row in rows],
            [self.patients[row] for row in rows],
            self.classes,
            self.targets[list(rows)],
            {name: [values[row] for row in rows] for name, values in self.metadata.items()},
        )

    def with_classes(self, names: Sequence[str], source: object) -> "Labels":
        """Only these classes, in this order. `source` is what asked for them."""
        column = {plain(name): number for number, name in enumerate(self.classes)}
        unknown = [f'"{name}".{suggestion(name, self.classes)}' for name in names if plain(name) not in column]
        refuse(f"{source} names classes that the labels do not have", unknown)
        kept = list(dict.fromkeys(column[plain(name)] for name in names))
        return replace(self, classes=[self.classes[number] for number in kept], targets=self.targets[:, kept])

    def rows_of(self, images: Sequence[str], source: object) -> list[int]:
        """Where these images are. `source` is what named them."""
        row = dict(zip(self.images, range(len(self.images)), strict=True))
        rows = [row.get(image, -1) for image in images]
        if -1 in rows:  # They are spelled otherwise, as the files are that `predict` names them after.
            rows, names = [-1] * len(images), ["/" + image for image in images]
            for number, places in enumerate(Matcher(self.images).match(names)):
                if len(places) == 1:
                    rows[places[0]] = number if rows[places[0]] == -1 else -2  # -2: it fits several
        unknown = [image for image, number in zip(images, rows, strict=True) if number < 0]
        refuse(f"{source} names images that the labels do not have", unknown)
        return rows


def split_sizes(labels: Labels, splits: np.ndarray) -> dict[str, int]:
    """The images in each split, and the `classes`."""
    return {split: int((splits == split).sum()) for split in SPLITS} | {"classes": len(labels.classes)}
