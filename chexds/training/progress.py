"""How far a member has come, and the rules for keeping weights and for stopping."""

from dataclasses import dataclass, field
from typing import Any

from chexds.experiment.settings import Train


@dataclass
class Progress:
    epoch: int = 0
    """Epochs finished."""
    best_epoch: int = 0
    best_loss: float | None = None
    reference_loss: float | None = None
    """The validation loss that must be beaten by `min_delta`. Small gains add up until they do."""
    stale: int = 0
    """Epochs since it was."""
    history: list[dict[str, Any]] = field(default_factory=list)

    def record(self, row: dict[str, Any], settings: Train) -> None:
        """Count one more epoch, with its measurements."""
        self.epoch += 1
        self.history.append({"epoch": self.epoch, **row})
        loss = row["val_loss"]
        if self.best_loss is None or loss < self.best_loss - settings.keep_delta:
            self.best_epoch, self.best_loss = self.epoch, loss
        if self.reference_loss is None or loss < self.reference_loss - settings.min_delta:
            self.reference_loss, self.stale = loss, 0
        else:
            self.stale += 1

    def ended(self, settings: Train) -> bool:
        return self.epoch >= settings.epochs or self.stale >= settings.patience
