"""Classical members: a network's features are extracted on all ranks, and rank 0 fits trees to them."""

from dataclasses import asdict

import numpy as np
import torch

from chexds import stopping
from chexds.config import Classical, Member
from chexds.ensembling.trees import fit_trees
from chexds.errors import ChexdsError
from chexds.models.classifier import Features, trained
from chexds.models.weights import load_tensors, save_tensors
from chexds.runs.member_folder import MemberFolder
from chexds.training import hardware
from chexds.training.batches import Images
from chexds.training.distributed import DistributedContext
from chexds.training.listener import Listener
from chexds.training.scoring import score


def train_classical(
    member: Classical,
    images: dict[str, Images],
    folder: MemberFolder,
    context: DistributedContext,
    listener: Listener,
    threads: int | None,
) -> dict[str, np.ndarray]:
    """Return the probabilities for `val` and `test` on rank 0. The group of ranks ends here."""
    source = folder.sibling(member.source)
    if not source.finished():
        raise ChexdsError(
            f"{folder.name} is fitted to the features of {source.name}, which has not finished. Train it first."
        )
    network = source.settings()
    assert isinstance(network, Member)
    if context.is_main:
        print(f"{folder.name}: fitting {member.model} to the {member.features} features of {source.name}", flush=True)

    weights, about = load_tensors(source.weights)
    dtype = hardware.DTYPES[hardware.choose_precision(network.precision, context.device)]
    model = hardware.move(trained(network, weights, about, dtype), context.device)
    model.fuse_attention(context.device.type == "cuda")
    batch = hardware.scoring_batch(network.micro_batch or network.batch_size, context.device)
    listener.progressed({"stage": "features"})
    features = {
        split: score(Features(model, member.features), subset, batch, context)
        for split, subset in images.items()
        if len(subset)
    }
    context.destroy_process_group()  # A fit can take longer than a collective waits.
    if not context.is_main:
        return {}
    model.cpu()
    torch.cuda.empty_cache()
    listener.released()
    listener.progressed({"stage": "trees"})

    with stopping.listening(defer=False):  # A fit has nothing to save.
        trees = fit_trees(member.model, features["train"], images["train"].targets, member.trees, member.seed, threads)
    tensors = {name: torch.from_numpy(array) for name, array in trees.arrays.items()}
    save_tensors(folder.weights, tensors, {"classes": about["classes"], "settings": asdict(member)})
    folder.note(setup={"feature_count": features["train"].shape[1], "ranks": context.world_size})
    return {split: trees.predict(features[split]) for split in features if split != "train"}
