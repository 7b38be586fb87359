"""What a `forward` or a `training_step` of the user's own costs, beside a Sequential twin."""

import argparse
from functools import partial

from bench.contest import TORCHS_LOSS
from bench.runs import describe_machine, mib, print_table, ratio, run_shoal, take_turns
from bench_memory import activations

JOB = "experiment=bench_lm strategy=pipe trainer.devices=2 chunks=8 strategy.balance=[11,7]"
# Each with its twin, which has the same loss. Only the Sequential names a head that could be fused.
MODELS = {
    "Sequential": (["task.fuse_head=false"], None),
    "own `forward`": (["model._target_=bench.twin.OwnForward"], "Sequential"),
    "Sequential, torch's loss": ([TORCHS_LOSS], None),
    "own `training_step`": (["model._target_=bench.twin.OwnStep"], "Sequential, torch's loss"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for every run, such as model.dim=512")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    jobs = {name: [*JOB.split(), *own, *arguments.overrides] for name, (own, _) in MODELS.items()}
    timed = {
        name: partial(run_shoal, [*job, "schedule=zero_bubble", "trainer.max_steps=6"])
        for name, job in jobs.items()
    }
    runs = take_turns(timed, arguments.rounds)
    seconds = {name: [run["step_s"] for run in own] for name, own in runs.items()}
    rows = []
    for name, (_, twin) in MODELS.items():
        counted = [*jobs[name], "schedule=gpipe", "trainer.max_steps=2"]
        peaks = [mib(activations([*counted, f"checkpoint={m}"])) for m in ("never", "always")]
        rows.append([name, ratio(seconds[name], seconds[twin]) if twin else "", *peaks])
    print(f"{describe_machine(runs['Sequential'][0])}. {arguments.rounds} rounds.\n")
    header = ["", "step time over its twin's", "activations, MiB by rank", "with `always`"]
    print_table(header, rows)


if __name__ == "__main__":
    main()
