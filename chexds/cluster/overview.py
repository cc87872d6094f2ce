"""The table of `chexds status`, from the run folder and, where there is one, SLURM's queue."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from chexds.cluster.slurm import Jobs
from chexds.data.public_sets import contamination_notes
from chexds.errors import ChexdsError
from chexds.runs.member_folder import MemberFolder
from chexds.runs.run_folder import STUDY, TRIALS, runs_in

HEADER = ["member", "state", "stage", "epoch", "best val AUROC", "images/s", "time left", "job"]


def overview(path: Path) -> str:
    jobs, runs = Jobs(path), runs_in(path)
    queued = None
    with suppress(ChexdsError):  # on a machine without SLURM
        queued = jobs.queued()
    # Before sharding has ended, only the record of the jobs knows the members.
    begun = [run for run in runs if (run.path / "config.yaml").exists()]
    if not begun and not jobs.ids:
        runs[0].record()
    steps = [jobs.step(run.member(name).path) for run in begun for name in run.config_values()["members"]]
    early = [step for step in jobs.ids if "/" in step and not ((path / step).parents[1] / "config.yaml").exists()]
    rows, errors = [HEADER], []

    def add(step: str, state: str, cells: list[str], error: str | None = None) -> None:
        name = step.removeprefix("repeats/").removeprefix(f"{TRIALS}/").replace("members/", "")
        log = jobs.log(step) if step in jobs.ids and jobs.log(step).exists() else None
        if queued and step in queued and state not in {"running", "finished"}:
            state = "queued" if queued[step] == "PENDING" else "running"
        elif queued is not None and step in jobs.ids and state == "waiting":
            state = "failed" if log else "cancelled"
        if state == "failed":
            reason = error or (log and _last_error(log)) or "It was killed, or its machine went down."
            errors.append(f"{name}: {reason}" + (f"\n  Its log is {log}" if log else ""))
        rows.append([name, state, *(cells or [""] * 5), jobs.ids.get(step, "")])

    if "shards" in jobs.ids:
        add("shards", "finished" if (path / "shards" / "dataset.json").exists() else "waiting", [])
    for step in [*steps, *early]:
        state = (folder := MemberFolder(path / step)).state()
        add(step, state, _cells(folder, state), folder.record().get("error"))
    reported = all(run.read_metrics() for run in runs) and all(row[1] == "finished" for row in rows[1:])
    if not (path / STUDY).exists():
        add("ensemble", "finished" if reported else "waiting", [])

    records = {MemberFolder(path / step).name: MemberFolder(path / step).record() for step in steps}
    seen = {name: sets for name, record in records.items() if (sets := record.get("possibly_contaminated"))}
    return "\n\n".join([aligned(rows), *errors, *contamination_notes({"possibly_contaminated": seen})])


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """A table under its header, without the columns that are empty."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))


def duration(seconds: float) -> str:
    minutes = math.ceil(seconds / 60)
    return f"{minutes // 60} h {minutes % 60:02d} min"


def progress_cells(now: Mapping[str, Any]) -> list[str]:
    """The stage, epoch, best score, speed and time left."""
    best, speed, left = (now.get(key) for key in ("best_val_auroc", "images_per_second", "seconds_left"))
    return [
        now.get("stage") or "",
        f"{now['epoch']:.1f} of {now['epochs']}" if "epoch" in now else "",
        "" if best is None else f"{best:.4f}",
        f"{speed:,.0f}" if speed else "",
        "" if left is None else duration(left),
    ]


def _cells(folder: MemberFolder, state: str) -> list[str]:
    now = (record := folder.record()).get("now", {})
    if state != "finished":
        return progress_cells(now)
    stage, _, best, speed, _ = progress_cells({**now, "best_val_auroc": record["scores"]["val"]["mean_auroc"]})
    return [stage, f"{now['epoch']:.0f}" if now else "", best, speed, ""]


def _last_error(log: Path) -> str | None:
    """From chexds, Python or SLURM. srun only adds that a task has exited."""
    lines = log.read_text(errors="replace").splitlines()
    return next((line for line in reversed(lines) if "error" in line.casefold() and not line.startswith("srun")), None)
