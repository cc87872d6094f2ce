"""The audit of a data set: what each split holds, and what looks wrong."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np

from chexds.data.intake import LEFT_OUT
from chexds.data.labels import IGNORED, PIXEL_HASH, Labels, prevalence
from chexds.data.names import patient_key
from chexds.data.shards import FORMAT_VERSION, Shards
from chexds.data.splits import SPLITS
from chexds.errors import listing
from chexds.evaluation.audit_pictures import contact_sheet, prevalence_plot
from chexds.storage import read_json, replacing, write_json

RARE = 10
"""With fewer positives or negatives than this in a set, an AUROC's interval is wider than about 0.3."""
BLANK_RANGE = 4
"""An image is blank if its darkest and brightest pixel are within this many of 255 levels."""


def count_splits(labels: Labels, parts: np.ndarray) -> dict[str, dict[str, Any]]:
    return {split: count_images(labels, np.flatnonzero(parts == split)) for split in SPLITS}


def count_images(labels: Labels, rows: np.ndarray) -> dict[str, Any]:
    targets = labels.targets[rows]
    by_class = {
        "positives": (targets == 1).sum(axis=0),
        "ignored": (targets == IGNORED).sum(axis=0),
        "prevalence": prevalence(targets),
    }
    return {
        "images": len(rows),
        "patients": len({patient_key(labels.patients[row]) for row in rows.tolist()}),
        **{name: dict(zip(labels.classes, own.tolist(), strict=True)) for name, own in by_class.items()},
    }


def too_rare(counts: dict[str, dict[str, Any]]) -> dict[str, list[str]]:
    """For each scored split, the classes with too few positives or negatives."""
    return {
        split: [
            name
            for name, positives in own["positives"].items()
            if min(positives, own["images"] - own["ignored"][name] - positives) < RARE
        ]
        for split, own in counts.items()
        if split != "train"
    }


def identical_pictures(labels: Labels) -> list[dict[str, Any]]:
    first: dict[str, int] = {}
    groups = defaultdict(list)
    for row, picture in enumerate(labels.details.get(PIXEL_HASH, [])):
        if first.setdefault(picture, row) != row:
            groups[first[picture]].append(row)
    return [
        {
            "images": [labels.images[row] for row in rows],
            "patients": len({patient_key(labels.patients[row]) for row in rows}),
            "same_labels": bool((labels.targets[rows] == labels.targets[rows[0]]).all()),
        }
        for rows in ([one, *others] for one, others in groups.items())
    ]


def write_audit(folder: Path) -> str:
    """Write `folder`/audit unless it is there, and return its summary for a terminal."""
    path = folder / "audit" / "audit.json"
    if not path.exists():
        shards = Shards(folder)
        labels, counts = shards.labels, count_splits(shards.labels, shards.parts)
        blank = _blank_rows(shards)
        path.parent.mkdir(exist_ok=True)
        title = f"Prevalence in {len(labels.images):,} images, split {shards.manifest['split']['name']}"
        pictures = {"prevalence": prevalence_plot(title, counts), "contact-sheet": contact_sheet(shards, blank)}
        for name, picture in pictures.items():
            with replacing(path.with_name(f"{name}.png")) as draft:
                draft.write_bytes(imagecodecs.png_encode(np.asarray(picture), level=1))
        audit = {
            "format_version": FORMAT_VERSION,
            **{key: shards.manifest.get(key, {}) for key in ["size", "resize", "reading", "intake"]},
            "splits": counts,
            "too_rare": too_rare(counts),
            "blank": [labels.images[row] for row in blank],
            "identical": identical_pictures(labels),
        }
        write_json(path, audit)
    return _summary(read_json(path, FORMAT_VERSION), path.parent)


def _blank_rows(shards: Shards) -> list[int]:
    blank = []
    for row, pixels in enumerate(shards.each()):
        # Nearly every image shows in a few pixels that it is not blank.
        if max(some := pixels[:: len(pixels) // 61 + 1]) - min(some) <= BLANK_RANGE >= max(pixels) - min(pixels):
            blank.append(row)
    return blank


def _summary(audit: dict[str, Any], folder: Path) -> str:
    splits, intake, reading = audit["splits"], audit["intake"], audit["reading"]
    lines = [f"{name:<5} {own['images']:>9,} images of {own['patients']:,} patients" for name, own in splits.items()]
    classes = list(splits["train"]["positives"])
    lines.append(f"Classes ({len(classes)}): {', '.join(classes[:40])}" + ", ..." * (len(classes) > 40))
    if policies := [f"{kind} labels: {reading[kind]}" for kind in ("uncertain", "blank") if kind in reading]:
        ignored = sum(count for own in splits.values() for count in own["ignored"].values())
        lines.append(f"Policy for {'; '.join(policies)}. {ignored:,} labels are ignored.")
    lines += [
        f"Too rare to score in {split} (under {RARE} cases or controls): {', '.join(names[:40])}"
        for split, names in audit["too_rare"].items()
        if names
    ]
    twins, record = audit["identical"], folder.with_name(LEFT_OUT)
    notes = {
        "row(s) did not meet --where.": intake.get("filtered"),
        f"bad image(s) were skipped: see {record}.": intake.get("bad"),
        f"image(s) repeat a picture of another split, and were left out: see {record}.": intake.get("copies"),
        "image(s) took their patient from DICOM's patient ID.": intake.get("dicom_patients"),
        "image(s) are blank.": len(audit["blank"]),
        f"picture(s) occur more than once: {sum(own['patients'] > 1 for own in twins):,} under different patients, "
        f"{sum(not own['same_labels'] for own in twins):,} with different labels.": len(twins),
    }
    lines += [f"{count:,} {note}" for note, count in notes.items() if count]
    return f"The audit of these {audit['size']} px shards is in {folder}. Look at its contact sheet.{listing(lines)}"
