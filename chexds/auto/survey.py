"""What `auto` looks at: the data, the machine, and which pretrained weights can be had."""

import statistics
import tempfile
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice

import numpy as np

from chexds.auto.catalogue import BACKBONES
from chexds.cluster import workers
from chexds.cluster.machine import Machine, given_cores, this_machine
from chexds.cluster.preflight import described_shards
from chexds.config import Member
from chexds.data.images import read_grey
from chexds.data.labels import Labels, is_finding, prevalence, split_sizes
from chexds.data.sharding import ShardRequest, planned_data
from chexds.data.shards import Shards
from chexds.data.sources import File, Sources
from chexds.data.splits import make_split
from chexds.errors import ChexdsError
from chexds.runs.experiment import Experiment
from chexds.training import costs

SAMPLE = 48
"""Images that are decoded, for their size and for the time that sharding will take."""
LEAST_SIDE = 64
"""Smaller images are enlarged, since a backbone shrinks its input 32 times."""
TIMED = {"cpu": ("resnet18", 96, 16), "cuda": ("convnext_tiny", 224, 32)}
"""A backbone, a side and a batch that keep the device busy."""


@dataclass(frozen=True)
class DataSurvey:
    """Of the test set it holds the number of images, and nothing else."""

    counts: dict[str, int]
    """The images in each split, and the `classes`."""
    prevalence: float
    val_cases: int
    """Both of the median finding. The latter counts the rarer of cases and controls."""
    side: int
    """The most that the images offer."""
    sources: int = 1
    fixed_size: bool = False
    sharding_seconds: float = 0.0


@dataclass(frozen=True)
class Means:
    machine: Machine
    slowness: float
    """A measured step's time, over the cost model's."""
    budget: str
    seconds: float
    """Of the budget, for the members."""
    seeds: int = 1


def of_data(experiment: Experiment) -> DataSurvey:
    if isinstance(request := experiment.source, ShardRequest):
        if request.is_done():  # by an attempt that ended before it trained
            shards = Shards(request.out)
            return _counted(shards.labels, shards.splits, side=shards.size, fixed_size=True)
        labels, splits = planned_data(request)
        side, seconds = _sample(request)
        return _counted(labels, splits, side=side, sharding_seconds=seconds * len(splits))
    with tempfile.TemporaryDirectory() as scratch:
        shards = described_shards(experiment, scratch)
        seed = experiment.config.data.split_seed
        splits = (
            shards.splits
            if experiment.split is None
            else make_split(shards.labels, experiment.split, seed, shards.folder)
        )
    return _counted(shards.labels, splits, side=shards.size)


def _counted(
    labels: Labels, splits: np.ndarray, side: int, fixed_size: bool = False, sharding_seconds: float = 0
) -> DataSurvey:
    counts = split_sizes(labels, splits)
    labels = labels.without_complement()
    findings = (
        labels.targets[:, list(map(is_finding, labels.classes))]
        if any(map(is_finding, labels.classes))
        else labels.targets
    )
    val = findings[splits == "val"]
    cases = int(np.median(np.minimum((val == 1).sum(axis=0), (val == 0).sum(axis=0))))
    share = float(np.median(prevalence(findings[splits == "train"])))
    return DataSurvey(counts, share, cases, side, len(labels.by_source()) or 1, fixed_size, sharding_seconds)


def _sample(request: ShardRequest) -> tuple[int, float]:
    """The median of the first images' shorter sides, and the seconds that sharding takes for each."""

    def measure(file: File) -> tuple[int, float] | None:
        with suppress(ChexdsError, OSError):  # Sharding names the bad ones.
            content = file.read()
            started = time.perf_counter()
            return min(read_grey(content)[0].size), time.perf_counter() - started
        return None

    with closing(Sources(request.images).scan(lambda _: True, measure, 1)) as results:
        if not (found := list(islice(filter(None, results), SAMPLE))):
            raise ChexdsError(f"No image in {', '.join(map(str, request.images))} can be read.")
    sides, seconds = zip(*found, strict=True)
    return max(LEAST_SIDE, statistics.median_low(sides)), 1.3 * statistics.median(seconds) / given_cores() + 3e-4


def of_this_machine() -> tuple[Machine, float]:
    """With its slowness."""
    return workers.call_each([(_time_a_step,)], 1)[0]


def _time_a_step() -> tuple[Machine, float]:
    import torch

    from chexds.config import Job
    from chexds.models.losses import Loss
    from chexds.training import hardware
    from chexds.training.batches import BatchPlan, Images
    from chexds.training.distributed import DistributedContext
    from chexds.training.fast_paths import REWRITTEN
    from chexds.training.pacing import measure_speed
    from chexds.training.recipe import build_network

    machine, context = this_machine(), DistributedContext(Job())
    hardware.tune(device := context.device)
    name, side, batch = TIMED[device.type]
    member = Member(backbone=BACKBONES[name].weights, size=side, batch_size=batch)
    REWRITTEN.apply(model := hardware.move(build_network(member, 1, False, context), device))
    images = Images(_Noise(side), np.arange(batch), np.zeros((batch, 1)), device)
    loss = Loss(member, torch.zeros(1)).to(device)
    speed = measure_speed(model, loss, False, images, member, BatchPlan(batch), context)
    return machine, speed.step / costs.step_seconds(BACKBONES[name].work_at(side), device.type, batch)


@dataclass
class _Noise:
    size: int

    def read(self, rows: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        pixels = np.random.default_rng(0).integers(0, 256, (len(rows), self.size, self.size), np.uint8)
        return np.positive(pixels, out=out)


def can_get(weights: str) -> bool:
    """Whether timm's weights of this name are cached, or have now been downloaded."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    place = f"timm/{weights}", "model.safetensors"
    with suppress(Exception):  # The hub's client raises many types.
        return isinstance(try_to_load_from_cache(*place), str) or bool(hf_hub_download(*place))
    return False
