"""`strategy=ddp` beside a hand-written loop on torch's DDP, and beside stock Lightning.

The three take turns step by step.
"""

import argparse
from functools import partial

from bench.peers import Job
from bench.runs import print_table, with_interval
from bench.step_turns import UNTIMED_STEPS, speed_ratio, step_seconds, train_in_turns

MODELS = {
    "`bench_lm`": "experiment=bench_lm",
    "EfficientNet-B0, 40 images of 64 px": (
        "model=efficientnet data=synthetic_images data.image_size=64 data.batch_size=40"
    ),
}
_PEERS = ("ddp", "lightning")
# As the peers have it: no synchronised BatchNorm, and one epoch.
_JOB = "strategy=ddp strategy.sync_bn=false trainer.limit_val_batches=0 data.samples=100000"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for all, such as data.batch_size=256")
    parser.add_argument("--rounds", type=int, default=30)
    arguments = parser.parse_args()
    steps, rows = f"trainer.max_steps={arguments.rounds + UNTIMED_STEPS}", []
    for name, model in MODELS.items():
        overrides = [*model.split(), *_JOB.split(), steps, *arguments.overrides]
        spec = (job := Job.of(overrides)).spec
        jobs = {peer: job.contender(peer) for peer in _PEERS}
        jobs["Shoal"] = partial(train_in_turns, overrides)
        seconds = step_seconds(jobs, spec.placement.ranks, arguments.rounds)
        rates = [spec.config.data.batch_size / step for step in seconds["Shoal"]]
        ratios = (speed_ratio(seconds["Shoal"], seconds[peer]) for peer in _PEERS)
        rows.append([name, with_interval(rates, ",.1f"), *ratios])
    print(f"{job.machine}. {arguments.rounds} rounds.\n")
    print_table(["", "samples/s", "over hand-written", "over Lightning"], rows)


if __name__ == "__main__":
    main()
