"""Runs a small pipeline with ten times the text, the images and the steps, from an empty cache.

Memory is the resident size of the job's largest process, whichever that is: one that prepares the
data, a rank, or the launcher.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from bench.runs import describe_machine, mib, peak_resident, print_table
from PIL import Image

TRAIN = [sys.executable, Path(__file__).resolve().parents[1] / "train.py", "strategy=pipe"]
TEXT = ["model.layers=2", "model.dim=32", "data.seq_len=32", "trainer.limit_val_batches=4"]
IMAGES = ["model=mobilenet_v2", "data=image_folder", "data.image_size=32", "chunks=2"]


def with_text(folder: Path, megabytes: int) -> list[str]:
    piece = "".join(topics.values()).encode("ascii", "ignore")[:250_000]
    with (folder / "text.txt").open("wb") as file:
        file.writelines(piece for _ in range(4 * megabytes))
    return [*TEXT, f"data.path={folder}/text.txt", "trainer.max_steps=20"]


def with_images(folder: Path, count: int) -> list[str]:
    draw = np.random.default_rng(0)
    for number in range(count):
        (path := folder / "images" / str(number % 10) / f"{number}.jpg").parent.mkdir(
            0o777, True, True
        )
        Image.fromarray(draw.integers(256, size=(64, 64, 3), dtype=np.uint8)).save(path)
    return [
        *IMAGES,
        f"data.path={folder}/images",
        "trainer.max_steps=5",
        "trainer.limit_val_batches=1",
    ]


def with_steps(folder: Path, count: int) -> list[str]:
    return [*TEXT, "chunks=2", f"trainer.max_steps={count}"]


def measure(overrides: list[str], folder: Path) -> tuple[float, int, dict]:
    command = [*TRAIN, *overrides, f"run_dir={folder}/run", f"data.cache_dir={folder}/cache"]
    start = time.perf_counter()
    peak = peak_resident(command)
    return time.perf_counter() - start, peak, json.loads((folder / "run/summary.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=50)
    parser.add_argument("--images", type=int, default=4800)
    parser.add_argument("--steps", type=int, default=150)
    arguments = parser.parse_args()
    rows = []
    for unit, prepare, usual in (
        ("MB of text", with_text, arguments.megabytes),
        ("images", with_images, arguments.images),
        ("steps", with_steps, arguments.steps),
    ):
        results = []
        for amount in (usual, 10 * usual):
            with tempfile.TemporaryDirectory() as folder:
                results.append(measure(prepare(Path(folder), amount), Path(folder)))
        seconds, peaks, summaries = zip(*results, strict=True)
        steps = ", ".join(f"{1000 * summary['step_s']:.0f}" for summary in summaries)
        whole = ", ".join(f"{each:.0f}" for each in seconds)
        rows.append([f"{usual:,}, {10 * usual:,} {unit}", mib(peaks), whole, steps])
    print(f"{describe_machine(summaries[0])}.\n")
    print_table(["work", "peak MiB", "whole run, s", "a step, ms"], rows)


if __name__ == "__main__":
    main()
