"""Compares the timeline's idle share with the simulated schedule's, on layers of equal cost.

On a shared machine, equal work does not take equal time. So each pass through a layer is drawn out
to a fixed length. `--seconds 0` leaves it at the length that it has.
"""

import argparse
import itertools
import statistics
from functools import partial

from bench.runs import describe_machine, print_table, run_shoal, take_turns

SCHEDULES = {"gpipe": 2, "1f1b": 2, "interleaved": 4, "zero_bubble": 2, "zbv": 4}  # stages
JOB = [
    *("model._target_=bench.equal.layers", "data._target_=bench.equal.samples", "task=regression"),
    *("strategy=pipe", "trainer.devices=2", "trainer.limit_val_batches=0", "optimizer.lr=1e-5"),
    *("timeline=true", "trainer.max_steps=5"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="such as +model.width=65536, for a GPU")
    parser.add_argument("--seconds", type=float, default=0.03)
    parser.add_argument("--chunks", nargs="*", type=int, default=[2, 4, 8])
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    jobs = {
        f"{schedule} {chunks}": [
            *(*JOB, f"schedule={schedule}", f"chunks={chunks}", f"data.batch_size={2 * chunks}"),
            *(f"strategy.balance={[8 // stages] * stages}", f"+model.seconds={arguments.seconds}"),
            *arguments.overrides,
        ]
        for (schedule, stages), chunks in itertools.product(SCHEDULES.items(), arguments.chunks)
    }
    runs = take_turns({key: partial(run_shoal, job) for key, job in jobs.items()}, arguments.rounds)
    shares = {
        key: (
            statistics.median(statistics.fmean(run["idle_share"]) for run in own),
            statistics.median(run["idle_share_in_theory"] for run in own),
        )
        for key, own in runs.items()
    }
    print(f"{describe_machine(next(iter(runs.values()))[0])}. Measured (and simulated).\n")
    rows = [
        [f"`{name}`", *("{:.1%} ({:.1%})".format(*shares[f"{name} {n}"]) for n in arguments.chunks)]
        for name in SCHEDULES
    ]
    print_table(["schedule", *(f"{n} chunks" for n in arguments.chunks)], rows)
    gap = max(abs(measured - simulated) for measured, simulated in shares.values())
    print(f"The widest gap is {100 * gap:.1f} points.")


if __name__ == "__main__":
    main()
