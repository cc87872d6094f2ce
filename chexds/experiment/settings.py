"""Every setting, with its type, its limits and its default."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Literal


@dataclass(frozen=True)
class Between:
    low: float
    high: float = math.inf


Count = Annotated[int, Between(1)]
Seed = Annotated[int, Between(0, 2**32 - 1)]
Amount = Annotated[float, Between(0)]
Share = Annotated[float, Between(0, 1)]


@dataclass(frozen=True)
class Data:
    size: Count = 224
    """Side of the square images, in pixels."""
    no_finding: bool = True
    """Predict No Finding as a class, where the labels have it."""
    split_seed: Seed = 0
    """Seeds the split. It is apart from `seed`, so that repeated runs share their test set."""


@dataclass(frozen=True)
class Train:
    epochs: Count = 10
    batch_size: Count = 64
    """Images per optimizer step, over all ranks."""
    micro_batch: Count | None = None
    """The most images that a rank holds at once. By default, as many as fit on its GPU."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """Of the backbone. `auto` is bf16 where the hardware has it."""

    lr: Amount = 3e-4
    """The peak of the one-cycle schedule."""
    warmup: Share = 0.3
    """The share of the cycle in which the rate rises."""
    weight_decay: Amount = 0.01

    loss: Literal["bce", "weighted_bce", "asymmetric", "weighted_asymmetric"] = "weighted_asymmetric"
    gamma_pos: Amount = 1.0
    gamma_neg: Amount = 4.0
    margin: Share = 0.05

    flip: Share = 0.5
    """The chance of a horizontal flip."""
    rotate: Share = 0.5
    """The chance of a rotation within `degrees` either way."""
    degrees: Annotated[float, Between(0, 180)] = 10.0

    patience: Count = 3
    """Stop after this many epochs in which validation loss has not fallen by `min_delta`."""
    min_delta: Amount = 1e-4
    keep_delta: Amount = 1e-4
    """Weights become the best when validation loss falls by this much."""


@dataclass(frozen=True, kw_only=True)
class Member(Train):
    """All that decides a member's weights, besides the data."""

    backbone: str
    """A timm model's name."""
    options: dict = field(default_factory=dict)
    """Further arguments of `timm.create_model`."""
    pretrained: bool = True
    seed: Seed = 0
    size: Count = 224


@dataclass(frozen=True)
class Config:
    name: str = "chexds"
    """The MLflow experiment."""
    seed: Seed = 0
    track: bool = True
    """Log to MLflow while the run goes on."""
    data: Data = Data()
    train: Train = Train()
    members: dict[str, Member] = field(default_factory=dict)
