#!/usr/bin/env bash
# Checks the GPUs and the network before you train on them. Submit it from the top of the clone:
#   sbatch tutorials/slurm/doctor.sbatch

#SBATCH --job-name=tf-mixed-doctor
#SBATCH --nodes=2
# One task for each GPU: change these two together.
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --mem-per-cpu=4G
#SBATCH --time=00:30:00
#SBATCH --output=%x-%j.log

set -euo pipefail
# Load your site's modules here, the same ones as for `tf-mixed install-horovod`.
python=${PYTHON:-.venv/bin/python}

# Slurm 22.05 does not pass --cpus-per-task on to srun.
exec srun --mpi=pmix --cpus-per-task="$SLURM_CPUS_PER_TASK" \
  "$python" -m tf_mixed doctor --json "doctor-$SLURM_JOB_ID.json"
