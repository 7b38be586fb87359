#!/usr/bin/env bash
# From the checkout:  sbatch scripts/slurm_example.sh strategy=ddp_herring data.path=/data/books
# Options to sbatch replace those below, as in:  sbatch --nodes=4 --partition=gpu scripts/...
#SBATCH --job-name=shoal
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --output=shoal-%j.out
# Five minutes before the limit the run saves and requeues itself, to go on in the same folder.
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

scripts/run true # installs once, before the tasks could race to
export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK" # some versions of srun do not inherit it

srun scripts/run python train.py strategy=ddp "run_dir=runs/job_$SLURM_JOB_ID" "$@"
