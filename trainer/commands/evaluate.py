"""Usage: shoal eval RUN [key=value ...]

Scores a run's model on its validation data, or on all of other data.

  shoal eval RUN strategy=pipe trainer.devices=4    under any strategy; by default on one device
  shoal eval RUN data.path=other.txt                a text, or a folder of images
  shoal eval RUN run_dir=FOLDER                     where to leave summary.json

RUN is a run's folder, for its newest checkpoint; or RUN/checkpoints/best; or any one checkpoint.
The keys are those of shoal train.
"""

import sys
from collections.abc import Sequence

from shoal.trainer.commands import train
from shoal.trainer.config.overrides import quote


def main(args: Sequence[str]) -> None:
    sys.argv[:] = ["shoal eval", *args[1:], f"resume={quote(args[0])}"]
    train.run("eval")
