#!/bin/bash
# Shards images. Its arguments are those of `chexds shard`:
#
#   sbatch --cpus-per-task=16 slurm/shard.sbatch --images nih --labels nih/labels.csv --out shards/nih-224
#
#SBATCH --job-name=chexds-shard
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=2
#SBATCH --open-mode=append

exec "${CHEXDS_PYTHON:-python}" -m chexds shard "$@"
