"""Queueing what a run still lacks: its shards, arrays of networks and of classical members, and the ensemble."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import yaml

from chexds.cluster import slurm
from chexds.errors import ChexdsError
from chexds.evaluation.summary import SUMMARY
from chexds.experiment.config import config_values, shipped
from chexds.experiment.repeats import Repeats
from chexds.experiment.settings import Classical, Member
from chexds.storage import fingerprint, locked, write_text

WARNING = 180
"""Seconds before its time limit at which a task is told to save, or a quarter of a short limit."""


@dataclass(frozen=True)
class Resources:
    """What the jobs ask of SLURM. None leaves the choice to the cluster, or to what its nodes have."""

    partition: str | None
    cpu_partition: str | None
    account: str | None
    time: str | None
    nodes: int
    gpus: int | None
    ranks: int | None
    cpus: int | None
    at_once: int | None
    sbatch: list[str]
    train_sbatch: list[str]

    def for_one_process(self) -> list[str]:
        partition = self.cpu_partition or self.partition
        return self._options(partition, {"cpus-per-task": min(16, slurm.nodes_of(partition)[0])})

    def for_training(self, smallest_batch: int) -> list[str]:
        cores, has_gpus = slurm.nodes_of(self.partition)
        gpus = int(has_gpus) if self.gpus is None else self.gpus
        ranks = self.ranks or gpus or 1
        if gpus and ranks > gpus:
            raise ChexdsError(f"--ranks is {ranks}, and each needs one of a node's {gpus} GPU(s). Raise --gpus.")
        if ranks * self.nodes > smallest_batch:
            raise ChexdsError(f"A batch of {smallest_batch} cannot be divided over {ranks * self.nodes} ranks.")
        limit = slurm.seconds_in(self.time) if self.time else 0
        own = {
            "nodes": self.nodes,
            "ntasks-per-node": ranks,
            "cpus-per-task": self.cpus or max(1, min(4, cores // ranks)),
            "gres": gpus and f"gpu:{gpus}",
            "signal": 0 < limit < 4 * WARNING and f"USR1@{limit // 4}",
        }
        return [*self._options(self.partition, own), *self.train_sbatch]

    def _options(self, partition: str | None, own: Mapping[str, object]) -> list[str]:
        options = {"partition": partition, "account": self.account, "time": self.time, **own}
        return [*(f"--{name}={value}" for name, value in options.items() if value), *self.sbatch]


class Submission:
    def __init__(self, repeats: Repeats, data: list[str], resources: Resources, dry_run: bool) -> None:
        """`data` is what `chexds train` needs to find the shards and the repeats."""
        self.repeats, self.data, self.resources, self.dry_run = repeats, data, resources, dry_run
        self.text = yaml.safe_dump(config_values(repeats.config), sort_keys=False, allow_unicode=True)
        self.plan = fingerprint(self.text, [(repeat.path.name, repeat.fold) for repeat in repeats])
        batches = [member.batch_size for member in repeats.config.members.values() if isinstance(member, Member)]
        self.training, self.one_process = resources.for_training(min(batches)), resources.for_one_process()
        self._new: list[str] = []
        self._read_queue()

    def _read_queue(self) -> None:
        self.jobs = slurm.Jobs(self.repeats.path)
        self.queued = self.jobs.queued()
        if self.queued and self.jobs.plan != self.plan:
            ids = " ".join(sorted({self.jobs.ids[step].partition("_")[0] for step in self.queued}))
            raise ChexdsError(
                f"{self.repeats.path} has jobs in the queue with another config. Wait for them, or run `scancel {ids}`."
            )

    def send(self, sharding: Sequence[str]) -> None:
        """`sharding` is the arguments of `chexds shard`, or nothing if the shards exist."""
        if not self.dry_run:
            self.jobs.folder.mkdir(parents=True, exist_ok=True)
        with nullcontext() if self.dry_run else locked(self.jobs.folder / ".lock"):
            self._read_queue()
            try:
                self._send(sharding)
            except BaseException:
                if self._new and not self.dry_run:  # Half a chain would run unrecorded.
                    slurm.call(["scancel", *self._new])
                raise
            if not self.dry_run:
                self.jobs.plan = self.plan
                self.jobs.save()

    def _send(self, sharding: Sequence[str]) -> None:
        jobs, repeats = self.jobs, self.repeats
        # Tasks read a copy, so that editing the config changes none that is still waiting.
        config = jobs.folder.absolute() / f"config-{self.plan}.yaml"
        if not self.dry_run:
            write_text(config, self.text)
        before = [jobs.ids["shards"]] if "shards" in self.queued else []
        if sharding and not before:
            jobs.ids["shards"] = self._queue("shards", "shard", self.one_process, [], sharding)
            before = [jobs.ids["shards"]]

        unfinished = {repeat.path: repeat.unfinished() for repeat in repeats}
        for kind, title in [(Member, "networks"), (Classical, "classical")]:
            steps = {
                index: jobs.step(repeat.run.member(name).path)
                for index, (repeat, name) in enumerate(repeats.tasks())
                if name in unfinished[repeat.path] and isinstance(repeats.config.members[name], kind)
            }
            waiting = [jobs.ids[step] for step in steps.values() if step in self.queued]
            if new := {index: step for index, step in steps.items() if step not in self.queued}:
                limit = f"%{self.resources.at_once}" * bool(self.resources.at_once)
                options = [f"--array={','.join(map(str, new))}{limit}", *self.training]
                waiting.append(id := self._queue(title, "train", options, before, [f"--config={config}", *self.data]))
                jobs.ids |= {step: f"{id}_{index}" for index, step in new.items()}
            before = waiting or before

        if self._new or not ("ensemble" in self.queued or (not before and self._reported())):
            out = str(repeats.path.absolute())
            jobs.ids["ensemble"] = self._queue("ensemble", "ensemble", self.one_process, before, [out])
        if not self._new:
            print(
                "Nothing to submit: " + ("what is unfinished is in the queue." if self.queued else "all is finished.")
            )

    def _reported(self) -> bool:
        summarised = not self.repeats.repeated or (self.repeats.path / SUMMARY).exists()
        return self.jobs.plan == self.plan and summarised and all(repeat.run.results() for repeat in self.repeats)

    def _queue(self, title: str, script: str, options: list[str], after: list[str], arguments: Sequence[str]) -> str:
        needs = [f"--dependency=afterok:{':'.join(after)}", "--kill-on-invalid-dep=yes"] if after else []
        path: Path = shipped("slurm") / f"{script}.sbatch"
        command = [f"--output={self.jobs.output(array=script == 'train')}", *needs, *options, str(path), *arguments]
        self._new.append(id := slurm.sbatch(command, self.dry_run, f"{title.upper()}_JOB"))
        if not self.dry_run:
            print(f"Submitted job {id}: {title}", flush=True)
        return id
