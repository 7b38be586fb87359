"""Runs bench_allreduce.py on several shapes of test hosts, and joins the tables. It needs root."""

import subprocess
import sys
from pathlib import Path

import torch
from bench.runs import describe_cpu, print_table

SHAPES = [
    (2, 2, "200mbit"),
    (2, 4, "200mbit"),
    (4, 2, "200mbit"),
    (2, 1, "200mbit"),
    (2, 2, "none"),
    (1, 4, "none"),
]


def row(machines: int, ranks: int, rate: str) -> list[str]:
    shape = [f"--machines={machines}", f"--ranks-per-machine={ranks}", f"--rate={rate}"]
    command = [sys.executable, Path(__file__).with_name("bench_allreduce.py"), *shape]
    done = subprocess.run(
        [*command, "--rounds=6", *sys.argv[1:]], stdout=subprocess.PIPE, text=True
    )
    if done.returncode:
        sys.exit(done.returncode)
    lines = [line[2:-2].split(" | ") for line in done.stdout.splitlines() if line.startswith("|")]
    gloo, *others = lines[2:]
    sent = ", ".join(cells[4].split(",")[0] for cells in (gloo, others[2]))
    return [f"{machines} x {ranks}", rate, gloo[1], *(cells[2] for cells in others), sent]


if __name__ == "__main__":
    header = ["machines x ranks", "link", "gloo, ms", "hierarchical ring", "`per_machine`"]
    header += ["`per_device`", "with bf16", "MiB out of a host: gloo, Herring"]
    print(f"{describe_cpu()}; torch {torch.__version__}.\n")
    print_table(header, [row(*shape) for shape in SHAPES])
