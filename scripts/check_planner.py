"""Checks `shoal plan` on two ranks against real runs.

First every choice that it lists is run once. One timing on a shared machine says little, so some
then take turns for several rounds: the sweep's fastest, the planner's first choices, and others
drawn at random. The model is planned anew in each round, and medians are compared. Last,
`strategy=auto` trains under memory limits that its first choice would not meet.
"""

import argparse
import itertools
import math
import random
import statistics
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from bench.runs import describe_machine, mib, plan, print_table, run_counting

from shoal.trainer.protocol.planning import HEADROOM

MODELS = {
    "transformer": "data=synthetic_tokens data.vocab_size=4000 data.seq_len=192 model.dim=256",
    "efficientnet": "model=efficientnet data.image_size=96",
    "unet": "model=unet data.image_size=96",
    "distilgpt2": "model=hf_causal_lm model.name=distilbert/distilgpt2 data.seq_len=32",
}
COMMON = "data.batch_size=4 trainer.devices=2 trainer.limit_val_batches=0"
LIMIT = 0.8  # of the memory that the first choice needs without a limit, if any choice meets that
DRAWN, FASTEST = 8, 2

HydraJob = dict[str, Any]  # a prediction, or a run's summary
Pair = tuple[HydraJob, HydraJob]


def kind(entry: HydraJob) -> str:
    """All but the cuts, which may move from one plan to the next."""
    words = (entry[key] for key in ("strategy", "shard", "schedule", "chunks", "checkpoint"))
    words = (word for word in words if word not in ("none", "all"))
    return " ".join(map(str, filter(None, words))) + " /2" * (len(entry["balance"] or ()) > 2)


def peak(entry: HydraJob) -> int:
    return max(entry["peak_tensor_bytes"])


def median_ratio(first: list[float], second: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(first, second, strict=True))


def run(job: list[str], entry: HydraJob, steps: int) -> Pair:
    summary = run_counting([*job, *entry["overrides"], f"trainer.max_steps={steps}"])
    print(
        f"{kind(entry):36} {entry['step_s']:.3f} s, measured {summary['step_s']:.3f};",
        f"{mib([peak(entry)])} MiB, measured {mib([peak(summary)])}",
        file=sys.stderr,
        flush=True,
    )
    return entry, summary


@dataclass
class Findings:
    swept: list[Pair] = field(default_factory=list)
    repeated: list[list[Pair]] = field(default_factory=list)
    choices: list[list[str]] = field(default_factory=list)
    automatic: list[list[str]] = field(default_factory=list)

    def errors(self) -> list[str]:
        def median_s(pairs: list[Pair], side: int) -> float:
            return statistics.median(pair[side]["step_s"] for pair in pairs)

        def spread(ratios: list[float]) -> str:
            errors = [abs(value - 1) for value in ratios]
            worst = statistics.quantiles(errors, n=10, method="inclusive")[8]
            return f"{statistics.median(errors):.1%} ({worst:.0%}) of {len(errors)}"

        turns = (turn for pairs in self.repeated for turn in itertools.pairwise(pairs))
        return [
            spread([median_s(pairs, 0) / median_s(pairs, 1) for pairs in self.repeated]),
            spread([peak(guess) / peak(real) for guess, real in self.swept]),
            spread([one[1]["step_s"] / other[1]["step_s"] for one, other in turns]),
        ]


def check(model: str, job: list[str], arguments: argparse.Namespace) -> Findings:
    entries = plan(job)["predictions"]
    least = 1.01 * HEADROOM * min(map(peak, entries))
    limit = int(max(LIMIT * peak(entries[0]), least))
    firsts = {math.inf: entries[0], limit: plan([*job, f"memory_limit={limit}"])["predictions"][0]}
    entries = sorted(entries, key=kind)
    random.Random(0).shuffle(entries)
    turn: dict[Any, Any] = defaultdict(itertools.count)  # so that a sample has every strategy
    entries.sort(key=lambda entry: next(turn[entry["strategy"], entry["shard"]]))
    found = Findings([run(job, entry, 5) for entry in entries[: arguments.sample]])
    by_speed = sorted(found.swept, key=lambda pair: pair[1]["step_s"])
    rivals = {
        most: [kind(entry) for entry, real in by_speed if peak(real) <= most][:FASTEST]
        for most in firsts
    }
    kinds = dict.fromkeys([*itertools.chain(*rivals.values()), *map(kind, entries[:DRAWN])])
    turns: dict[str, list[Pair]] = defaultdict(list)
    for number in range(arguments.rounds):
        latest = {kind(entry): entry for entry in plan(job)["predictions"]}
        own = {kind(entry): entry for entry in firsts.values()}
        contenders = list((own | {name: own.get(name, latest[name]) for name in kinds}).items())
        for name, entry in contenders[:: -1 if number % 2 else 1]:
            turns[name].append((latest[name], run(job, entry, arguments.steps)[1]))
    found.repeated = list(turns.values())
    times = {name: [real["step_s"] for _, real in pairs] for name, pairs in turns.items()}
    for most, first in firsts.items():
        fitting = [name for name, pairs in turns.items() if max(peak(p[1]) for p in pairs) <= most]
        over = partial(median_ratio, times[kind(first)])
        best = max([kind(first), *fitting], key=lambda name: over(times[name]))
        row = [model, "none" if most == math.inf else mib([most]), kind(first)]
        row += [mib([peak(turns[kind(first)][0][1])]), "the same" if best == kind(first) else best]
        found.choices.append([*row, f"{over(times[best]):.2f}"])
    for most in (limit, (limit + least) / 2, least):
        auto = [
            "strategy=auto",
            f"memory_limit={int(most)}",
            "plan.seconds=1",
            "trainer.max_steps=2",
        ]
        real = run_counting([*job, *auto])
        found.automatic.append(
            [model, f"{most / 2**20:.1f}", kind(real), f"{peak(real) / 2**20:.1f}"]
        )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for every model, such as data.batch_size=32")
    parser.add_argument("--models", nargs="*", default=list(MODELS), choices=list(MODELS))
    parser.add_argument("--sample", type=int, help="sweep only so many choices of each model")
    parser.add_argument("--steps", type=int, default=8, help="in a round; the first two warm up")
    parser.add_argument("--rounds", type=int, default=6)
    arguments = parser.parse_args()
    jobs = {
        name: f"{MODELS[name]} {COMMON}".split() + arguments.overrides for name in arguments.models
    }
    found = {name: check(name, job, arguments) for name, job in jobs.items()}
    found["all"] = whole = Findings(
        [pair for each in found.values() for pair in each.swept],
        [pairs for each in found.values() for pairs in each.repeated],
    )
    print(f"{describe_machine(whole.swept[0][1])}. {arguments.rounds} rounds.\n")
    header = ["median (ninth decile)", "error in step time", "error in peak memory"]
    rows = ([name, *each.errors()] for name, each in found.items())
    print_table([*header, "one run against the next"], rows)
    header = ["model", "limit, MiB", "first choice", "its MiB", "fastest found", "time over that"]
    print_table(header, (row for each in found.values() for row in each.choices))
    header = ["model", "limit, MiB", "`strategy=auto` chose", "its peak, MiB"]
    print_table(header, (row for each in found.values() for row in each.automatic))


if __name__ == "__main__":
    main()
