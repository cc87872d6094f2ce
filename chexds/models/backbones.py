"""timm's models, without their ImageNet classifier."""

import warnings
from typing import Any

import timm

from chexds.errors import ChexdsError, suggestion
from chexds.experiment.settings import Member


def create_backbone(member: Member, pretrained: bool) -> Any:
    name = member.backbone
    if ":" not in name and not timm.is_model(name):  # a colon marks timm's hf-hub: and local-dir: names
        raise ChexdsError(f'timm has no backbone "{name}".{suggestion(name.partition(".")[0], timm.list_models())}')
    options: dict[str, Any] = {"num_classes": 0}
    try:
        # Only models that are tied to an input size take one.
        if ":" not in name and getattr(timm.models.get_pretrained_cfg(name), "fixed_input_size", False):
            options["img_size"] = member.size
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # timm's own, when it resizes weights
            return timm.create_model(name, pretrained=pretrained, **options | member.options)
    except Exception as error:  # timm and the hub's client raise many types.
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        if not pretrained:
            raise ChexdsError(f"Cannot build {name} for {member.size} px images: {reason}.") from error
        create_backbone(member, pretrained=False)  # raises if the fault is not in the weights
        raise ChexdsError(
            f"Cannot load the pretrained weights of {name}. Download them on a machine that reaches huggingface.co "
            f"and shares this HF_HOME, or set `pretrained: false` to start from random weights. ({reason})"
        ) from error
