"""A finished ensemble, from image files to probabilities."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from chexds.config import Classical
from chexds.config_files import parse_member
from chexds.data.predictions import Predictions
from chexds.ensembling.methods import Stack
from chexds.ensembling.trees import Trees
from chexds.ensembling.weights import weighted_mean
from chexds.errors import ChexdsError, refuse
from chexds.evaluation.calibration import sigmoid
from chexds.inference.bundle import STACKING, ModelBundle
from chexds.inference.heatmaps import heatmaps_of, scaled_to_one
from chexds.inference.inputs import Inputs
from chexds.models.classifier import Classifier, Features, trained
from chexds.models.weights import load_tensors
from chexds.redaction import without_paths
from chexds.runs.weights_metadata import stored_checksum
from chexds.training import hardware

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
BATCH_PIXELS = {"cpu": 2**19, "cuda": 2**22}
"""A CPU is fastest with what its cache holds."""
HEATMAP_MEMORY = 8
"""A heat map keeps activations for its backward passes, so its batch is this many times smaller."""
ENSEMBLE = "the ensemble"  # No member's name has a space.


@dataclass(frozen=True)
class Result(Predictions):
    """What `predict` gives: `images`, `classes`, and `scores` as (images, classes)."""

    failed: dict[str, str]
    """Why, by file that could not be read."""
    paths: list[str]
    """Where each image is."""

    def _repr_html_(self) -> str:
        return f"{self.to_frame()._repr_html_()}" + f"<p>{len(self.failed):,} file(s) failed.</p>" * bool(self.failed)


class Model:
    """A finished ensemble, as `chexds.load` gives it. Its methods take image files, folders and archives."""

    def __init__(self, bundle: ModelBundle, device: str | None = None, precision: str = "auto") -> None:
        if precision not in {"auto", *hardware.DTYPES}:
            raise ChexdsError(f'The precision must be auto, bf16 or fp32, not "{precision}".')
        self.bundle, self._precision = bundle, precision
        self.classes: list[str] = bundle.classes
        """In the order of the scores' columns."""
        self.thresholds: dict[str, float | None] = dict(zip(self.classes, bundle.calibration.thresholds, strict=True))
        """By class, the probability from which an image is flagged."""
        self.raw_thresholds: dict[str, float | None] = dict(
            zip(self.classes, bundle.calibration.raw_thresholds(), strict=True)
        )
        """The same for raw scores."""
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self.batch = batch_size(self.device, bundle.size)
        members = {name: self._load(name, about) for name, about in bundle.members.items()}
        self.networks = {name: member for name, member in members.items() if isinstance(member, Classifier)}
        self.trees = {name: member for name, member in members.items() if isinstance(member, tuple)}
        self._stack = None
        if bundle.method == "stacking":
            self._stack = Stack(Trees({"booster": np.fromfile(bundle.folder / STACKING, np.uint8)}))

    def __repr__(self) -> str:
        return f"<Model of {', '.join(self.bundle.weights)} for {len(self.classes)} classes, on {self.device}>"

    def _load(self, name: str, about: dict[str, Any]) -> Classifier | tuple[Classical, Trees]:
        settings = parse_member(about["settings"], name)
        tensors, stored = load_tensors(path := self.bundle.weights_file(name))
        expected = (
            without_paths(about["settings"].get("backbone")),
            self.classes,
            about["checksum"] or stored_checksum(path),
        )
        if (without_paths(stored["settings"].get("backbone")), stored["classes"], stored_checksum(path)) != expected:
            raise ChexdsError(f"{path} does not hold the weights that {name} was scored with. Restore them.")
        if isinstance(settings, Classical):
            return settings, Trees({key: tensor.numpy() for key, tensor in tensors.items()})
        chosen = hardware.choose_precision(self._precision, self.device)
        dtype = hardware.DTYPES[chosen if (chosen == "bf16" and about["bf16"]) or self._precision != "auto" else "fp32"]
        with torch.random.fork_rng(devices=[]):  # The caller's random numbers go on as they were.
            network = hardware.move(trained(settings, tensors, stored, dtype), self.device)
        network.fuse_attention(self.device.type == "cuda")
        return network

    def pixels(self, content: bytes) -> np.ndarray:
        """An image file's bytes as (size, size) uint8, prepared as in training."""
        size = self.bundle.size
        return np.frombuffer(self.bundle.decode(content).pixels, np.uint8).reshape(size, size)

    def predict(self, paths: Paths, raw: bool = False) -> Result:
        """Calibrated probabilities, or with `raw` the scores of test.csv. Its rows are sorted by image name."""
        inputs = _inputs(paths)
        scores = inputs.computed(self.pixels, partial(self.score, raw=raw), self.batch)
        rows = sorted(zip(inputs.names(list(scores)), scores, strict=True))
        table = np.array([scores[path] for _, path in rows]).reshape(-1, len(self.classes))
        return Result([name for name, _ in rows], self.classes, table, inputs.failed, [path for _, path in rows])

    def embed(self, paths: Paths) -> dict[str, np.ndarray]:
        """Each network's pooled features, which its head sees, as (images, features).

        Rows are in the order of `paths`, and by path within a folder. A file that cannot be read is an error.
        """
        networks = self.networks | self.spare_networks
        rows = self._all(paths, partial(features_of, networks), self.batch)
        return dict(zip(networks, map(np.stack, zip(*rows, strict=True)), strict=True))

    def heatmaps(self, paths: Paths, findings: str | Sequence[str] | None = None) -> np.ndarray:
        """The ensemble's heat maps from 0 to 1, as (images, findings, size, size). By default, of all classes.

        They lie over the square image that `pixels` gives, and are in the order of `embed`.
        """
        names = [findings] if isinstance(findings, str) else self.classes if findings is None else list(findings)
        columns = self.bundle.columns_of(names)
        batch = max(1, self.batch // HEATMAP_MEMORY)
        return np.stack(self._all(paths, lambda pixels: self.member_heatmaps(pixels, columns)[ENSEMBLE], batch))

    def member_heatmaps(self, pixels: np.ndarray, columns: Sequence[int]) -> dict[str, np.ndarray]:
        """(images, size, size) gives (images, columns, size, size), for the ensemble and then each network."""
        images = torch.tensor(pixels)[:, None].to(self.device)
        maps = {name: heatmaps_of(network, images, columns, self.classes) for name, network in self.networks.items()}
        # Trees have no gradient, so their weight goes to the network whose features they see.
        sources = {name: settings.source for name, (settings, _) in self.trees.items()}
        weighted = [
            torch.tensor(weights, device=self.device)[list(columns), None, None] * maps[sources.get(name, name)]
            for name, weights in self.bundle.weights.items()
        ]
        maps = {ENSEMBLE: scaled_to_one(torch.stack(weighted).sum(dim=0)), **maps}
        return {name: values.cpu().numpy() for name, values in maps.items()}

    @torch.no_grad()
    def score(self, pixels: np.ndarray, raw: bool = False) -> np.ndarray:
        """(images, size, size) uint8 gives (images, classes)."""
        batches = torch.tensor(pixels)[:, None].split(self.batch)
        scores = np.concatenate([self._combined(batch.to(self.device)) for batch in batches])
        return scores if raw else self.bundle.calibration.apply(scores)

    @cached_property
    def spare_networks(self) -> dict[str, Any]:
        return {name: self._load(name, about) for name, about in self.bundle.spare.items()}

    def _all(self, paths: Paths, compute: Callable[[np.ndarray], Iterable[Any]], batch: int) -> list[Any]:
        found = (inputs := _inputs(paths)).computed(self.pixels, compute, batch)
        refuse("These files cannot be read", [f"{path}: {fault}" for path, fault in sorted(inputs.failed.items())])
        if not found:
            raise ChexdsError("There is no image among these paths.")
        return [found[path] for path in inputs.as_given(list(found))]

    def _combined(self, images: torch.Tensor) -> np.ndarray:
        members = []
        for name in self.bundle.weights:
            if name in self.trees:
                settings, trees = self.trees[name]
                members.append(
                    trees.predict(Features(self.networks[settings.source], settings.features)(images).cpu().numpy())
                )
            else:
                members.append(sigmoid(self.networks[name](images).cpu().numpy()))
        if self._stack:
            return self._stack.predict(
                np.stack(members).reshape(-1, self.bundle.repeats, *members[0].shape).mean(axis=1)
            )
        return weighted_mean(np.array(list(self.bundle.weights.values())), np.stack(members))


@torch.no_grad()
def features_of(networks: Mapping[str, Classifier], pixels: np.ndarray) -> Iterable[tuple[np.ndarray, ...]]:
    """For each image of (images, size, size) uint8, what each network's head sees."""
    images = torch.tensor(pixels)[:, None].to(next(iter(networks.values())).mean.device)
    return zip(*[network.pooled(images).cpu().numpy() for network in networks.values()], strict=True)


def batch_size(device: torch.device, size: int) -> int:
    return max(1, BATCH_PIXELS.get(device.type, 2**20) // size**2)


def _inputs(paths: Paths) -> Inputs:
    return Inputs([Path(path).expanduser() for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)])
