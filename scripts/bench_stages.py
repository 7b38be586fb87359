"""A pipeline's speed by stages and chunks, over that of two stages and one chunk.

Each stage has one device or core. Rows with more stages than this machine has of those are the
planner's predictions, and say so.
"""

import argparse
import os
from functools import partial

import torch
from bench.runs import describe_machine, plan, print_table, ratio, run_shoal, take_turns

from shoal.trainer.system.hardware import usable_cores

MODELS = {
    "bench_lm": ["experiment=bench_lm", "trainer.max_steps=4"],
    "unet": ["model=unet", "data.image_size=64", "trainer.max_steps=6"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="such as model.dim=1024")
    parser.add_argument("--model", choices=list(MODELS), default="bench_lm")
    parser.add_argument("--stages", nargs="*", type=int, default=[2, 4, 8])
    parser.add_argument("--chunks", nargs="*", type=int, default=[1, 4, 32])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    common = [*MODELS[arguments.model], "trainer.limit_val_batches=0", *arguments.overrides]
    present = torch.cuda.device_count() or usable_cores()

    def job(stages: int, *more: str) -> list[str]:
        return [*common, "strategy=pipe", f"trainer.devices={stages}", *more]

    field = {
        f"{stages} {chunks}": partial(
            run_shoal, job(stages, f"chunks={chunks}", "plan.seconds=1.5")
        )
        for stages in arguments.stages
        for chunks in arguments.chunks
        if stages <= present
    }
    runs = take_turns({"single": partial(run_shoal, common), **field}, arguments.rounds)
    speeds = {name: [run["samples_per_s"] for run in own] for name, own in runs.items()}
    base = speeds[next(iter(field), "single")]
    rows = [["one process", ratio(speeds["single"], base), *[""] * len(arguments.chunks[1:])]]
    for stages in arguments.stages:
        if stages <= present:
            ratios = [ratio(speeds[f"{stages} {chunks}"], base) for chunks in arguments.chunks]
        else:
            entries = plan(job(stages, "checkpoint=never", "plan.seconds=4"))["predictions"]
            times = {
                (entry["stages"], entry["chunks"]): entry["step_s"]
                for entry in sorted(entries, key=lambda entry: -entry["step_s"])
            }
            # With one chunk, one stage works at a time, however many there are.
            ratios = [
                f"{times[stages, 1] / times[stages, chunks]:.2f}" for chunks in arguments.chunks
            ]
        label = f"{stages} stages" + ", predicted" * (stages > present)
        rows.append([label, *ratios])
    print(f"{describe_machine(runs['single'][0])}. {arguments.rounds} rounds.\n")
    print_table(["", *(f"`chunks={n}`" for n in arguments.chunks)], rows)


if __name__ == "__main__":
    main()
