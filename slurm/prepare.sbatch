#!/bin/bash
# Fill the cache on a CPU node, so that no GPU waits for it:
#   sbatch slurm/prepare.sbatch DIR --cache_dir CACHE
#SBATCH --job-name=brats-prepare
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=16G
#SBATCH --time=01:00:00

exec brats prepare "$@"
