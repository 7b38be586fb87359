"""`strategy=ddp` beside a hand-written loop on torch's DDP, and beside stock Lightning."""

import argparse
from functools import partial

from bench.peers import Job
from bench.runs import describe_machine, print_table, ratio, run_shoal, take_turns, with_range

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
        overrides.append("strategy.sync_bn=false")  # as the others have it
        overrides += [f"trainer.max_steps={steps}", *arguments.overrides]
        job = Job.of(overrides)
        field = {"ddp": partial(job.speed, "ddp"), "Shoal": partial(own, overrides)}
        rates = take_turns(field | {"lightning": partial(job.speed, "lightning")}, arguments.rounds)
        ours = rates.pop("Shoal")
        others = (ratio(ours, theirs) for theirs in rates.values())
        rows.append([name, with_range(ours, ",.1f"), *others])
    print(f"{describe_machine(summaries[0])}. {arguments.rounds} rounds.\n")
    print_table(["", "samples/s", "over hand-written", "over Lightning"], rows)


if __name__ == "__main__":
    main()
