"""Counting a network's work, with no GPU and no clock."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from chexds.models.classifier import Classifier
from chexds.training.costs import Work


class OperationCounter(TorchDispatchMode):
    """Views are left out, since they launch nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: Counter[str] = Counter()
        self.flops = self.values = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if not (function.is_view or function is torch.ops.aten._unsafe_view.default):
            self.operations[str(function.overloadpacket)] += 1
            first = result[0] if isinstance(result, tuple) else result
            self.values += first.numel() if isinstance(first, Tensor) else 0
            if formula := flop_registry.get(function.overloadpacket):
                self.flops += formula(*args, **kwargs or {}, out_val=result)
        return result


def count_work(model: Classifier) -> Work:
    """In float32, so that no casts are counted. The model is left as it was."""
    kept: dict[int, int] = {}
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}

    def keep(tensor: Tensor) -> Tensor:
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            kept[storage.data_ptr()] = storage.nbytes() // tensor.element_size()
        return tensor.detach()

    dtype, model.dtype = model.dtype, torch.float32
    images = torch.zeros(2, 1, model.size, model.size, device=model.mean.device)  # the fewest that batch norm takes
    saving = torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
    with model.trial(), saving, OperationCounter() as counter:
        model.train()(images)
    model.dtype = dtype
    flops, values, activations = (count // len(images) for count in (counter.flops, counter.values, sum(kept.values())))
    return Work(counter.operations.total(), flops, values, activations, model.parameter_count())
