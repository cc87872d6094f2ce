"""Training one member, from shards to its weights and predictions."""

from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
import torch

from chexds.data.predictions import Predictions, write_predictions
from chexds.data.shards import Shards
from chexds.data.splits import SPLITS
from chexds.evaluation.metrics import summarise
from chexds.experiment.member_folder import MemberFolder
from chexds.experiment.run_folder import RunData, versions
from chexds.experiment.settings import Member
from chexds.models.classifier import Classifier
from chexds.training import hardware
from chexds.training.batches import Images
from chexds.training.loop import Loop
from chexds.training.placement import place
from chexds.training.ranks import Ranks
from chexds.training.scoring import probabilities


def train_member(
    member: Member, shards: Shards, data: RunData, folder: MemberFolder, ranks: Ranks, changed: Callable[[], None]
) -> None:
    """Call this on every rank. Only rank 0 writes, and it calls `changed` when the folder has news."""
    changed = changed if ranks.is_main else lambda: None
    with ExitStack() as held:

        def claim() -> bool:
            held.enter_context(folder.lock())
            folder.check(member)
            if folder.finished():
                print(f"{folder.name}: finished earlier, and kept")
                return False
            held.enter_context(folder.attempt(member, data.fingerprint))
            changed()
            return True

        if ranks.on_main(claim):
            _train(member, shards, data, folder, ranks, changed)
    changed()


def _train(
    member: Member, shards: Shards, data: RunData, folder: MemberFolder, ranks: Ranks, changed: Callable[[], None]
) -> None:
    hardware.tune(ranks.device)
    images = {
        split: Images(shards, data.rows(split), data.labels.targets[data.rows(split)], ranks.device) for split in SPLITS
    }
    images["train"].keep_on_device()

    resume = ranks.on_main(folder.checkpoint.exists)
    torch.manual_seed(member.seed)
    bf16 = hardware.uses_bf16(member.precision, ranks.device)
    model = Classifier(member, len(data.labels.classes), pretrained=member.pretrained and not resume, bf16=bf16)
    model, layout = place(model, member, len(images["train"]), ranks)
    setup = {
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "device": hardware.device_name(ranks.device),
        "ranks": ranks.count,
        "accumulation": layout.pieces,
        "bf16": bf16,
    }
    if ranks.is_main:
        folder.note(setup=setup, versions=versions())
        print(
            f"{folder.name}: {'resuming' if resume else 'training'} {member.backbone} "
            f"({setup['parameters'] / 1e6:.1f} M parameters) at {member.size} px "  # type: ignore[operator]
            f"on {ranks.count} x {setup['device']} in {'bf16' if bf16 else 'float32'}",
            flush=True,
        )

    loop = Loop(model, member, data.labels.classes, images, layout, ranks, folder)
    loop.fit(resume, changed)
    logits = {split: loop.logits(split) for split in ("val", "test")}
    ranks.on_main(lambda: _report(logits, data, folder, loop.progress.best_epoch))


def _report(logits: dict[str, np.ndarray], data: RunData, folder: MemberFolder, best_epoch: int) -> None:
    scores = {}
    for split, values in logits.items():
        labels = data.labels.take(data.rows(split).tolist())
        predictions = Predictions(labels.images, labels.classes, probabilities(values))
        write_predictions(folder.predictions(split), predictions)
        scores[split] = summarise(labels.classes, labels.targets, predictions.scores)
    folder.note(best_epoch=best_epoch, scores=scores)
