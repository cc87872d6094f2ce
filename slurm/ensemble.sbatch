#!/bin/bash
# Fits the ensemble, writes the tables and figures, and brings MLflow up to date. Its arguments are those of
# `chexds ensemble`:
#
#   sbatch --dependency=afterok:TRAINING_JOB --kill-on-invalid-dep=yes slurm/ensemble.sbatch runs/chexds
#
#SBATCH --job-name=chexds-ensemble
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=2
#SBATCH --open-mode=append

exec "${CHEXDS_PYTHON:-python}" -m chexds ensemble "$@"
