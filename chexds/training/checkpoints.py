"""Everything that training needs to continue, in one file."""

from collections import defaultdict
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor, nn

from chexds.models.weights import load_tensors, save_tensors
from chexds.training.progress import Progress

OptimizerState = dict[Tensor, dict[str, Tensor]]


def save_checkpoint(path: Path, model: nn.Module, optimizer: torch.optim.Optimizer, progress: Progress) -> None:
    tensors = {f"model/{name}": tensor for name, tensor in model.state_dict().items()}
    for name, parameter in model.named_parameters():
        tensors |= {f"{kind}/{name}": tensor for kind, tensor in optimizer.state.get(parameter, {}).items()}
    save_tensors(path, tensors, {"progress": asdict(progress)})


def load_checkpoint(path: Path, model: nn.Module) -> tuple[Progress, OptimizerState]:
    """Load the model's weights. The state that is returned goes into `optimizer.state`."""
    tensors, description = load_tensors(path)
    kinds: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        kind, _, name = key.partition("/")
        kinds[kind][name] = tensor
    model.load_state_dict(kinds.pop("model"))
    parameters = dict(model.named_parameters())
    state: OptimizerState = {}
    for kind, saved in kinds.items():
        for name, tensor in saved.items():
            parameter = parameters[name]
            # The fused optimizer walks memory in order, so a moment must be laid out as its parameter is.
            home = torch.empty((), device=parameter.device) if kind == "step" else torch.empty_like(parameter)
            state.setdefault(parameter, {})[kind] = home.copy_(tensor)
    return Progress(**description["progress"]), state
