# yaml-language-server: $schema=schema.json
# Linear probes of frozen backbones, which rank them in minutes, and one backbone that is fine-tuned from its probe.
# None was pretrained on radiographs. docs/backbones.md shows how to add RAD-DINO, EVA-X or Ark+ where they have not seen your data.
name: foundation
data: {size: 224}
train: {mode: probe, batch_size: 32}
members:
  dinov2_small: {backbone: vit_small_patch14_dinov2.lvd142m}
  convnext_tiny: {backbone: convnext_tiny.in12k_ft_in1k}
  densenet121: {backbone: densenet121.tv_in1k}
  dinov2_tuned:
    backbone: vit_small_patch14_dinov2.lvd142m
    mode: probe_finetune
    epochs: 5
    lr: 2e-5
    first_layer_lr: 0.2
    zoom: 0.25
    ema: 0.98
    keep_by: last
