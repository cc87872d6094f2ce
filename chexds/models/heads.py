"""From a backbone's last feature map to logits."""

import torch
from torch import Tensor, nn

from chexds.models.pyramid import WIDTH, Decoder

HIDDEN = 512
LINEAR_START = 1e-3
"""Scales the linear head's first weights. Rare findings give too few gradients to undo a random start of full size."""


def concat_pool(features: Tensor, channels_last: bool) -> Tensor:
    """Maps (batch, C, H, W) or (batch, H, W, C), or tokens (batch, N, C), give their mean and maximum (batch, 2C)."""
    if features.ndim == 2:  # Vectors are pooled already.
        return features
    places = features.flatten(1, -2) if channels_last or features.ndim == 3 else features.flatten(2).transpose(1, 2)
    return torch.cat([places.mean(dim=1), places.amax(dim=1)], dim=1)


def create_head(kind: str, width: int | list[int], classes: int) -> nn.Sequential:
    """Each is a function under the name that `train.head` lists. Its last layer is the linear one to the classes."""
    return globals()[kind](width, classes)


def pyramid(widths: list[int], classes: int) -> nn.Sequential:
    """Unlike the others, it takes maps of several scales, and gives the logits of each place."""
    return nn.Sequential(Decoder(widths), *linear(WIDTH, classes))


def linear(width: int, classes: int) -> nn.Sequential:
    layer = nn.Linear(width, classes)
    for parameter in layer.parameters():
        parameter.data.mul_(LINEAR_START)
    return nn.Sequential(layer)


def mlp(width: int, classes: int) -> nn.Sequential:
    return nn.Sequential(
        nn.BatchNorm1d(width),
        nn.Dropout(0.25),
        nn.Linear(width, HIDDEN),
        nn.ReLU(),
        nn.BatchNorm1d(HIDDEN),
        nn.Dropout(0.5),
        nn.Linear(HIDDEN, classes),
    )
