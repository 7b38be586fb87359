"""What each way of synchronising BatchNorm costs, in a forward and backward pass under DDP.

A cell is the time over that of local BatchNorm in the same round: the median over the rounds, and
in brackets their range.
"""

import argparse
import os
import statistics
import sys
import tempfile

import torch
from bench.runs import describe_cpu, print_table, ratio
from bench.syncbn import MODELS, Setting

from shoal.trainer.launcher.processes import launch
from shoal.trainer.system.hardware import usable_cores


def report(model: str, arguments: argparse.Namespace, gpus: int) -> None:
    rows, verdicts = [], []
    for ranks in (n for n in arguments.ranks if not gpus or n <= gpus):
        threads = max(1, usable_cores() // ranks)
        crowded = not gpus and ranks > usable_cores()
        rounds = (
            max(3, arguments.rounds * usable_cores() // ranks // 2) if crowded else arguments.rounds
        )
        setting = Setting(
            model, ranks, threads, arguments.image_size, arguments.batch_size, rounds, gpus > 0
        )
        with tempfile.TemporaryDirectory() as folder:
            jobs = [(setting, rank, f"{folder}/store") for rank in range(ranks)]
            seconds, calls = launch("bench.syncbn:time_schemes", jobs, print, setting.cuda)[0]
        cells = [
            f"{1000 * statistics.median(times):,.0f} ms"
            if name == "local"
            else ratio(times, seconds["local"])
            for name, times in seconds.items()
        ]
        rows.append([f"{ranks}, more than cores" if crowded else ranks, *cells])
        over_batched = ratio(seconds["batched"], seconds["Shoal"])
        verdicts.append(f"{over_batched} on {ranks} ranks")
    if not rows:
        sys.exit(f"There are only {gpus} GPUs. Try --cpu.")
    print(f"{model}, {arguments.image_size} px, {arguments.batch_size} images per rank\n")
    print_table(["ranks", *seconds], [*rows, ["collectives", *(calls[name] for name in seconds)]])
    print(f"Shoal's speed over the batched scheme's: {', '.join(verdicts)}.\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 4, 8])
    parser.add_argument("--image-size", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=20, help="per rank")
    parser.add_argument("--rounds", type=int, default=20, help="fewer where ranks outnumber cores")
    parser.add_argument("--cpu", action="store_true", help="even if there are GPUs")
    arguments = parser.parse_args()
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    gpus = 0 if arguments.cpu else torch.cuda.device_count()
    devices = torch.cuda.get_device_name() if gpus else describe_cpu()
    print(f"{devices}; torch {torch.__version__}\n")
    for model in arguments.models:
        report(model, arguments, gpus)


if __name__ == "__main__":
    main()
