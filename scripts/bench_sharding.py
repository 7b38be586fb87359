"""`strategy=fsdp` beside a plain `fully_shard` loop, and each kind of sharding beside DDP."""

import argparse
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from bench.llama import Sizes
from bench.peers import Job
from bench.probe import figures_of
from bench.runs import describe_cpu, mib, print_table, with_interval
from bench.step_turns import UNTIMED_STEPS, speed_ratio, step_seconds, train_in_turns

OTHERS = {"ddp": "strategy=ddp", "optimizer": "strategy=ddp strategy.shard=optimizer"}


def with_shoal(overrides: list[str], address: str) -> dict[str, int]:
    train_in_turns(overrides, address, "bench.probe.Probe")
    return figures_of(address)


def by_hand(job: Job, sizes: Sizes, compiles: bool, address: str) -> dict[str, int]:
    """With Shoal's settings of malloc, so that only the training differs."""
    replace(job, tune_allocator=True).run("sharded_llama", sizes, compiles, address)
    return figures_of(address)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [16, 256, 8000, 512, 4]  # the vocabulary is as many times the width as in Llama 3 8B
    parser.add_argument("--sizes", type=int, nargs=5, default=usual, metavar=Sizes._fields[:5])
    parser.add_argument("--tied", action="store_true", help="the head has the embedding's weight")
    parser.add_argument("--eager", action="store_true", help="leave out the compiled row")
    parser.add_argument("--rounds", type=int, default=20, help="of one step each")
    arguments = parser.parse_args()
    sizes, rounds, rows = Sizes(*arguments.sizes, arguments.tied), arguments.rounds, []
    with tempfile.TemporaryDirectory() as folder:
        job = [*sizes.overrides(Path(folder)), f"trainer.max_steps={rounds + UNTIMED_STEPS}"]
        peer = Job.of([*job, "strategy=ddp", "trainer.precision=32-true"])
        for compiles in (False, True)[: 2 - arguments.eager]:
            jobs = {
                "fsdp": partial(with_shoal, [*job, "strategy=fsdp", f"compile={compiles}"]),
                "loop": partial(by_hand, peer, sizes, compiles),
            }
            for name, split in () if compiles else OTHERS.items():
                jobs[name] = partial(train_in_turns, [*job, *split.split()])
            seconds = step_seconds(jobs, peer.spec.placement.ranks, rounds, found := {})
            times = [
                ours / theirs for ours, theirs in zip(seconds["fsdp"], seconds["loop"], strict=True)
            ]
            row = ["compiled" if compiles else "eager", with_interval(seconds["loop"])]
            row.append(with_interval(times))
            for key in ("sent", "peak"):
                ours, theirs = found["fsdp"][key], found["loop"][key]
                row += [mib([theirs]), f"{ours / theirs:.3f}"]
            rows.append(row)
            if not compiles:
                over_ddp = [speed_ratio(seconds[n], seconds["ddp"]) for n in ("optimizer", "fsdp")]
    on_gpu = peer.spec.placement.accelerator == "cuda"
    machine = torch.cuda.get_device_name() if on_gpu else describe_cpu()
    print(f"{machine}; torch {torch.__version__}. {rounds} rounds.\n")
    header = ["the loop's s a step", "its MiB sent", "its peak MiB"]
    print_table(["", *(cell for each in header for cell in (each, "Shoal over that"))], rows)
    print("Speed over `ddp`'s, eager: `strategy.shard=optimizer` {}, `fsdp` {}.".format(*over_ddp))


if __name__ == "__main__":
    main()
