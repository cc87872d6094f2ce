"""The review page's images and heat maps. Both load when they are first asked for, so the page opens at once."""

import io
import threading
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from chexds.data.shards import Shards
from chexds.inference.bundle import bundle_of
from chexds.runs.own_shards import open_shards
from chexds.runs.results import RunResults

if TYPE_CHECKING:
    from chexds.inference.predictor import Model


class Pictures:
    def __init__(self, results: RunResults, folders: Sequence[Path], trust_code: bool) -> None:
        self._results, self._folders, self._trust_code = results, folders, trust_code
        self._reading, self._drawing = threading.Lock(), threading.Lock()

    @cached_property
    def _shards(self) -> Shards:
        return open_shards(self._results.run, self._folders)

    @cached_property
    def _model(self) -> "Model":
        bundle = bundle_of(self._results, self._trust_code)
        from chexds.inference.predictor import Model

        return Model(bundle)

    def _pixels(self, row: int) -> np.ndarray:
        with self._reading:
            return self._shards.read(np.array([row]))[0]

    def image(self, row: int) -> bytes:
        """A PNG of this row of the shards, as the model saw it."""
        return _png(Image.fromarray(self._pixels(row)))

    def heatmap(self, row: int, column: int) -> bytes:
        """A PNG of the ensemble's map over that image."""
        pixels = self._pixels(row)
        with self._drawing:  # Grad-CAM hooks into the networks.
            heat = next(iter(self._model.member_heatmaps(pixels[None], [column]).values()))[0, 0]
        from chexds.inference.overlays import overlay

        return _png(overlay(Image.fromarray(pixels), heat))


def _png(image: Image.Image) -> bytes:
    image.save(content := io.BytesIO(), "PNG", compress_level=1)
    return content.getvalue()
