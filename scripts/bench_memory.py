"""What recomputation saves in activations, and what more stages save in each rank's memory."""

import argparse
import tempfile
from pathlib import Path

from bench.runs import describe_machine, mib, print_table, run_shoal

from shoal.strategies.errors import plural
from shoal.strategies.parallel.layout import as_override

JOB = ["strategy=pipe", "chunks=8", "trainer.max_steps=2"]
MODELS = {
    "bench_lm": ["experiment=bench_lm"],
    # Short sequences, so that two cores can run it. The weights then dominate.
    "pipe_293m, length 16": ["experiment=pipe_293m", "data.seq_len=16"],
}


def activations(overrides: list[str]) -> list[int]:
    with tempfile.TemporaryDirectory() as folder:
        callback = "+callbacks.live._target_=bench.live_tensors.PeakActivations"
        run_shoal([*overrides, callback, f"+callbacks.live.folder={folder}"])
        return [int(path.read_text()) for path in sorted(Path(folder).iterdir())]


def by_mode(schedule: str, overrides: list[str]) -> None:
    job = [*MODELS["bench_lm"], *JOB, "trainer.devices=2", f"schedule={schedule}", *overrides]
    balance = as_override(run_shoal([*job, "trainer.max_steps=1"])["balance"])
    job.append(f"strategy.balance={balance}")
    modes = ("never", "selective", "except_last", "always")
    peaks = {mode: activations([*job, f"checkpoint={mode}"]) for mode in modes}
    rows = [
        (mode, mib(peak), f"{max(peak) / max(peaks['never']):.2f}") for mode, peak in peaks.items()
    ]
    title = f"`checkpoint`, under `{schedule}` {balance}"
    print_table([title, "activations, MiB by rank", "largest, over never's"], rows)


def by_stages(counts: list[int], overrides: list[str]) -> None:
    rows = []
    for name, model in MODELS.items():
        summaries = [
            run_shoal([*model, *JOB, "schedule=1f1b", f"trainer.devices={n}", *overrides])
            for n in counts
        ]
        rows.append([name, *(mib(summary["peak_memory_bytes"]) for summary in summaries)])
    print_table(["peak MiB by rank", *(plural(n, "stage") for n in counts)], rows)
    print(f"{describe_machine(summaries[-1])}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for every run, such as model.dim=512")
    parser.add_argument("--schedules", nargs="*", default=["gpipe", "1f1b"])
    parser.add_argument("--stages", nargs="*", type=int, default=[1, 2, 4])
    arguments = parser.parse_args()
    for schedule in arguments.schedules:
        by_mode(schedule, arguments.overrides)
    if arguments.stages:
        by_stages(arguments.stages, arguments.overrides)


if __name__ == "__main__":
    main()
