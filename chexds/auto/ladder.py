"""Image sizes and members from the cheapest to the best, and how far up a budget reaches."""

import math
from collections.abc import Collection, Iterator
from itertools import takewhile
from typing import Any, NamedTuple

from chexds.auto.catalogue import BACKBONES
from chexds.auto.survey import DataSurvey, Means
from chexds.config import Member
from chexds.errors import ChexdsError
from chexds.training import costs
from chexds.training.stages import GROWTH


class Rung(NamedTuple):
    size: int
    backbones: tuple[str, ...]
    epochs: float = 0.9
    """The share of the usual epochs that its members must get. With fewer, the rung below does better."""
    fewest_images: int = 0
    """To train on. With fewer, more pixels and parameters only overfit."""


SMALL = ("resnet18", "resnet18_pyramid", "densenet121", "dinov2_probe", "convnext_tiny")
LARGE = ("convnext_v2_base", "dinov2_base", "convnext_tiny", "densenet121")
LADDER = [
    Rung(32, SMALL[:1], 0),
    Rung(64, SMALL[:1], 0.25),
    Rung(96, SMALL[:1], 0.5),
    Rung(128, SMALL[:1], 0.6),
    Rung(128, SMALL[:2], 0.6),
    Rung(128, SMALL[:3], 0.7),
    Rung(128, SMALL[:4], 0.75),
    Rung(160, SMALL[:4]),
    Rung(224, SMALL[:4]),
    Rung(224, SMALL, 1.4),
    Rung(320, SMALL, fewest_images=5_000),
    Rung(320, LARGE, 0.7, 20_000),
    Rung(384, LARGE, 0.7, 20_000),
    Rung(512, LARGE, 0.7, 50_000),
]
"""From the cheapest to the best."""
FEW_IMAGES, MANY_IMAGES = 1_000, 50_000
FEW_CASES, MANY_CASES = 10, 100
START_UP = {"cuda": 30.0, "cpu": 6.0}
"""Seconds for a member to build its network and to measure its speed."""


def usual_epochs(images: int) -> int:
    """More images need fewer passes: 22 for 140 images, 12 for 7,000 and 7 for 280,000."""
    return round(12 * (7_000 / images) ** 0.15)


class Candidate:
    """A rung with its folds, and what it would cost."""

    def __init__(self, data: DataSurvey, means: Means, size: int, backbones: Collection[str], folds: int) -> None:
        self.means, self.size, self.backbones, self.folds = means, size, list(backbones), folds
        self.counts, outside = dict(data.counts), data.counts["train"] + data.counts["val"]
        if folds > 1:
            self.counts |= {"train": outside - outside // folds, "val": outside // folds}
        images, on_gpus = self.counts["train"], bool(means.machine.gpus)
        self.device, self.devices = ("cuda", len(means.machine.gpus)) if on_gpus else ("cpu", means.machine.cores)
        self.batch = 16 if images < FEW_IMAGES else 64 if on_gpus and images >= MANY_IMAGES else 32
        self.mode = "probe_finetune" if images < FEW_IMAGES else "finetune"
        self.start_size = GROWTH * (size // 2 // GROWTH) if size >= 3 * GROWTH and self.mode == "finetune" else None
        self.start_size = self.start_size and max(2 * GROWTH, self.start_size)
        self.usual = usual_epochs(images)

    def side(self, name: str) -> int:
        return self.size - self.size % BACKBONES[name].patch

    def seconds(self, epochs: int, flip_average: bool = False) -> float:
        repeats = self.folds * self.means.seeds
        width = max(1, self.devices // (len(self.backbones) * repeats))
        width = min(width, self.batch // costs.FEWEST_IMAGES) if self.device == "cuda" else width
        each = []
        for name in self.backbones:
            settings: dict[str, Any] = {"mode": self.mode, "start_size": self.start_size, "flip_average": flip_average}
            settings |= BACKBONES[name].settings
            member = Member(backbone=name, size=self.side(name), epochs=epochs, batch_size=self.batch, **settings)
            work = BACKBONES[name].work_at(member.size)
            whole = costs.training_seconds(member, work, self.counts, self.device, width) - costs.START_UP[self.device]
            each.append(self.means.slowness * whole + START_UP[self.device])
        return sum(each) * repeats / min(len(each) * repeats, self.devices / width)

    def epochs(self, flip_average: bool = False) -> int:
        """The most that fit, or 0."""
        fitting = (n for n in range(self.most, 0, -1) if self.seconds(n, flip_average) <= self.means.seconds)
        return next(fitting, 0)

    @property
    def most(self) -> int:
        return round(1.5 * self.usual)

    def is_affordable(self, share: float) -> bool:
        return self.seconds(math.ceil(share * self.usual)) <= self.means.seconds


def _rungs(data: DataSurvey, missing: Collection[str]) -> Iterator[Rung]:
    """Those that the data can use, with the next of the small backbones in the place of one that is missing."""
    for rung in LADDER:
        if data.counts["train"] >= rung.fewest_images:
            usable = [*rung.backbones, *SMALL] if data.side >= GROWTH else SMALL[:2]  # The others halve once too often.
            names = [name for name in dict.fromkeys(usable) if name not in missing]
            if not any(BACKBONES[name].lr for name in names):
                raise ChexdsError(
                    "auto cannot get any pretrained weights. Run it once with --dry-run on a machine that reaches "
                    "huggingface.co and shares this HF_HOME, or give a config with weights files."
                )
            size = data.side if data.fixed_size else min(rung.size, data.side)
            yield rung._replace(size=size, backbones=tuple(names[: len(rung.backbones)]))


def climb(data: DataSurvey, means: Means, folds: int | None, missing: Collection[str]) -> tuple[Candidate, str]:
    """The highest rung that the time allows, and the reason for its folds."""
    rungs = list(_rungs(data, missing))

    def climbed(count: int) -> list[Candidate]:
        steps = ((Candidate(data, means, rung.size, rung.backbones, count), rung.epochs) for rung in rungs)
        return [step for step, _ in takewhile(lambda pair: not pair[1] or pair[0].is_affordable(pair[1]), steps)]

    if folds:
        return climbed(folds)[-1], "As you asked."
    if data.val_cases < FEW_CASES and data.counts["train"] < FEW_IMAGES and len(reached := climbed(5)) > 3:
        return reached[-1], (
            f"The median finding has {data.val_cases} validation case(s), too few to calibrate on. With folds, every "
            "patient outside the test set is validated on once."
        )
    for count in (5, 4, 3) if data.val_cases < MANY_CASES else ():
        if len(reached := climbed(count)) == len(rungs):
            return reached[-1], "Time is left after the best members that these data can use. Folds predict together."
    return climbed(1)[-1], "Larger members and longer training gain more here than repeating them would."
