"""Making a shard folder from images and labels."""

import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from functools import partial as bound
from pathlib import Path
from typing import Any

import numpy as np

from chexds.data import limits
from chexds.data.cells import TableSource
from chexds.data.cores import core_count, in_order
from chexds.data.decode_cache import DecodeCache
from chexds.data.formats import read_label_file
from chexds.data.formats.generic import split_column
from chexds.data.formats.nih import OFFICIAL_LISTS
from chexds.data.gathering import Gatherer, progress
from chexds.data.images import decode
from chexds.data.index import index_columns, index_text
from chexds.data.intake import BAD_IMAGES, LEFT_OUT, Intake, refuse_faults, take_in
from chexds.data.labels import IGNORED, OUT, SPLITS, Labels
from chexds.data.options import LabelOptions, ShardOptions
from chexds.data.shards import FORMAT_VERSION, INDEX, MANIFEST, SIGNATURES, Shards
from chexds.data.splits import FOLDER_SPLIT, make_split, split_name
from chexds.data.tables import write_csv
from chexds.data.tars import Tars
from chexds.errors import ChexdsError
from chexds.ownership import DRAFT, HIDDEN, LOCK, RESULT
from chexds.storage import checksum, commit, fingerprint, json_text, locked, partial, replacing

OWN_FILES = (*(f"{split}-{'[0-9]' * 6}.tar" for split in SPLITS), INDEX, SIGNATURES, LEFT_OUT, BAD_IMAGES)


@dataclass(frozen=True)
class ShardRequest:
    images: Sequence[Path]
    labels: TableSource | None
    """None for class folders."""
    out: Path
    options: ShardOptions = field(default_factory=ShardOptions)
    label_options: LabelOptions = field(default_factory=LabelOptions)

    def is_done(self) -> bool:
        return (self.out / MANIFEST).exists()


def write_shards(request: ShardRequest) -> bool:
    """Return whether it wrote them. Those that are there are kept if they come from this very input."""
    job, out = _Job(request), request.out
    out.mkdir(parents=True, exist_ok=True)
    with locked(out / LOCK, wait=0, busy=f"Another process is writing shards to {out}. Wait for it to end."):
        if request.is_done():
            job.check_same(Shards(out))
            return False
        _clear_unfinished(out)
        try:
            with closing(DecodeCache(out, request.options.size, request.options.resize)) as cache:
                files = job.write(cache)
        except BaseException as error:
            _clear_drafts(out)
            if isinstance(error, OSError):
                error.filename = error.filename or out  # A full disk's error names no file.
            raise
        for name in [*files, MANIFEST]:  # The manifest comes last: it is what makes a folder complete.
            commit(out / name)
        cache.path.unlink()
        RESULT.remove(out / BAD_IMAGES)
    return True


def planned_data(request: ShardRequest) -> tuple[Labels, np.ndarray]:
    """Check the labels and the split, and that each image has one file. Return both, without decoding any."""
    job = _Job(request)
    if request.is_done():
        job.check_same(Shards(request.out))
    else:
        refuse_faults(job.file.labels, job.gatherer.known_faults(), request.options.skip_bad, None)
    return job.file.labels, job.planned


