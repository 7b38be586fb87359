"""What a save costs training: in place, and in the background.

A run saves after one step in its middle. The stall is how much longer that step takes than a usual
one. The loss also counts the later steps, which are slower while the writing shares their cores.
A run that saves in the background also gets the memory for that once, beside its first steps.
"""

import argparse
import itertools
import json
import statistics
from functools import partial
from pathlib import Path
from typing import Any

from bench.runs import describe_machine, print_table, ratio, run_shoal, take_turns, with_range

JOB = (
    "data=synthetic_tokens data.vocab_size=256 data.seq_len=16 data.batch_size=2 model.layers=8 "
    "model.dim=1024 trainer.limit_val_batches=0 keep_checkpoints=1 "
    "+callbacks.times._target_=bench.step_times.StepTimes"
)


def measure(overrides: list[str], steps: int) -> dict[str, Any]:
    """The run's summary, with the seconds of the `stall`, the whole `loss` and the `start`."""

    def read(folder: Path) -> dict[str, Any]:
        starts = json.loads((folder / "starts.json").read_text())
        times = [end - start for start, end in itertools.pairwise(starts)]
        usual = statistics.median(times[steps // 2 : steps - 1])
        extra = [seconds - usual for seconds in times]
        start, stall, loss = sum(extra[1 : steps // 2]), extra[steps - 1], sum(extra[steps - 1 :])
        return {"start": start, "stall": stall, "loss": loss, "usual": usual}

    limits = [f"save_every_n_steps={steps}", f"trainer.max_steps={2 * steps - 1}"]
    return run_shoal([*JOB.split(), *limits, *overrides], read)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="such as model.dim=2048")
    parser.add_argument("--strategies", nargs="+", default=["single", "ddp", "pipe"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--steps", type=int, default=16, help="before the save; nearly as many follow"
    )
    arguments = parser.parse_args()
    rows = []
    for strategy in arguments.strategies:
        job = [f"strategy={strategy}", *arguments.overrides]
        ways = {
            way: partial(measure, [*job, f"save_in_background={way}"], arguments.steps)
            for way in ("false", "true")
        }
        in_place, aside = take_turns(ways, arguments.rounds).values()
        before, stalls, losses = (
            [run[key] for run in runs]
            for runs, key in ((in_place, "stall"), (aside, "stall"), (aside, "loss"))
        )
        usual = statistics.median(run["usual"] for run in aside)
        rows.append(
            [
                f"`{strategy}`",
                f"{usual:.2f}",
                *map(with_range, (before, stalls)),
                ratio(stalls, before),
                with_range(losses),
                with_range([a["start"] - b["start"] for a, b in zip(aside, in_place, strict=True)]),
            ]
        )
    size = f"{aside[0]['parameters']:,} parameters"
    print(f"{describe_machine(aside[0])}. {size}, {arguments.rounds} rounds.\n")
    header = [
        "a step, s",
        "stall in place, s",
        "in the background, s",
        "ratio",
        "with the slower steps, s",
        "once at the start, s",
    ]
    print_table(["", *header], rows)


if __name__ == "__main__":
    main()
