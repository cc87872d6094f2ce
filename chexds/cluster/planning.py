"""From a run's unfinished members to the scheduler's tasks, and its plan in words."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from chexds.cluster.machine import Machine
from chexds.cluster.overview import aligned, duration
from chexds.cluster.scheduler import Capacity, Placed, Task, length, make_plan, simulate
from chexds.config import Classical, Member
from chexds.errors import ChexdsError
from chexds.runs.member_folder import MemberFolder
from chexds.runs.repeats import Repeat, Repeats
from chexds.training import costs
from chexds.training.costs import Work

Counts = Mapping[str, int]
"""The images in each split."""


@dataclass(frozen=True)
class Demands:
    """What the user has settled, which wins over the scheduler."""

    ranks: int | None = None
    at_once: int | None = None
    widest: float = math.inf
    least_efficiency: float = 0.0
    """Of a group, against the narrowest. On a shared cluster, idle GPUs are not free."""


@dataclass(frozen=True)
class Job:
    repeat: Repeat
    member: str
    gpu_memory: float
    """Bytes, on one GPU alone."""

    @property
    def settings(self) -> Member | Classical:
        return self.repeat.config.members[self.member]

    @property
    def folder(self) -> MemberFolder:
        return self.repeat.run.member(self.member)


def is_timed(member: object) -> bool:
    """Whether `minutes` can size it. Probes and trees take the time that they take."""
    return isinstance(member, Member) and member.mode != "probe"


def _span(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.1f} min" if seconds < 3600 else duration(seconds)


class Plan:
    def __init__(
        self, repeats: Repeats, counts: Sequence[Counts], works: Mapping[str, Work], machine: Machine, demands: Demands
    ) -> None:
        """`counts` is in the order of the repeats, and `works` has each network that is still needed."""
        self.machine, self.demands, self._works, self._counts = machine, demands, works, counts
        self.device = "cuda" if machine.gpus else "cpu"
        if demands.ranks and machine.gpus and demands.ranks > len(machine.gpus):
            raise ChexdsError(f"--ranks is {demands.ranks}, and this machine has {len(machine.gpus)} GPU(s).")
        threads = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
        self._threads = int(threads) if threads.isdecimal() and int(threads) else None
        # Each rank on a GPU keeps a core busy.
        at_once = min(demands.at_once or math.inf, machine.cores)
        self.capacity = Capacity(len(machine.gpus) or machine.cores, 0.9 * machine.memory, at_once)
        self.jobs: dict[str, Job] = {}
        tasks = [
            self._task(repeat, name, images, f"{repeat.path.name}/" * repeats.repeated)
            for repeat, images in zip(repeats, counts, strict=True)
            for name in repeat.unfinished()
        ]
        # Minutes hold at any width, so the widths come from the work that the config describes.
        self.placed = self._usual = make_plan(tasks, self.capacity)
        minutes = {name: own.minutes for name, own in repeats.config.networks.items() if own.minutes and is_timed(own)}
        if minutes:
            left = {name: job.folder.share_left() for name, job in self.jobs.items()}
            self.placed = self.with_times({name: 60 * own for name, own in minutes.items()}, left)

    def of(self, repeats: Repeats) -> "Plan":
        """For the same networks and data, with other settings."""
        return Plan(repeats, self._counts, self._works, self.machine, self.demands)

    def with_times(self, seconds: Mapping[str, float], left: Mapping[str, float] = {}) -> list[Placed]:
        """The jobs, if these members take so long. The others go first, so that these can make up for a delay."""
        tasks = [
            replace(job.task, seconds={job.width: seconds[member] * left.get(job.task.name, 1)})
            if (member := self.jobs[job.task.name].member) in seconds
            else job.task
            for job in sorted(self._usual, key=lambda job: self.jobs[job.task.name].member in seconds)
        ]
        return simulate(tasks, {job.task.family: job.width for job in self._usual}, self.capacity)

    def ranks(self, placed: Placed) -> int:
        return placed.width if self.machine.gpus else self.demands.ranks or 1

    def threads(self, placed: Placed) -> int:
        """For each rank."""
        cores = (
            min(4, self.machine.cores // len(self.machine.gpus))
            if self.machine.gpus
            else placed.width // self.ranks(placed)
        )
        return self._threads or max(1, cores)

    def _task(self, repeat: Repeat, name: str, counts: Counts, prefix: str) -> Task:
        member, folder = repeat.config.members[name], repeat.run.member(name)
        source = member.source if isinstance(member, Classical) else None
        network, work = repeat.config.members[source or name], self._works[source or name]
        assert isinstance(network, Member)
        batch = min(network.batch_size, counts["train"])
        held = min(batch, network.micro_batch or batch)
        self.jobs[prefix + name] = Job(repeat, name, costs.device_memory(network, work, held))
        if source:
            widths = [self.demands.ranks or 1] if self.machine.gpus else self._cpu_widths(folder)
            seconds = {width: costs.classical_seconds(work, counts, self.device, width) for width in widths}
            memory = dict.fromkeys(widths, costs.classical_memory(work, counts, self.device))
            return Task(prefix + name, seconds, name if self.machine.gpus else prefix + name, memory, prefix + source)
        widths = self._gpu_widths(network, work, batch, repeat, name) if self.machine.gpus else self._cpu_widths(folder)
        whole = {width: costs.training_seconds(network, work, counts, self.device, width) for width in widths}
        # By a step, so that all seeds and folds are allowed the same widths.
        used = {width: width * costs.step_seconds(work, self.device, network.batch_size, width) for width in widths}
        seconds = {
            width: max(1.0, whole[width] * folder.share_left())
            for width in widths
            if used[widths[0]] / used[width] >= self.demands.least_efficiency
        }
        ranks = {width: width if self.machine.gpus else self.demands.ranks or 1 for width in widths}
        memory = {w: n * costs.host_memory(network, work, self.device, -(-held // n)) for w, n in ranks.items()}
        # Threads change nothing but rounding, whereas ranks change what batch norm sees.
        return Task(prefix + name, seconds, name if self.machine.gpus else prefix + name, memory)

    def _gpu_widths(self, member: Member, work: Work, batch: int, repeat: Repeat, name: str) -> list[int]:
        if self.demands.ranks:
            return [self.demands.ranks]
        fewest = max(costs.FEWEST_IMAGES, repeat.run.member(name).usual_micro_batch(or_own=True) or 0)
        most = int(min(len(self.machine.gpus), self.demands.widest, max(1, batch // fewest)))
        widths = [width for width in range(1, most + 1) if batch % width == 0 or width == most]
        memory = min(gpu.memory for gpu in self.machine.gpus)
        fitting = [
            width
            for width in widths
            if costs.device_memory(member, work, member.micro_batch or -(-batch // width)) <= memory
            and (width > 1 or not repeat.config.job.zero)  # ZeRO has nothing to divide on one GPU.
        ]
        return fitting or widths[-1:]

    def _cpu_widths(self, folder: MemberFolder) -> list[int]:
        cores = self.machine.cores
        if self._threads or self.demands.ranks:
            return [min(cores, (self._threads or cores) * (self.demands.ranks or 1))]
        setup = folder.record().get("setup", {}) if folder.checkpoints() else {}
        if setup.get("device") == "CPU" and setup["ranks"] == 1 and setup.get("threads", math.inf) <= cores:
            return [setup["threads"]]  # On the same threads, it resumes to the same bits.
        return sorted({cores // jobs for jobs in range(1, cores + 1)})

    def __str__(self) -> str:
        if not self.placed:
            return "Nothing is left to train."
        rows = [["job", "GPUs" if self.machine.gpus else "threads", "batch per rank", "starts after", "takes"]]
        for placed in self.placed:
            member = self.jobs[placed.task.name].settings
            ranks, threads = self.ranks(placed), self.threads(placed)
            devices = (
                ",".join(self.machine.gpus[n].id for n in placed.devices)
                if self.machine.gpus
                else f"{ranks} x " * (ranks > 1) + str(threads)
            )
            batch = str(-(-member.batch_size // ranks)) if isinstance(member, Member) else ""
            rows.append([placed.task.name, devices, batch, _span(placed.start), _span(placed.end - placed.start)])
        note = f"Times are estimates for {'an H100' if self.machine.gpus else 'a recent CPU'}, if no stage ends early."
        if any(getattr(job.settings, "minutes", None) for job in self.jobs.values()):
            note = "Members size their schedules to these times, and end sooner if they reach their max_epochs."
        return f"The plan for {self.machine}:\n\n{aligned(rows)}\n\nIn all, about {_span(length(self.placed))}. {note}"
