"""Which images each rank trains on at each step, and their way from the shards to the device."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from chexds.config import Member
from chexds.models.classifier import shrink
from chexds.training.augmentation import adjust_intensity, augment, draw_intensities, draw_transforms, user_augmentation
from chexds.training.stages import side_in_epoch

TRIAL_EPOCH = 10**6
"""Trials draw their batches as epochs from here on, which training never reaches."""
RESIDENT_SHARE = 0.2
"""Images stay on a GPU if they take no more than this share of its free memory."""


MASK_DIAMETER, MASK_GREY = 0.85, 128
"""A disc of this share of the side covers the lungs, and leaves the corners, where markers are."""


class Pixels(Protocol):
    size: int

    def read(self, rows: np.ndarray, out: np.ndarray | None = None) -> np.ndarray: ...


class Images:
    """One split's images and targets, addressed by their position in it."""

    def __init__(
        self,
        pixels: Pixels,
        rows: np.ndarray,
        targets: np.ndarray,
        device: torch.device,
        sources: np.ndarray | None = None,
    ) -> None:
        """rows (images,) are places in `pixels`, targets is (images, classes), and sources is (images,) if pooled."""
        self.sources = sources
        self.pixels, self.rows, self.device = pixels, rows, device
        self.targets = targets.astype(np.float32)
        self._resident: Tensor | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def keep_on_device(self) -> None:
        """Copy all the pixels to the GPU, if they fit."""
        side = self.pixels.size
        if (
            self.device.type == "cuda"
            and len(self) * side**2 <= RESIDENT_SHARE * torch.cuda.mem_get_info(self.device)[0]
        ):
            resident = torch.empty((len(self), 1, side, side), dtype=torch.uint8, device=self.device)
            for start in range(0, len(self), 1024):
                resident[start : start + 1024, 0] = torch.from_numpy(self.pixels.read(self.rows[start : start + 1024]))
            self._resident = resident

    def take(self, positions: np.ndarray) -> Tensor:
        """(positions, 1, side, side) uint8, on the device."""
        if self._resident is not None:
            return self._resident[self.upload(positions)]
        side = self.pixels.size
        batch = torch.empty((len(positions), side, side), dtype=torch.uint8, pin_memory=self.device.type == "cuda")
        self.pixels.read(self.rows[positions], batch.numpy())
        return batch.to(self.device, non_blocking=True)[:, None]

    def upload(self, array: np.ndarray) -> Tensor:
        """Copy to the device without waiting for it, which takes pinned memory."""
        tensor = torch.from_numpy(array)
        return (tensor.pin_memory() if self.device.type == "cuda" else tensor).to(self.device, non_blocking=True)


class MaskedImages(Images):
    """With the centre of each hidden. What a model still sees in them is no sign in the lungs."""

    def take(self, positions: np.ndarray) -> Tensor:
        across = (torch.arange(side := self.pixels.size, device=self.device) + 0.5) * 2 / side - 1
        return super().take(positions).masked_fill(across[:, None].hypot(across) < MASK_DIAMETER, MASK_GREY)


class MicroBatch(NamedTuple):
    """The part of a batch that one rank takes through the model at once."""

    images: Tensor
    targets: Tensor
    weight: float
    """Scales its mean loss so that the sum over micro-batches, averaged over ranks, is the whole batch's mean."""


@dataclass(frozen=True)
class BatchPlan:
    """How a global batch is divided: over ranks, then into micro-batches whose gradients accumulate."""

    batch: int
    rank: int = 0
    world_size: int = 1
    accumulation_steps: int = 1

    @property
    def largest(self) -> int:
        return -(-self.batch // (self.world_size * self.accumulation_steps))

    @property
    def smallest(self) -> int:
        return self.batch // (self.world_size * self.accumulation_steps)

    def micro_batches(self, batch: np.ndarray) -> list[np.ndarray]:
        return np.array_split(batch, self.world_size * self.accumulation_steps)[self.rank :: self.world_size]


def _seed_step(device: torch.device, *place: int) -> None:
    """Make random numbers depend on nothing that came before, so that a resumed run repeats an undisturbed one."""
    seed = int(np.random.SeedSequence(place).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    random.seed(seed)  # The user's code may draw from these two.
    np.random.seed(seed)  # noqa: NPY002
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def epoch_steps(
    images: Images, member: Member, epoch: int, batch_plan: BatchPlan, first: int = 0
) -> Iterator[list[MicroBatch]]:
    """This rank's micro-batches for each step from `first` on, with random numbers seeded for that step.

    Order and augmentation depend on (seed, epoch, image), and not on the batch plan.
    The images left over after the last whole batch, which differ each epoch, are skipped: all steps have one shape.
    """
    rng = np.random.default_rng([member.seed, epoch])
    order = rng.permutation(len(images))
    transforms = draw_transforms(len(images), member, rng)
    intensities = draw_intensities(len(images), member, rng)
    side, last = side_in_epoch(member, epoch), user_augmentation(member, images.device)

    def micro_batch(positions: np.ndarray) -> MicroBatch:
        pixels = images.take(positions)
        if intensities is not None:
            pixels = adjust_intensity(pixels, images.upload(intensities[positions]))
        pixels = last(shrink(augment(pixels, images.upload(transforms[positions])), side))
        weight = len(positions) * batch_plan.world_size / batch_plan.batch
        return MicroBatch(pixels, images.upload(images.targets[positions]), weight)

    batches = order[: len(order) - len(order) % batch_plan.batch].reshape(-1, batch_plan.batch)
    for step, batch in enumerate(batches[first:], first):
        _seed_step(images.device, member.seed, epoch, step, batch_plan.rank)
        yield list(map(micro_batch, batch_plan.micro_batches(batch)))


def trial_steps(images: Images, member: Member, batch_plan: BatchPlan) -> Iterator[list[MicroBatch]]:
    """Endless steps for work outside the epochs, which is the same each time."""
    for epoch in count(TRIAL_EPOCH):
        yield from epoch_steps(images, member, epoch, batch_plan)
