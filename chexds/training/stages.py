"""The stages of a member's training. Each is one cycle of the same loop, with a fresh optimizer."""

from dataclasses import dataclass
from typing import NamedTuple

from chexds.config import Member, Train

FINAL_SHARE = 0.1
"""The last stage's peak as a share of `lr`, where no range test chooses it."""
GROWTH = 32
"""Pixels by which images grow at a time: the stride of most backbones."""


@dataclass(frozen=True)
class Stage:
    name: str
    epochs: int
    trains_backbone: bool = True
    from_best: bool = False
    """Starts from the best weights so far, and so with a learning rate of its own."""


class Variant(NamedTuple):
    """What a step's compiled code depends on, within one member."""

    side: int
    trains_backbone: bool = True


def variants(member: Member) -> list[Variant]:
    """All that training meets, with the full size and every layer first."""
    stage_of = [stage for stage in plan_stages(member) for _ in range(stage.epochs)]
    met = [Variant(side_in_epoch(member, epoch), stage.trains_backbone) for epoch, stage in enumerate(stage_of)]
    return list(dict.fromkeys([Variant(member.size), *met]))


def side_in_epoch(member: Member, epoch: int) -> int:
    """The side of the training images. `epoch` counts from 0 over all stages."""
    grown = max(0, epoch - member.head_epochs) / max(1, 2 * member.epochs // 3)
    if not member.start_size or grown >= 1 or epoch + 1 >= member.head_epochs + member.epochs:
        return member.size
    steps = int(grown * (member.size - member.start_size) / GROWTH + 0.5)
    return min(member.size, member.start_size + GROWTH * steps)


def plan_stages(settings: Train) -> list[Stage]:
    if settings.mode == "probe":
        return []
    stages = [
        Stage("head", settings.head_epochs, trains_backbone=False),
        Stage("main", settings.epochs),
        Stage("final", settings.final_epochs, from_best=True),
    ]
    return [stage for stage in stages if stage.epochs]
