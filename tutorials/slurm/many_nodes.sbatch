#!/usr/bin/env bash
# Trains on the GPUs of several nodes, over MPI. Submit it from the top of the clone:
#   sbatch --nodes=4 tutorials/slurm/many_nodes.sbatch tutorials/classification.py --output runs/big

#SBATCH --job-name=tf-mixed
#SBATCH --nodes=2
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

# Every rank sees all the job's GPUs on its node, and takes the one of its local rank.
# Slurm 22.05 does not pass --cpus-per-task on to srun.
exec tutorials/slurm/requeue.sh \
  srun --mpi=pmix --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" "$python" "$@"