class _Job:
    def __init__(self, request: ShardRequest) -> None:
        self.out, self.options = request.out, (options := request.options)
        if request.label_options.score_columns:
            raise ChexdsError("--score-columns is for prediction files.")
        limits.check(options.size, limits.SIDE, "The size is {} px")
        self.file = file = read_label_file(request.labels, request.label_options, request.images)
        in_folders = file.from_folders and FOLDER_SPLIT in file.labels.metadata
        if options.split is None and not file.from_folders and (column := split_column(file.labels.metadata)):
            in_file = isinstance(request.labels, Path)
            follow, draw = (f"--split {file.path}", "--split random") if in_file else ("split=labels", 'split="random"')
            raise ChexdsError(
                f'{file.path} has a split column, "{column}". Pass `{follow}` to follow it, or `{draw}` not to.'
            )
        self.split = ("folders" if in_folders else "random") if options.split is None else options.split
        self.workers = options.workers or core_count()
        self.gatherer = Gatherer(request.images, file.labels.images, file.filtered, self.workers)
        # The split from the labels alone refuses a bad one before any decoding, and tells this input from another.
        self.planned = self._make_split(file.labels)
        self.order = _by_split(self.planned)
        self.labels_id = fingerprint(index_text(file.labels.take(self.order), self.planned[self.order]))

    def _make_split(self, labels: Labels) -> np.ndarray:
        return make_split(labels, self.split, self.options.seed, self.file.path.parent)

    def check_same(self, shards: Shards) -> None:
        expected = [
            ("size", self.options.size, "another size"),
            ("resize", self.options.resize, "another --resize"),
            ("labels", self.labels_id, "other labels or another split"),
        ]
        different = [what for key, value, what in expected if shards.manifest[key] != value]
        if not different:
            shards.verify()
            same = self.gatherer.gather().fingerprint(self.order) == shards.manifest["images"]
            different = [] if same else ["other images"]
        if different:
            raise ChexdsError(
                f"{shards.folder} holds shards with {different[0]}. Choose another --out, or delete them."
            )

    def write(self, cache: DecodeCache) -> list[str]:
        """Write every file under its partial name, and return the final names besides the manifest's."""
        options, out = self.options, self.out
        gathered = self.gatherer.gather(cache, bound(decode, size=options.size, resize=options.resize))
        del self.gatherer
        intake = take_in(self.file, gathered, cache, options.skip_bad, out)
        unchanged = self.file.names_patients and not gathered.faults and not intake.has_duplicates()
        splits = self.planned if unchanged else self._make_split(intake.labels)
        intake.leave_out(np.flatnonzero(splits == OUT).tolist(), splits)
        if not self.file.options.classes:
            intake.labels = intake.labels.without_complement()
        order = _by_split(splits)
        labels, splits = intake.labels.take(order), splits[order]
        files = _write_tars(out, labels, splits, cache, [intake.places[row] for row in order], options.size)
        with partial(out / SIGNATURES).open("wb") as file:
            np.save(file, intake.signatures[order])
        files.append(SIGNATURES)
        if intake.left_out:
            _write_table(out / LEFT_OUT, {"image": intake.left_out.keys(), "reason": intake.left_out.values()})
            files.append(LEFT_OUT)
        for name in OFFICIAL_LISTS:  # so that a run can split these shards anew by NIH's lists
            if (self.file.path.parent / name).is_file() and not (out / name).exists():
                with replacing(out / name) as draft:
                    shutil.copyfile(self.file.path.parent / name, draft)
        sums = in_order(lambda name: checksum(partial(out / name)), files, self.workers)
        manifest = {
            **self._description(intake, splits),
            "images": gathered.fingerprint(self.order),
            "files": {
                name: {"bytes": partial(out / name).stat().st_size, "sha256": digest}
                for name, digest in zip(files, sums, strict=True)
            },
        }
        partial(out / MANIFEST).write_text(json_text(manifest), encoding="utf-8")
        return files

    def _description(self, intake: Intake, splits: np.ndarray) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "size": self.options.size,
            "resize": self.options.resize,
            "classes": intake.labels.classes,
            "split": {"name": split_name(self.split), "seed": self.options.seed, "images": Counter(splits.tolist())},
            "reading": {name: value for name, value in asdict(self.file.options).items() if value},
            "intake": {"filtered": len(self.file.filtered), **intake.counts},
            "notes": list(self.file.notes),
            "labels": self.labels_id,
        }


def _by_split(splits: np.ndarray) -> list[int]:
    return np.concatenate([np.flatnonzero(splits == name) for name in SPLITS]).tolist()


def _write_tars(
    out: Path, labels: Labels, splits: np.ndarray, cache: DecodeCache, places: list[int], size: int
) -> list[str]:
    """Write the tars and the index, and return their names."""
    names, offsets = [], np.empty(len(places), np.int64)
    with Tars(out, size) as tars:
        for row, place in enumerate(progress(places, "Writing", len(places))):
            targets = [None if target == IGNORED else target for target in labels.targets[row].tolist()]
            description = {
                "image": labels.images[row],
                "patient": labels.patients[row],
                "labels": dict(zip(labels.classes, targets, strict=True)),
            }
            # WebDataset ends a key at its first dot, so the key is the row and not the name.
            name, offsets[row] = tars.add(str(splits[row]), f"{row:08d}", description, cache.pixels(place))
            names.append(name)
    _write_table(out / INDEX, index_columns(labels, splits, shard=names, offset=offsets))
    return [*tars.names, INDEX]


def _write_table(path: Path, columns: dict[str, Any]) -> None:
    with partial(path).open("w", encoding="utf-8", newline="") as file:
        write_csv(file, columns)


def _clear_unfinished(out: Path) -> None:
    """Remove what a stopped job left."""
    RESULT.claim(named := [path for pattern in OWN_FILES for path in out.glob(pattern)])
    RESULT.remove(*named, *(out / name for name in OFFICIAL_LISTS))
    _clear_drafts(out)


def _clear_drafts(out: Path) -> None:
    for pattern in (*OWN_FILES, MANIFEST):
        for draft in (out / HIDDEN).glob(pattern + DRAFT):
            draft.unlink()
