"""`strategy=fsdp` beside a hand-written `fully_shard` loop, and a sharded optimizer beside DDP."""

import argparse
from dataclasses import replace
from functools import partial

import torch
from bench.peers import Job
from bench.runs import describe_machine, print_table, with_interval
from bench.step_turns import UNTIMED_STEPS, speed_ratio, step_seconds, train_in_turns

MODELS = {
    "`bench_lm`": "experiment=bench_lm",
    "the same, 4 samples a batch": "experiment=bench_lm data.batch_size=4",
}
OWN = {
    "ddp": "strategy=ddp",
    "optimizer": "strategy=ddp strategy.shard=optimizer",
    "fsdp": "strategy=fsdp",
}


def by_hand(job: Job, address: str) -> None:
    """With Shoal's settings of malloc, so that only the sharding differs."""
    replace(job, tune_allocator=True, turns=address).run("fsdp")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for all, such as model.dim=1024")
    parser.add_argument("--rounds", type=int, default=40, help="of one step each")
    arguments = parser.parse_args()
    rows, steps = [], arguments.rounds + UNTIMED_STEPS
    for name, model in MODELS.items():
        job = [*model.split(), f"trainer.max_steps={steps}", "data.samples=100000"]
        job += arguments.overrides
        peer = Job.of([*job, "strategy=ddp"])
        jobs = {key: partial(train_in_turns, [*job, *split.split()]) for key, split in OWN.items()}
        spec, jobs["fully_shard"] = peer.spec, partial(by_hand, peer)
        seconds = step_seconds(jobs, spec.placement.ranks, arguments.rounds)
        pairs = (("optimizer", "ddp"), ("fsdp", "ddp"), ("fsdp", "fully_shard"))
        ratios = (speed_ratio(seconds[ours], seconds[theirs]) for ours, theirs in pairs)
        rates = [spec.config.data.batch_size / each for each in seconds["ddp"]]
        rows.append([name, with_interval(rates, ",.1f"), *ratios])
    gpus = [torch.cuda.get_device_name()] if spec.placement.accelerator == "cuda" else []
    machine = describe_machine({"hardware": {"gpus": gpus}, "versions": spec.versions})
    print(f"{machine}. {arguments.rounds} rounds.\n")
    header = [
        "`strategy.shard=optimizer` over `ddp`",
        "`fsdp` over `ddp`",
        "`fsdp` over hand-written",
    ]
    print_table(["", "`ddp`, samples/s", *header], rows)


if __name__ == "__main__":
    main()
