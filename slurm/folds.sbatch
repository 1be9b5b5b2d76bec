#!/bin/bash
# Cross-validate, with one GPU a fold. Submit it from the folder that holds slurm/:
#   sbatch slurm/folds.sbatch --config configs/fast.yaml --data.root DIR
# For three folds: sbatch --array=0-2 slurm/folds.sbatch ... --data.folds 3
#SBATCH --job-name=brats-folds
#SBATCH --array=0-4
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --mem-per-cpu=4G
#SBATCH --time=08:00:00
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

exec bash slurm/train.sbatch "$@" --data.fold "$SLURM_ARRAY_TASK_ID"
