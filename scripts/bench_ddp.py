"""`strategy=ddp` beside a hand-written loop on torch's DDP, and beside stock Lightning."""

import argparse
import statistics
from functools import partial

from bench.peers import Job
from bench.runs import describe_machine, print_table, ratio, run_shoal, take_turns

MODELS = {  # with the steps in a run
    "`bench_lm`": ("experiment=bench_lm", 5),
    "EfficientNet-B0, 40 images of 64 px": (
        "model=efficientnet data=synthetic_images data.image_size=64 data.batch_size=40",
        12,
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for all, such as data.batch_size=256")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    rows, summaries = [], []

    def own(overrides: list[str]) -> float:
        summaries.append(run_shoal(overrides))
        return summaries[-1]["samples_per_s"]

    for name, (model, steps) in MODELS.items():
        overrides = [*model.split(), "strategy=ddp", "trainer.limit_val_batches=0"]
        overrides += [f"trainer.max_steps={steps}", *arguments.overrides]
        job = Job.of(overrides)
        field = {"ddp": partial(job.speed, "ddp"), "Shoal": partial(own, overrides)}
        rates = take_turns(field | {"lightning": partial(job.speed, "lightning")}, arguments.rounds)
        ours = rates.pop("Shoal")
        others = (f"{statistics.median(it):,.1f} ({ratio(ours, it):.2f})" for it in rates.values())
        rows.append([name, f"{statistics.median(ours):,.1f}", *others])
    print(f"{describe_machine(summaries[0])}. {arguments.rounds} rounds.\n")
    print_table(["samples/s (Shoal's speed over it)", "Shoal", "hand-written", "Lightning"], rows)


if __name__ == "__main__":
    main()
