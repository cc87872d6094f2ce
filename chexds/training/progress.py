"""How far a member has come, and the rules for keeping weights and for stopping."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from chexds.config import Member
from chexds.training.stages import Stage, side_in_epoch


@dataclass
class Progress:
    rates: dict[str, float] = field(default_factory=dict)
    """The peak learning rate of each stage that has begun, in order."""
    epoch: int = 0
    """Epochs finished, over all stages."""
    stage_epoch: int = 0
    step: int = 0
    """Steps taken in the epoch after those."""
    loss: float = 0.0
    seconds: float = 0.0
    """Both summed over those steps."""
    skipped: int = 0
    """Steps that finished epochs left out, to end on time."""
    spent: float = 0.0
    """Seconds of a member's `minutes` that its attempts have used."""
    best_epoch: int = 0
    best_loss: float | None = None
    """Or 1 - AUROC, here and below, where that chooses the weights."""
    reference_loss: float | None = None
    """The validation loss that must be beaten by `min_delta`. Small gains add up until they do."""
    stale: int = 0
    """Epochs of this stage since it was."""
    loss_scaler: dict[str, Any] = field(default_factory=dict)
    """The state of this stage's loss scaling, in fp16."""
    history: list[dict[str, Any]] = field(default_factory=list)

    @property
    def stage(self) -> str | None:
        return next(reversed(self.rates), None)

    @property
    def at_best(self) -> bool:
        """Whether the best weights are those of this very moment."""
        return 0 < self.best_epoch == self.epoch and not self.step

    def advance(self, step: int, loss: float, seconds: float) -> None:
        self.step, self.loss, self.seconds = step, self.loss + loss, self.seconds + seconds

    def begin(self, stage: str, learning_rate: float) -> None:
        self.rates[stage] = learning_rate
        self.stage_epoch = self.stale = 0
        self.loss_scaler = {}

    def record(self, row: dict[str, Any], settings: Member) -> None:
        """Count one more epoch, with its measurements."""
        self.epoch += 1
        self.stage_epoch += 1
        self.step, self.loss, self.seconds = 0, 0.0, 0.0
        self.history.append({"epoch": self.epoch, "stage": self.stage, **row})
        by_auroc = settings.keep_by == "auroc" and row["val_auroc"] is not None
        loss = 1 - row["val_auroc"] if by_auroc else row["val_loss"]
        # Stopping and choosing begin at the full size, at which the weights will be scored.
        last = settings.keep_by == "last" or side_in_epoch(settings, self.best_epoch - 1) < settings.size
        if last or self.best_loss is None or loss < self.best_loss - settings.keep_delta:
            self.best_epoch, self.best_loss = self.epoch, loss
        if last or self.reference_loss is None or loss < self.reference_loss - settings.min_delta:
            self.reference_loss, self.stale = loss, 0
        else:
            self.stale += 1

    def stage_ended(self, epochs: int, patience: int) -> bool:
        return self.stage_epoch >= epochs or self.stale >= patience

    def summary(self, stages: Sequence[Stage], steps: int, batch: int) -> dict[str, Any]:
        """What `chexds status` shows. An epoch has `steps`. The time left supposes that no stage ends early."""
        current = next((stage.epochs for stage in stages if stage.name == self.stage), 0)
        epochs = current - self.stage_epoch + sum(stage.epochs for stage in stages if stage.name not in self.rates)
        last = self.history[-1]["images_per_second"] if self.history else None
        speed = self.step * batch / self.seconds if self.step else last
        return {
            "stage": self.stage,
            "epoch": self.epoch + self.step / steps,
            "epochs": self.epoch + epochs,
            "best_val_auroc": self.history[self.best_epoch - 1]["val_auroc"] if self.best_epoch else None,
            "images_per_second": speed,
            "seconds_left": speed and (epochs * steps - self.step) * batch / speed,
        }
