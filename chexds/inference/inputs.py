"""The images among files, folders and archives that come with no labels."""

import os
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np

from chexds.data.cores import core_count
from chexds.data.gathering import progress
from chexds.data.names import NOT_IMAGES, has_image_extension, image_key
from chexds.data.sources import File, Sources
from chexds.errors import ChexdsError, describe
from chexds.ownership import Owner

PREDICT = Owner("predict")


class Inputs:
    def __init__(self, roots: Sequence[Path]) -> None:
        self._roots, self._sources = [str(root.absolute()) for root in roots], Sources(roots)
        self._named = set(map(str, self._sources.roots))
        self.failed: dict[str, str] = dict(self._sources.closed)

    def read[Value](self, decode: Callable[[bytes], Value]) -> Iterator[tuple[str, Value]]:
        """Each image's path and what `decode` makes of it. Faults go into `failed`, and the rest is still read."""

        def load(file: File) -> tuple[str, Value] | None:
            try:
                content = file.read()
                if file.path in self._named or has_image_extension(file.path) or not _is_text(content):
                    return file.path, decode(content)
            except (ChexdsError, OSError) as error:
                self.failed[file.path] = describe(error).rstrip(".")
            return None

        def wanted(path: str) -> bool:
            return path in self._named or not path.casefold().endswith(NOT_IMAGES)

        with closing(self._sources.scan(wanted, load, core_count(), damaged=self.failed.__setitem__)) as loaded:
            yield from filter(None, loaded)

    def computed[Value](
        self, decode: Callable[[bytes], np.ndarray], compute: Callable[[np.ndarray], Iterable[Value]], batch: int
    ) -> dict[str, Value]:
        """By path, what `compute` makes of each image of a batch."""
        pictures, found = iter(progress(self.read(decode), "Predicting", None)), dict[str, Value]()
        while pixels := dict(islice(pictures, batch)):
            found |= zip(pixels, compute(np.stack(list(pixels.values()))), strict=True)
        return found

    def as_given(self, found: Sequence[str]) -> list[str]:
        """These paths in the order of the roots, and by name within a folder or an archive."""
        paths, known, ordered = sorted(found), set(found), []
        for root in self._roots:  # "0" is the character after "/".
            ordered += (
                [root] if root in known else paths[bisect_left(paths, root + "/") : bisect_left(paths, root + "0")]
            )
        return ordered

    @staticmethod
    def names(paths: Sequence[str]) -> list[str]:
        """File names where all differ, as in a label file, and otherwise the paths below their common folder."""
        names = [path.rpartition("/")[2] for path in paths]
        if len(set(map(image_key, names))) < len(names):
            start = len(os.path.commonprefix(list(paths)).rpartition("/")[0]) + 1  # noqa: RUF071
            names = [path[start:] for path in paths]
        return [name.encode(errors="replace").decode() for name in names]


def _is_text(content: bytes) -> bool:
    """Such as a README or a script. An image whose pixels are text begins with its kind, as in P2."""
    return bool(content) and not re.search(rb"^P[1-6]\s|[\x00-\x08]", content[:4096])
