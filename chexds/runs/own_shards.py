"""Finding the shards that a run was trained on, wherever the two now are."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from chexds.data.pool import Pool, Pooling
from chexds.data.shards import FORMAT_VERSION, MANIFEST, Shards
from chexds.data.staging import is_remote
from chexds.errors import ChexdsError
from chexds.ownership import HIDDEN
from chexds.runs.run_folder import RunFolder
from chexds.storage import fingerprint, locked, read_json, write_json

NOTE = f"{HIDDEN}/shards.json"
"""It names local paths, so it is no part of what a run shares."""
NEARBY = ("*", "*/shards", "shards/*")
"""Within the two folders above a run."""


def note_shards(home: Path, sources: Sequence[str]) -> None:
    """Unless they are the run's own."""
    places = [Path(source).resolve() for source in sources if not is_remote(source)]
    if outside := [str(place) for place in places if place != home.resolve() / "shards"]:
        with locked(home / f"{NOTE}.lock"):
            write_json(home / NOTE, {"format_version": FORMAT_VERSION, "folders": outside}, owner=None)


def find_shards(run: RunFolder, given: Sequence[str] | None = None) -> list[Path]:
    """Their folders, known by their fingerprints. Only manifests are read."""
    record = run.record()
    wanted = list(record.get("pooling", {}).get("sources", {}).values()) or [record["shards"]]
    found: dict[str, Path] = {}
    for folder in map(Path, given) if given else _likely_folders(run.home):
        with suppress(OSError, ChexdsError, KeyError):
            found.setdefault(fingerprint(read_json(folder / MANIFEST, FORMAT_VERSION)["files"]), folder)
        if not given and found.keys() >= set(wanted):
            break
    if given and (len(given) != len(wanted) or found.keys() != set(wanted)):
        raise ChexdsError(f"{' '.join(given)} are not the shards that {run.home} was trained on.")
    if not found.keys() >= set(wanted):
        raise ChexdsError(
            f"The shards that {run.home} was trained on are not in it, nor near it. Name them with --shards."
        )
    return [found[key] for key in wanted]


def open_shards(run: RunFolder, folders: Sequence[Path]) -> Shards:
    """Row for row with the run's labels."""
    parts, pooling = list(map(Shards, folders)), Pooling(recorded=run.record().get("pooling", {}))
    return Pool(parts, list(map(str, folders)), pooling) if len(parts) > 1 else parts[0]


def _likely_folders(home: Path) -> Iterator[Path]:
    yield home / "shards"
    with suppress(OSError, ChexdsError):
        yield from map(Path, read_json(home / NOTE, FORMAT_VERSION)["folders"])
    for above in home.resolve().parents[:2]:
        for pattern in NEARBY:
            yield from (manifest.parent for manifest in above.glob(f"{pattern}/{MANIFEST}"))
