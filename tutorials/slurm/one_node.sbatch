#!/usr/bin/env bash
# Trains on the GPUs of one node. It needs no MPI. Submit it from the top of the clone:
#   sbatch tutorials/slurm/one_node.sbatch tutorials/classification.py --output runs/first

#SBATCH --job-name=tf-mixed
#SBATCH --nodes=1
# One task for each GPU: change these two together.
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --mem-per-cpu=4G
#SBATCH --time=04:00:00
# Five minutes before the limit, the run saves and the job queues again, with the same log.
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=%x-%j.log

set -euo pipefail
# Load your site's modules here, the same ones as for `tf-mixed install-horovod`.
python=${PYTHON:-.venv/bin/python}

# Slurm 23.02.0 to 23.02.4 set SLURM_NTASKS only for a job that gives --ntasks.
ranks=${SLURM_NTASKS:-$SLURM_NTASKS_PER_NODE}

# Every rank sees all the job's GPUs, and takes the one of its local rank.
exec tutorials/slurm/requeue.sh \
  "$python" -m horovod.runner.launch --gloo -np "$ranks" "$python" "$@"
