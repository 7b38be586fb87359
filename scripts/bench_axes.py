"""Tensor and context parallelism on a Llama: their speed, their traffic, and a rank's memory."""

import argparse
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from bench.llama import Sizes
from bench.peers import Job
from bench.probe import figures_of
from bench.runs import describe_cpu, mib, print_table, run_shoal, with_interval
from bench.step_turns import UNTIMED_STEPS, speed_ratio, step_seconds, train_in_turns

FLOAT32 = "trainer.precision=32-true"
RANKS = 4  # for the memory


def split(axis: str, ranks: int) -> list[str]:
    return ["strategy=ddp", f"strategy.{axis}_parallel={ranks}", f"trainer.devices={ranks}"]


def with_shoal(overrides: list[str], address: str) -> dict[str, int]:
    train_in_turns(overrides, address, "bench.probe.Probe")
    return figures_of(address)


def by_hand(job: Job, sizes: Sizes, address: str) -> dict[str, int]:
    """With Shoal's settings of malloc, so that only the training differs."""
    replace(job, tune_allocator=True).run("parallelized_llama", sizes, address)
    return figures_of(address)


def speed(sizes: Sizes, rounds: int, folder: Path) -> None:
    job = [*sizes.overrides(folder), FLOAT32, f"trainer.max_steps={rounds + UNTIMED_STEPS}"]
    peer = Job.of([*job, "strategy=ddp", "trainer.devices=2", "data.batch_size=2"])
    jobs = {
        "one rank": partial(train_in_turns, job, threads=1),
        "`strategy.tensor_parallel=2`": partial(with_shoal, [*job, *split("tensor", 2)]),
        "`strategy.context_parallel=2`": partial(with_shoal, [*job, *split("context", 2)]),
        "torch's `parallelize_module`": partial(by_hand, peer, sizes),
    }
    found: dict[str, Any] = {}
    seconds = step_seconds(jobs, dict.fromkeys(jobs, 2) | {"one rank": 1}, rounds, found)
    rows = []
    for name, own in seconds.items():
        sent = mib([found[name]["sent"]]) if "sent" in found[name] else ""
        rows.append([name, with_interval(own), speed_ratio(own, seconds["one rank"]), sent])
    print_table(["", "s a step", "speed over one rank", "MiB sent"], rows)
    _, ours, _, theirs = seconds.values()
    print(f"Tensor parallelism's time over torch's: {speed_ratio(theirs, ours)}.\n")


def largest(pattern: str, overrides: list[str]) -> int:
    """Of the numbers that a callback writes to the run's folder, one for each rank."""

    def read(folder: Path) -> dict[str, Any]:
        return {"most": max(int(file.read_text()) for file in folder.glob(pattern))}

    return int(run_shoal(overrides, read)["most"])


def activations(sizes: Sizes, more: list[str], folder: Path) -> int:
    callback = "+callbacks.peak._target_=bench.live_tensors.PeakActivations"
    with tempfile.TemporaryDirectory() as own:
        job = [*sizes.overrides(folder), FLOAT32, "trainer.max_steps=2", *more]
        run_shoal([*job, callback, f"+callbacks.peak.folder={own}"])
        return max(int(file.read_text()) for file in Path(own).iterdir())


def memory(sizes: Sizes, times: float, folder: Path) -> None:
    job = [*sizes._replace(length=32).overrides(folder), FLOAT32, "trainer.max_steps=1"]
    job.append("+callbacks.held._target_=bench.live_tensors.HeldState")
    held = [largest("held_*", [*job, *more]) for more in ([], split("tensor", RANKS))]
    short = sizes._replace(batch=1)
    long = short._replace(length=round(short.length * times))
    peaks = activations(short, [], folder), activations(long, split("context", RANKS), folder)
    titles = {
        "tensor": "weights and AdamW's state",
        "context": f"activations: {short.length:,} tokens on one, {long.length:,} split",
    }
    rows = [
        [title, f"`strategy.{axis}_parallel={RANKS}`", mib([one]), mib([each]), f"{each / one:.2f}"]
        for (axis, title), (one, each) in zip(titles.items(), (held, peaks), strict=True)
    ]
    print_table(["MiB of", "under", "one process", "the largest rank", "ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [4, 1024, 8000, 1024, 1]
    parser.add_argument("--sizes", type=int, nargs=5, default=usual, metavar=Sizes._fields[:5])
    parser.add_argument("--rounds", type=int, default=12, help="of one step each")
    parser.add_argument("--longer", type=float, default=3.5, help="the split sample, in times")
    parser.add_argument("--only", choices=("speed", "memory"))
    arguments = parser.parse_args()
    sizes, on_gpu = Sizes(*arguments.sizes), torch.cuda.is_available()
    machine = torch.cuda.get_device_name() if on_gpu else describe_cpu()
    print(f"{machine}; torch {torch.__version__}. {arguments.rounds} rounds.\n")
    with tempfile.TemporaryDirectory() as folder:
        if arguments.only != "memory":
            speed(sizes, arguments.rounds, Path(folder))
        if arguments.only != "speed":
            memory(sizes, arguments.longer, Path(folder))


if __name__ == "__main__":
    main()
