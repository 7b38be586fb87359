"""Shoal's pipeline beside bare torch.distributed.pipelining and torchgpipe, on one job.

Each round runs every contender once, in fresh processes, and every other round in reverse.
A ratio is the median over the rounds of Shoal's tokens/s over the contender's in that round.
"""

import argparse
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial

import hydra
from bench.peers import STAGES_PER_RANK, Job
from bench.runs import describe_machine, print_table, run_shoal
from omegaconf import OmegaConf

from shoal.trainer import schema
from shoal.trainer.launch import launch


def plan_job(overrides: list[str], tune_allocator: bool) -> Job:
    with hydra.initialize_config_module("shoal.conf", version_base="1.3"):
        config = hydra.compose("config", [*overrides, "run_dir=unused"])
    parsed = schema.parse(OmegaConf.to_container(config, resolve=True))
    [plan] = launch("shoal.trainer.preflight:preflight", [(parsed, set(), None, None)], print)
    return Job(plan, tune_allocator)


def run_bare(job: Job, name: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        jobs = [(job, name, rank, f"{folder}/store") for rank in range(job.plan.placement.ranks)]
        return launch("bench.peers:bare", jobs, print, job.spawns)[0]


def run_torchgpipe(job: Job) -> float:
    return launch("bench.peers:torchgpipe", [(job,)], print, job.spawns)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for all contenders, such as model.dim=512")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=7, help="in a run; the first two warm up")
    parser.add_argument("--schedules", nargs="*", default=list(STAGES_PER_RANK), help="torch's")
    parser.add_argument(
        "--tune-allocator", action="store_true", help="give the others Shoal's malloc settings"
    )
    arguments = parser.parse_args()
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

    overrides = ["experiment=bench_lm", "strategy=pipe", "chunks=8", "trainer.devices=2"]
    overrides += [f"trainer.max_steps={arguments.steps}", *arguments.overrides]
    job = plan_job(overrides, arguments.tune_allocator)
    summaries = []

    def run_own() -> float:
        summaries.append(run_shoal(overrides))
        return summaries[-1]["tokens_per_s"]

    others: list[tuple[str, Callable[[], float]]] = [
        *((f"torch {name}", partial(run_bare, job, name)) for name in arguments.schedules),
        ("torchgpipe", partial(run_torchgpipe, job)),
    ]
    middle = len(others) // 2
    order = [*others[:middle], ("Shoal", run_own), *others[middle:]]
    rates: dict[str, list[float]] = {name: [] for name in ["Shoal", *dict(others)]}
    for number in range(arguments.rounds):
        for name, run in order[:: -1 if number % 2 else 1]:
            rates[name].append(run())
            print(f"round {number + 1}: {name} {rates[name][-1]:,.0f} tokens/s", file=sys.stderr)

    ratios = {
        name: statistics.median(own / it for own, it in zip(rates["Shoal"], values, strict=True))
        for name, values in rates.items()
    }
    last = summaries[-1]
    print(f"\n{' '.join(overrides)}\n{describe_machine(last)}")
    print(f"Shoal chose schedule={last['schedule']} and the balance {last['balance']}.\n")
    rows = [
        (
            name,
            f"{statistics.median(v):,.0f}",
            f"{min(v):,.0f} to {max(v):,.0f}",
            f"{ratios[name]:.2f}",
        )
        for name, v in rates.items()
    ]
    print_table(["trainer", "tokens/s", "range", "Shoal's ratio"], rows)
    best = min(dict(others), key=ratios.__getitem__)
    print(f"Shoal is {ratios[best]:.2f} times as fast as the best of the others, {best}.")


if __name__ == "__main__":
    main()
