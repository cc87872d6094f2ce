"""The optimizer and its learning rate."""

import math

import torch
from torch import nn

from chexds.experiment.settings import Train

FIRST_RATE, LAST_RATE = 1 / 25, 1e-5  # of the peak


def one_cycle(step: int, steps: int, warmup: float) -> float:
    """The rate as a share of its peak: half a cosine up, then half a cosine down. It has no state to save."""
    rising = warmup * steps
    if step < rising:
        return FIRST_RATE + (1 - FIRST_RATE) * (1 - math.cos(math.pi * step / rising)) / 2
    return LAST_RATE + (1 - LAST_RATE) * (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2


def create_optimizer(model: nn.Module, settings: Train) -> torch.optim.AdamW:
    """Fused AdamW, with no weight decay on norms and biases."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [parameter for parameter in trained if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, fused=not trained[0].is_meta)
