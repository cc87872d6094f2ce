"""Where in an image a network found the evidence for a class: by its localising head, or else by Grad-CAM."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from chexds.data.labels import is_finding
from chexds.errors import ChexdsError
from chexds.models.classifier import Classifier
from chexds.models.pyramid import as_maps

BLUR = 5
"""Pixels of a member's input."""
BEFORE_ATTENTION = (".norm1", ".layernorm_before", ".layer_norm1", ".ln_1")


def scaled_to_one(maps: Tensor) -> Tensor:
    return maps / maps.amax(dim=(-2, -1), keepdim=True).clamp(min=1e-30)


def heatmaps_of(network: Classifier, images: Tensor, columns: Sequence[int], classes: Sequence[str]) -> Tensor:
    """(images, 1, size, size) gives (images, columns, size, size), from 0 to 1. `classes` are all of the network's."""
    if network.localises:
        maps = _head_maps(network, images, columns, classes)
    else:
        maps = _above_average(_grad_cam(network, images, columns))
    return scaled_to_one(interpolate(maps, images.shape[-2:], mode="bicubic").relu())


@torch.enable_grad()
def _head_maps(network: Classifier, images: Tensor, columns: Sequence[int], classes: Sequence[str]) -> Tensor:
    """A localising head's maps (images, columns, side, side), times the size of each score's finest gradient.

    The head's maps owe most to the backbone's coarsest cells. The gradient tells where within those the evidence lies.
    """
    with _watching(network.finest_layer()) as views:
        logits, maps = (against_normal(values, classes)[:, list(columns)] for values in network.localise(images))
    cells = BLUR * maps.shape[-1] / network.size
    maps = _blurred(_above_average(maps.detach()).relu(), cells)
    if not views:
        return maps

    def steepness(logit: Tensor) -> Tensor:
        slopes = torch.autograd.grad(logit, views, retain_graph=True)
        own, *mirrored = (as_maps(slope.float(), network.gives_channels_last).norm(dim=1) for slope in slopes)
        return own + sum(view.flip(-1) for view in mirrored)

    # No image changes another's score, so the gradient of their sum holds each one's own.
    return maps * _blurred(torch.stack(list(map(steepness, logits.sum(dim=0))), dim=1), cells)


def against_normal(logits: Tensor, classes: Sequence[str]) -> Tensor:
    """Each finding's logits (images, classes, ...), plus how abnormal the same place or image looks.

    A finding's own map has only that finding's cases to learn from, and where abnormal places are is learned from all.
    """
    findings = torch.tensor(list(map(is_finding, classes)), device=logits.device)
    abnormal = logits.mean(dim=1) if findings.all() else -logits[:, ~findings].mean(dim=1)
    return logits + findings.view(-1, *[1] * (logits.ndim - 2)) * abnormal[:, None]


def _above_average(maps: Tensor) -> Tensor:
    """A map's level is arbitrary, as features also do the work of the bias. Cut at 0, it is often all hot or cold."""
    return maps - maps.mean(dim=(2, 3), keepdim=True)


def _blurred(maps: Tensor, cells: float) -> Tensor:
    """By a Gaussian of this deviation, so that a region outweighs a single hot cell."""
    places = torch.arange(maps.shape[-1], device=maps.device)
    kernel = (-(((places[:, None] - places) / cells) ** 2) / 2).exp()
    return kernel @ maps @ kernel


def _grad_cam(network: Classifier, images: Tensor, columns: Sequence[int]) -> Tensor:
    with torch.no_grad():
        features = network.feature_map(images)
    if not isinstance(features, Tensor):
        raise ChexdsError("This backbone has several branches, and no one map to draw.")
    with torch.enable_grad():
        if features.ndim < 4 and (layer := _last_spatial_layer(network, images[:1], features.ndim == 2)):
            with _watching(layer) as seen:
                logits = network.head(network.pooled(images))
            features = seen[-1]
        elif features.ndim == 2:
            raise ChexdsError("This backbone has no layer with maps or tokens that a heat map can be drawn from.")
        else:
            logits = network.head(network.pool(features.requires_grad_()))
        slopes = (torch.autograd.grad(logits[:, n].sum(), features, retain_graph=True)[0] for n in columns)
        weights = [as_maps(slope.float(), network.gives_channels_last).mean(dim=(2, 3)) for slope in slopes]
    activations = as_maps(features.detach().float(), network.gives_channels_last)
    return torch.einsum("kic,ichw->ikhw", torch.stack(weights), activations)


def _last_spatial_layer(network: Classifier, image: Tensor, or_maps: bool) -> nn.Module | None:
    """The last attention's input, since under a class token later tokens decide nothing. Else the last maps."""
    tokens, maps = [], []

    def watch(name: str, module: nn.Module, inputs: object, output: object) -> None:
        if isinstance(output, Tensor) and output.ndim == 3 and name.endswith(BEFORE_ATTENTION):
            tokens.append(module)
        elif or_maps and isinstance(output, Tensor) and output.ndim == 4 and output.shape[-2] == output.shape[-1] > 1:
            maps.append(module)

    with ExitStack() as hooks, torch.no_grad():
        for name, module in network.backbone.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(watch, name)))
        network.feature_map(image)
    return (tokens or maps or [None])[-1]  # type: ignore[list-item]


@contextmanager
def _watching(layer: nn.Module | None) -> Iterator[list[Tensor]]:
    """The layer's output in each pass within the block, as tensors to take gradients by."""
    seen: list[Tensor] = []

    def watch(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        seen.append(output.detach().requires_grad_())
        return seen[-1].clone()  # The next layer may work in place.

    with nullcontext() if layer is None else layer.register_forward_hook(watch):
        yield seen
