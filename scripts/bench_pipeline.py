"""Shoal's pipeline beside bare torch.distributed.pipelining, torchgpipe and its own DDP.

Heats pick torch's best schedules and torchgpipe's best count of chunks. Those then take turns with
Shoal, step by step. So do Shoal and torch's 1F1B on equal terms: the same schedule, balance, loss
and settings of malloc and of the scheduler.
"""

import argparse
import statistics
from typing import Any

from bench.contest import TORCHS_LOSS, Contest
from bench.peers import STAGES_PER_RANK
from bench.runs import mib, print_table, with_interval
from bench.step_turns import UNTIMED_STEPS, speed_ratio, step_seconds

from shoal.strategies.errors import plural
from shoal.strategies.parallel.layout import as_override

_FINALISTS = 2
_EQUAL = "Shoal, on equal terms"


def _rivals(contest: Contest, schedules: list[str]) -> dict[str, tuple[Any, ...]]:
    counts = sorted({max(1, contest.job.spec.config.chunks // fewer) for fewer in (2, 8)})
    bare = {f"torch {name}": ("bare", name) for name in schedules}
    return bare | {f"torchgpipe, {plural(n, 'chunk')}": ("torchgpipe", n) for n in counts}


def _ranks(contest: Contest, names: Any) -> dict[str, int]:
    return {name: 1 if "torchgpipe" in name else contest.ranks for name in names}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for all contenders, such as model.dim=512")
    parser.add_argument("--rounds", type=int, default=16)
    parser.add_argument("--heats", type=int, default=3, help="rounds that pick the rivals")
    parser.add_argument("--schedules", nargs="*", default=list(STAGES_PER_RANK), help="torch's")
    parser.add_argument(
        "--tune-allocator", action="store_true", help="give all the others Shoal's CPU settings"
    )
    arguments = parser.parse_args()
    steps = max(arguments.rounds, arguments.heats) + UNTIMED_STEPS
    overrides = ["data.samples=100000", *arguments.overrides]
    contest = Contest(steps, overrides, arguments.tune_allocator)
    rivals = _rivals(contest, arguments.schedules)

    short = contest.of_length(arguments.heats + UNTIMED_STEPS)
    field = {name: short.rival(*settings) for name, settings in rivals.items()}
    turns = step_seconds(field, _ranks(contest, field), arguments.heats)
    heats = {name: contest.tokens / statistics.median(own) for name, own in turns.items()}
    ranked = sorted(heats, key=heats.__getitem__, reverse=True)
    finalists = [name for name in ranked if "torchgpipe" not in name][:_FINALISTS]
    finalists.append(next(name for name in ranked if "torchgpipe" in name))

    field = {"Shoal": contest.shoal()} | {name: contest.rival(*rivals[name]) for name in finalists}
    field["Shoal's DDP"] = contest.shoal("strategy=ddp", "chunks=1")
    field[_EQUAL] = contest.shoal(*contest.like_1f1b, TORCHS_LOSS)
    field["torch 1F1B, on equal terms"] = contest.rival("bare", "1F1B", tuned=True)
    results: dict[str, Any] = {}
    seconds = step_seconds(field, _ranks(contest, field), arguments.rounds, results)

    def row(name: str) -> list[str]:
        ours, result = _EQUAL if name.endswith("terms") else "Shoal", results[name]
        is_own = isinstance(result, dict)
        peaks = result["peak_memory_bytes"] if is_own else result
        rates = with_interval([contest.tokens / each for each in seconds[name]], ",.0f")
        ratio = "" if name == ours else speed_ratio(seconds[ours], seconds[name])
        return [name, rates, ratio, mib(peaks)]

    print(f"{contest.machine}. {arguments.rounds} rounds.\n")
    header = ["trainer", "tokens/s", "Shoal's speed over it", "peak MiB by rank"]
    print_table(header, map(row, seconds))
    chosen = results["Shoal"]
    others = ", ".join(f"{name} {rate:,.0f}" for name, rate in heats.items())
    print(f"Shoal chose `{chosen['schedule']}` {as_override(chosen['balance'])}.")
    print(f"The heats, as medians of {plural(arguments.heats, 'step')}: {others}.")


if __name__ == "__main__":
    main()
