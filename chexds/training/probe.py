"""Linear probes: the head alone, fitted to the features of a frozen backbone."""

import hashlib
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.nn.modules.batchnorm import _BatchNorm

from chexds.config import Member
from chexds.data.labels import MASKED, SPLITS, Labels
from chexds.data.splits import make_folds
from chexds.errors import ChexdsError
from chexds.evaluation.metrics import summarise
from chexds.models.classifier import Classifier
from chexds.models.losses import Loss
from chexds.models.weights import Damaged, load_tensors, save_tensors
from chexds.ownership import HIDDEN, LOCK, STATE
from chexds.runs.member_folder import MemberFolder
from chexds.runs.run_data import RunData
from chexds.runs.run_folder import RunFolder
from chexds.storage import fingerprint, locked
from chexds.training.batches import BatchPlan, Images, trial_steps
from chexds.training.checkpoints import copy_weights, save_weights
from chexds.training.distributed import DistributedContext
from chexds.training.fast_paths import PLAIN, REWRITTEN
from chexds.training.hardware import scoring_batch
from chexds.training.scoring import score
from chexds.training.trial import Subject

PENALTIES = np.geomspace(1e5, 0.1, 13).tolist()
"""Of half the squared weights, against the loss summed over images. Each fit starts from the one before."""
FOLDS, ITERATIONS = 3, 40
PATIENCE = 2
"""The search ends after this many penalties that do no better."""
MOST_FOR_CHOOSING = 20_000
"""Images. A penalty against a summed loss carries over to more of them."""
ADAPTING_STEPS = 30


def train_probe(
    subject: Subject,
    images: dict[str, Images],
    data: RunData,
    batch_plan: BatchPlan,
    folder: MemberFolder,
    context: DistributedContext,
) -> dict[str, np.ndarray]:
    """Set the model's head. If that is all its training, save it, and return its logits for `val` and `test`."""
    member, model, training = subject.member, subject.model, images["train"]
    REWRITTEN.apply(model)
    if member.mode == "probe":
        # Folds share their features, since they are taken in the order of the shards, whatever the split.
        rows = np.sort(np.concatenate([images[split].rows for split in SPLITS]))
        every = Images(training.pixels, rows, data.labels.targets[rows], context.device)
        cache = context.on_main(lambda: _cache_file(member, model, rows, folder))
        found = frozen_features(model, every, member.flip_average, batch_plan, context, cache)
        features = {split: found[rows.searchsorted(subset.rows)] for split, subset in images.items() if len(subset)}
        if MASKED in features:
            masked = context.on_main(lambda: _cache_file(member, model, images[MASKED].rows, folder))
            features[MASKED] = frozen_features(
                model, images[MASKED], False, batch_plan, context, masked.with_stem(f"{masked.stem}-masked")
            )
    else:
        adapt_batch_norm(model, training, member, batch_plan, context)
        features = {"train": frozen_features(model, training, False, batch_plan, context)}

    def fit() -> dict[str, Tensor]:
        if not all(np.isfinite(values).all() for values in features.values()):
            raise ChexdsError(f"The features of {folder.name} are not finite. Set train.precision=fp32.")
        labels = data.labels.take(training.rows.tolist())
        state, search = fit_probe(features["train"], training.targets, labels, subject.loss, member.seed)
        folder.note(probe=search)
        auroc = "n/a" if search["cv_auroc"] is None else format(search["cv_auroc"], ".4f")
        print(f"  linear probe: L2 penalty {search['penalty']:.3g}, cross-validated AUROC {auroc}", flush=True)
        return state

    model.head[-1].load_state_dict(state := context.on_main(fit))
    context.stop_if_asked()
    if member.mode != "probe":
        PLAIN.apply(model)
        return {}
    context.on_main(lambda: save_weights(folder, model, member, data.labels.classes, copy_weights(model), 0))
    return {
        split: linear(torch.from_numpy(values), **state).numpy()
        for split, values in features.items()
        if split != "train"
    }


def _cache_file(member: Member, model: Classifier, rows: np.ndarray, folder: MemberFolder) -> Path:
    run, weights = RunFolder(folder.path.parents[1]), hashlib.sha256()
    for name, tensor in copy_weights(model).items():
        weights.update(b"" if name.startswith("head.") else tensor.numpy().tobytes())
    network = [member.backbone, repr(member.options), member.size, member.flip_average, str(model.dtype)]
    key = fingerprint(run.record()["shards"], rows.tolist(), weights.hexdigest(), network, str(model.mean.device.type))
    return run.home / HIDDEN / "features" / f"{key}.safetensors"


class _Frozen(nn.Module):
    def __init__(self, model: Classifier, mirrored: bool) -> None:
        super().__init__()
        self.model, self.mirrored = model, mirrored

    def forward(self, images: Tensor) -> Tensor:
        """A linear head gives the mean of two images' logits from the mean of their features."""
        features = self.model.pooled(images)
        return (features + self.model.pooled(images.flip(-1))) / 2 if self.mirrored else features


