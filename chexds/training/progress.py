"""How far a member has come, and the rules for keeping weights and for stopping."""

from dataclasses import dataclass, field
from typing import Any

from chexds.experiment.settings import Train


@dataclass
class Progress:
    rates: dict[str, float] = field(default_factory=dict)
    """The peak rate of each stage that has begun, in order."""
    epoch: int = 0
    """Epochs finished, over all stages."""
    stage_epoch: int = 0
    best_epoch: int = 0
    best_loss: float | None = None
    reference_loss: float | None = None
    """The validation loss that must be beaten by `min_delta`. Small gains add up until they do."""
    stale: int = 0
    """Epochs of this stage since it was."""
    history: list[dict[str, Any]] = field(default_factory=list)

    @property
    def stage(self) -> str | None:
        return next(reversed(self.rates), None)

    def begin(self, stage: str, rate: float) -> None:
        self.rates[stage] = rate
        self.stage_epoch = self.stale = 0

    def record(self, row: dict[str, Any], settings: Train) -> None:
        """Count one more epoch, with its measurements."""
        self.epoch += 1
        self.stage_epoch += 1
        self.history.append({"epoch": self.epoch, "stage": self.stage, **row})
        loss = row["val_loss"]
        if self.best_loss is None or loss < self.best_loss - settings.keep_delta:
            self.best_epoch, self.best_loss = self.epoch, loss
        if self.reference_loss is None or loss < self.reference_loss - settings.min_delta:
            self.reference_loss, self.stale = loss, 0
        else:
            self.stale += 1

    def stage_ended(self, epochs: int, patience: int) -> bool:
        return self.stage_epoch >= epochs or self.stale >= patience
