"""Starting or continuing a run, which never mixes results of different data or settings."""

import platform
import time
import uuid
from collections.abc import Sequence
from dataclasses import replace
from importlib import metadata
from typing import Any

import numpy as np

from chexds import __version__
from chexds.config import Config
from chexds.config_files import config_values, store_code
from chexds.data.duplicates import with_copies
from chexds.data.index import index_text
from chexds.data.labels import OUT, is_finding
from chexds.data.shards import Shards
from chexds.data.splits import SplitSource, drop_copies, make_split, patient_groups, split_name, with_fold
from chexds.errors import ChexdsError
from chexds.evaluation.metrics import scorable
from chexds.ownership import RESULT, STATE
from chexds.runs import lineage
from chexds.runs.leaks import check_leaks
from chexds.runs.run_data import RunData, read_config, read_data
from chexds.runs.run_folder import FORMAT_VERSION, STORE, RunFolder
from chexds.storage import fingerprint, replacing, write_text, yaml_text

REMEDY = "Give a --split that keeps them in the training set, or remove their labels"
FOLD = ", fold "
LIBRARIES = {"torch", "timm", "accelerate", "numpy", "scipy", "pillow", "scikit-learn", "xgboost", "xgboost-cpu"}
LIBRARIES |= {"transformers"}


def open_run(
    run: RunFolder,
    config: Config,
    shards: Shards,
    split: SplitSource | None,
    names: Sequence[str],
    fold: tuple[int, int] = (0, 1),
    other_patients: bool = False,
    stands_for: RunFolder | None = None,
) -> RunData:
    """Start or continue the run, to train the members `names`. With no `split`, it keeps its own or the shards'.

    `fold` is which of how many folds to validate on. A dry run opens a folder that `stands_for` the real one.
    """
    run.refuse_repeats()
    if shards.size < config.data.size:
        raise ChexdsError(
            f"The shards hold {shards.size} px images, and data.size is {config.data.size}. "
            f"Pass data.size={shards.size}, or shard with --size {config.data.size}."
        )
    run.path.mkdir(parents=True, exist_ok=True)
    with run.lock():
        claim_run(run, config)
        old = run.record() if run.config_file.exists() else {}
        same_shards = shards.fingerprint == old.get("shards")
        has_signatures = same_shards and "signature_side" in old and run.signatures_file.exists()
        signatures = np.load(run.signatures_file) if has_signatures else shards.signatures
        # A run from before version 3 keeps the split that it made without knowing of copies.
        copies_found = signatures is not None and (old.get("copies_found", False) or not same_shards)
        data = _choose_data(run, config, shards, split, fold, same_shards, signatures if copies_found else None)
        config = _with_begun_members(run, config, names, data, same_shards)
        if config.ensemble.shrink is None:
            shrink = read_config(run).ensemble.shrink is not False if old else True
            config = replace(config, ensemble=replace(config.ensemble, shrink=shrink))
        same = old.get("data") == data.fingerprint and run.labels_file.exists()
        said = old.get("other_patients", []) if same else []
        if fresh := [member for name, member in config.members.items() if not run.member(name).has_results()]:
            require_scorable(config, data)
        ancestors = lineage.inherited(stands_for or run, fresh, shards)
        sources = shards.pooling.get("sources", shards.fingerprint)
        own = lineage.cohort(run.name, data.labels, data.splits, sources, signatures, shards.signature_side)
        checked = check_leaks(ancestors, own, shards.signatures_at, other_patients or said, REMEDY)
        if begun := same and _has_begun(run):
            ancestors += lineage.seen_by(run, shards)[1:]
        earlier = old if begun else {}
        data = replace(data, lineage_id=lineage.lineage_id([own, *ancestors]))
        record = {
            "format_version": FORMAT_VERSION,
            "id": old["id"] if same else uuid.uuid4().hex,
            "started": old["started"] if same else time.time(),
            **_data_record(shards, data),
            "copies_found": copies_found,
            "lineage_ids": sorted({*earlier.get("lineage_ids", []), data.lineage_id}),
            "started_from": sorted({*earlier.get("started_from", []), *lineage.starting_checksums(fresh)}),
            "other_patients": sorted({*said, *checked.other_patients}),
            "versions": versions(),
        }
        if not same:  # Old labels go before the new config comes, so the two never stand together.
            RESULT.remove(run.labels_file, run.signatures_file)
        lineage.store(run, ancestors, keep_others=begun)
        _store(run, config, record, signatures)
        if not same:
            write_text(run.labels_file, index_text(data.labels, data.splits))
    for note in checked.notes:
        print(note, flush=True)
    return data


def _data_record(shards: Shards, data: RunData) -> dict[str, Any]:
    return {
        "shards": shards.fingerprint,
        "shard_size": shards.size,
        "resize": shards.manifest["resize"],
        "physical": shards.manifest["format_version"] >= 3,
        "data": data.fingerprint,
        "split": data.split,
        "classes": data.labels.classes,
        "pooling": shards.pooling,
        "without_patient_ids": shards.without_patient_ids,
        "signature_side": shards.signature_side,
    }


