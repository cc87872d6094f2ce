"""One optimizer step. Nothing here waits for the device."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from chexds.training.batches import Piece


def train_step(
    model: nn.Module, loss: nn.Module, optimizer: torch.optim.Optimizer, pieces: Sequence[Piece], rate: float
) -> Tensor:
    """Return this rank's loss, as a tensor on the device. Its mean over ranks is the batch's loss."""
    optimizer.zero_grad()
    values = []
    for piece in pieces:
        # Ranks exchange gradients once, during the last piece.
        with nullcontext() if piece is pieces[-1] else getattr(model, "no_sync", nullcontext)():
            value = loss(model(piece.images), piece.targets) * piece.weight
            getattr(model, "backward", Tensor.backward)(value)  # ZeRO has its own
        values.append(value.detach())
    for group in optimizer.param_groups:
        group["lr"] = rate * group["share"]
    optimizer.step()
    return torch.stack(values).sum()
