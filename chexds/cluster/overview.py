"""The table of `chexds status`, from the run folder and, where there is one, SLURM's queue."""

from contextlib import suppress
from pathlib import Path

from chexds.cluster.slurm import Jobs
from chexds.errors import ChexdsError
from chexds.experiment.member_folder import MemberFolder
from chexds.experiment.repeats import runs_in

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
    steps = [jobs.step(run.member(name).path) for run in begun for name in run.config().members]
    early = [step for step in jobs.ids if "/" in step and not ((path / step).parents[1] / "config.yaml").exists()]
    rows, errors = [HEADER], []

    def add(step: str, state: str, cells: list[str], error: str | None = None) -> None:
        name = step.removeprefix("repeats/").replace("members/", "")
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
    reported = all(run.results() for run in runs) and all(row[1] == "finished" for row in rows[1:])
    add("ensemble", "finished" if reported else "waiting", [])

    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    aligned = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return "\n\n".join(["\n".join("  ".join(row).rstrip() for row in zip(*aligned, strict=True)), *errors])


def _cells(folder: MemberFolder, state: str) -> list[str]:
    record = folder.record()
    now = record.get("now", {})
    best = record["scores"]["val"]["mean_auroc"] if state == "finished" else now.get("best_val_auroc")
    speed, left = now.get("images_per_second"), now.get("seconds_left")
    epoch = f"{now['epoch']:.0f}" if now and state == "finished" else now and f"{now['epoch']:.1f} of {now['epochs']}"
    minutes = None if left is None or state == "finished" else -int(-left // 60)
    return [
        now.get("stage") or "",
        epoch or "",
        "" if best is None else f"{best:.4f}",
        f"{speed:,.0f}" if speed else "",
        "" if minutes is None else f"{minutes // 60} h {minutes % 60:02d} min",
    ]


def _last_error(log: Path) -> str | None:
    """From chexds, Python or SLURM. srun only adds that a task has exited."""
    lines = log.read_text(errors="replace").splitlines()
    return next((line for line in reversed(lines) if "error" in line.casefold() and not line.startswith("srun")), None)
