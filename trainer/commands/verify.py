"""Usage: shoal verify [key=value ...]

Trains a few steps and validates, as configured and on one plain process, in float64 and without
dropout. It compares the losses, metrics, gradients, weights and buffers. The exit status is 0 if
they agree. If they differ it is 1, and the first difference is named, with its cause. It is 2 if
nothing could be compared, because the input is bad or the job fails.

  shoal verify strategy=pipe chunks=8
  shoal verify model=efficientnet strategy=ddp

  verify.steps       optimizer steps; 3 by default
  verify.tolerance   of each tensor's relative difference; 1e-6, or in float32 1e-3
  verify.against     process; split, for other chunks and cuts; or auto, by the model's size
  verify.float64     false runs in float32, which takes half the memory

The other keys are those of shoal train. Under torchrun or srun it uses the real machines.
"""

import sys
import traceback
from collections.abc import Sequence

from shoal.strategies.errors import ShoalError
from shoal.trainer.commands import train
from shoal.trainer.commands.hydra_job import print_error

DIFFERS, NOT_COMPARED = 1, 2  # the exit codes


def main(args: Sequence[str]) -> None:
    sys.argv[:] = ["shoal verify", *args]
    try:
        outcome = train.outcome_of("verify")
    except Exception as error:  # for which Python's own exit code would claim a difference
        print_error(str(error) if isinstance(error, ShoalError) else traceback.format_exc())
        sys.exit(NOT_COMPARED)
    if outcome.is_interrupted or outcome.errors:
        sys.exit(train.INTERRUPTED if outcome.is_interrupted else NOT_COMPARED)
    if not all(summary["agrees"] for summary in outcome.summaries):
        print_error("The split changes this job's result.")
        sys.exit(DIFFERS)
