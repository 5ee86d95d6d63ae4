#!/usr/bin/env bash
# A job that saves before its time limit and puts itself back in the queue:
#
#   sbatch launch/slurm.sbatch /shared/runs/gpt launch/train.py --steps 100000
#
#SBATCH --job-name=dist-ckpt
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

run=${1:?usage: sbatch slurm.sbatch RUN SCRIPT [ARGS...]}
shift
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")

# How long torchrun waits for the last save. Keep it below the 180 s of --signal.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-150}

# SIGTERM means scancel or preemption. Stay for the save, and leave it to SLURM whether the job runs again.
terminated=false
trap 'terminated=true' TERM

code=0
# Since SLURM 22.05, srun may not inherit --cpus-per-task.
srun --kill-on-bad-exit=0 --wait=0 ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} \
  dist-ckpt resume "$run" --allow-empty \
  --nnodes "$SLURM_JOB_NUM_NODES" \
  --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" \
  --rdzv-endpoint "${hosts%%$'\n'*}:$((20000 + SLURM_JOB_ID % 10000))" \
  --rdzv-id "$SLURM_JOB_ID" \
  -- "$@" || code=$?

# 75: the last step is committed. The other: SIGUSR1 came and nothing was saved, so the checkpoint before it counts.
if ! $terminated && { [ "$code" -eq 75 ] || [ "$code" -eq $((128 + $(kill -l USR1))) ]; }; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
