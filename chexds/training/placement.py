"""Fitting a model and its batch to the ranks and their memory."""

from dataclasses import replace

import torch
from timm.layers import convert_sync_batchnorm
from torch.nn.modules.batchnorm import _BatchNorm

from chexds.errors import ChexdsError
from chexds.experiment.settings import Member
from chexds.models.classifier import Classifier
from chexds.training.batches import Layout
from chexds.training.hardware import move
from chexds.training.ranks import Ranks

SMALLEST_NORM_BATCH = 8
"""With fewer images than this on a GPU, batch norm takes its statistics over all ranks."""


def place(model: Classifier, member: Member, images: int, ranks: Ranks) -> tuple[Classifier, Layout]:
    """Move the model to this rank's device, and divide the batch. `images` is the size of the training set."""
    layout = Layout(min(member.batch_size, images), ranks.rank, ranks.count)
    if layout.batch < ranks.count:
        raise ChexdsError(f"A batch of {layout.batch} cannot be divided over {ranks.count} ranks. Use fewer ranks.")
    move(model, ranks.device)
    on_gpu = ranks.device.type == "cuda"
    limit = member.micro_batch or (
        min(ranks.gather(largest_that_fits(model, layout.largest))) if on_gpu else layout.largest
    )
    layout = replace(layout, pieces=min(-(-layout.largest // limit), layout.batch // ranks.count))

    if any(isinstance(module, _BatchNorm) for module in model.modules()):
        if on_gpu and ranks.count > 1 and layout.smallest < SMALLEST_NORM_BATCH:
            model = convert_sync_batchnorm(model)  # torch's converter would drop timm's fused activations
        elif layout.smallest < 2:
            raise ChexdsError(
                f"{member.backbone} has batch norm, which needs two images at once, and a rank would get one. "
                "Raise batch_size or micro_batch, or use fewer ranks."
            )
    return model, layout


def largest_that_fits(model: Classifier, wanted: int) -> int:
    """Halve `wanted` until a training pass fits in the device's memory. The model is left as it was."""
    count = wanted
    with model.trial():
        while not _fits(model, count):
            if count == 1:
                raise ChexdsError(
                    "One image does not fit in this GPU's memory. Set train.checkpointing=true, or lower data.size."
                )
            count = -(-count // 2)
    return count


def _fits(model: Classifier, count: int) -> bool:
    device = next(model.parameters()).device
    try:
        # Room for AdamW's two moments, the accumulated gradients, DDP's buckets and the weights' average.
        reserved = [torch.empty_like(parameter) for parameter in model.parameters() for _ in range(5)]
        model.train(count > 1)(torch.zeros(count, 1, model.size, model.size, device=device)).sum().backward()
        del reserved
    except torch.OutOfMemoryError:
        return False
    finally:
        model.zero_grad()
    return True
