"""Where the pipeline's lead comes from: from torch's 1F1B to Shoal, one change at a time."""

import argparse
import itertools
import statistics
from functools import partial

from bench.contest import TORCHS_LOSS, Contest
from bench.runs import describe_machine, print_table, ratio, take_turns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for every row, such as model.dim=512")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    contest = Contest(5, arguments.overrides)
    ladder = {
        "torch 1F1B": partial(contest.rival, "bare", "1F1B"),
        "with Shoal's `malloc` settings": partial(contest.rival, "bare", "1F1B", tuned=True),
        "Shoal, on equal terms": partial(contest.shoal, *contest.like_1f1b, TORCHS_LOSS),
        "with its cross-entropy": partial(contest.shoal, *contest.like_1f1b),
        "with its cuts": partial(contest.shoal, "schedule=1f1b"),
        "with its schedule": contest.shoal,
    }
    rates = take_turns(ladder, arguments.rounds)
    rows = [
        [
            name,
            f"{statistics.median(rates[name]):,.0f}",
            ratio(rates[name], rates[above]) if above else "",
            ratio(rates[name], rates["torch 1F1B"]) if above else "",
        ]
        for above, name in itertools.pairwise(["", *rates])
    ]
    print(f"{describe_machine(contest.summaries[0])}. {arguments.rounds} rounds.\n")
    print_table(["", "tokens/s", "over the row above", "over the first"], rows)


if __name__ == "__main__":
    main()
