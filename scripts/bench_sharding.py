"""`strategy=fsdp` beside a hand-written `fully_shard` loop, and a sharded optimizer beside DDP."""

import argparse
from dataclasses import replace
from functools import partial

from bench.peers import Job
from bench.runs import describe_machine, print_table, ratio, run_shoal, take_turns, with_range

MODELS = {
    "`bench_lm`": "experiment=bench_lm",
    "the same, 4 samples a batch": "experiment=bench_lm data.batch_size=4",
}
OWN = {
    "ddp": "strategy=ddp",
    "optimizer": "strategy=ddp strategy.shard=optimizer",
    "fsdp": "strategy=fsdp",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for all, such as model.dim=1024")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=10)
    arguments = parser.parse_args()
    rows, summaries = [], []

    def own(overrides: list[str]) -> float:
        summaries.append(run_shoal(overrides))
        return summaries[-1]["samples_per_s"]

    for name, model in MODELS.items():
        job = [*model.split(), f"trainer.max_steps={arguments.steps}", *arguments.overrides]
        field = {key: partial(own, [*job, *split.split()]) for key, split in OWN.items()}
        # With Shoal's settings of malloc, so that only the sharding differs.
        peer = replace(Job.of([*job, "strategy=ddp"]), tune_allocator=True)
        rates = take_turns(field | {"fully_shard": partial(peer.speed, "fsdp")}, arguments.rounds)
        pairs = (("optimizer", "ddp"), ("fsdp", "ddp"), ("fsdp", "fully_shard"))
        ratios = (ratio(rates[ours], rates[theirs]) for ours, theirs in pairs)
        rows.append([name, with_range(rates["ddp"], ",.1f"), *ratios])
    print(f"{describe_machine(summaries[0])}. {arguments.rounds} rounds.\n")
    header = [
        "`strategy.shard=optimizer` over `ddp`",
        "`fsdp` over `ddp`",
        "`fsdp` over hand-written",
    ]
    print_table(["", "`ddp`, samples/s", *header], rows)


if __name__ == "__main__":
    main()
