"""Usage: shoal verify [key=value ...]

Trains a few steps and validates, as configured and on one plain process, in float64 and without
dropout. It compares the losses, metrics, gradients, weights and buffers. The exit status is 0 if
they agree. If not it is 1, and the first difference is named, with its cause.

  shoal verify strategy=pipe chunks=8
  shoal verify model=efficientnet strategy=ddp

  verify.steps       optimizer steps; 3 by default
  verify.tolerance   of each tensor's relative difference; 1e-6, or in float32 1e-3
  verify.against     process; split, for other chunks and cuts; or auto, by the model's size
  verify.float64     false runs in float32, which takes half the memory

The other keys are those of shoal train. Under torchrun or srun it uses the real machines.
"""

import sys
from collections.abc import Sequence

from shoal.trainer.commands import train


def main(args: Sequence[str]) -> None:
    sys.argv[:] = ["shoal verify", *args]
    train.run("verify")
