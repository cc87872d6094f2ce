"""The training loop, through all of a member's stages."""

import math
import time
from contextlib import closing
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from chexds.config import Member
from chexds.data.labels import MASKED
from chexds.errors import ChexdsError
from chexds.evaluation.calibration import sigmoid
from chexds.evaluation.metrics import summarise
from chexds.models.classifier import Classifier
from chexds.models.losses import Loss
from chexds.runs.member_folder import MemberFolder
from chexds.stopping import Stopped
from chexds.training.batches import BatchPlan, Images, MicroBatch, epoch_steps
from chexds.training.checkpoints import (
    OptimizerState,
    Weights,
    copy_weights,
    load_checkpoint,
    save_checkpoint,
    save_weights,
    snapshot,
)
from chexds.training.distributed import DistributedContext
from chexds.training.ema import Ema
from chexds.training.engines import optimizing
from chexds.training.hardware import scoring_batch
from chexds.training.listener import Listener
from chexds.training.loss_sync import LossSync
from chexds.training.optimizer import one_cycle
from chexds.training.pacing import Pace
from chexds.training.progress import Progress
from chexds.training.range_test import choose_learning_rate, range_test, record_range_test
from chexds.training.scoring import score
from chexds.training.stages import FINAL_SHARE, Stage, plan_stages
from chexds.training.step import Step
from chexds.training.writer import Writer

NOTE_SECONDS = 15
"""How often `chexds status` gets news within an epoch."""


