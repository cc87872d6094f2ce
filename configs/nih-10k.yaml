# CheX-DS scaled down to run on a CPU: 10,000 ChestX-ray14 images at 128 px, and Swin-T for Swin-B.
# docs/results.md has the command, the hardware and the score.
name: nih-10k
data: {size: 128}
train: {epochs: 4, batch_size: 64, lr: 3e-4, loss: weighted_asymmetric}
members:
  densenet121: {backbone: densenet121.tv_in1k}
  swin_t: {backbone: swin_tiny_patch4_window7_224.ms_in1k, lr: 1.5e-4}
