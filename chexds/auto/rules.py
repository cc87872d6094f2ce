"""The rules by which `auto` chooses. They see counts and speeds, and never a data set's name or a score."""

import math
from collections.abc import Collection
from copy import deepcopy
from typing import Any

from chexds.auto.catalogue import BACKBONES
from chexds.auto.choices import Choices
from chexds.auto.ladder import MANY_CASES, Candidate, climb
from chexds.auto.survey import DataSurvey, Means

RARE = 0.15
"""A prevalence."""
SCORING_SHARE = 0.2
"""Of the time, which test-time augmentation may not take the final scoring beyond."""
AUGMENTATION = {"zoom": 0.4, "rotate": 1.0, "degrees": 15.0, "brightness": 0.1, "contrast": 0.3, "gamma": 0.3}


def choose(data: DataSurvey, means: Means, folds: int | None = None, missing: Collection[str] = ()) -> Choices:
    """`folds` is the user's choice, if any, and `missing` are the backbones whose weights cannot be had."""
    plan, folds_reason = climb(data, means, folds, missing)
    counts, epochs = data.counts, max(1, plan.epochs())
    mirrored = 2 * (plan.seconds(1, True) - plan.seconds(1)) <= SCORING_SHARE * means.seconds
    epochs = max(1, plan.epochs(mirrored))
    devices = ("GPU" if means.machine.gpus else "CPU core") + "s" * (plan.devices > 1)
    sources = f" from {data.sources} data sets" * (data.sources > 1)
    choices = Choices(
        f"Chosen by `chexds run auto` for {counts['train']:,} training, {counts['val']:,} validation and "
        f"{counts['test']:,} test images{sources}, on {plan.devices} {devices}. "
        "It is an ordinary config: copy it, change it, and run it.",
        plan.backbones,
    )
    choices.add("", "The MLflow experiment, and the whole command's time.", name="auto", budget=means.budget)
    choices.add("", folds_reason, folds=plan.folds)
    size_reason = (
        "You gave it, or the run's shards have it."
        if data.fixed_size
        else "The images have no more detail than this."
        if plan.size == data.side
        else f"The images have {data.side} px. This is the most that the time, and so many images, can use."
    )
    choices.add("data", size_reason, size=plan.size)
    _add_training(choices, data, plan, epochs, mirrored)
    by_class = data.val_cases >= MANY_CASES and counts["classes"] > 2 and len(plan.backbones) > 1
    choices.add(
        "ensemble",
        "Weights leave equality only as far as held-out patients support. The validation set has "
        f"{'enough' if by_class else 'too few'} cases for weights per class.",
        method="weighted",
        shrink=True,
        per_class=by_class,
    )
    reason = (
        "The best set that the time allows at this size. Members of different families err differently. None was "
        "pretrained on radiographs, so none has seen these images. Learning rates are each family's usual ones."
    )
    if missing:
        reason += f" The weights of {', '.join(sorted(missing))} could not be had."
    choices.add("members", reason, **{name: _member(name, plan) for name in plan.backbones})
    return choices


def _add_training(choices: Choices, data: DataSurvey, plan: Candidate, epochs: int, mirrored: bool) -> None:
    def add(reason: str, **settings: Any) -> None:
        choices.add("train", reason, **settings)

    images = plan.counts["train"]
    add(
        f"About {epochs} epoch(s) should fit, and each member sizes its own from its measured speed. So many images "
        f"usually need {plan.usual}, and overfit beyond {plan.most}.",
        epochs=epochs,
        max_epochs=plan.most,
    )
    if plan.mode != "finetune":
        add(
            "With few images, a random head's gradients would spoil the features, so a probe comes first.",
            mode=plan.mode,
        )
    if plan.start_size:
        add("Early epochs on smaller images cost a fraction, and learn as much.", start_size=plan.start_size)
    batch_reason = {16: "Few images need small batches to give enough steps.", 64: "Many images, and GPUs to fill."}
    add(batch_reason.get(plan.batch, "Small batches learn more in each epoch."), batch_size=plan.batch)
    rare = data.prevalence < RARE
    add(
        f"The median finding is in {data.prevalence:.1%} of the training images"
        + (", so easy negatives are weighted down." if rare else ", which is not rare enough to reweight."),
        loss="weighted_asymmetric" if rare else "bce",
        prior=True,
    )
    add("Framing and exposure differ between hospitals, and must not be learned.", **AUGMENTATION)
    steps = epochs * max(1, images // plan.batch)
    add(
        "Regularisation. The EMA spans the last few percent of the steps.",
        weight_decay=0.05,
        ema=round(min(0.9995, max(0.9, 1 - 25 / steps)), 4),
    )
    if data.val_cases >= MANY_CASES and data.counts["val"] >= 5_000:
        add("The validation set is large enough to choose an epoch by.", keep_by="auroc", patience=plan.most)
    else:
        add("The validation set is too small to choose an epoch, so the cycle's last is kept.", keep_by="last")
    add(
        "Test-time augmentation " + ("is cheap here." if mirrored else "would take too much of the time."),
        flip_average=mirrored,
    )


def _member(name: str, plan: Candidate) -> dict[str, Any]:
    backbone = BACKBONES[name]
    lr = {"lr": float(f"{backbone.lr * math.sqrt(plan.batch / 32):.2g}")} if backbone.lr else {}
    member = {"backbone": backbone.weights, **lr, **deepcopy(backbone.settings)}
    return member | ({"size": plan.side(name)} if plan.side(name) != plan.size else {})