def frozen_features(
    model: Classifier,
    images: Images,
    mirrored: bool,
    batch_plan: BatchPlan,
    context: DistributedContext,
    cache: Path | None = None,
) -> np.ndarray:
    """(images, features), on every rank. The `cache` is a file that is named after all that they depend on."""

    def cached() -> np.ndarray | None:
        try:
            return load_tensors(cache)[0]["features"].numpy() if cache and cache.exists() else None
        except Damaged:
            return None

    def store() -> None:
        if cache:
            cache.parent.mkdir(parents=True, exist_ok=True)
            with locked(cache.parent / LOCK):
                save_tensors(cache, {"features": torch.from_numpy(features)}, {}, STATE)

    if (known := context.on_main(cached)) is not None:
        return known
    features = score(_Frozen(model, mirrored), images, scoring_batch(batch_plan.largest, context.device), context)
    context.on_main(store)
    return features


@torch.no_grad()
def adapt_batch_norm(
    model: Classifier, images: Images, member: Member, batch_plan: BatchPlan, context: DistributedContext
) -> None:
    """Fine-tuning normalises by the statistics of radiographs, and a head fitted under ImageNet's would not suit it."""
    if any(isinstance(layer, _BatchNorm) for layer in model.modules()):
        for micro_batches in islice(trial_steps(images, member, batch_plan), ADAPTING_STEPS):
            model.train()(micro_batches[0].images)
        context.share_buffers(model)


def fit_probe(
    features: np.ndarray, targets: np.ndarray, labels: Labels, loss: Loss, seed: int
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The linear layer's state, and a record of the search. The `labels` judge it, and the `targets` train it.

    The penalty is the one whose fits score best on patients that they have not seen.
    """
    device = loss.prevalence.device
    inputs, truth = torch.from_numpy(features).to(device), torch.from_numpy(targets).to(device)
    mean, deviation = inputs.mean(dim=0), inputs.std(dim=0, correction=0)
    deviation = deviation + 0.01 * deviation.mean() + 1e-12  # A feature that is nearly always off must not blow up.
    inputs = (inputs - mean) / deviation

    sample = np.sort(np.random.default_rng(seed).permutation(len(inputs))[:MOST_FOR_CHOOSING])
    judged = labels.take(sample.tolist())
    fold_of = make_folds(judged, FOLDS, seed)
    folds = [(sample[fold_of != fold], sample[fold_of == fold]) for fold in np.unique(fold_of)]
    fits = [_Fit(inputs[rest], truth[rest], loss) for rest, _ in folds if len(rest)]
    scores: dict[float, float] = {}
    for penalty in PENALTIES if fits else []:
        aurocs = []
        for fit, (_, held_out) in zip(fits, folds, strict=True):
            own, logits = labels.take(held_out.tolist()), fit.to(penalty).logits(inputs[held_out])
            aurocs.append(summarise(own.classes, own.targets, logits.cpu().numpy(), own.sources())["mean_auroc"])
        if known := [auroc for auroc in aurocs if auroc is not None]:
            scores[penalty] = float(np.mean(known))
        if len(scores) > PATIENCE and max(list(scores.values())[-PATIENCE:]) < max(scores.values()) - 1e-4:
            break
    chosen = max(scores, key=scores.__getitem__, default=PENALTIES[len(PENALTIES) // 2])
    final = _Fit(inputs, truth, loss).to(chosen).to(chosen)
    weight = final.weight.detach() / deviation
    state = {"weight": weight.cpu(), "bias": (final.bias.detach() - weight @ mean).cpu()}
    return state, {"penalty": chosen, "cv_auroc": scores.get(chosen), "features": features.shape[1]}


class _Fit:
    def __init__(self, inputs: Tensor, targets: Tensor, loss: Loss) -> None:
        self.inputs, self.targets, self.loss = inputs, targets, loss
        self.weight = inputs.new_zeros(targets.shape[1], inputs.shape[1]).requires_grad_()
        self.bias = loss.best_constant().clone().requires_grad_()

    @torch.no_grad()
    def logits(self, inputs: Tensor) -> Tensor:
        return inputs @ self.weight.T + self.bias

    def to(self, penalty: float) -> "_Fit":
        """Minimise the member's own loss, so that its scores are on the scale of those that it is averaged with."""
        optimizer = torch.optim.LBFGS(
            [self.weight, self.bias], max_iter=ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
        )

        def objective() -> Tensor:
            optimizer.zero_grad()
            summed = self.loss(self.inputs @ self.weight.T + self.bias, self.targets) * self.targets.shape[1]
            total = summed + penalty / 2 / len(self.inputs) * self.weight.square().sum()
            total.backward()
            return total

        optimizer.step(objective)
        return self
