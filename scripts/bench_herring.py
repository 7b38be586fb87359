"""Trains a model that is bound by its link, under `ddp` and `ddp_herring` in turn, on test hosts.

It needs root. Further arguments are Shoal's overrides.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.runs import SCRIPTS, describe_machine, print_table, ratio
from testbed import Testbed, TestbedError

JOB = (
    "data=synthetic_tokens data.vocab_size=256 data.seq_len=16 data.batch_size=8 model.dim=512 "
    "model.layers=2 trainer.limit_val_batches=0 trainer.max_steps=8 trainer.accelerator=cpu"
)
STRATEGIES = ("ddp", "ddp_herring")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--machines", type=int, default=2)
    parser.add_argument("--ranks-per-machine", type=int, default=2)
    parser.add_argument("--rate", default="200mbit", help="of each link, or none")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, overrides = parser.parse_known_args()
    rate = None if arguments.rate == "none" else arguments.rate
    with tempfile.TemporaryDirectory() as folder, Testbed(arguments.machines, rate) as bed:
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
        speed = "" if name == "ddp" else ratio(steps["ddp"], times)
        rows.append([name, f"{1000 * statistics.median(times):,.0f}", speed])
    print(f"{describe_machine(runs[0])}. {arguments.rounds} rounds.")
    print(
        f"{bed.hosts} x {arguments.ranks_per_machine} ranks on links of {rate or 'no limit'}; "
        f"{runs[0]['parameters']:,} parameters\n"
    )
    print_table(["strategy", "ms a step", "speed over ddp"], rows)


if __name__ == "__main__":
    try:
        main()
    except TestbedError as error:
        sys.exit(str(error))
