"""Making a shard folder from images and labels."""

import hashlib
import shutil
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from chexds.data.cores import core_count, in_order
from chexds.data.images import RESIZE, decode, find_images
from chexds.data.index import index_text
from chexds.data.labels import Labels, read_labels
from chexds.data.names import patient_key
from chexds.data.shards import FORMAT_VERSION, INDEX, MANIFEST, Shards
from chexds.data.splits import OFFICIAL_LISTS, SPLITS, make_split, split_name
from chexds.data.tars import Tars
from chexds.errors import LISTED, ChexdsError, listing, refuse
from chexds.storage import checksum, commit, fingerprint, json_text, locked, partial, write_text

BAD_IMAGES = "bad-images.txt"
TARS = tuple(f"{split}-{'[0-9]' * 6}.tar" for split in SPLITS)


def make_shards(
    images: Sequence[Path],
    label_file: Path,
    out: Path,
    *,
    size: int = 224,
    split: str | None = None,
    seed: int = 0,
    classes: Sequence[str] | None = None,
    workers: int | None = None,
    write: bool = True,
) -> None:
    """Write shards to `out`, or keep those that are there if they come from this very input.

    Without `write`, it only checks the labels and the split, and that each image has one file.
    """
    labels = read_labels(label_file, classes)
    if split is None and "label_split" in labels.details:
        raise ChexdsError(
            f"{label_file} has a split column. Pass `--split {label_file}` to follow it, or `--split random` not to."
        )
    split = split or "random"
    parts = make_split(labels, split, seed, label_file.parent)
    order = np.concatenate([np.flatnonzero(parts == name) for name in SPLITS])
    labels, parts = labels.take(order.tolist()), parts[order]
    source = _Source(images, labels, out, workers or core_count())
    manifest = {
        "format_version": FORMAT_VERSION,
        "size": size,
        "resize": RESIZE,
        "classes": labels.classes,
        "split": {"name": split_name(split), "seed": seed, "images": Counter(parts.tolist())},
        "labels": fingerprint(index_text(labels, parts)),
    }

    if not write and not (out / MANIFEST).exists():
        found = zip(source.names, map(_mismatch, source.matches), strict=True)
        refuse("These images cannot be used", [f"{name}: {fault}" for name, fault in found if fault])
        return
    out.mkdir(parents=True, exist_ok=True)
    with locked(out / ".lock", wait=0, busy=f"Another process is writing shards to {out}. Wait for it to end."):
        if (out / MANIFEST).exists():
            _check_same(Shards(out), manifest, source)
            print(f"Kept the shards in {out}, which hold this input.")
            return
        _clear_unfinished(out)
        try:
            files = _write(out, source, labels, parts, size)
            for name in OFFICIAL_LISTS:  # so that a run can split these shards anew by NIH's lists
                if (label_file.parent / name).is_file() and not (out / name).exists():
                    shutil.copyfile(label_file.parent / name, partial(out / name))
                    commit(out / name)
            sums = in_order(lambda name: checksum(partial(out / name)), files, source.workers)
            entries = {
                name: {"bytes": partial(out / name).stat().st_size, "sha256": digest}
                for name, digest in zip(files, sums, strict=True)
            }
            text = json_text({**manifest, "images": source.fingerprint, "files": entries})
            partial(out / MANIFEST).write_text(text, encoding="utf-8")
        except BaseException as error:
            _clear_unfinished(out)
            if isinstance(error, OSError):
                error.filename = error.filename or out  # A full disk's error names no file.
            raise
        for name in [*files, MANIFEST]:  # The manifest comes last: it is what makes a folder complete.
            commit(out / name)
    print(f"Wrote {len(parts):,} images at {size} px to {out}, split {split_name(split)}:{_summary(labels, parts)}")


