"""Where the pipeline's lead comes from: from torch's 1F1B to Shoal, one change at a time."""

import argparse
import itertools
import statistics
from dataclasses import replace
from functools import partial

from bench.peers import Job, equal_balance
from bench.runs import describe_machine, print_table, ratio, run_shoal, take_turns

from shoal.strategies.pipeline.layout import as_override

JOB = "experiment=bench_lm strategy=pipe chunks=8 trainer.devices=2 trainer.max_steps=5"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for every row, such as model.dim=512")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    overrides = [*JOB.split(), *arguments.overrides]
    job, summaries = Job.of(overrides), []

    def own(*more: str) -> float:
        summaries.append(run_shoal([*overrides, *more]))
        return summaries[-1]["samples_per_s"]

    equal = equal_balance(2 * job.plan.config.model["layers"] + 2, job.plan.placement.ranks)
    alike = ("schedule=1f1b", f"strategy.balance={as_override(equal)}")
    ladder = {
        "torch 1F1B": partial(job.speed, "bare", "1F1B"),
        "with Shoal's `malloc` settings": partial(
            replace(job, tune_allocator=True).speed, "bare", "1F1B"
        ),
        "Shoal, on equal terms": partial(own, *alike, "task=classification"),
        "with its cross-entropy": partial(own, *alike),
        "with its cuts": partial(own, "schedule=1f1b"),
        "with its schedule": own,
    }
    rates, tokens = take_turns(ladder, arguments.rounds), job.plan.config.data.node["seq_len"]
    rows = [
        [
            name,
            f"{tokens * statistics.median(rates[name]):,.0f}",
            f"{ratio(rates[name], rates[above]):.2f}" if above else "",
            f"{ratio(rates[name], rates['torch 1F1B']):.2f}",
        ]
        for above, name in itertools.pairwise(["", *rates])
    ]
    print(f"{describe_machine(summaries[0])}. {arguments.rounds} rounds.\n")
    print_table(["", "tokens/s", "over the row above", "over the first"], rows)


if __name__ == "__main__":
    main()
