"""Finds the deepest transformer that trains within a cap on each rank's live tensor bytes.

Every figure is from a real run, and one block more has been seen not to fit. A pipeline's balance
is the planner's for that cap, without the 5% that it would leave to spare.
"""

import argparse
import contextlib
import io
import sys
from typing import Any

from bench.runs import describe_machine, mib, print_table, run_counting

from shoal.trainer.config.units import bytes_in

JOB = (
    "data=synthetic_tokens data.vocab_size=1000 data.seq_len=32 data.batch_size=8 model.dim=256 "
    "chunks=4 checkpoint=always trainer.max_steps=2 trainer.limit_val_batches=0 plan.seconds=0.5"
)


def attempt(job: list[str], blocks: int, cap: int) -> dict[str, Any] | None:
    """None if it is refused for its memory, runs out of it, or goes over the cap."""
    try:
        with contextlib.redirect_stderr(errors := io.StringIO()):
            run = run_counting([*job, f"model.layers={blocks}"])
    except SystemExit:
        if not any(sign in errors.getvalue() for sign in ("Nothing fits", "Memory has run out")):
            sys.exit(errors.getvalue())
        return None
    print(f"{blocks} blocks: {mib(run['peak_tensor_bytes'])} MiB", file=sys.stderr, flush=True)
    return run if max(run["peak_tensor_bytes"]) <= cap else None


def largest(job: list[str], guess: int, cap: int) -> tuple[int, dict[str, Any]]:
    """Strides away from the guess, and then bisects."""
    runs: dict[int, dict[str, Any]] = {}
    low, high, stride, blocks = 0, None, 1, guess
    while high != low + 1:
        if run := attempt(job, blocks, cap):
            runs[low := blocks] = run
        else:
            high = blocks
        if high is None or not low:
            blocks, stride = low + stride if high is None else max(1, high - stride), 2 * stride
        else:
            blocks = (low + high) // 2
    if not low:
        sys.exit("Not even one block fits. Try a higher --cap.")
    return low, runs[low]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="such as model.dim=2048")
    parser.add_argument("--cap", default="256MiB")
    parser.add_argument("--stages", nargs="*", type=int, default=[2, 4])
    parser.add_argument("--replicas", nargs="*", type=int, default=[4])
    arguments = parser.parse_args()
    job, cap = [*JOB.split(), *arguments.overrides], bytes_in(arguments.cap)
    one_block = max(run_counting([*job, "model.layers=4"])["peak_tensor_bytes"]) / 4
    blocks, single = largest(job, max(1, int(cap / one_block)), cap)
    found = {"one process": (blocks, single)}
    for stages in arguments.stages:
        split = [
            "strategy=pipe",
            "schedule=1f1b",
            f"trainer.devices={stages}",
            f"memory_limit={round(1.05 * cap)}",
        ]
        found[f"{stages} stages"] = largest([*job, *split], stages * blocks, cap)
    for ranks in arguments.replicas:
        split = [*job, "strategy=ddp", "chunks=2", f"trainer.devices={ranks}"]
        guesses = {"none": 1, "optimizer": 2 / (1 + 1 / ranks), "all": 0.95 * ranks}
        for shard, guess in guesses.items():
            name, job_with = (
                f"{ranks} replicas, `strategy.shard={shard}`",
                [*split, f"strategy.shard={shard}"],
            )
            found[name] = largest(job_with, int(guess * blocks), cap)
    print(f"{describe_machine(single)}. The cap is {mib([cap])} MiB.\n")
    rows = (
        [
            *(name, blocks, f"{run['parameters']:,}"),
            *(f"{run['parameters'] / single['parameters']:.2f}", mib(run["peak_tensor_bytes"])),
        ]
        for name, (blocks, run) in found.items()
    )
    print_table(["", "blocks", "parameters", "over one process", "peak MiB by rank"], rows)


if __name__ == "__main__":
    main()
