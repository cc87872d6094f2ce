"""Training a run's jobs side by side on this machine, by the scheduler's plan."""

import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from chexds import stopping
from chexds.cluster import workers
from chexds.cluster.display import Display
from chexds.cluster.machine import given_cores, this_machine
from chexds.cluster.planning import Counts, Demands, Job, Plan
from chexds.cluster.preflight import inspect_network, networks_needed
from chexds.cluster.scheduler import Placed, has_room
from chexds.cluster.workers import Worker
from chexds.config import Classical
from chexds.data.shards import Shards
from chexds.errors import ChexdsError, listing
from chexds.runs.repeats import Repeat, Repeats
from chexds.runs.run_data import RunData
from chexds.training import sharing
from chexds.training.costs import PROCESS_MEMORY

SHARED_MEMORY = 0.6
"""Jobs share a GPU only while their estimates come to less than this share of its memory."""
MOST_DELAY = 0.5
"""The share of its time that a member gives up, to make up for a late start."""
LAST_WORDS = 3.0
"""Seconds that the other ranks get after one has failed, so that rank 0 can record why."""


def plan_here(repeats: Repeats, counts: Sequence[Counts], demands: Demands) -> Plan:
    """Check every network and this machine first. Workers do, so that this process needs neither torch nor CUDA."""
    needed = networks_needed(repeats)
    calls = [(inspect_network, *network, repeats.config.job.zero, counts[0]["classes"]) for network in needed.values()]
    machine, *works = workers.call_each([(this_machine,), *calls], min(4, given_cores()))
    return Plan(repeats, counts, dict(zip(needed, works, strict=True)), machine, demands)


@dataclass
class Running:
    placed: Placed
    ranks: list[Worker]
    holds_devices: bool = True
    now: dict[str, Any] = field(default_factory=lambda: {"stage": "starting"})
    failed_at: float | None = None


