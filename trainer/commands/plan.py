"""Usage: shoal plan [key=value ...]

Measures each layer and the link, simulates every way to split the work, and ranks them.

  shoal plan experiment=bench_lm                        for this machine's devices
  shoal plan model=unet memory_limit=2GiB               of tensors on each rank
  shoal plan strategy=pipe checkpoint=never             what the command line sets stays fixed
  shoal plan trainer.devices=8 trainer.num_nodes=8 plan.link=100Gbit/s    for machines you lack

  plan.link        between machines, or between the ranks of one: 10Gbit/s, 25GB/s
  plan.latency_s   of one message on that link
  plan.seconds     to spend on timing the layers; 10 by default
  plan.top         rows to print; 10 by default
  plan.file        where to write every prediction, as JSON

shoal train strategy=auto makes this plan, and runs its first choice.
The other keys are those of shoal train. Under torchrun or srun it measures the real machines.
"""

import sys
from collections.abc import Sequence

from shoal.trainer.commands import train


def main(args: Sequence[str]) -> None:
    if "-m" in args or "--multirun" in args:
        sys.exit("shoal plan tries every value by itself.\nLeave out -m, and the keys to try.")
    sys.argv[:] = ["shoal plan", *args]
    train.run("plan")
