"""Fitting a member's schedule to its `minutes`: the epochs are counted from measured speed, and shortened as needed."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch

from chexds.config import Member
from chexds.errors import ChexdsError
from chexds.models.classifier import Classifier
from chexds.models.losses import Loss
from chexds.training import costs, hardware
from chexds.training.batches import BatchPlan, Images, trial_steps
from chexds.training.distributed import DistributedContext
from chexds.training.engines import optimizing
from chexds.training.progress import Progress

TIMED_STEPS = {"cpu": 3, "cuda": 10}
SPARE = 1.1
"""The epochs hold this much more work than is thought to fit, since they can shrink and cannot grow."""
FEWEST_EPOCHS = 3
"""Where images grow. Shortened epochs are random samples of the training set."""
REMEMBERED = 15
"""Loss syncs, whose median is taken for the speed. A pause of a few seconds then changes no plan."""

StepCosts = Callable[[Member], list[float]]
"""`costs.step_costs`, for the network and the devices at hand."""


class Speed(NamedTuple):
    """In seconds, at the full size."""

    step: float
    scored_image: float


def measure_speed(
    model: Classifier,
    loss: Loss,
    graphed: bool,
    images: Images,
    member: Member,
    batch_plan: BatchPlan,
    context: DistributedContext,
) -> Speed:
    """Of real steps at a learning rate of 0, which leave the model as it was. All ranks get rank 0's."""
    full_size, device = replace(member, start_size=None), context.device
    batches = trial_steps(images, full_size, batch_plan)

    def timed(work: Callable[[], object], warm_up: int) -> float:
        times = []
        for _ in range(warm_up + TIMED_STEPS[device.type]):
            started = time.perf_counter()
            work()
            hardware.wait_for(device)
            times.append(time.perf_counter() - started)
        return statistics.median(times[warm_up:])

    with model.trial(), optimizing(model.train(), loss, member, context, graphed) as step:
        training = timed(lambda: step(next(batches), 0.0), step.warm_up + 1)
    pixels = next(batches)[0].images
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        scoring = timed(lambda: model.eval()(pixels), 1) / len(pixels) / context.world_size
    return context.gather(Speed(training, scoring))[0]


def size_schedule(
    member: Member, seconds: float, speed: Speed, step_costs: StepCosts, images: Mapping[str, int]
) -> dict[str, int]:
    """The epochs of each stage that fill these `seconds`."""
    steps = images["train"] // min(member.batch_size, images["train"])
    fixed = costs.scored_at_end(member, images) * speed.scored_image + costs.range_test_steps(member) * speed.step
    validation = images["val"] * speed.scored_image
    fewest = min(member.epochs, FEWEST_EPOCHS) if member.start_size else 1
    for epochs in range(fewest, max(member.epochs, member.max_epochs) + 1):
        others = {key: getattr(member, key) for key in ("head_epochs", "final_epochs")}
        stages = {key: own and max(1, round(own * epochs / member.epochs)) for key, own in others.items()}
        each = step_costs(replace(member, **(stages := {**stages, "epochs": epochs})))  # type: ignore[arg-type]
        left = seconds - fixed - len(each) * validation
        if left <= 0 and epochs == fewest:
            raise ChexdsError(
                f"Its time is {-left:.0f} s short of what starting and scoring take, with no training at all. Give "
                "more time, or use fewer members or smaller images."
            )
        if sum(each) * steps * speed.step >= SPARE * left:
            break
    return stages


class Pace:
    """Says how many steps an epoch may have, so that the whole schedule is run within the member's time."""

    def __init__(self, member: Member, speed: Speed, step_costs: StepCosts, images: Mapping[str, int], began: float):
        """`member` has its sized epochs, and this attempt `began` at that `time.monotonic()`."""
        self._member, self._costs, self._images, self._began = member, step_costs(member), images, began
        self._step_seconds = deque([speed.step] * 3, REMEMBERED)
        self.scored_image = speed.scored_image
        """Seconds, as last measured."""

    def resume(self, progress: Progress) -> None:
        self._began -= progress.spent

    def spent(self) -> float:
        return time.monotonic() - self._began

    def observe(self, progress: Progress, seconds_per_step: float) -> None:
        self._step_seconds.append(seconds_per_step / self._costs[progress.epoch])

    def steps(self, progress: Progress, most: int) -> int:
        """For this epoch, with those that it has taken, if all later ones get as many."""
        member, ahead = self._member, self._costs[progress.epoch :]
        assert member.minutes
        scored = len(ahead) * self._images["val"] + costs.scored_at_end(member, self._images)
        left = 60 * member.minutes - self.spent() - scored * self.scored_image
        tests_ahead = member.lr == "auto" and bool(member.final_epochs) and "final" not in progress.rates
        affordable = left / statistics.median(self._step_seconds) - tests_ahead * costs.RANGE_TEST_STEPS
        return min(most, max(1, progress.step, int((affordable + progress.step * ahead[0]) / sum(ahead))))
