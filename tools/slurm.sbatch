#!/usr/bin/env bash
# Run wdsproc on SLURM. Activate its environment first; the arguments are wdsproc's own:
#
#   sbatch tools/slurm.sbatch tokenize /data/audio -o /data/tokens
#
# As a job array, whose tasks start whenever a GPU is free (the ids must have no gaps):
#
#   sbatch --array=1-64 --nodes=1 --gpus-per-node=1 --cpus-per-task=8 tools/slurm.sbatch tokenize ...
#
# Submit it again, at any size, to finish whatever is left. See docs/scale.md.

#SBATCH --job-name=wdsproc
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
# One torchrun for each node, which starts a rank for each GPU. Ranks decode audio on the node's cores.
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=64
# Pre-emption or the time limit costs only the shards that were in progress.
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

set -euo pipefail

if [ -n "${SLURM_ARRAY_TASK_ID:-}" ]; then
    # Tasks share nothing but the output. Each does a fixed share of the shards.
    exec wdsproc "$@" \
        --rank $((SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN)) --world-size "$SLURM_ARRAY_TASK_COUNT"
fi

# This script runs on the job's first node, which hosts the rendezvous. Jobs on one node get their own ports.
endpoint="${SLURMD_NODENAME}:$((20000 + SLURM_JOB_ID % 10000))"
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 # as in torchrun.sh

# Recent versions of srun do not inherit --cpus-per-task.
exec srun --cpus-per-task "${SLURM_CPUS_PER_TASK:-1}" torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${RANKS:-auto}" --max-restarts 3 \
    --rdzv-backend c10d --rdzv-endpoint "$endpoint" --rdzv-id "$SLURM_JOB_ID" \
    -m wdsproc -- "$@"
