"""Estimates of a member's time and memory, from counts of its work. They only rank plans, so they are never timed.

Timings would give the same command another plan on each run, and with it other rounding.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from chexds.config import Member
from chexds.training.stages import plan_stages, side_in_epoch

RANGE_TEST_STEPS = 130
"""Its own hundred, and the forward passes that they are compared with."""
SCORING_SHARE = 1 / 3
"""Of a training step's time, for a forward pass of its images."""
FEWEST_IMAGES = 8
"""On a GPU at once. With fewer, it waits on its host, and batch norm needs the statistics of all ranks."""
START_UP = {"cuda": 15.0, "cpu": 1.0}  # seconds
PROCESS_MEMORY = {"cuda": 3e9, "cpu": 0.8e9}


@dataclass(frozen=True)
class Work:
    """One image's forward pass at the member's full size."""

    operations: int
    flops: int
    values: int
    """Written by all operations together."""
    activations: int
    """The values that are kept for the backward pass."""
    parameters: int


def step_seconds(work: Work, device: str, images: float, width: int = 1) -> float:
    """A step on `images` of the full size, over `width` GPUs or CPU threads."""
    if device == "cpu":
        parallel = images * (work.flops / 1.2e11 + work.values / 3e9) + work.parameters / 1e9
        return work.operations * 1.2e-4 + parallel / width**0.85
    # However few the images, every kernel has to be launched. That is the floor which more GPUs cannot lower.
    floor = work.operations * 8e-6 + work.parameters * 2e-11
    # Half of the gradient exchange hides behind the backward pass.
    exchange = (width > 1) * (5e-4 + work.parameters * 4 * (width - 1) / width / 2e11)
    return floor + images / width * (work.flops / 1.5e14 + work.values / 3e11) + exchange


def training_seconds(member: Member, work: Work, images: Mapping[str, int], device: str, width: int = 1) -> float:
    """All of a member, as if no stage ended early. `images` counts each split."""
    batch = min(member.batch_size, images["train"])
    epochs = step_costs(member, work, device, batch, width)
    scored = len(epochs) * images["val"] + scored_at_end(member, images) + probed(member, images)
    steps = images["train"] // batch * sum(epochs) + range_test_steps(member) + scored / batch * SCORING_SHARE
    return START_UP[device] + steps * step_seconds(work, device, batch, width)


def step_costs(member: Member, work: Work, device: str, batch: int, width: int = 1) -> list[float]:
    """For each epoch, a step's time as a share of one at the full size."""
    epochs = range(sum(stage.epochs for stage in plan_stages(member)))
    areas = [(side_in_epoch(member, epoch) / member.size) ** 2 for epoch in epochs]
    return [
        step_seconds(work, device, batch * area, width) / step_seconds(work, device, batch, width) for area in areas
    ]


def range_test_steps(member: Member) -> int:
    return (member.lr == "auto" and member.mode != "probe") * (1 + bool(member.final_epochs)) * RANGE_TEST_STEPS


def scored_at_end(member: Member, images: Mapping[str, int]) -> int:
    """Forward passes of single images, with the final weights. The test set has one more, with its centres hidden."""
    return (images["val"] + images["test"]) * (1 + member.flip_average) + images["test"]


def probed(member: Member, images: Mapping[str, int]) -> int:
    """Those for a linear probe's training features."""
    return images["train"] * {"finetune": 0, "probe_finetune": 1, "probe": 1 + member.flip_average}[member.mode]


def classical_seconds(work: Work, images: Mapping[str, int], device: str, width: int = 1) -> float:
    """For which it holds its devices: a GPU only for the features, and cores for the trees too."""
    total = _total(images)
    trees = images["train"] * 5e-3 / width**0.8 if device == "cpu" else 0
    return START_UP[device] + total / 64 * SCORING_SHARE * step_seconds(work, device, 64, width) + trees


def classical_memory(work: Work, images: Mapping[str, int], device: str) -> float:
    """Bytes on the host, with four copies of the widest features that the papers have."""
    return PROCESS_MEMORY[device] + 8 * work.parameters + 4 * _total(images) * 3072 * 4


def device_memory(member: Member, work: Work, images: int) -> float:
    """Bytes to train on this many images at once: activations, then weights, gradients, AdamW's state and copies."""
    # With checkpointing, the count leaves out the block that is being recomputed.
    per_value = (4.5 if member.precision == "fp32" else 3.0) * (1.5 if member.checkpointing else 1)
    return images * work.activations * per_value + 24 * work.parameters


def host_memory(member: Member, work: Work, device: str, images: int) -> float:
    """Bytes for a rank, with a checkpoint that is being written and the best weights."""
    on_device = device_memory(member, work, images) if device == "cpu" else 0
    return PROCESS_MEMORY[device] + 24 * work.parameters + on_device


def _total(images: Mapping[str, int]) -> int:
    return images["train"] + images["val"] + images["test"]
