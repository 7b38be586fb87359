"""Where the pipeline's lead comes from: from torch's 1F1B to Shoal, one change at a time."""

import argparse
import itertools
import statistics

from bench.contest import TORCHS_LOSS, Contest
from bench.runs import print_table
from bench.step_turns import UNTIMED_STEPS, speed_ratio, step_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for every row, such as model.dim=512")
    parser.add_argument("--rounds", type=int, default=12)
    arguments = parser.parse_args()
    steps = arguments.rounds + UNTIMED_STEPS
    contest = Contest(steps, ["data.samples=100000", *arguments.overrides])
    ladder = {
        "torch 1F1B": contest.rival("bare", "1F1B"),
        "with Shoal's CPU settings": contest.rival("bare", "1F1B", tuned=True),
        "Shoal, on equal terms": contest.shoal(*contest.like_1f1b, TORCHS_LOSS),
        "with its fused head": contest.shoal(*contest.like_1f1b),
        "with its cuts": contest.shoal("schedule=1f1b"),
        "with its schedule": contest.shoal(),
        "with `compile=true`": contest.shoal("compile=true"),
    }
    seconds = step_seconds(ladder, contest.ranks, arguments.rounds)
    rows = [
        [
            name,
            f"{contest.tokens / statistics.median(seconds[name]):,.0f}",
            speed_ratio(seconds[name], seconds[above]) if above else "",
            speed_ratio(seconds[name], seconds["torch 1F1B"]) if above else "",
        ]
        for above, name in itertools.pairwise(["", *seconds])
    ]
    print(f"{contest.machine}. {arguments.rounds} rounds.\n")
    print_table(["", "tokens/s", "over the row above", "over the first"], rows)


if __name__ == "__main__":
    main()
