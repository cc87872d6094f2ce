"""The backbones that `auto` chooses from. None was pretrained on radiographs, so none has seen a user's test set."""

from dataclasses import dataclass, field, replace
from typing import Any

from chexds.training.costs import Work

SIDE = 224


@dataclass(frozen=True)
class Backbone:
    weights: str
    """timm's name."""
    work: Work
    """At `SIDE`, as `count_work` gives it. Building them all to count would take longer than a short budget."""
    lr: float | None
    """For a batch of 32. A probe has none."""
    settings: dict[str, Any] = field(default_factory=dict)
    patch: int = 1
    """Its side is a multiple of this."""

    def work_at(self, side: int) -> Work:
        area = (side / SIDE) ** 2
        counts = {name: round(getattr(self.work, name) * area) for name in ("flops", "values", "activations")}
        return replace(self.work, **counts)


BACKBONES = {
    "resnet18": Backbone("resnet18.tv_in1k", Work(115, 3_548_447_744, 8_493_323, 5_306_819, 11_177_025), 4e-4),
    "resnet18_pyramid": Backbone(
        "resnet18.tv_in1k",
        Work(148, 3_748_347_904, 12_355_855, 7_581_188, 11_317_185),
        8e-4,
        {"head": "pyramid", "first_layer_lr": 0.3, "mode": "finetune"},
    ),
    "densenet121": Backbone("densenet121.tv_in1k", Work(715, 5_125_179_392, 50_419_968, 33_336_979, 6_954_881), 3e-4),
    "convnext_tiny": Backbone(
        "convnext_tiny.in12k_ft_in1k",
        Work(144, 8_899_894_272, 29_537_025, 27_240_315, 27_820_897),
        2e-4,
        {"first_layer_lr": 0.2, "drop_path": 0.1},
    ),
    "dinov2_probe": Backbone(
        "vit_small_patch14_dinov2.lvd142m",
        Work(155, 12_208_589_568, 24_631_425, 21_720_957, 21_629_185),
        None,
        {"mode": "probe", "start_size": None, "flip_average": False},
        patch=14,
    ),
    "convnext_v2_base": Backbone(
        "convnextv2_base.fcmae_ft_in22k_in1k",
        Work(486, 30_694_567_936, 114_255_945, 90_765_103, 87_693_825),
        2e-4,
        {"first_layer_lr": 0.05, "drop_path": 0.2},
    ),
    "dinov2_base": Backbone(
        "vit_base_patch14_dinov2.lvd142m",
        Work(155, 46_245_385_728, 49_011_969, 43_328_709, 85_725_697),
        2e-5,
        {"first_layer_lr": 0.1, "drop_path": 0.2, "options": {"dynamic_img_size": True}},
        patch=14,
    ),
}