class Dispatcher:
    def __init__(
        self,
        plan: Plan,
        shards: Shards,
        data: Mapping[Path, RunData],
        display: Display,
        changed: Callable[[Repeat], None],
        finished: Callable[[Repeat], None],
    ) -> None:
        """`data` is by each repeat's folder. `finished` hears of a repeat once all its members have."""
        self.plan, self.shards, self.data, self.display = plan, shards, data, display
        self.changed, self.finished = changed, finished
        self.waiting, self.unfinished = list(plan.placed), set(plan.jobs)
        self.running: dict[str, Running] = {}
        self.failures: dict[str, str] = {}
        self._began = time.monotonic()
        gpus, cores = len(plan.machine.gpus), plan.machine.cores
        # Trees fit on the cores that the GPUs' ranks leave.
        classical = sum(isinstance(job.settings, Classical) for job in plan.jobs.values())
        self._most_fits = max(1, min(classical, (cores - gpus) // 4))
        self._tree_threads = max(1, (cores - gpus) // self._most_fits)
        # With several GPUs, a job that starts early can no longer go to the one that is free first.
        self._most_per_gpu = min(4 if gpus == 1 else 2, cores // (2 * gpus or 1))

    @stopping.listening(defer=True)
    def run(self) -> None:
        """A failed job leaves the others running, and its error is raised at the end."""
        with tempfile.TemporaryDirectory(prefix="chexds-") as self._locks:
            try:
                self._start_what_fits()
                while self.running:
                    workers.wait_for_news([rank for job in self.running.values() for rank in job.ranks], 0.25)
                    for name in list(self.running):
                        self._attend(name)
                    self._start_what_fits()
                    self.display.show(
                        {name: (self._where(job), job.now) for name, job in self.running.items()}, len(self.waiting)
                    )
            finally:
                for job in self.running.values():
                    for rank in job.ranks:
                        rank.kill()
        stopping.check()
        if len(self.plan.jobs) == len(self.failures) == 1:
            raise ChexdsError(*self.failures.values())
        if self.unfinished:
            reasons = [
                f"{name}: {self.failures.get(name, 'Its source did not finish.')}" for name in sorted(self.unfinished)
            ]
            raise ChexdsError(
                f"{len(reasons)} of {len(self.plan.jobs)} jobs did not finish. "
                f"Run the same command to continue with them:{listing(reasons)}"
            )

    def _start_what_fits(self) -> None:
        for sharing_allowed in (False, True):
            for placed in list(self.waiting):
                if not stopping.asked() and self._is_ready(placed):
                    devices = self._shared_gpu(placed) if sharing_allowed else self._free_devices(placed)
                    if devices:
                        self.waiting.remove(placed)
                        self._start(replace(placed, devices=devices))

    def _is_ready(self, placed: Placed) -> bool:
        fits = [name for name in [*self.running, placed.task.name] if self._is_classical(name)]
        if self.plan.machine.gpus and placed.task.name in fits and len(fits) > self._most_fits:
            return False
        running = [job.placed for job in self.running.values()]
        return placed.task.after not in self.unfinished and has_room(placed, running, self.plan.capacity)

    def _is_classical(self, name: str) -> bool:
        return isinstance(self.plan.jobs[name].settings, Classical)

    def _holders(self, device: int) -> list[Placed]:
        return [job.placed for job in self.running.values() if job.holds_devices and device in job.placed.devices]

    def _free_devices(self, placed: Placed) -> tuple[int, ...]:
        """Its own by the plan where they are free. Jobs end sooner or later than planned, so any others will do."""
        devices = dict.fromkeys([*placed.devices, *range(self.plan.capacity.devices)])
        free = [device for device in devices if not self._holders(device)]
        return tuple(sorted(free[: placed.width])) if len(free) >= placed.width else ()

    def _shared_gpu(self, placed: Placed) -> tuple[int, ...]:
        """The job that is next on a GPU starts early if it fits. Each then fills the other's pauses."""
        device = placed.devices[0]
        if not self.plan.machine.gpus or placed is not next(job for job in self.waiting if device in job.devices):
            return ()
        gpu, together = self.plan.machine.gpus[device], [placed, *self._holders(device)]
        memory = sum(self.plan.jobs[job.task.name].gpu_memory + PROCESS_MEMORY["cuda"] for job in together)
        fits = len(together) <= self._most_per_gpu and memory <= SHARED_MEMORY * gpu.memory
        # Jobs with a time of their own would all end early, each with a part of the GPU.
        fits = fits and not any(getattr(self.plan.jobs[job.task.name].settings, "minutes", None) for job in together)
        return (device,) if gpu.shareable and fits and all(job.width == 1 for job in together) else ()

    def _start(self, placed: Placed) -> None:
        job, count, threads = self.plan.jobs[placed.task.name], self.plan.ranks(placed), self.plan.threads(placed)
        environment = {"OMP_NUM_THREADS": str(threads)}
        if gpus := self.plan.machine.gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[device].id for device in placed.devices)
            if count == 1 and len(self.plan.jobs) > len(gpus):
                environment[sharing.LOCK] = f"{self._locks}/{placed.devices[0]}"
        arguments = job, self.shards, self.data[job.repeat.path], self._tree_threads if gpus else threads * count
        # Under a budget, a member ends when the plan says, though the jobs before it took more or less than theirs.
        delay = time.monotonic() - self._began - placed.start if job.repeat.config.budget else 0.0
        delay = min(delay, MOST_DELAY * placed.task.seconds[placed.width])
        self.running[placed.task.name] = running = Running(placed, [])
        for group in workers.group_environments(count):
            running.ranks.append(Worker(_train, *arguments, delay, environment=environment | group))

    def _attend(self, name: str) -> None:
        job = self.running[name]
        for kind, value in (event for rank in job.ranks for event in rank.events()):
            if kind == "changed":
                self.changed(self.plan.jobs[name].repeat)
            elif kind == "progressed":
                job.now = value
            elif kind == "released":
                job.holds_devices = not self.plan.machine.gpus
            elif value.strip():
                self.display.line(name, value, error=kind == "err")
        if stopping.asked():
            job.ranks[0].ask_to_stop()  # It tells the others. Again and again, since it may not be listening yet.
        outcomes = [rank.outcome for rank in job.ranks if rank.outcome]
        errors = [outcome.value for outcome in outcomes if outcome.kind == "failed"]
        job.failed_at = job.failed_at or (time.monotonic() if errors else None)
        if len(outcomes) < len(job.ranks) and not (job.failed_at and time.monotonic() > job.failed_at + LAST_WORDS):
            return
        for rank in self.running.pop(name).ranks:
            rank.kill()
        repeat = self.plan.jobs[name].repeat
        self.changed(repeat)
        if errors:
            # A rank that has lost touch is only the witness.
            self.failures[name] = min(errors, key=lambda error: "lost touch" in error)
            if self.running or self.waiting:
                self.display.line(name, f"failed, and the other jobs go on: {self.failures[name]}", error=True)
        elif outcomes[0].kind == "stopped":
            stopping.ask()  # A signal to one rank is meant for the run.
        else:
            self.unfinished.remove(name)
            if not any(self.plan.jobs[left].repeat is repeat for left in self.unfinished):
                self.finished(repeat)

    def _where(self, job: Running) -> str:
        if self.plan.machine.gpus and job.holds_devices:
            return "GPU " + ",".join(self.plan.machine.gpus[device].id for device in job.placed.devices)
        cores = self._tree_threads if self.plan.machine.gpus else job.placed.width
        return f"{cores} core{'s' * (cores > 1)}"


@stopping.listening(defer=True)
def _train(job: Job, shards: Shards, data: RunData, tree_threads: int, delay: float) -> None:
    """In a worker, one rank of what `chexds train` does."""
    from chexds.training.distributed import DistributedContext
    from chexds.training.listener import Listener
    from chexds.training.recipe import train_member

    listener = Listener(*(partial(workers.tell, kind) for kind in ("changed", "progressed", "released")))
    with DistributedContext(job.repeat.config.job).process_group() as context:
        train_member(job.settings, shards, data, job.folder, context, listener, tree_threads, delay)
