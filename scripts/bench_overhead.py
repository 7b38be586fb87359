"""The host's own cost: Shoal beside bare torch.distributed.pipelining, on layers that cost nothing.

A GPU shrinks the layers' time, and leaves this as it is. All have 1F1B, the same cut, torch's
loss and Shoal's settings of malloc and of the scheduler, and take turns step by step.
"""

import argparse
from functools import partial

from bench.contest import Contest
from bench.runs import print_table, with_interval
from bench.step_turns import UNTIMED_STEPS, speed_ratio, step_seconds

_TINY = "model.dim=16 model.ffn=16 data.seq_len=4 data.batch_size=8 data.vocab_size=32"
_BARE = "torch 1F1B"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for all contenders")
    parser.add_argument("--rounds", type=int, default=100)
    arguments = parser.parse_args()
    steps = arguments.rounds + UNTIMED_STEPS
    contest = Contest(steps, [*_TINY.split(), f"data.samples={8 * steps}", *arguments.overrides])
    shoal = partial(contest.shoal, *contest.like_1f1b)
    jobs = {
        _BARE: contest.rival("bare", "1F1B", tuned=True),
        "Shoal": shoal(),
        "with its own `forward`": shoal("model._target_=bench.twin.OwnForward"),
        "with its own `training_step`": shoal("model._target_=bench.twin.OwnStep"),
    }
    seconds = step_seconds(jobs, contest.ranks, arguments.rounds)
    print(f"{contest.machine}. {arguments.rounds} rounds.\n")
    print_table(
        ["", "ms a step", f"speed over {_BARE}"],
        (
            [name, with_interval([1e3 * s for s in own], ".1f"), speed_ratio(own, seconds[_BARE])]
            for name, own in seconds.items()
        ),
    )


if __name__ == "__main__":
    main()
