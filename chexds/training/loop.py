"""The training loop."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial

import numpy as np
import torch
from torch.optim import Optimizer
from tqdm import tqdm

from chexds.data.tables import csv_text
from chexds.errors import ChexdsError
from chexds.evaluation.metrics import summarise
from chexds.evaluation.plots import range_test_figure, save_figure
from chexds.experiment.member_folder import MemberFolder
from chexds.experiment.settings import Member
from chexds.models.classifier import Classifier
from chexds.models.losses import Loss
from chexds.models.weights import load_tensors, save_tensors
from chexds.storage import write_text
from chexds.training.batches import Images, Layout, epoch_steps, seed_dropout
from chexds.training.checkpoints import OptimizerState, load_checkpoint, save_checkpoint
from chexds.training.progress import Progress
from chexds.training.range_test import Curve, choose_rate, range_test
from chexds.training.ranks import Ranks
from chexds.training.schedule import create_optimizer, one_cycle
from chexds.training.scoring import probabilities, score
from chexds.training.stages import FINAL_SHARE, Stage, plan_stages
from chexds.training.step import train_step

CHECK_EVERY = 50
"""Steps between looks at the loss. A look waits for the device, so it is rare, and always precedes a save."""


class Loop:
    def __init__(
        self,
        model: Classifier,
        member: Member,
        classes: list[str],
        images: dict[str, Images],
        layout: Layout,
        ranks: Ranks,
        folder: MemberFolder,
    ) -> None:
        self.model, self.member, self.classes, self.images = model, member, classes, images
        self.layout, self.ranks, self.folder = layout, ranks, folder
        self.loss = Loss(member, torch.from_numpy(images["train"].targets.mean(axis=0))).to(ranks.device)
        self.progress = Progress()

    def fit(self, resume: bool, after_epoch: Callable[[], None]) -> None:
        """Train through all stages, and leave the model with its best weights."""
        moments: OptimizerState = {}
        if resume:
            self.progress, moments = load_checkpoint(self.folder.checkpoint, self.model)
            self.ranks.on_main(self._publish)
        for stage in plan_stages(self.member):
            if stage.name not in self.progress.rates:
                if stage.from_best:
                    self._load_best()
                self.progress.begin(stage.name, self._peak_rate(stage))
            if stage.name == self.progress.stage:
                self._train_stage(stage, moments, after_epoch)
                moments = {}
        self._load_best()

    def _load_best(self) -> None:
        self.model.load_state_dict(load_tensors(self.folder.weights)[0])

    def _peak_rate(self, stage: Stage) -> float:
        if self.progress.stage and not stage.from_best:
            return self.progress.rates[self.progress.stage]
        if self.member.lr != "auto":
            return self.member.lr * (FINAL_SHARE if stage.from_best else 1)
        self.model.thaw(backbone=True)  # even for the head's stage, since the main stage keeps its rate
        losses = range_test(self.model, self.loss, self.images["train"], self.member, self.layout, self.ranks)
        self._require_finite(losses[0], "The loss")
        return self.ranks.on_main(lambda: self._record_range_test(choose_rate(losses), 2 if stage.from_best else 1))

    def _record_range_test(self, curve: Curve, number: int) -> float:
        path = self.folder.path / f"range_test_{number}.csv"
        write_text(path, csv_text({"lr": curve.rates, "loss": curve.losses, "smoothed": curve.smoothed}))
        title = f"{self.folder.name}: range test {number}"
        save_figure(range_test_figure(title, curve.rates, curve.losses, curve.smoothed, curve.choice), path, ["png"])
        print(f"  range test {number}: lr {curve.choice:.2e}", flush=True)
        return curve.choice

    def _train_stage(self, stage: Stage, moments: OptimizerState, after_epoch: Callable[[], None]) -> None:
        self.model.thaw(stage.trains_backbone)
        wrapped, optimizer = self.ranks.wrap(self.model), create_optimizer(self.model, self.member)
        optimizer.state.update(moments)
        while not self.progress.stage_ended(stage.epochs, self.member.patience):
            training = self._train_epoch(wrapped, optimizer, stage)
            self.ranks.share_buffers(self.model)
            # Rank 0 judges the epoch for all, so that they cannot disagree on stopping.
            self.progress = self.ranks.on_main(
                partial(self._close_epoch, stage, optimizer, training, self.logits("val"))
            )
            after_epoch()

    def logits(self, split: str) -> np.ndarray:
        logits = score(self.model, self.images[split], self.layout.largest, self.ranks)
        self._require_finite(float(logits.sum()), f"A {split} prediction")
        return logits

    def _train_epoch(self, wrapped: torch.nn.Module, optimizer: Optimizer, stage: Stage) -> dict[str, float]:
        epoch, steps = self.progress.epoch, len(self.images["train"]) // self.layout.batch
        peak, done = self.progress.rates[stage.name], self.progress.stage_epoch * steps
        seed_dropout(self.member, epoch, self.layout)
        wrapped.train()
        total = torch.zeros((), device=self.ranks.device)
        started = time.perf_counter()
        batches = epoch_steps(self.images["train"], self.member, epoch, self.layout)
        title = f"{self.folder.name}, epoch {epoch + 1}"
        bar = tqdm(batches, title, steps, leave=False, unit=" steps", disable=None if self.ranks.is_main else True)
        for step, pieces in enumerate(bar):
            rate = peak * one_cycle(done + step, stage.epochs * steps, self.member.warmup)
            total += train_step(wrapped, self.loss, optimizer, pieces, rate)
            if (step + 1) % CHECK_EVERY == 0 or step + 1 == steps:
                mean = sum(self.ranks.gather(total.item())) / self.ranks.count / (step + 1)
                self._require_finite(mean, "The loss")
        speed = steps * self.layout.batch / (time.perf_counter() - started)
        return {"train_loss": mean, "lr": rate, "images_per_second": speed}

    def _require_finite(self, value: float, what: str) -> None:
        if not math.isfinite(value):
            done = self.progress.epoch
            kept = f" The checkpoint of epoch {done} in {self.folder.path} is intact." if done else ""
            raise ChexdsError(f"{what} is not finite in epoch {done + 1} of {self.folder.name}.{kept} Lower its lr.")

    def _close_epoch(
        self, stage: Stage, optimizer: Optimizer, training: dict[str, float], logits: np.ndarray
    ) -> Progress:
        targets = self.images["val"].targets
        loss = self.loss(*(torch.from_numpy(array).to(self.ranks.device) for array in (logits, targets))).item()
        # A last step can spoil weights or statistics after the last loss was computed.
        finite = torch.stack([tensor.isfinite().all() for tensor in self.model.state_dict().values()]).all()
        self._require_finite(loss if finite else math.nan, "The loss")
        auroc = summarise(self.classes, targets, probabilities(logits))["mean_auroc"]
        self.progress.record({**training, "val_loss": loss, "val_auroc": auroc, "time": time.time()}, self.member)
        save_checkpoint(self.folder.checkpoint, self.model, optimizer, self.progress)
        self._publish()
        print(
            f"  {stage.name} {self.progress.stage_epoch}/{stage.epochs}: train loss {training['train_loss']:.4f}, "
            f"val loss {loss:.4f}, val AUROC {'n/a' if auroc is None else format(auroc, '.4f')}, "
            f"{training['images_per_second']:,.0f} images/s"
            + (", best" if self.progress.best_epoch == self.progress.epoch else ""),
            flush=True,
        )
        return self.progress

    def _publish(self) -> None:
        """Write what follows from the checkpoint. Resuming repeats this, in case the job ended in between."""
        if self.progress.best_epoch == self.progress.epoch:
            description = {"classes": self.classes, "settings": asdict(self.member), "epoch": self.progress.epoch}
            save_tensors(self.folder.weights, self.model.state_dict(), description)
        self.folder.write_history(self.progress.history)
