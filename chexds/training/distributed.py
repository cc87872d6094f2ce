"""The distributed context: the process group that trains one member. One process alone is a group of one."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from importlib.util import find_spec
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.utils import gather_object
from torch import nn

from chexds import stopping
from chexds.config import Job
from chexds.errors import ChexdsError
from chexds.training.gpus import usable_gpus
from chexds.training.heartbeat import LOST, Heartbeat


def require_deepspeed() -> None:
    if not find_spec("deepspeed"):
        raise ChexdsError("ZeRO needs DeepSpeed. Install chexds with its deepspeed extra, or set job.zero=0.")


class DistributedContext:
    def __init__(self, job: Job = Job()) -> None:
        self.job, zero = job, job.zero
        # Accelerate's own DeepSpeed plugin needs Transformers, and joins no group on CPUs. Only the stage is taken.
        if os.environ.pop("ACCELERATE_USE_DEEPSPEED", "") == "true":
            zero = zero or int(os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE", 2))
        if zero > 2:
            raise ChexdsError(f"The launch config asks for ZeRO stage {zero}, and chexds has stages 1 and 2.")
        if zero:
            require_deepspeed()
        # Where SLURM shows each rank its own GPU alone, that is GPU 0, and DDP would be given the local rank.
        os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"
        self.accelerator = Accelerator(
            # Without this, processes on a machine with no GPU each train alone, as rank 0 of 1.
            cpu=not usable_gpus(),
            mixed_precision="no",  # Accelerate would autocast the head too. The classifier casts its backbone.
            kwargs_handlers=[
                DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True),
                # Rank 0 checksums the shards while the others wait, and on shared storage that outlasts the default.
                InitProcessGroupKwargs(backend=None, timeout=timedelta(hours=1)),
            ],
        )
        self.device: torch.device = self.accelerator.device
        self.rank: int = self.accelerator.process_index
        self.world_size: int = self.accelerator.num_processes
        self.is_main = self.rank == 0
        if (launched := int(os.environ.get("WORLD_SIZE", 1))) != self.world_size:
            raise ChexdsError(
                f"{launched} processes were launched, but this one is in a group of {self.world_size}. "
                "Start them with `accelerate launch` and a config from launch/."
            )
        self.zero = zero if self.world_size > 1 else 0
        if self.zero and self.device.type == "cuda":
            os.environ["LOCAL_RANK"] = str(self.device.index)  # which DeepSpeed takes for the GPU's number
        self.gather(None)  # NCCL connects only now, and a rank that is still importing has no heartbeat yet.
        self._heartbeat = Heartbeat(self.rank, self.world_size) if self.world_size > 1 else None

    def wrap(self, model: nn.Module) -> nn.Module:
        """The model as one whose gradients are averaged over ranks. Wrap it again after unfreezing parameters."""
        if self.world_size > 1:
            self.accelerator.free_memory()  # lets go of the wrapper before
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch's, about Accelerate's call
            return self.accelerator.prepare_model(model)

    def gather[Value](self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        return gather_object([value])

    def on_main[Value](self, decide: Callable[[], Value]) -> Value:
        """Call `decide` on rank 0 alone. All ranks get its result, or its error."""
        return self._on(0, decide)

    def on_each_node[Value](self, decide: Callable[[], Value]) -> Value:
        """Call `decide` on each node's first rank. All ranks get their own node's result, or any node's error."""
        return self._on(self.rank - self.accelerator.local_process_index, decide)

    def _on[Value](self, leader: int, decide: Callable[[], Value]) -> Value:
        outcome: list[Any] = [None, None]
        if self.rank == leader:
            try:
                outcome[0] = decide()
            except (ChexdsError, OSError) as error:
                outcome[1] = error
        results, failures = zip(*self.gather(outcome), strict=True)
        for failure in filter(None, failures):
            raise failure
        return results[leader]

    def stop_if_asked(self) -> None:
        """Raise `Stopped` on every rank if any has had a signal."""
        if any(self.gather(stopping.asked())):
            raise stopping.Stopped

    @contextmanager
    def connection_errors(self) -> Iterator[None]:
        """Turn a broken connection into the one error. gloo's has no type of its own."""
        try:
            yield
        except RuntimeError as error:
            if isinstance(error, torch.distributed.DistNetworkError) or "gloo/transport" in str(error):
                raise ChexdsError(LOST.format(self.rank)) from error
            raise

    def share_buffers(self, model: nn.Module) -> None:
        """Give every rank the batch-norm statistics of rank 0, which are the ones that get saved."""
        if self.world_size > 1:
            saved = model.state_dict()
            for name, buffer in model.named_buffers():
                if name in saved:
                    torch.distributed.broadcast(buffer, src=0)

    @contextmanager
    def process_group(self) -> Iterator["DistributedContext"]:
        """Leave the group after the block, unless it fails: the other ranks may then be gone."""
        try:
            yield self
        except stopping.Stopped:
            self.destroy_process_group()
            raise
        self.destroy_process_group()

    def destroy_process_group(self) -> None:
        """End the group. Each rank then goes on alone, so none times out waiting for rank 0."""
        if torch.distributed.is_initialized():
            self.accelerator.wait_for_everyone()
            if self._heartbeat:
                self._heartbeat.end()
            self.accelerator.end_training()
