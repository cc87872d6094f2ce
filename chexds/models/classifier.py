"""A backbone with a head, from grey pixels to logits."""

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from chexds.errors import ChexdsError
from chexds.experiment.settings import Member
from chexds.models.backbones import create_backbone


class Classifier(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, member: Member, classes: int, *, pretrained: bool, bf16: bool = False) -> None:
        super().__init__()
        self.size, self.bf16 = member.size, False
        self.backbone = create_backbone(member, pretrained)
        # Saved with the weights, so that prediction scales pixels as training did.
        for name in ("mean", "std"):
            self.register_buffer(name, 255 * torch.tensor(self.backbone.pretrained_cfg[name]).view(1, -1, 1, 1))
        self.head = nn.Linear(self._probe(member), classes)
        self.bf16 = bf16

    def forward(self, images: Tensor) -> Tensor:
        """images (batch, 1, side, side), from 0 to 255, give float32 logits (batch, classes)."""
        return self.head(self.pooled(images))

    def pooled(self, images: Tensor) -> Tensor:
        """What the head sees, as float32 (batch, features)."""
        images = images.float()
        if images.shape[-1] != self.size:
            images = interpolate(images, (self.size, self.size), mode="bilinear", antialias=True)
        images = ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        # bf16 has 8 bits of precision, and tied scores lower AUROC: pooling and the head stay in float32.
        with torch.autocast("cuda" if images.is_cuda else "cpu", torch.bfloat16, enabled=self.bf16):
            features = self.backbone.forward_features(images)
        features = features.float() if isinstance(features, Tensor) else type(features)(f.float() for f in features)
        return self.backbone.forward_head(features)

    def _probe(self, member: Member) -> int:
        """Try the backbone once. Return its width, and freeze what it does not use, since DDP would wait for that."""
        self.eval()
        try:
            pooled = self.pooled(torch.zeros(1, 1, self.size, self.size))
            pooled.sum().backward()
        except (RuntimeError, AssertionError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise ChexdsError(f"{member.backbone} cannot take {self.size} px images: {reason}") from error
        for parameter in self.parameters():
            parameter.requires_grad_(parameter.grad is not None)
        self.zero_grad()
        self.train()
        return pooled.shape[1]
