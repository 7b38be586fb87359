"""Trains a model that is bound by its link, under `ddp` and `ddp_herring` in turn, on test hosts.

A speed is the median of the rounds' ratios, with its 95% interval. Dedicated servers wait while
`ddp` runs. It needs root. Further arguments are Shoal's overrides.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.runs import SCRIPTS, describe_machine, print_table, with_interval
from testbed import Testbed, TestbedError

JOB = (
    "data=synthetic_tokens data.vocab_size=256 data.seq_len=16 data.batch_size=8 model.dim=512 "
    "model.layers=2 trainer.limit_val_batches=0 trainer.max_steps=5 trainer.accelerator=cpu "
    "keep_checkpoints=0"
)
STRATEGIES = ("ddp", "ddp_herring")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--machines", type=int, default=2)
    parser.add_argument("--ranks-per-machine", type=int, default=2)
    parser.add_argument("--servers", type=int, default=0, help="further, dedicated machines")
    parser.add_argument("--rate", default="200mbit", help="of each link, or none")
    parser.add_argument("--rounds", type=int, default=6)
    arguments, overrides = parser.parse_known_args()
    rate = None if arguments.rate == "none" else arguments.rate
    if servers := arguments.servers:
        overrides += ["strategy.servers=dedicated", f"strategy.server_nodes={servers}"]
    with (
        tempfile.TemporaryDirectory() as folder,
        Testbed(arguments.machines + servers, rate) as bed,
    ):
        command = [
            *(
                sys.executable,
                SCRIPTS.parent / "train.py",
                "-m",
                *JOB.split(),
                *overrides,
            ),
            f"trainer.num_nodes={bed.hosts}",
            f"trainer.devices={arguments.ranks_per_machine}",
            f"seed=range({arguments.rounds})",
            f"strategy={','.join(STRATEGIES)}",
            f"run_dir={folder}",
        ]
        options = {"stdout": subprocess.DEVNULL, "env": {"OMP_NUM_THREADS": "1"}}
        processes = [bed.start(index, command, **options) for index in range(bed.hosts)]
        if any(process.wait() for process in processes):
            sys.exit(1)
        jobs = range(arguments.rounds * len(STRATEGIES))
        runs = [json.loads(Path(folder, str(job), "summary.json").read_text()) for job in jobs]

    steps = {name: [r["step_s"] for r in runs if r["strategy"] == name] for name in STRATEGIES}
    rows = []
    for name, times in steps.items():
        ratios = [base / own for base, own in zip(steps["ddp"], times, strict=True)]
        speed = "" if name == "ddp" else with_interval(ratios)
        rows.append([name, f"{1000 * statistics.median(times):,.0f}", speed])
    print(f"{describe_machine(runs[0])}. {arguments.rounds} rounds.")
    shape = f"{arguments.machines} x {arguments.ranks_per_machine} ranks"
    shape += f" and {servers} servers" if servers else ""
    print(f"{shape} on links of {rate or 'no limit'}; {runs[0]['parameters']:,} parameters\n")
    print_table(["strategy", "ms a step", "speed over ddp"], rows)


if __name__ == "__main__":
    try:
        main()
    except TestbedError as error:
        sys.exit(str(error))
