"""Where in an image a network found the evidence for a class: by its localising head, or else by Grad-CAM."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from chexds.data.labels import is_finding
from chexds.errors import ChexdsError
from chexds.models.classifier import Classifier
from chexds.models.pyramid import as_maps

NORMAL_WEIGHT = 2
"""Of No Finding's map, against a finding's own."""
BLUR = 8
"""Pixels of a member's input."""
BEFORE_ATTENTION = (".norm1", ".layernorm_before", ".layer_norm1", ".ln_1")


def scaled_to_one(maps: Tensor) -> Tensor:
    return maps / maps.amax(dim=(1, 2), keepdim=True).clamp(min=1e-30)


def heatmaps_of(network: Classifier, image: Tensor, columns: Sequence[int], classes: Sequence[str]) -> Tensor:
    """One image (1, 1, size, size) gives (columns, size, size), from 0 to 1. `classes` names all of the network's."""
    if network.localises:
        with torch.no_grad():
            maps = _above_average(against_normal(network.localise(image)[1][0], classes)[list(columns), None]).relu()
        maps = _blurred(maps, BLUR * maps.shape[-1] / network.size)
    else:
        maps = _above_average(_grad_cam(network, image, columns))
    return scaled_to_one(interpolate(maps, image.shape[-2:], mode="bicubic")[:, 0].relu())


def against_normal(maps: Tensor, classes: Sequence[str]) -> Tensor:
    """Each finding's logits (classes, side, side), plus how abnormal each place looks.

    A finding's own map has only that finding's cases to learn from, and where abnormal places are is learned from all.
    """
    findings = torch.tensor(list(map(is_finding, classes)), device=maps.device)
    abnormal = maps.mean(dim=0) if findings.all() else -NORMAL_WEIGHT * maps[~findings].mean(dim=0)
    return maps + findings[:, None, None] * abnormal


def _above_average(maps: Tensor) -> Tensor:
    """A map's level is arbitrary, as features also do the work of the bias. Cut at 0, it is often all hot or cold."""
    return maps - maps.mean(dim=(2, 3), keepdim=True)


def _blurred(maps: Tensor, cells: float) -> Tensor:
    """By a Gaussian of this deviation, so that a region outweighs a single hot cell."""
    places = torch.arange(maps.shape[-1], device=maps.device)
    kernel = (-(((places[:, None] - places) / cells) ** 2) / 2).exp()
    return kernel @ maps @ kernel


def _grad_cam(network: Classifier, image: Tensor, classes: Sequence[int]) -> Tensor:
    with torch.no_grad():
        features = network.feature_map(image)
    if not isinstance(features, Tensor):
        raise ChexdsError("This backbone has several branches, and no one map to draw.")
    with torch.enable_grad():
        if features.ndim < 4 and (layer := _last_spatial_layer(network, image, features.ndim == 2)):
            features, logits = _through(layer, network, image)
        elif features.ndim == 2:
            raise ChexdsError("This backbone has no layer with maps or tokens that a heat map can be drawn from.")
        else:
            logits = network.head(network.pool(features.requires_grad_()))
        slopes = torch.cat([torch.autograd.grad(logits[0, n], features, retain_graph=True)[0] for n in classes])
    activations, slopes = (
        as_maps(values.detach().float(), network.gives_channels_last) for values in (features, slopes)
    )
    return (slopes.mean(dim=(2, 3), keepdim=True) * activations).sum(dim=1, keepdim=True)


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


def _through(layer: nn.Module, network: Classifier, image: Tensor) -> tuple[Tensor, Tensor]:
    """The layer's output, and the logits that follow from it."""
    seen: list[Tensor] = []

    def watch(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        seen.append(output.detach().requires_grad_())
        return seen[-1].clone()  # The next layer may work in place.

    with layer.register_forward_hook(watch):
        logits = network.head(network.pooled(image))
    return seen[-1], logits
