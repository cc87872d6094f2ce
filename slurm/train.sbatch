#!/bin/bash
# Trains one member per array task, with a SLURM task as each rank. Its arguments are those of `chexds train`, less
# --member. For two members and three seeds, each on four GPUs:
#
#   sbatch --array=0-5 --gres=gpu:4 --ntasks-per-node=4 --time=4:00:00 slurm/train.sbatch \
#       --config chexds --shards shards/nih-224 --out runs/chexds --seeds 3
#
#SBATCH --job-name=chexds-train
#SBATCH --open-mode=append
#SBATCH --requeue
# Three minutes before the time limit, the ranks are told to save and exit.
#SBATCH --signal=USR1@180

set -u
# The last task's own job ID also names the whole array.
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))  # Tasks that share a node need ports of their own.
export OMP_NUM_THREADS=${SLURM_CPUS_PER_TASK:-1}

# In single quotes, since each rank must expand its own number.
as_rank='if ((SLURM_NTASKS > 1)); then
    export WORLD_SIZE=$SLURM_NTASKS RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID
fi
exec "$@"'
srun --kill-on-bad-exit --cpus-per-task="$OMP_NUM_THREADS" bash -c "$as_rank" rank \
    "${CHEXDS_PYTHON:-python}" -m chexds train --member "${SLURM_ARRAY_TASK_ID:-0}" "$@" &
ranks=$!

# A signal ends `wait` early. srun passes USR1 on to the ranks, whereas TERM would have it kill them.
trap 'interrupted=1; kill -USR1 "$ranks"' TERM USR1
interrupted=1
while ((interrupted)); do
    interrupted=0
    wait "$ranks"
    code=$?
done

# 75 is a saved stop; 138 and 143 are the two signals, when they come before Python listens for them.
# A job that is no longer RUNNING was cancelled, or SLURM is requeueing it already.
if [[ $code =~ ^(75|138|143)$ && $(squeue --noheader --jobs="$job" --format=%T) == RUNNING ]]; then
    scontrol requeue "$job"
fi
exit "$code"