def _store(run: RunFolder, config: Config, record: dict[str, Any], signatures: np.ndarray | None) -> None:
    store_code(config, run.path)
    if signatures is not None and not run.signatures_file.exists():
        with replacing(run.signatures_file) as draft, draft.open("wb") as file:
            np.save(file, signatures)
    write_text(run.config_file, yaml_text({**config_values(config), "record": record}), STATE)


def claim_run(run: RunFolder, config: Config) -> None:
    """Refuse now the files that would be in the way later."""
    waiting = [folder for folder in map(run.member, config.members) if folder.state() not in {"running", "finished"}]
    members = [path for folder in waiting for path in folder.files()]
    stored = [run.config_file, run.signatures_file, *[run.path / STORE] * config.track]
    RESULT.claim([*stored, run.labels_file, *members, *run.ensemble_files(), *run.report_files()])


def require_scorable(config: Config, data: RunData) -> None:
    """What the ensemble will need of the validation set."""
    val, settings = data.labels.take(data.rows("val").tolist()), config.ensemble
    if len(config.members) > 1 and not scorable(val.targets, val.sources()).any():
        raise ChexdsError(
            f"No class has both a positive and a negative label among the {len(val.images):,} validation images, so "
            "no ensemble can be fitted. Give a --split with cases and controls in val."
        )
    if (settings.compare or settings.method in {"stacking", "best"}) and patient_groups(val).max() < 1:
        raise ChexdsError("Cross-validating the ensemble takes two validation patients or more. Give another --split.")


def _has_begun(run: RunFolder) -> bool:
    return any(folder.has_results() or folder.state() == "running" for folder in run.members())


def _choose_data(
    run: RunFolder,
    config: Config,
    shards: Shards,
    split: SplitSource | None,
    fold: tuple[int, int],
    same_shards: bool,
    signatures: np.ndarray | None,
) -> RunData:
    labels, seed = shards.labels, config.data.split_seed
    if shards.signature_side and signatures is not None:  # Such shards were split without knowing of copies.
        labels = with_copies(labels, signatures)
    if split is not None:
        splits, name = make_split(labels, split, seed, shards.folder), split_name(split)
    elif same_shards and run.labels_file.exists():
        stored = read_data(run)
        splits, name, seed = stored.splits, stored.split, stored.split_seed
    else:
        splits, name, seed = shards.splits.copy(), shards.manifest["split"]["name"], shards.manifest["split"]["seed"]
        if labels is not shards.labels:
            drop_copies(labels, splits)
    if config.data.split_seed not in {0, seed}:
        raise ChexdsError("data.split_seed changes nothing unless the run splits anew. Add --split.")
    if run.trial_file.exists():  # What has no test set cannot score one.
        splits = np.where(splits == "test", OUT, splits)
    if fold[1] > 1:
        splits = with_fold(labels, splits, *fold, seed)
        name = f"{name.partition(FOLD)[0]}{FOLD}{fold[0] + 1} of {fold[1]}"
    taught = any(member.teacher for member in config.networks.values())  # A student has its teacher's classes.
    if shards.manifest["format_version"] < 3 and not (taught or (same_shards and len(run.record()["classes"]) > 1)):
        labels = labels.without_complement()
    if not config.data.no_finding:
        if not (findings := list(filter(is_finding, labels.classes))):
            raise ChexdsError("data.no_finding=false leaves no class to predict.")
        labels = labels.with_classes(findings, "data.no_finding")
    return RunData(labels, splits, name, seed, fingerprint(shards.fingerprint, labels.classes, splits.tolist()))


def _with_begun_members(
    run: RunFolder, config: Config, names: Sequence[str], data: RunData, same_shards: bool
) -> Config:
    """Check `config` against the work that is here, and return it as it describes that work."""
    begun = {folder.name: folder for folder in run.members() if folder.has_results() or folder.state() == "running"}
    if any(folder.record()["data"] != data.fingerprint for folder in begun.values()):
        what = "another split or other classes" if same_shards else "other shards"
        raise ChexdsError(f"{run.path} holds members trained on {what}. Choose another --out.")
    for name in names:
        run.member(name).check(config.members[name])
    # Overrides meant for one member must not rewrite what the others were trained with.
    others = {name: begun[name].settings() for name in config.members if name in begun and name not in names}
    size = max(config.data.size, *(getattr(member, "size", 0) for member in others.values()), 0)
    section = replace(config.data, size=size, split_seed=data.split_seed)
    return replace(config, members={**config.members, **others}, data=section)


def versions() -> dict[str, str]:
    found = {name: dist.version for name in sorted(LIBRARIES) for dist in metadata.distributions(name=name)}
    return {"chexds": __version__, "python": platform.python_version(), **found}
