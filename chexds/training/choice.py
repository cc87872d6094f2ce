"""Choosing a member's fast path: from its last attempt, from the cache, or by a trial where one repays its time."""

import os
import shutil
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import timm
import torch

from chexds import __version__, user_code
from chexds.errors import ChexdsError
from chexds.storage import Busy, fingerprint, locked, read_json, write_json
from chexds.training import hardware
from chexds.training.distributed import DistributedContext
from chexds.training.fast_paths import PLAIN, REWRITTEN, FastPath, cache_folder, candidates
from chexds.training.trial import Outcome, Subject, fastest, run_trial

FORMAT_VERSION = 1
TRIAL_REPAID = {"cuda": 25.0, "cpu": 1800.0}
COMPILING_REPAID = {"cuda": 150.0, "cpu": 4 * 3600.0}
"""Estimated seconds of training, below which a trial, or compiling one variant, would cost more than it gains."""


def choose_path(
    subject: Subject, context: DistributedContext, seconds: float, earlier: dict[str, Any]
) -> dict[str, Any]:
    """The record of the choice, the same on all ranks. `seconds` of training lie ahead, after the `earlier` record."""
    setting, device = context.job.compile, context.device.type
    conditions = fingerprint(key := trial_key(subject, context), setting, context.zero)
    if earlier.get("conditions") == conditions:  # A resumed member rounds as it did.
        return earlier
    paths = candidates(setting, device)
    if setting == "auto" and seconds < COMPILING_REPAID[device] * len(subject.variants):
        paths = [path for path in paths if not path.compiled]
    if subject.model.localises:  # Its hooks would stand inside the compiled blocks.
        paths = [path for path in paths if not path.compiled]
    has_user_code = any(map(user_code.is_reference, (subject.member.loss, subject.member.backbone)))
    if setting == "auto" and has_user_code:  # A graph skips Python code, and no trial shows all that this may change.
        paths = [path for path in paths if not path.graphed]
    demanded = [path for path in paths if setting not in {"auto", "eager"} and (path.compiled or path.graphed)]
    outcomes: list[Outcome] = []
    if context.zero:  # DeepSpeed moves the parameters, and hooks into the modules.
        demanded = []
    elif demanded or seconds >= TRIAL_REPAID[device]:
        outcomes = cached_trial(subject, paths, context)
    elif device == "cuda":
        outcomes = context.on_main(lambda: _read(key, paths))
    working = [outcome for outcome in outcomes if FastPath.named(outcome.path) in demanded and not outcome.fault]
    if outcomes and not outcomes[0].fault:
        path = fastest(working or outcomes)
    else:  # A trial that fails with plain timm says nothing of the paths, as on a GPU that takes only one process.
        path = demanded[-1] if demanded and not has_user_code else REWRITTEN
    if context.is_main:
        for fault, name in {outcome.fault: outcome.path for outcome in reversed(outcomes) if outcome.fault}.items():
            what = "the fast paths could not be tried" if name == PLAIN.name else f'the path "{name}" is not used'
            print(f"warning: {what}: {fault}", file=sys.stderr, flush=True)
    return {"path": path.name, "conditions": conditions, "trial": [asdict(outcome) for outcome in outcomes]}


def trial_key(subject: Subject, context: DistributedContext) -> str:
    """All that a trial's outcome depends on. Weights, seeds and images do not count."""
    member, model, device = subject.member, subject.model, context.device
    compiler = bool(shutil.which(os.environ.get("CC", "cc")) or shutil.which("gcc"))
    machine = (
        [torch.cuda.get_device_name(device)]
        if device.type == "cuda"
        else [hardware.cpu_name(), torch.get_num_threads()]
    )
    versions = [__version__, torch.__version__, torch.version.cuda, timm.__version__, sys.version_info[:2]]
    family = member.backbone if ":" in member.backbone else member.backbone.partition(".")[0]
    network = [
        family,
        repr(member.options),
        member.head,
        member.drop_path,
        *filter(user_code.is_reference, [member.loss]),
    ]
    layers = sorted({type(module).__name__ for module in model.modules()})  # shows SyncBatchNorm
    shapes = [list(batch.images.shape) for batch in subject.micro_batches]
    step = [network, layers, shapes, subject.variants, str(model.dtype), model.checkpointing]
    return fingerprint(context.gather([machine, compiler, versions, step]))


def cached_trial(
    subject: Subject, paths: Sequence[FastPath], context: DistributedContext, again: bool = False
) -> list[Outcome]:
    """Of the tasks that need one trial, the first runs it and the others wait. A cache that fails is done without."""
    key = trial_key(subject, context)
    with ExitStack() as held:

        def claim() -> bool:
            try:
                _file(key).parent.mkdir(parents=True, exist_ok=True)
                held.enter_context(locked(_file(key).with_suffix(".lock"), wait=0))
                owned.append(key)
            except Busy:
                return False
            except (OSError, ChexdsError):
                pass
            return True

        owned: list[str] = []
        while not context.on_main(claim):
            context.stop_if_asked()
            time.sleep(0.5)
        if not again and (outcomes := context.on_main(lambda: _read(key, paths))):
            return outcomes
        if context.is_main and not again:
            print(f"  trying {len(paths)} fast paths, once for this network and device", flush=True)
        outcomes = run_trial(subject, paths, context)
        # These faults say more about the moment than about the path.
        passing = any(
            outcome.fault and (outcome.path == PLAIN.name or "memory" in outcome.fault or "SIGKILL" in outcome.fault)
            for outcome in outcomes
        )
        if owned and not passing:
            with suppress(OSError):
                known = _read_all(key) | {outcome.path: asdict(outcome) for outcome in outcomes}
                write_json(_file(key), {"format_version": FORMAT_VERSION, "outcomes": known}, owner=None)
        return outcomes


def _file(key: str) -> Path:
    return cache_folder() / "trials" / f"{key}.json"


def _read_all(key: str) -> dict[str, Any]:
    try:
        return read_json(_file(key), FORMAT_VERSION)["outcomes"]
    except (OSError, ChexdsError):
        return {}


def _read(key: str, paths: Sequence[FastPath]) -> list[Outcome]:
    """Nothing, unless the cache knows them all."""
    known = _read_all(key)
    return [Outcome(**known[path.name]) for path in paths] if all(path.name in known for path in paths) else []
