"""The learning-rate range test: a short trial at rising learning rates, after which all is as it was."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch

from chexds.config import Member
from chexds.data.tables import csv_text
from chexds.models.classifier import Classifier
from chexds.models.losses import Loss
from chexds.runs.member_folder import MemberFolder
from chexds.storage import write_text
from chexds.training.batches import BatchPlan, Images, MicroBatch, trial_steps
from chexds.training.checkpoints import copy_weights
from chexds.training.distributed import DistributedContext
from chexds.training.engines import optimizing

LEARNING_RATES = np.geomspace(1e-7, 1e-1, 100)
CHECK_EVERY = 5  # steps
DIVERGED = 2.0
"""The test ends once the loss is this many times what it was."""
SMOOTHING = 3.0  # steps
NOTICEABLE = 0.03
"""A smaller change than this share of the loss is taken as noise."""


@dataclass(frozen=True)
class Curve:
    learning_rates: np.ndarray
    losses: np.ndarray
    smoothed: np.ndarray
    choice: float


def range_test(
    model: Classifier,
    loss: Loss,
    graphed: bool,
    images: Images,
    member: Member,
    batch_plan: BatchPlan,
    context: DistributedContext,
) -> np.ndarray:
    """The loss at each of the first `LEARNING_RATES`, the same on all ranks. It stops early if the loss diverges.

    Batches differ more in their loss than a small learning rate changes it, above all with rare findings. So each
    batch's loss is taken relative to its loss under the untouched weights, with the same dropout.
    """

    def batches() -> Iterator[list[MicroBatch]]:
        return islice(trial_steps(images, member, batch_plan), len(LEARNING_RATES))

    def untouched_loss(micro_batches: list[MicroBatch]) -> torch.Tensor:
        return torch.stack(
            [loss(model(micro_batch.images), micro_batch.targets) * micro_batch.weight for micro_batch in micro_batches]
        ).sum()

    def over_ranks(values: list[torch.Tensor]) -> np.ndarray:
        return np.mean(context.gather(torch.stack(values).tolist()), axis=0)

    saved, references, values = copy_weights(model), [], []
    model.train()
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for micro_batches in batches():
            references.append(untouched_loss(micro_batches))
            if len(references) % CHECK_EVERY == 0:
                context.stop_if_asked()
    before = over_ranks(references)
    with optimizing(model, loss, member, context, graphed) as step:
        for learning_rate, micro_batches in zip(LEARNING_RATES.tolist(), batches(), strict=True):
            values.append(step(micro_batches, learning_rate))
            if len(values) % CHECK_EVERY == 0:
                context.stop_if_asked()
                losses = over_ranks(values) - before[: len(values)] + before.mean()
                if not np.median(losses[-CHECK_EVERY:]) < DIVERGED * before.mean():
                    break
    model.zero_grad()
    model.load_state_dict(saved)
    return losses


def choose_learning_rate(losses: np.ndarray) -> Curve:
    """The middle of the steepest descent of the smoothed loss. losses (steps,) must begin with a finite one.

    It is at most a tenth of the learning rate at which the loss starts to climb. A model that has converged shows no
    descent, and gets that.
    """
    from scipy.ndimage import gaussian_filter1d

    learning_rates, start = LEARNING_RATES[: len(losses)], losses[0]
    # The cap keeps a blow-up from being smoothed back over the descent before it.
    smoothed = gaussian_filter1d(np.fmin(losses, DIVERGED * start), SMOOTHING, mode="nearest")
    climbed = np.flatnonzero(smoothed > np.minimum.accumulate(smoothed) + NOTICEABLE * start)
    # A second descent, after a climb, is not to be trusted.
    turn = int(climbed[0]) if len(climbed) else len(losses) - 1
    lowest = int(smoothed[: turn + 1].argmin())
    limit = float(learning_rates[turn]) / 10
    if smoothed[lowest] >= (1 - NOTICEABLE) * start:
        return Curve(learning_rates, losses, smoothed, limit)
    fall = -np.gradient(smoothed)[: lowest + 1]
    first = last = int(fall.argmax())
    while first > 0 and fall[first - 1] >= fall.max() / 2:
        first -= 1
    while last < lowest and fall[last + 1] >= fall.max() / 2:
        last += 1
    return Curve(
        learning_rates, losses, smoothed, min(limit, float(np.sqrt(learning_rates[first] * learning_rates[last])))
    )


def record_range_test(curve: Curve, folder: MemberFolder, number: int) -> None:
    """Write the curve and its plot."""
    from chexds.reporting.figures import range_test_figure, save_figure

    path = folder.path / f"range_test_{number}.csv"
    write_text(path, csv_text({"lr": curve.learning_rates, "loss": curve.losses, "smoothed": curve.smoothed}))
    title = f"{folder.name}: LR range test {number}"
    save_figure(
        range_test_figure(title, curve.learning_rates, curve.losses, curve.smoothed, curve.choice), path, ["png"]
    )
