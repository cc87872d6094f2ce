"""The stages of a member's training. Each is one cycle of the same loop, with a fresh optimizer."""

from dataclasses import dataclass

from chexds.experiment.settings import Train

FINAL_SHARE = 0.1
"""The last stage's peak as a share of `lr`, where no range test chooses it."""


@dataclass(frozen=True)
class Stage:
    name: str
    epochs: int
    trains_backbone: bool = True
    from_best: bool = False
    """Starts from the best weights so far, and so with a rate of its own."""


def plan_stages(settings: Train) -> list[Stage]:
    stages = [
        Stage("head", settings.head_epochs, trains_backbone=False),
        Stage("main", settings.epochs),
        Stage("final", settings.final_epochs, from_best=True),
    ]
    return [stage for stage in stages if stage.epochs]
