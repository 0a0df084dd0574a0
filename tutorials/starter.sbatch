#!/usr/bin/env bash
# Runs starter.py with one rank for each GPU. Submit it from the top of the clone:
#   sbatch tutorials/starter.sbatch pets --output runs/pets
#   sbatch --nodes=4 tutorials/starter.sbatch pets --output runs/big
# If the time runs out, submit the same command again. It resumes after the last whole epoch.

#SBATCH --job-name=starter
#SBATCH --nodes=1
# One task for each GPU: change these two together.
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --mem-per-cpu=4G
#SBATCH --time=04:00:00
#SBATCH --output=%x-%j.log

set -euo pipefail
# Load your site's modules here, the same ones as for `tf-mixed install-horovod`.
# Slurm 22.05 does not pass --cpus-per-task on to srun.
exec srun --mpi=pmix --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" \
  "${PYTHON:-.venv/bin/python}" tutorials/starter.py "$@"
