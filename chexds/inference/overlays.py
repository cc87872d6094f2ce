"""Heat maps laid over their images, as one picture per image."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from chexds.data.gathering import progress
from chexds.data.images import fit_square, pixel_aspect, read_grey, square_in
from chexds.data.labels import is_finding
from chexds.data.names import HEATMAP
from chexds.inference.inputs import PREDICT, Inputs
from chexds.inference.predictor import Model, Result
from chexds.storage import replacing

SHOWN, TILE, CAPTION = 3, 320, 22


def write_overlays(model: Model, paths: Sequence[Path], result: Result, out: Path, classes: Sequence[int]) -> None:
    """A sheet per image of the calibrated `result`, with a row for each of `classes` or for its likeliest findings."""
    bundle, taken = model.bundle, set[str]()
    findings = [number for number, name in enumerate(bundle.classes) if is_finding(name)] or [0]

    def load(content: bytes) -> tuple[np.ndarray, Image.Image, tuple[float, ...]]:
        grey = read_grey(content)[0]
        width, height = grey.width, grey.height * pixel_aspect(grey)
        tile = [max(1, round(TILE * side / max(width, height))) for side in (width, height)]
        seen = fit_square(grey, bundle.size, bundle.resize, bundle.physical)
        shown = grey.resize((tile[0], tile[1]), Image.Resampling.BILINEAR, reducing_gap=2)
        return np.asarray(seen), shown, square_in(grey, bundle.resize, bundle.physical)

    names = {path: _file_name(name, taken) for path, name in zip(result.paths, result.images, strict=True)}
    PREDICT.claim(out / name for name in names.values())
    scores = dict(zip(result.paths, result.scores, strict=True))
    for path, (pixels, picture, square) in progress(Inputs(paths).read(load), "Drawing", len(names)):
        if (chances := scores.get(path)) is None:  # It came after the predictions.
            continue
        rows = list(classes) or sorted(findings, key=lambda number: -chances[number])[:SHOWN]
        maps = model.member_heatmaps(pixels[None], rows)
        columns = list(maps)[: len(maps) if len(maps) > 2 else 1]
        sheet = Image.new("RGB", (len(columns) * TILE, len(rows) * (picture.height + CAPTION)))
        for down, number in enumerate(rows):
            for across, name in enumerate(columns):
                left, top = across * TILE, down * (picture.height + CAPTION)
                sheet.paste(overlay(picture, maps[name][0, down], square), (left, top + CAPTION))
                caption = name if across else f"{bundle.classes[number]}: {chances[number]:.1%} ({name})"
                ImageDraw.Draw(sheet).text((left + 4, top + 3), caption, "white", ImageFont.load_default(14))
        with replacing(out / names[path], PREDICT) as draft:
            sheet.save(draft, "PNG", compress_level=1)


def _file_name(name: str, taken: set[str]) -> str:
    """Flat, so that no name in an archive decides where a file goes."""
    flat = re.sub(r"[^\w.-]", "_", name).lstrip(".").encode()[-200:].decode(errors="ignore")
    while flat.casefold() in taken:
        flat += "_"
    taken.add(flat.casefold())
    return flat + HEATMAP


def overlay(picture: Image.Image, heat: np.ndarray, square: Sequence[float] = (0, 0, 1, 1)) -> Image.Image:
    """Clear where there is no evidence, then red, then yellow. The map lies over this `square_in` the picture."""
    left, top, right, bottom = (round(edge * side) for edge, side in zip(square, picture.size * 2, strict=True))
    placed = Image.new("F", picture.size)
    placed.paste(
        Image.fromarray(heat).resize((max(1, right - left), max(1, bottom - top)), Image.Resampling.BILINEAR),
        (left, top),
    )
    heat = np.asarray(placed)[..., None]
    colour = np.array([255, 0, 0]) + np.array([0, 230, 0]) * (2 * heat - 1).clip(0) ** 2
    return Image.fromarray(
        np.rint(np.asarray(picture)[..., None] * (1 - heat / 2) + colour * heat / 2).astype(np.uint8)
    )
