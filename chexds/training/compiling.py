"""Compiling the training pass, and going on without it where that fails or gives other numbers."""

import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from chexds.errors import first_line
from chexds.models.classifier import Classifier
from chexds.training.batches import Piece
from chexds.training.ranks import Ranks

BACKEND = "inductor"
REPAID_AFTER = 5000
"""Steps. A shorter training would spend more on compiling, which takes minutes, than it gains."""
REPLAYS = 3
"""A CUDA graph is warmed up, recorded, and only then replayed."""
TOLERANCE = {False: (1e-3, 0.1), True: (0.02, 0.6)}
"""By bf16 or not: of the loss and of the gradients, as a share. In bf16, fusing alone moves gradients by tenths."""


def wanted_mode(ranks: Ranks, steps: int) -> str:
    """`eager`, `kernels` or `graphs`."""
    if ranks.zero:  # DeepSpeed moves the parameters, and hooks into the modules.
        return "eager"
    if ranks.job.compile != "auto":
        return ranks.job.compile
    return "kernels" if ranks.device.type == "cuda" and ranks.count == 1 and steps >= REPAID_AFTER else "eager"


class Compiled(nn.Module):
    """Stands in for the model in training. The model itself stays eager, and scores."""

    def __init__(self, model: Classifier, graphs: bool) -> None:
        super().__init__()
        self.model, self.graphs = model, graphs
        # With eager's random numbers, dropout is the same function of the seed.
        options: Any = {"fallback_random": True, "triton.cudagraphs": graphs} if BACKEND == "inductor" else None
        self._run = torch.compile(model.forward, fullgraph=True, dynamic=False, backend=BACKEND, options=options)

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[-1] < self.model.size:  # Growing images would compile anew at each size, and unchecked.
            return self.model(images)
        if self.graphs:
            torch.compiler.cudagraph_mark_step_begin()
        return self._run(images)


class Compiler:
    """One per member. After a failure it stays eager."""

    def __init__(self, model: Classifier, loss: nn.Module, mode: str, pieces: Callable[[], Sequence[Piece]]) -> None:
        """`pieces` gives those of any step."""
        self.model, self.loss, self.mode, self._pieces = model, loss, mode, pieces
        self.seconds = 0.0
        self._checked: dict[tuple[bool, ...], nn.Module] = {}
        if mode != "eager":
            torch.compiler.reset()  # torch stops compiling a function after eight variants.
            # torch's default is in /tmp, which the next job on another node does not see.
            cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "chexds", "compiled")
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ.get("CHEXDS_COMPILE_CACHE") or str(cache)

    def trainable(self) -> nn.Module:
        """The model to train with its present frozen parameters. It is left as it was."""
        thawed = tuple(parameter.requires_grad for parameter in self.model.parameters())
        if self.mode != "eager" and thawed not in self._checked:
            started = time.perf_counter()
            with self.model.trial():
                try:
                    self._checked[thawed] = self._compile()
                except Exception as error:  # Compilers, drivers and missing tools raise many types.
                    print(f"warning: training goes on without compiling ({first_line(error)}).", file=sys.stderr)
                    self.mode = "eager"
                    torch.compiler.reset()
            self.seconds += time.perf_counter() - started
        return self.model if self.mode == "eager" else self._checked[thawed]

    def _compile(self) -> nn.Module:
        pieces = self._pieces()
        # A graph's replay overwrites the gradients that are being accumulated.
        graphs = self.mode == "graphs" and len(pieces) == 1 and pieces[0].images.is_cuda
        self.mode = "graphs" if graphs else "kernels"
        compiled = Compiled(self.model, graphs).train()
        for piece in {len(piece.images): piece for piece in pieces}.values():
            expected = self._try(self.model, piece)
            for _ in range(REPLAYS if graphs else 1):
                found = self._try(compiled, piece)
            for what, own, eager, limit in zip(
                ["loss", "gradient"], found, expected, TOLERANCE[self.model.bf16], strict=True
            ):
                if not (error := float((own - eager).norm() / eager.norm().clamp(min=1e-30))) <= limit:
                    raise ValueError(f"the first step's {what} is {error:.0%} off the eager one")
        return compiled

    def _try(self, model: Any, piece: Piece) -> tuple[Tensor, Tensor]:
        """The loss and all gradients, on the CPU."""
        torch.manual_seed(0)
        self.model.zero_grad()
        (value := self.loss(model(piece.images), piece.targets)).backward()
        gradients = [own.grad.flatten().cpu() for own in self.model.parameters() if own.grad is not None]
        return value.detach().cpu(), torch.cat(gradients)
