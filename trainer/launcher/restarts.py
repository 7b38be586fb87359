"""Lets a job that SLURM, torchrun or a script restarts find its run folder, and requeues jobs."""

import os
import subprocess
import zlib
from collections.abc import Sequence

from shoal.strategies.errors import ShoalError


def is_requeued() -> bool:
    return "SLURM_JOB_ID" in os.environ and os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def _hash_args(args: Sequence[str]) -> str:
    return f"{zlib.crc32(os.fsencode(' '.join(sorted(args)))):08x}"


def stable_run_name(args: Sequence[str]) -> str | None:
    """Returns a default name for the run folder that is the same after a restart.

    None means that the job needs none, and its folder is named by the time.
    """
    if (job := os.environ.get("SLURM_JOB_ID", "")).isdecimal():
        return f"job_{job}_{_hash_args(args)}"  # one batch script may start several runs
    kept = [arg for arg in args if not arg.startswith("trainer.max_")]  # a run can be extended
    return f"auto_{_hash_args(kept)}" if "resume=auto" in args else None


def torchrun_notices() -> list[str]:
    """Returns a notice if torchrun would not survive SLURM's warning of the time limit."""
    handled = os.environ.get("TORCHELASTIC_SIGNALS_TO_HANDLE")
    if "SLURM_JOB_ID" not in os.environ or handled is None or "SIGUSR1" in handled:
        return []
    return [
        "SLURM's --signal=USR1 would end torchrun before the run has saved. Give torchrun "
        f"--signals-to-handle={handled},SIGUSR1, or let srun start the ranks without it."
    ]


def requeue() -> None:
    """Asks SLURM, if this is one of its jobs, to queue it again."""
    if (job := os.environ.get("SLURM_JOB_ID")) is None:
        return
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):  # its own number may mean the whole array
        job = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    print(f"Requeueing job {job}.", flush=True)
    try:
        done = subprocess.run(
            ["scontrol", "requeue", job], capture_output=True, text=True, timeout=60
        )
        reason = done.returncode and (done.stderr.strip() or f"status {done.returncode}")
    except (OSError, subprocess.TimeoutExpired) as error:
        reason = str(error)
    if reason:
        raise ShoalError(
            f"scontrol could not requeue job {job}: {reason}.\n"
            "Add #SBATCH --requeue to its script, or submit it again with resume=RUN."
        )
