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
# Three minutes before the time limit, this script is warned, and tells the ranks to save and exit.
#SBATCH --signal=B:USR1@180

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
# The tasks of `chexds tune --submit` stop and requeue in the same way.
command=(train --member "${SLURM_ARRAY_TASK_ID:-0}")
if [[ ${CHEXDS_COMMAND:-} == tune ]]; then
    command=(tune)
fi
# --wait=0: under a site's WaitTime, srun would kill rank 0 while it writes, soon after the others have exited.
srun --kill-on-bad-exit --wait=0 --cpus-per-task="$OMP_NUM_THREADS" bash -c "$as_rank" rank \
    "${CHEXDS_PYTHON:-python}" -m chexds "${command[@]}" "$@" &
ranks=$!

# A job that is no longer RUNNING was cancelled, or SLURM is requeueing it already.
requeue() {
    if [[ $(squeue --noheader --jobs="$job" --format=%T) == RUNNING ]]; then
        scontrol requeue "$job"
    fi
}

# A rank that is compiling cannot stop, and a job that reaches its time limit is not requeued. So it is, shortly before.
deadline=
on_signal() {
    interrupted=1
    kill -USR1 "$ranks"
    if [[ -z $deadline ]]; then
        { sleep "${CHEXDS_SAVE_SECONDS:-120}" && requeue; } &
        deadline=$!
    fi
}

# A signal ends `wait` early. srun passes USR1 on to the ranks, whereas TERM would have it kill them.
trap on_signal TERM USR1
interrupted=1
while ((interrupted)); do
    interrupted=0
    wait "$ranks"
    code=$?
done

# 75 is a saved stop; 138 and 143 are the two signals, when they come before Python listens for them.
if [[ -n $deadline ]]; then
    kill "$deadline"
fi
if [[ $code =~ ^(75|138|143)$ ]]; then
    requeue
fi
exit "$code"
