#!/bin/bash
# Train on one GPU, or on as many as the sbatch options ask for, with one task a GPU:
#   sbatch slurm/train.sbatch --config configs/unet3d.yaml --data.root DIR
#   sbatch --ntasks-per-node=4 --gpus-per-node=4 slurm/train.sbatch ...
#   sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 slurm/train.sbatch ...
# Ten minutes before its time limit, the job finishes its epoch and requeues itself.
#SBATCH --job-name=brats-fit
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --mem-per-cpu=4G
#SBATCH --time=08:00:00
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# The traps keep an early signal from killing Python as it starts, and pre-emption from ending this script first.
trap '' USR1
trap : TERM
srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    bash -c 'trap "" USR1; exec brats fit "$@"' brats "$@"
