"""Finding and decoding the image of every label, in one pass that notes each fault and goes on."""

import hashlib
import sys
from array import array
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from tqdm import tqdm

from chexds.data.decode_cache import DecodeCache
from chexds.data.images import Picture
from chexds.data.matching import Matcher
from chexds.data.sources import File, Sources
from chexds.errors import ChexdsError, describe, refuse
from chexds.storage import checksum

SHA = 32  # bytes
AMBIGUOUS = "matches more than one file"


@dataclass
class Gathered:
    """By row of the labels."""

    faults: dict[int, str] = field(default_factory=dict)
    places: array = field(default_factory=lambda: array("q"))
    """In the decode cache, or -1."""
    digests: bytearray = field(default_factory=bytearray)

    def fingerprint(self, rows: Iterable[int]) -> str:
        """Of the files' bytes, in this order."""
        digest = hashlib.sha256()
        for row in rows:
            digest.update(self.digests[SHA * row : SHA * (row + 1)])
        return digest.hexdigest()[:16]


def progress[Item](items: Iterable[Item], title: str, total: int | None, unit: str = " images") -> Iterable[Item]:
    pause = 0.2 if sys.stderr.isatty() else 10  # seconds between redraws, each of which a log file keeps
    return tqdm(items, title, total, unit=unit, mininterval=pause, delay=pause, leave=False)


class Gatherer:
    def __init__(self, roots: Sequence[Path], names: Sequence[str], others: Sequence[str], workers: int) -> None:
        """`others` are names that the label file has and a filter dropped. Their files must match no other name."""
        self.names, self.workers = names, workers
        self.sources, self.matcher = Sources(roots), Matcher([*names, *others])
        if not self.sources.archives and not any(map(self.matcher.key, self.sources.loose)):
            self._require_some([()] * len(names))  # at once, however many labels there are
        self._loose = self.matcher.match(self.sources.loose)[: len(names)]
        if not self.sources.archives:  # the wrong folder: say so before decoding anything
            self._require_some(self._loose)

    def known_faults(self) -> dict[int, str]:
        """Those that show without decoding, and without reading an archive, which may hold what the folders lack."""
        faults = {}
        for row, places in enumerate(self._loose):
            if len(places) > 1:
                places = tuple({checksum(Path(self.sources.loose[place])): place for place in places}.values())
            if (places or not self.sources.archives) and (fault := _mismatch(places, self.sources.loose)):
                faults[row] = fault
        return faults

    def gather(self, cache: DecodeCache | None = None, decode: Callable[[bytes], Picture] | None = None) -> Gathered:
        """With no `cache`, the files are only hashed."""

        def load(file: File) -> tuple[str, bytes, int | Picture | str]:
            digest = bytes(SHA)
            try:
                content = file.read()
                digest = hashlib.sha256(content).digest()
                if not (cache and decode):
                    return file.path, digest, -1
                return file.path, digest, cache.earlier[digest] if digest in cache.earlier else decode(content)
            except (ChexdsError, OSError) as error:
                return file.path, digest, f"cannot read {file.path} ({describe(error).rstrip('.')})"

        # Archives are passed over where the folders have every image, as in a download that was unpacked in place.
        if all(self._loose):
            self.sources.archives.clear()
        needed = {self.sources.loose[place] for places in self._loose for place in places}
        in_archive = tuple(f"{path}/" for path in self.sources.archives)
        lacking = {self.matcher.key(name) for name, places in zip(self.names, self._loose, strict=True) if not places}

        def wanted(path: str) -> bool:
            return path in needed or (path.startswith(in_archive) and self.matcher.key(path) in lacking)

        files, paths = Gathered(), list[str]()
        with closing(self.sources.scan(wanted, load, self.workers)) as loaded:
            for path, digest, outcome in progress(loaded, "Decoding" if cache else "Comparing", len(self.names)):
                if isinstance(outcome, str):
                    files.faults[len(paths)], outcome = outcome, -1
                files.places.append(cache.add(digest, outcome) if cache and isinstance(outcome, Picture) else outcome)
                files.digests += digest
                paths.append(path)
        needed.clear()
        return self._by_row(files, paths)

    def _by_row(self, files: Gathered, paths: list[str]) -> Gathered:
        matches = self.matcher.match(paths)[: len(self.names)]
        self._require_some(matches)
        rows = Gathered()
        for row, places in enumerate(matches):
            # Kaggle's downloads hold some files twice, and copies with the same bytes leave no doubt.
            digests = {bytes(files.digests[SHA * place : SHA * (place + 1)]): place for place in places}
            places = tuple(digests.values())
            if fault := _mismatch(places, paths) or files.faults.get(places[0]):
                rows.faults[row] = fault
            rows.places.append(-1 if fault else files.places[places[0]])
            rows.digests += next(iter(digests)) if len(digests) == 1 else bytes(SHA)
        return rows

    def _require_some(self, matches: Sequence[tuple[int, ...]]) -> None:
        missing = [name for name, places in zip(self.names, matches, strict=True) if not places]
        if len(missing) == len(self.names):
            refuse(f"All labelled images are missing from {', '.join(map(str, self.sources.roots))}", missing)


def _mismatch(places: tuple[int, ...], paths: Sequence[str]) -> str:
    if len(places) > 1:
        return f"{AMBIGUOUS}: {', '.join(sorted(paths[place] for place in places))}"
    return "" if places else "missing"
