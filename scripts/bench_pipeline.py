"""Shoal's pipeline beside bare torch.distributed.pipelining and torchgpipe, on one job.

Heats pick torch's best schedules and torchgpipe's best count of chunks. Those then take turns with
Shoal, each run in fresh processes. So do Shoal and torch's 1F1B on equal terms: the same schedule,
balance, loss and malloc settings.
"""

import argparse
import statistics
from dataclasses import replace
from functools import partial

from bench.contest import TORCHS_LOSS, Contest
from bench.peers import STAGES_PER_RANK
from bench.runs import (
    describe_machine,
    mib,
    print_table,
    ratio,
    run_counting,
    take_turns,
    with_range,
)

from shoal.strategies.errors import plural
from shoal.strategies.pipeline.layout import as_override

_FINALISTS = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for all contenders, such as model.dim=512")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--heats", type=int, default=3, help="rounds that pick the rivals")
    parser.add_argument("--steps", type=int, default=5, help="in a run; the first two warm up")
    parser.add_argument("--schedules", nargs="*", default=list(STAGES_PER_RANK), help="torch's")
    parser.add_argument(
        "--tune-allocator", action="store_true", help="give all the others Shoal's malloc settings"
    )
    arguments = parser.parse_args()
    contest = Contest(arguments.steps, arguments.overrides, arguments.tune_allocator)
    job, summaries, config = contest.job, contest.summaries, contest.job.spec.config
    bare = {f"torch {name}": partial(contest.rival, "bare", name) for name in arguments.schedules}
    counts = sorted({max(1, config.chunks // fewer) for fewer in (1, 2, 4, 8)})
    gpipe = {
        f"torchgpipe, {plural(n, 'chunk')}": partial(contest.rival, "torchgpipe", n) for n in counts
    }
    turns = take_turns(bare | gpipe, arguments.heats)
    heats = {name: statistics.median(speeds) for name, speeds in turns.items()}
    field = {name: bare[name] for name in sorted(bare, key=heats.__getitem__)[-_FINALISTS:]}
    best = max(gpipe, key=heats.__getitem__)
    (first, run), *rest = field.items()
    field = {first: run, "Shoal": contest.shoal, **dict(rest), best: gpipe[best]}
    field["Shoal, on equal terms"] = partial(contest.shoal, *contest.like_1f1b, TORCHS_LOSS)
    field["torch 1F1B, on equal terms"] = partial(contest.rival, "bare", "1F1B", tuned=True)
    rates = take_turns(field, arguments.rounds)

    def row(name: str) -> list[str]:
        speeds = rates[name]
        versus = rates["Shoal, on equal terms" if name.endswith("terms") else "Shoal"]
        return [
            name,
            with_range(speeds, ",.0f"),
            "" if name.startswith("Shoal") else ratio(versus, rates[name]),
        ]

    chosen = [summary for summary in summaries if summary["predicted"]] or summaries
    picks = {(s["schedule"], as_override(s["balance"])): s for s in chosen}
    print(f"{describe_machine(summaries[0])}. {arguments.rounds} rounds.\n")
    order = sorted(rates, key=lambda name: (name.endswith("terms"), not name.startswith("Shoal")))
    print_table(["trainer", "tokens/s", "Shoal's speed over it"], map(row, order))
    others = ", ".join(f"{name} {rate:,.0f}" for name, rate in heats.items())
    print(f"The heats, as medians of {plural(arguments.heats, 'run')}: {others}.\n")

    rows = []
    for (schedule, balance), summary in sorted(picks.items()):
        fixed = [f"schedule={schedule}", f"strategy.balance={balance}", "trainer.max_steps=3"]
        peaks = run_counting([*contest.overrides, *fixed])["peak_tensor_bytes"]
        name = f"Shoal, when it chose `{schedule}` {balance}"
        rows.append([name, mib(peaks), mib(summary["peak_memory_bytes"])])
    short = replace(job, spec=replace(job.spec, total_steps=3))
    results = (replace(short, counts=counts).run("bare", "1F1B") for counts in (True, False))
    rows.append(["torch 1F1B", *(mib(result.peak_bytes for result in it) for it in results)])
    print_table(["peak MiB by rank", "live tensors", "as `summary.json` counts it"], rows)


if __name__ == "__main__":
    main()
