"""The training loop."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict

import numpy as np
import torch
from tqdm import tqdm

from chexds.errors import ChexdsError
from chexds.evaluation.metrics import summarise
from chexds.experiment.member_folder import MemberFolder
from chexds.experiment.settings import Member
from chexds.models.classifier import Classifier
from chexds.models.losses import Loss
from chexds.models.weights import load_tensors, save_tensors
from chexds.training.batches import Images, Layout, epoch_steps
from chexds.training.checkpoints import load_checkpoint, save_checkpoint
from chexds.training.progress import Progress
from chexds.training.ranks import Ranks
from chexds.training.schedule import create_optimizer, one_cycle
from chexds.training.scoring import probabilities, score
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
        self.optimizer = create_optimizer(model, member)
        self.progress = Progress()

    def fit(self, resume: bool, after_epoch: Callable[[], None]) -> None:
        """Train to the end, and leave the model with its best weights."""
        if resume:
            self.progress = load_checkpoint(self.folder.checkpoint, self.model, self.optimizer)
            self.ranks.on_main(self._publish)
        wrapped = self.ranks.wrap(self.model)
        while not self.progress.ended(self.member):
            training = self._train_epoch(wrapped)
            self.ranks.share_buffers(self.model)
            logits = self.logits("val")
            # Rank 0 judges the epoch for all, so that they cannot disagree on stopping.
            self.progress = self.ranks.on_main(lambda: self._close_epoch(training, logits))  # noqa: B023
            after_epoch()
        self.model.load_state_dict(load_tensors(self.folder.weights)[0])

    def logits(self, split: str) -> np.ndarray:
        logits = score(self.model, self.images[split], self.layout.largest, self.ranks)
        self._require_finite(float(logits.sum()), f"A {split} prediction")
        return logits

    def _train_epoch(self, wrapped: torch.nn.Module) -> dict[str, float]:
        epoch, steps = self.progress.epoch, len(self.images["train"]) // self.layout.batch
        # Dropout then depends on nothing that came before, and a resumed run repeats an undisturbed one.
        torch.manual_seed(np.random.SeedSequence([self.member.seed, epoch, self.ranks.rank]).generate_state(1)[0])
        wrapped.train()
        total = torch.zeros((), device=self.ranks.device)
        started = time.perf_counter()
        batches = epoch_steps(self.images["train"], self.member, epoch, self.layout)
        title = f"{self.folder.name}, epoch {epoch + 1}"
        bar = tqdm(batches, title, steps, leave=False, unit=" steps", disable=None if self.ranks.is_main else True)
        for step, pieces in enumerate(bar):
            rate = self.member.lr * one_cycle(epoch * steps + step, self.member.epochs * steps, self.member.warmup)
            total += train_step(wrapped, self.loss, self.optimizer, pieces, rate)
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

    def _close_epoch(self, training: dict[str, float], logits: np.ndarray) -> Progress:
        targets = self.images["val"].targets
        loss = self.loss(*(torch.from_numpy(array).to(self.ranks.device) for array in (logits, targets))).item()
        # A last step can spoil weights or statistics after the last loss was computed.
        finite = torch.stack([tensor.isfinite().all() for tensor in self.model.state_dict().values()]).all()
        self._require_finite(loss if finite else math.nan, "The loss")
        auroc = summarise(self.classes, targets, probabilities(logits))["mean_auroc"]
        self.progress.record({**training, "val_loss": loss, "val_auroc": auroc, "time": time.time()}, self.member)
        save_checkpoint(self.folder.checkpoint, self.model, self.optimizer, self.progress)
        self._publish()
        print(
            f"  epoch {self.progress.epoch}/{self.member.epochs}: train loss {training['train_loss']:.4f}, "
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
