"""Grad-CAM: where in an image each member, and the ensemble, found the evidence for a class."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor, nn
from torch.nn.functional import interpolate

from chexds.data.gathering import progress
from chexds.data.images import fit_square, read_grey
from chexds.data.labels import is_finding
from chexds.errors import ChexdsError
from chexds.inference.inputs import HEATMAP, Inputs
from chexds.inference.model import Model, Result
from chexds.models.classifier import Classifier
from chexds.storage import replacing

ENSEMBLE = "the ensemble"  # No member's name has a space.
SHOWN, TILE, CAPTION = 3, 320, 22


def heat_maps(model: Model, pixels: np.ndarray, classes: Sequence[int]) -> dict[str, np.ndarray]:
    """One image (size, size) gives (classes, size, size) from 0 to 1, for the ensemble and then each network."""
    image = torch.tensor(pixels)[None, None].to(model.device)
    maps = {name: _grad_cam(network, image, classes) for name, network in model.networks.items()}
    # Trees have no gradient, so their weight goes to the network whose features they see.
    sources = {name: settings.source for name, (settings, _) in model.trees.items()}
    weights = {name: torch.tensor(own, device=model.device)[list(classes)] for name, own in model.card.weights.items()}
    total = sum(own[:, None, None] * maps[sources.get(name, name)] for name, own in weights.items())
    return {name: own.cpu().numpy() for name, own in {ENSEMBLE: _to_one(torch.as_tensor(total)), **maps}.items()}


def _to_one(maps: Tensor) -> Tensor:
    return maps / maps.amax(dim=(1, 2), keepdim=True).clamp(min=1e-30)


def _grad_cam(network: Classifier, image: Tensor, classes: Sequence[int]) -> Tensor:
    with torch.no_grad():
        features = network.feature_map(image)
    if not isinstance(features, Tensor):
        raise ChexdsError("This backbone has several branches, and no one map to draw.")
    with torch.enable_grad():
        if features.ndim == 3:
            features, logits = _through_last_block(network, image)
        else:
            logits = network.head(network.pool(features.requires_grad_()))
        slopes = torch.cat([torch.autograd.grad(logits[0, n], features, retain_graph=True)[0] for n in classes])
    own, slopes = (_as_maps(network, values.detach().float()) for values in (features, slopes))
    maps = (slopes.mean(dim=(2, 3), keepdim=True) * own).sum(dim=1, keepdim=True)
    # A map's level is arbitrary, as features also do the work of the bias. Cut at 0, it is often all hot or all cold.
    maps = maps - maps.mean(dim=(2, 3), keepdim=True)
    return _to_one(interpolate(maps, image.shape[-2:], mode="bicubic")[:, 0].relu())


def _through_last_block(network: Classifier, image: Tensor) -> tuple[Tensor, Tensor]:
    """The tokens that the last attention sees, and the logits. Under a class token, later ones decide nothing."""
    seen: list[Tensor] = []

    def watch(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        seen.append(output.detach().requires_grad_())
        return seen[-1]

    if not (norms := [module for name, module in network.backbone.named_modules() if name.endswith(".norm1")]):
        raise ChexdsError("This backbone has no block that a heat map can be drawn from.")
    with norms[-1].register_forward_hook(watch):
        logits = network.head(network.pooled(image))
    return seen[0], logits


def _as_maps(network: Classifier, values: Tensor) -> Tensor:
    """Maps in either order, or tokens after any class tokens, as (batch, channels, side, side)."""
    if values.ndim == 3:
        side = math.isqrt(values.shape[1])
        return values[:, -side * side :].unflatten(1, (side, side)).permute(0, 3, 1, 2)
    return values.permute(0, 3, 1, 2) if getattr(network.backbone, "output_fmt", None) == "NHWC" else values


def write_heatmaps(model: Model, paths: Sequence[Path], result: Result, out: Path, classes: Sequence[int]) -> None:
    """A sheet per image of the calibrated `result`, with a row for each of `classes` or for its likeliest findings."""
    card, taken = model.card, set[str]()
    findings = [number for number, name in enumerate(card.classes) if is_finding(name)] or [0]

    def load(content: bytes) -> tuple[np.ndarray, Image.Image]:
        grey = read_grey(content)[0]
        return np.asarray(fit_square(grey, card.size, card.resize)), fit_square(grey, TILE, card.resize)

    names = {path: _file_name(name, taken) for path, name in zip(result.paths, result.images, strict=True)}
    scores = dict(zip(result.paths, result.scores, strict=True))
    for path, (pixels, picture) in progress(Inputs(paths).read(load), "Drawing", len(names)):
        if (chances := scores.get(path)) is None:  # It came after the predictions.
            continue
        rows = list(classes) or sorted(findings, key=lambda number: -chances[number])[:SHOWN]
        maps = heat_maps(model, pixels, rows)
        columns = list(maps)[: len(maps) if len(maps) > 2 else 1]
        sheet = Image.new("RGB", (len(columns) * TILE, len(rows) * (TILE + CAPTION)))
        for down, number in enumerate(rows):
            for across, name in enumerate(columns):
                left, top = across * TILE, down * (TILE + CAPTION)
                sheet.paste(_overlay(picture, maps[name][down]), (left, top + CAPTION))
                caption = name if across else f"{card.classes[number]}: {chances[number]:.1%} ({name})"
                ImageDraw.Draw(sheet).text((left + 4, top + 3), caption, "white", ImageFont.load_default(14))
        with replacing(out / names[path]) as draft:
            sheet.save(draft, "PNG", compress_level=1)


def _file_name(name: str, taken: set[str]) -> str:
    """Flat, so that no name in an archive decides where a file goes."""
    flat = re.sub(r"[^\w.-]", "_", name).lstrip(".").encode()[-200:].decode(errors="ignore")
    while flat.casefold() in taken:
        flat += "_"
    taken.add(flat.casefold())
    return flat + HEATMAP


def _overlay(picture: Image.Image, heat: np.ndarray) -> Image.Image:
    """Clear where there is no evidence, then red, then yellow."""
    heat = np.asarray(Image.fromarray(heat).resize(picture.size, Image.Resampling.BILINEAR))[..., None]
    colour = np.array([255, 0, 0]) + np.array([0, 230, 0]) * (2 * heat - 1).clip(0) ** 2
    return Image.fromarray(
        np.rint(np.asarray(picture)[..., None] * (1 - heat / 2) + colour * heat / 2).astype(np.uint8)
    )