class _Source:
    """The image files behind a list of labels."""

    def __init__(self, roots: Sequence[Path], labels: Labels, out: Path, workers: int) -> None:
        self.names, self.out, self.workers = labels.images, out, workers
        self.matches = find_images(roots, self.names)
        self.fingerprint = ""
        missing = [name for name, files in zip(self.names, self.matches, strict=True) if not files]
        if 2 * len(missing) > len(self.names):  # the wrong folder: say so before decoding anything
            where = ", ".join(map(str, roots))
            refuse(f"{len(missing):,} of {len(self.names):,} labelled images are missing from {where}", missing)

    def read(self, size: int | None) -> Iterator[bytes]:
        """Each image's pixels, until one is bad; the rest are then only checked, so that one error lists them all.

        Reading to the end sets `fingerprint`. With no `size`, that is all it does.
        """

        def load(files: list[str]) -> tuple[bytes, bytes] | str:
            if fault := _mismatch(files):
                return fault
            try:
                content = Path(files[0]).read_bytes()
                return hashlib.sha256(content).digest(), decode(content, size) if size else b""
            except (ChexdsError, OSError) as error:
                return f"cannot read {files[0]} ({error})"

        digest = hashlib.sha256()
        faults = []
        pause = 0.2 if sys.stderr.isatty() else 10  # seconds between redraws, each of which a log file keeps
        loaded = in_order(load, self.matches, self.workers)
        bar = tqdm(loaded, "Sharding" if size else "Comparing", len(self.names), unit=" images", mininterval=pause)
        for result, name in zip(bar, self.names, strict=True):
            if isinstance(result, str):
                faults.append(f"{name}: {result}")
            elif not faults:
                digest.update(result[0])
                yield result[1]
        (self.out / BAD_IMAGES).unlink(missing_ok=True)
        if len(faults) > LISTED:
            write_text(self.out / BAD_IMAGES, "\n".join(faults) + "\n")
        if faults:
            more = f" (all are in {self.out / BAD_IMAGES})" if len(faults) > LISTED else ""
            refuse(f"{len(faults):,} image(s) cannot be used. Mend them, or remove their labels{more}", faults)
        self.fingerprint = digest.hexdigest()[:16]


def _mismatch(files: list[str]) -> str:
    return "" if len(files) == 1 else f"matches more than one file: {', '.join(files)}" if files else "missing"


def _write(out: Path, source: _Source, labels: Labels, parts: np.ndarray, size: int) -> list[str]:
    """Write the tars and the index under their partial names, and return their final names."""
    places = []
    with Tars(out, size) as tars:
        for row, pixels in enumerate(source.read(size)):
            targets = dict(zip(labels.classes, labels.targets[row].tolist(), strict=True))
            description = {"image": labels.images[row], "patient": labels.patients[row], "labels": targets}
            # WebDataset ends a key at its first dot, so the key is the row and not the name.
            places.append(tars.add(str(parts[row]), f"{row:08d}", description, pixels))
    names, offsets = zip(*places, strict=True)
    partial(out / INDEX).write_text(index_text(labels, parts, shard=names, offset=offsets), "utf-8", newline="")
    return [*tars.names, INDEX]


def _clear_unfinished(out: Path) -> None:
    """Remove what a stopped job left. Files with the same names that are not its own are never touched."""
    named = [path for pattern in (*TARS, INDEX) for path in out.glob(pattern)]
    if not partial(out / MANIFEST).exists():
        refuse(f"{out} holds files that sharding would replace. Move them, or choose another --out", [*map(str, named)])
    for path in named + [path for pattern in (*TARS, INDEX, MANIFEST) for path in out.glob(pattern + ".partial")]:
        path.unlink()


def _check_same(shards: Shards, manifest: dict[str, object], source: _Source) -> None:
    different = [
        what
        for key, what in [("size", "another size"), ("labels", "other labels or another split")]
        if shards.manifest[key] != manifest[key]
    ]
    if not different:
        shards.verify()
        for _ in source.read(size=None):
            pass
        different = ["other images"] if source.fingerprint != shards.manifest["images"] else []
    if different:
        raise ChexdsError(f"{shards.folder} holds shards with {different[0]}. Choose another --out, or delete them.")


def _summary(labels: Labels, parts: np.ndarray) -> str:
    patients = np.array([patient_key(patient) for patient in labels.patients])
    return listing(
        [
            f"{name:<5} {(parts == name).sum():>9,} images of {len(set(patients[parts == name])):,} patients"
            for name in SPLITS
        ]
    )
