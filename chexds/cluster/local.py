"""Training a run's members one after another, on all the GPUs of this machine or on its CPU."""

import gc
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence

import torch

from chexds.data.cores import core_count
from chexds.data.shards import Shards
from chexds.errors import ChexdsError
from chexds.experiment.run_folder import RunData, RunFolder
from chexds.experiment.settings import Config, Member
from chexds.models.classifier import Classifier
from chexds.training.ranks import Ranks
from chexds.training.recipe import train_member


def train_members(
    config: Config,
    names: Sequence[str],
    shards: Shards,
    data: RunData,
    run: RunFolder,
    ranks: int | None,
    changed: Callable[[], None],
) -> None:
    gpus = torch.cuda.device_count()
    if ranks and gpus and ranks > gpus:
        raise ChexdsError(f"--ranks is {ranks}, and this machine has {gpus} GPU(s).")
    for name in names:  # A wrong name or missing weights must not wait until the members before it have trained.
        if isinstance(member := config.members[name], Member):
            Classifier(member, 1, pretrained=not run.member(name).checkpoint.exists())
    for name in names:
        member = config.members[name]
        count = ranks or max(1, min(gpus, getattr(member, "batch_size", gpus), len(data.rows("train"))))
        if count == 1:  # in this process, which has paid for its imports already
            train_member(member, shards, data, run.member(name), Ranks(), changed)
            gc.collect()
            torch.cuda.empty_cache()
        else:
            _launch(name, shards, run, count)


def _launch(name: str, shards: Shards, run: RunFolder, count: int) -> None:
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", f"--num_processes={count}"]
    launcher += ["--num_machines=1", "--main_process_port=0", "--mixed_precision=no", "--dynamo_backend=no"]
    job = [f"--config={run.path / 'config.yaml'}", f"--member={name}", f"--shards={shards.folder}", f"--out={run.path}"]
    environment = {"OMP_NUM_THREADS": str(max(1, core_count() // count)), **os.environ}
    with subprocess.Popen([*launcher, "--module", "chexds.train", *job], env=environment) as process:
        before = signal.signal(signal.SIGTERM, lambda *_: process.terminate())  # or the ranks would train on alone
        try:
            process.wait()
        finally:
            signal.signal(signal.SIGTERM, before)
            process.terminate()
    if process.returncode:
        raise ChexdsError(f"Training {name} failed: {run.member(name).record().get('error') or 'see the lines above.'}")
