"""Reading a shard folder. The index gives each image's offset, so a batch is copied from mapped tars, undecoded."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from chexds.data.index import read_index
from chexds.data.signatures import stored_signatures
from chexds.errors import ChexdsError, refuse
from chexds.storage import checksum, fingerprint, read_json

FORMAT_VERSION = 3
MANIFEST = "dataset.json"
INDEX = "index.csv"
SIGNATURES = "signatures.npy"
SMALLEST_WITH_DETAIL = 32
DAMAGED = "These files are missing or have changed since sharding. Copy them again, or shard anew"


class Shards:
    def __init__(self, folder: Path, tars: bool = True) -> None:
        """Without `tars`, the folder need only hold the manifest and the index."""
        if not (folder / MANIFEST).is_file():
            raise ChexdsError(
                f"{folder} holds no finished shards: it has no {MANIFEST}. Make them with `chexds shard`."
            )
        self.folder, self._has_tars = folder, tars
        self.manifest = read_json(folder / MANIFEST, FORMAT_VERSION)
        self.size: int = self.manifest["size"]
        self.fingerprint = fingerprint(self.manifest["files"])
        self.pooling: dict[str, Any] = {}
        """How a `Pool` was made."""
        unknown = self.manifest.get("intake", {}).get("without_patient") or self.manifest.get("reading", {}).get(
            "patient_per_image"
        )
        self.without_patient_ids = [""] if unknown else []
        """The names of such data sets. One that is not pooled has the empty name."""
        self._files = {folder / name: entry for name, entry in self.manifest["files"].items()}
        cut = [
            path for path, entry in self._files.items() if not path.is_file() or path.stat().st_size != entry["bytes"]
        ]
        refuse(DAMAGED, [str(path) for path in cut if tars or path.name in {INDEX, SIGNATURES}])
        self._verify([folder / INDEX])

        self.labels, self.splits = read_index(folder / INDEX, self.manifest["classes"])
        self._shard_of = self.labels.metadata.pop("shard")
        self._offsets = np.array(self.labels.metadata.pop("offset"), np.int64)

    def verify(self) -> None:
        """Check every byte against its checksum. It also brings the tars into the page cache, by sequential reads."""
        self._verify(list(self._files))

    def _verify(self, paths: list[Path]) -> None:
        with ThreadPoolExecutor() as pool:
            found = dict(zip(paths, pool.map(checksum, paths), strict=True))
        refuse(DAMAGED, [str(path) for path in paths if found[path] != self._files[path]["sha256"]])

    @cached_property
    def signatures(self) -> np.ndarray | None:
        """Row for row. Before version 3 they are made from the stored pixels, where those are here and show enough."""
        if SIGNATURES in self.manifest["files"]:
            self._verify([self.folder / SIGNATURES])
            return np.load(self.folder / SIGNATURES)
        return self.signatures_at(self.size)

    def signatures_at(self, side: int) -> np.ndarray | None:
        """From the stored pixels, shrunk to no more than `side`."""
        usable = self._has_tars and self.size >= SMALLEST_WITH_DETAIL
        return stored_signatures(self.each(), self.size, min(side, self.size)) if usable else None

    @property
    def signature_side(self) -> int:
        """The size of the pictures that `signatures` were made from, or 0 for the originals."""
        return 0 if SIGNATURES in self.manifest["files"] else self.size

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name not in {"signatures", "_tars"}}

    def each(self) -> Iterator[bytes]:
        """Every image's pixels in the order of the index, without mapping the tars."""
        for name, rows in groupby(range(len(self._offsets)), self._shard_of.__getitem__):
            with (self.folder / name).open("rb") as file:
                for row in rows:
                    file.seek(int(self._offsets[row]))
                    yield file.read(self.size**2)

    @cached_property
    def _tars(self) -> dict[str, np.ndarray]:
        return {name: np.asarray(np.memmap(self.folder / name, np.uint8, "r")) for name in set(self._shard_of)}

    def read(self, rows: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """The pixels of these rows of the index, as (rows, size, size) uint8."""
        if out is None:
            out = np.empty((len(rows), self.size, self.size), np.uint8)
        area = self.size**2
        for flat, row, offset in zip(out.reshape(-1, area), rows.tolist(), self._offsets[rows].tolist(), strict=True):
            flat[:] = self._tars[self._shard_of[row]][offset : offset + area]
        return out
