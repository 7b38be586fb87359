"""The last stage's live activations with a large vocabulary, with the head fused and without."""

import argparse

from bench.runs import describe_cpu, mib, print_table
from bench_memory import activations

_JOB = (
    "experiment=bench_lm data.vocab_size=128000 strategy=pipe chunks=8 trainer.devices=2 "
    "schedule=1f1b strategy.balance=[17,1] trainer.max_steps=1"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for both runs, such as schedule=gpipe")
    job = [*_JOB.split(), *parser.parse_args().overrides]
    peaks = {
        f"`{own}`": activations([*job, own])[-1]
        for own in ("task.fuse_head=false", "task.fuse_head=true")
    }
    first = next(iter(peaks.values()))
    print(f"{describe_cpu()}.\n")
    rows = ([name, mib([peak]), f"{peak / first:.2f}"] for name, peak in peaks.items())
    print_table(["", "activations, MiB", "over the first"], rows)


if __name__ == "__main__":
    main()
