"""What each job asks of SLURM. The scheduler sizes the training tasks, and the user's flags win over it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from chexds.cluster import slurm
from chexds.cluster.machine import Gpu, Machine
from chexds.cluster.planning import Counts, Demands, Plan
from chexds.errors import ChexdsError
from chexds.runs.repeats import Repeats
from chexds.training.costs import Work

WARNING = 180
"""Seconds before its time limit at which a task is told to save, or a quarter of a short limit."""
LEAST_EFFICIENCY = 0.7
"""A task gets more GPUs only while each does this share of what it would alone."""
MEMORY_STEP = 8e9
"""Memory is asked for in such steps, so that tasks of nearly one size share an array."""


class Size(NamedTuple):
    """Of a task on each of its nodes."""

    ranks: int
    memory: float = 0.0


@dataclass(frozen=True)
class Resources:
    """None leaves the choice to the scheduler, to the cluster, or to what its nodes have."""

    partition: str | None = None
    cpu_partition: str | None = None
    account: str | None = None
    time: str | None = None
    nodes: int = 1
    gpus: int | None = None
    ranks: int | None = None
    cpus: int | None = None
    memory: int | None = None
    at_once: int | None = None
    total_gpus: int | None = None
    gpu_memory: int | None = None
    sbatch: list[str] = field(default_factory=list)
    train_sbatch: list[str] = field(default_factory=list)

    @cached_property
    def node(self) -> slurm.Node:
        return slurm.node_of(self.partition)

    @property
    def uses_gpus(self) -> bool:
        return bool(self.node.gpus if self.gpus is None else self.gpus)

    @property
    def fixed_ranks(self) -> int | None:
        """On each node, unless the scheduler chooses."""
        return self.ranks or self.gpus or (None if self.uses_gpus and self.nodes == 1 else 1)

    @property
    def warning(self) -> int:
        limit = slurm.seconds_in(self.time) if self.time else 0
        return min(WARNING, limit // 4 or WARNING)

    def check(self, smallest_batch: int) -> None:
        if self.time:
            slurm.seconds_in(self.time)
        if self.gpus and (self.ranks or 0) > self.gpus:
            raise ChexdsError(
                f"--ranks is {self.ranks}, and each needs one of a node's {self.gpus} GPU(s). Raise --gpus."
            )
        if (ranks := (self.fixed_ranks or 1) * self.nodes) > smallest_batch:
            raise ChexdsError(f"A batch of {smallest_batch} cannot be divided over {ranks} ranks.")

    def machine(self) -> Machine:
        """One with all the GPUs that the user expects."""
        expected = min(self.total_gpus or self.node.gpus, (self.at_once or math.inf) * self.node.gpus)
        gpus = (
            (Gpu("", "", 1e9 * (self.gpu_memory or 40)),) * int(max(expected, self.fixed_ranks or 1)) * self.uses_gpus
        )
        return Machine(max(len(gpus), self.node.cores), math.inf, gpus)

    def plan(self, repeats: Repeats, counts: Sequence[Counts], works: Mapping[str, Work]) -> Plan:
        """In groups of one node at most."""
        demands = Demands(self.fixed_ranks, self.at_once, self.node.gpus or 1, LEAST_EFFICIENCY)
        return Plan(repeats, counts, works, self.machine(), demands)

    @staticmethod
    def sizes(plan: Plan) -> dict[str, Size]:
        """By member."""
        return {
            plan.jobs[job.task.name].member: Size(
                plan.ranks(job), MEMORY_STEP * math.ceil(1.5 * job.memory / MEMORY_STEP)
            )
            for job in plan.placed
        }

    def for_one_process(self) -> list[str]:
        partition = self.cpu_partition or self.partition
        return self._options(partition, {"cpus-per-task": min(16, slurm.node_of(partition).cores)})

    def for_training(self, size: Size) -> list[str]:
        request = {
            "nodes": self.nodes,
            "ntasks-per-node": size.ranks,
            "cpus-per-task": self.cpus or max(1, min(4, self.node.cores // size.ranks)),
            "gres": self.uses_gpus and f"gpu:{self.gpus or size.ranks}",
            "mem": self._memory(size),
            "signal": self.warning < WARNING and f"B:USR1@{self.warning}",
        }
        # sbatch refuses --gres beside --gpus-per-task, and --mem beside --mem-per-cpu.
        given = [*self.sbatch, *self.train_sbatch]
        for name, rivals in {"gres": "--gpus", "mem": "--mem"}.items():
            if any(option.startswith(rivals) and not option.startswith("--mem-bind") for option in given):
                request[name] = None
        return [*self._options(self.partition, request), *self.train_sbatch]

    def _memory(self, size: Size) -> str | None:
        if self.memory is not None:
            return f"{self.memory}G" if self.memory else None
        megabytes = int(min(size.memory / 1e6, 0.9 * self.node.megabytes))
        return f"{megabytes}M" if megabytes >= 1000 else None  # A cluster that does not count memory lists 1 MB.

    def _options(self, partition: str | None, request: Mapping[str, object]) -> list[str]:
        options = {"partition": partition, "account": self.account, "time": self.time, **request}
        return [*(f"--{name}={value}" for name, value in options.items() if value), *self.sbatch]
