"""Runs every choice that `shoal plan` lists on two ranks, and compares it with the prediction.

A shared machine drifts, so the choices run in a shuffled order, and the model is planned again
after every few. The sweep's fastest then take turns with the planner's first choice, since one
timing of each would favour whichever was lucky.
"""

import argparse
import itertools
import random
import statistics
import sys
from functools import partial
from typing import Any

from bench.runs import describe_machine, mib, plan, print_table, ratio, run_counting, take_turns

MODELS = {
    "transformer": ["data=synthetic_tokens", "data.vocab_size=4000", "model.dim=256"],
    "efficientnet": ["model=efficientnet", "data.image_size=64"],
    "unet": ["model=unet", "data.image_size=64"],
}
COMMON = ["data.batch_size=8", "trainer.devices=2", "trainer.limit_val_batches=0", "plan.seconds=6"]
LIMIT = 0.8  # of the memory that the first choice needs without a limit

REPEATS: list[float] = []  # how far two runs of one choice were apart

Entry = dict[str, Any]


def kind(entry: Entry) -> tuple[Any, ...]:
    keys = ("strategy", "chunks", "checkpoint", "schedule")
    return (*(entry[key] for key in keys), len(entry["balance"] or ()))


def name(entry: Entry) -> str:
    return " ".join(word.partition("=")[2] for word in entry["overrides"] if "stages" not in word)


def sweep(job: list[str], first: Entry, arguments: argparse.Namespace) -> list[tuple[Entry, Entry]]:
    """Each prediction, with the summary of its run."""
    kinds = sorted(map(kind, first["predictions"]), key=str)
    random.Random(0).shuffle(kinds)
    pairs, latest = [], first
    for number, wanted in enumerate(kinds[: arguments.sample]):
        if number and number % arguments.every == 0:
            latest = plan(job)
        entry = next(entry for entry in latest["predictions"] if kind(entry) == wanted)
        pairs.append((entry, run := run_counting([*job, *entry["overrides"]])))
        print(
            f"{name(entry):50} {entry['step_s']:.3f} s, measured {run['step_s']:.3f};",
            f"{mib(entry['peak_tensor_bytes'])} MiB, measured {mib(run['peak_tensor_bytes'])}",
            file=sys.stderr,
            flush=True,
        )
    return pairs


def errors(pairs: list[tuple[Entry, Entry]]) -> list[str]:
    """The median and the ninth decile, of the step's time and of the largest rank's memory."""
    cells = [str(len(pairs))]
    for figure in (lambda it: it["step_s"], lambda it: max(it["peak_tensor_bytes"])):
        shares = [abs(figure(guess) / figure(run) - 1) for guess, run in pairs]
        cells.append(
            f"{statistics.median(shares):.1%} ({statistics.quantiles(shares, n=10)[8]:.0%})"
        )
    return cells


def final(
    job: list[str], chosen: Entry, pairs: list[tuple[Entry, Entry]], limit: float, rounds: int
) -> list[str]:
    fitting = [pair for pair in pairs if max(pair[1]["peak_tensor_bytes"]) <= limit]
    fastest = [entry for entry, _ in sorted(fitting, key=lambda pair: pair[1]["step_s"])[:3]]
    field = {name(e): partial(run_counting, [*job, *e["overrides"]]) for e in [chosen, *fastest]}
    runs = take_turns(field, rounds)
    times = {key: [run["step_s"] for run in own] for key, own in runs.items()}
    ratios = {key: ratio(times[name(chosen)], own) for key, own in times.items()}
    REPEATS.extend(abs(a / b - 1) for own in times.values() for a, b in itertools.pairwise(own))
    best = max(ratios, key=ratios.__getitem__)
    peak = max(runs[name(chosen)][0]["peak_tensor_bytes"])
    return [
        name(chosen),
        mib([peak]),
        "the same" if best == name(chosen) else best,
        f"{ratios[best]:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for every model, such as data.batch_size=32")
    parser.add_argument("--models", nargs="*", default=list(MODELS), choices=list(MODELS))
    parser.add_argument("--sample", type=int, help="run only so many choices of each model")
    parser.add_argument("--every", type=int, default=10, help="choices between two plans")
    parser.add_argument("--steps", type=int, default=9, help="in a run; the first two warm up")
    parser.add_argument("--rounds", type=int, default=3, help="of the finals; 0 skips them")
    arguments = parser.parse_args()
    accuracy, choices, every = [], [], []
    for model in arguments.models:
        job = [
            *MODELS[model],
            *COMMON,
            f"trainer.max_steps={arguments.steps}",
            *arguments.overrides,
        ]
        first = plan(job)
        every += (pairs := sweep(job, first, arguments))
        accuracy.append([model, *errors(pairs)])
        if arguments.rounds:
            free = first["predictions"][0]
            limit = int(LIMIT * max(free["peak_tensor_bytes"]))
            held = plan([*job, f"memory_limit={limit}"])["predictions"][0]
            for chosen, most, text in ((free, float("inf"), "none"), (held, limit, mib([limit]))):
                choices.append([model, text, *final(job, chosen, pairs, most, arguments.rounds)])
    print(f"{describe_machine(every[0][1])}. Errors are the median (and the ninth decile).\n")
    header = ["model", "choices run", "error in step time", "error in peak memory"]
    print_table(header, [*accuracy, ["all", *errors(every)]])
    header = ["model", "limit, MiB", "first choice", "its MiB", "fastest found", "time over that"]
    print_table(header, choices)
    if REPEATS:
        print(f"Two runs of one choice differ by a median of {statistics.median(REPEATS):.1%}.")


if __name__ == "__main__":
    main()
