"""The processes that train one member together. One process alone is a group of one."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.utils import broadcast_object_list, gather_object
from torch import nn

from chexds.errors import ChexdsError

Value = TypeVar("Value")


class Ranks:
    def __init__(self) -> None:
        self.accelerator = Accelerator(
            # Without this, processes on a machine with no GPU each train alone, as rank 0 of 1.
            cpu=not torch.cuda.is_available(),
            mixed_precision="no",  # Accelerate would autocast the head too. The classifier casts its backbone.
            kwargs_handlers=[
                DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True),
                # Rank 0 checksums the shards while the others wait, and on shared storage that outlasts the default.
                InitProcessGroupKwargs(backend=None, timeout=timedelta(hours=1)),
            ],
        )
        self.device: torch.device = self.accelerator.device
        self.rank: int = self.accelerator.process_index
        self.count: int = self.accelerator.num_processes
        self.is_main = self.rank == 0
        if (launched := int(os.environ.get("WORLD_SIZE", 1))) != self.count:
            raise ChexdsError(
                f"{launched} processes were launched, but this one is in a group of {self.count}. "
                "Start them with `accelerate launch` and a config from launch/."
            )

    def wrap(self, model: nn.Module) -> nn.Module:
        """The model as one whose gradients are averaged over ranks. Wrap it again after thawing parameters."""
        if self.count > 1:
            self.accelerator.free_memory()  # lets go of the wrapper before
        return self.accelerator.prepare_model(model)

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        return gather_object([value])

    def on_main(self, decide: Callable[[], Value]) -> Value:
        """Call `decide` on rank 0 alone. All ranks get its result, or its error."""
        outcome: list[Any] = [None, None]
        if self.is_main:
            try:
                outcome[0] = decide()
            except (ChexdsError, OSError) as error:
                outcome[1] = error
        result, failure = broadcast_object_list(outcome)
        if failure:
            raise failure
        return result

    def share_buffers(self, model: nn.Module) -> None:
        """Give every rank the batch-norm statistics of rank 0, which are the ones that get saved."""
        if self.count > 1:
            saved = model.state_dict()
            for name, buffer in model.named_buffers():
                if name in saved:
                    torch.distributed.broadcast(buffer, src=0)

    def leave(self) -> None:
        """End the group. Each rank then goes on alone, so none times out waiting for rank 0."""
        if torch.distributed.is_initialized():
            self.accelerator.wait_for_everyone()
            self.accelerator.end_training()
