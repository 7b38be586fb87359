"""How a job that is started again, by SLURM, torchrun or a script, finds its own folder."""

import os
import subprocess
import zlib
from collections.abc import Sequence

from shoal.strategies.errors import ShoalError


def is_requeued() -> bool:
    return "SLURM_JOB_ID" in os.environ and os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def _mark(words: Sequence[str]) -> str:
    return f"{zlib.crc32(os.fsencode(' '.join(sorted(words)))):08x}"


def stable_run_name(words: Sequence[str]) -> str | None:
    """For the default run folder, where the time would not lead back to it."""
    if (job := os.environ.get("SLURM_JOB_ID", "")).isdecimal():
        return f"job_{job}_{_mark(words)}"  # its script may train several times
    kept = [word for word in words if not word.startswith("trainer.max_")]  # a run can be extended
    return f"auto_{_mark(kept)}" if "resume=auto" in words else None


def requeue() -> None:
    """Asks SLURM, if this is one of its jobs, to queue it again."""
    if (job := os.environ.get("SLURM_JOB_ID")) is None:
        return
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
