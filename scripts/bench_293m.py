"""A few real steps of `experiment=pipe_293m`, on four stages. It needs about 16 GiB in all."""

import argparse
import csv
import math
from pathlib import Path
from typing import Any

from bench.runs import describe_machine, mib, print_table, run_shoal


def read_steps(folder: Path) -> dict[str, Any]:
    return {"rows": list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))}


def cells(row: dict[str, str]) -> list[str]:
    loss = float(row["train/loss"])
    perplexity = format(math.exp(min(loss, 700)), ",.0f" if loss < 14 else ".1e")
    return [row["step"], f"{float(row['perf/tokens_per_s']):,.0f}", f"{loss:.2f}", perplexity]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="such as trainer.max_steps=10")
    job = ["experiment=pipe_293m", "trainer.devices=4", "trainer.max_steps=3", "schedule=1f1b"]
    run = run_shoal([*job, "logger=csv", *parser.parse_args().overrides], read_steps)
    print(f"{describe_machine(run)}. {run['parameters']:,} parameters, cut {run['balance']}.\n")
    rows = (cells(row) for row in run["rows"] if row.get("train/loss"))
    print_table(["step", "words/s", "loss", "perplexity"], rows)
    print(f"Peak memory by stage: {mib(run['peak_memory_bytes'])} MiB.")


if __name__ == "__main__":
    main()