class Trainer:
    def __init__(
        self,
        model: Classifier,
        loss: Loss,
        member: Member,
        classes: list[str],
        images: dict[str, Images],
        batch_plan: BatchPlan,
        context: DistributedContext,
        folder: MemberFolder,
        listener: Listener,
        graphed: bool,
        pace: Pace | None = None,
    ) -> None:
        self.model, self.loss, self.member, self.classes, self.images = model, loss, member, classes, images
        self.batch_plan, self.context, self.folder, self.listener, self.graphed = (
            batch_plan,
            context,
            folder,
            listener,
            graphed,
        )
        self.steps = len(images["train"]) // batch_plan.batch
        self.epoch_length = self.steps
        """The steps of the epoch at hand, which the `pace` may shorten."""
        self.progress, self.pace = Progress(), pace
        self.best: Weights = {}
        self.best_logits: np.ndarray | None = None
        """For the validation set, unless the best epoch came before this attempt."""
        self._published_epoch = 0
        if member.prior and member.mode == "finetune":
            model.head[-1].get_parameter("bias").data.copy_(self.loss.best_constant())
        self.ema = Ema(model, member.ema)
        self.writer = Writer()

    def fit(self, checkpoint: Path | None) -> dict[str, np.ndarray]:
        """Train through all stages. Return the best weights' logits for `val` and `test`."""
        with closing(self.writer):
            self._train_stages(checkpoint)
            # The last checkpoint is written meanwhile.
            self.model.load_state_dict(self.best)
            self.model.flip_average = self.member.flip_average
            known = None if self.member.flip_average else self.best_logits
            logits = {"val": self.logits("val", self.model) if known is None else known}
            if len(self.images["test"]):  # A trial of `chexds tune` has none.
                logits["test"] = self.logits("test", self.model)
                self.model.flip_average = False
                logits[MASKED] = self.logits(MASKED, self.model)
            self.context.on_main(self.writer.wait)
        return logits

    def _train_stages(self, checkpoint: Path | None) -> None:
        optimizer_state: OptimizerState = {}
        if checkpoint:
            self.progress, optimizer_state, self.best = load_checkpoint(checkpoint, self.model, self.ema.module)
            if self.pace:
                self.pace.resume(self.progress)
            # The job may have ended between the checkpoint and what follows from it.
            self.context.on_main(partial(self._publish, self.progress, self.best))
        for stage in plan_stages(self.member):
            if stage.name not in self.progress.rates:
                if stage.from_best:
                    self.model.load_state_dict(self.best)
                    self.ema.restart()
                self.progress.begin(stage.name, self._peak_learning_rate(stage))
            if stage.name == self.progress.stage:
                self._train_stage(stage, optimizer_state)

    def _peak_learning_rate(self, stage: Stage) -> float:
        if self.progress.stage and not stage.from_best:
            return self.progress.rates[self.progress.stage]
        if self.member.lr != "auto":
            return self.member.lr * (FINAL_SHARE if stage.from_best else 1)
        number = 2 if stage.from_best else 1
        now = {**self._now(), "stage": f"LR range test {number}"}
        self.context.on_main(lambda: self.folder.note(now=now))
        self.listener.progressed(now)
        self.model.unfreeze(backbone=True)  # even for the head's stage, since the main stage keeps its learning rate
        losses = range_test(
            self.model, self.loss, self.graphed, self.images["train"], self.member, self.batch_plan, self.context
        )
        self._require_finite(losses[0], "The loss")

        def choose() -> float:
            curve = choose_learning_rate(losses)
            print(f"  LR range test {number}: lr {curve.choice:.2e}", flush=True)
            self.writer.start(lambda: record_range_test(curve, self.folder, number))
            return curve.choice

        return self.context.on_main(choose)

    def _train_stage(self, stage: Stage, optimizer_state: OptimizerState) -> None:
        self.model.unfreeze(stage.trains_backbone)
        with optimizing(self.model, self.loss, self.member, self.context, self.graphed, optimizer_state) as step:
            if step.scaler and self.progress.loss_scaler:
                step.scaler.load_state_dict(self.progress.loss_scaler)
            while not self.progress.stage_ended(stage.epochs, self.member.patience):
                try:
                    self._train_epoch(step, stage)
                    for model in dict.fromkeys([self.model, self.ema.for_scoring]):
                        self.context.share_buffers(model)
                    logits = self.logits("val", self.ema.for_scoring)
                except Stopped:
                    self._save(step)
                    self.context.on_main(self.writer.wait)
                    raise
                # Rank 0 judges the epoch for all, so that they cannot disagree on stopping.
                self.progress = self.context.on_main(partial(self._close_epoch, stage, logits))
                if self.progress.at_best:
                    self.best, self.best_logits = copy_weights(self.ema.for_scoring), logits
                if self.progress.stage_ended(stage.epochs, self.member.patience):
                    self._save(None)
                elif not self.context.on_main(self._still_saving):  # Epochs that outrun the disk do not wait for it.
                    self._save(step)

    def logits(self, split: str, model: torch.nn.Module) -> np.ndarray:
        started = time.perf_counter()
        logits = score(
            model, self.images[split], scoring_batch(self.batch_plan.largest, self.context.device), self.context
        )
        self._require_finite(float(logits.sum()), f"A {split} prediction")
        if self.pace:
            self.pace.scored_image = (time.perf_counter() - started) / len(logits)
        return logits

    def _learning_rate(self, stage: Stage, step: int) -> float:
        done = self.progress.stage_epoch * self.steps + step * self.steps / self.epoch_length
        return self.progress.rates[stage.name] * one_cycle(done, stage.epochs * self.steps, self.member.warmup)

    def _train_epoch(self, step: Step, stage: Stage) -> None:
        progress, first = self.progress, self.progress.step
        step.model.train()
        batches = epoch_steps(self.images["train"], self.member, progress.epoch, self.batch_plan, first)
        self._keep_pace()
        title, hidden = f"{self.folder.name}, epoch {progress.epoch + 1}", None if self.context.is_main else True
        bar = tqdm(batches, title, self.epoch_length, leave=False, unit=" steps", disable=hidden, initial=first)
        loss_sync, saved, noted = LossSync(self.context), progress.seconds, -math.inf
        for number, micro_batches in enumerate(bar, first):
            if number >= self.epoch_length:
                break
            loss = self._take_step(step, micro_batches, stage, number)
            if not (synced := loss_sync.after_step(loss, last=number + 1 == self.epoch_length)):
                continue
            self._require_finite(synced.loss, "The loss")
            if self.pace and progress.step > first:  # The first step at a size may compile.
                self.pace.observe(progress, synced.seconds / (number + 1 - progress.step))
            progress.advance(number + 1, synced.loss, synced.seconds)
            self._keep_pace()
            self.listener.progressed(self._now())
            if progress.seconds - noted >= NOTE_SECONDS:
                self.context.on_main(self._note)
                noted = progress.seconds
            self.context.stop_if_asked()
            if progress.seconds - saved >= 60 * self.context.job.checkpoint_minutes:
                self._save(step)
                saved = progress.seconds

    def _keep_pace(self) -> None:
        if self.pace:
            self.epoch_length = self.context.on_main(partial(self.pace.steps, self.progress, self.steps))

    def _take_step(self, step: Step, micro_batches: list[MicroBatch], stage: Stage, number: int) -> torch.Tensor:
        loss = step(micro_batches, self._learning_rate(stage, number))
        self.ema.update(self.progress.epoch * self.steps - self.progress.skipped + number)
        return loss

    def _require_finite(self, value: float, what: str) -> None:
        if not math.isfinite(value):
            self.writer.wait()
            kept = f" The last checkpoint in {self.folder.path} is intact." if self.folder.checkpoints() else ""
            where = f"epoch {self.progress.epoch + 1} of {self.folder.name}"
            remedy = "Lower its lr" + ", or set train.precision=fp32" * (self.model.dtype == torch.float16)
            raise ChexdsError(f"{what} is not finite in {where}.{kept} {remedy}.")

    def _require_finite_weights(self) -> None:
        """A step can spoil weights or statistics after its loss was computed."""
        finite = torch.stack([tensor.isfinite().all() for tensor in self.model.state_dict().values()]).all()
        self._require_finite(0 if finite else math.nan, "A weight")

    def _close_epoch(self, stage: Stage, logits: np.ndarray) -> Progress:
        progress, targets = self.progress, self.images["val"].targets
        loss = self.loss(*(torch.from_numpy(array).to(self.context.device) for array in (logits, targets))).item()
        self._require_finite(loss, "The loss")
        self._require_finite_weights()
        auroc = summarise(self.classes, targets, sigmoid(logits), self.images["val"].sources)["mean_auroc"]
        train_loss, speed = progress.loss / progress.step, progress.step * self.batch_plan.batch / progress.seconds
        training = {
            "train_loss": train_loss,
            "lr": self._learning_rate(stage, progress.step - 1),
            "images_per_second": speed,
        }
        if self.pace:
            training["steps"] = progress.step
            progress.skipped += self.steps - progress.step
        progress.record({**training, "val_loss": loss, "val_auroc": auroc, "time": time.time()}, self.member)
        print(
            f"  {stage.name} {progress.stage_epoch}/{stage.epochs}: train loss {train_loss:.4f}, "
            f"val loss {loss:.4f}, val AUROC {'n/a' if auroc is None else format(auroc, '.4f')}, "
            f"{speed:,.0f} images/s" + (", best" if progress.at_best else ""),
            flush=True,
        )
        return progress

    def _still_saving(self) -> bool:
        return self.writer.busy() and self.progress.stage_epoch > 1

    def _save(self, step: Step | None) -> None:
        """Take a copy, and write it while training goes on. After a stage, its optimizer is not needed."""
        optimizer_state = step.optimizer.state if step else {}  # on every rank, since under ZeRO this gathers them

        def start() -> None:
            if self.progress.step:
                self._require_finite_weights()
            self.writer.wait()  # so that there is one copy at a time
            self.progress.loss_scaler = step.scaler.state_dict() if step and step.scaler else {}
            self.progress.spent = self.pace.spent() if self.pace else 0.0
            progress, best = deepcopy(self.progress), self.best
            checkpoint = snapshot(self.model, optimizer_state, progress, best, self.ema.module)

            def write() -> None:
                save_checkpoint(self.folder, checkpoint)
                if progress.epoch > self._published_epoch:
                    self._publish(progress, best)
                    self.listener.changed()

            self._note()
            self.writer.start(write)

        self.context.on_main(start)

    def _note(self) -> None:
        self.writer.check()
        self.folder.note(now=self._now())

    def _now(self) -> dict[str, object]:
        return self.progress.summary(plan_stages(self.member), self.epoch_length, self.batch_plan.batch)

    def _publish(self, progress: Progress, best: Weights) -> None:
        """Write what follows from the checkpoint."""
        if progress.best_epoch > self._published_epoch:
            save_weights(self.folder, self.model, self.member, self.classes, best, progress.best_epoch)
        if progress.history:
            self.folder.write_history(progress.history)
        self._published_epoch = progress.epoch
