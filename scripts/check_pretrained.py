"""Fine-tunes real Hugging Face models in a two-stage pipeline, and holds them to transformers.

It downloads the models. It compares the loss before training, requires training to lower it, and
has transformers score the exported folder. A classifier's loss before training is that of its own
head on random pixels. It is then fine-tuned, with a new head, on pictures of shapes.
"""

import argparse
import csv
import itertools
import json
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from bench.runs import print_table
from PIL import Image, ImageDraw
from torch.utils.data import default_collate
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from shoal.trainer.data.synthetic import synthetic_images

LANGUAGE_MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
CLASSIFIERS = ["microsoft/resnet-50", "google/vit-base-patch16-224"]
PIPELINE = "strategy=pipe trainer.devices=2 chunks=2 trainer.num_sanity_val_steps=-1 logger=csv"
LENGTH, TOLERANCE = 64, 1e-4
SHOAL = [sys.executable, "-c", "from shoal.trainer.cli import main; main()"]


def shoal(line: str, folder: Path) -> None:
    subprocess.run([*SHOAL, *line.split()], cwd=folder, check=True, stdout=subprocess.DEVNULL)


@torch.no_grad()
def their_loss(name: str, text: str) -> tuple[float, str]:
    """Over the windows that Shoal makes of the text. And a sample."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids
    windows = [tokens[:, i : i + LENGTH + 1] for i in range(0, tokens.shape[1] - 1, LENGTH)]
    total = sum(model(w, labels=w).loss.item() * (w.shape[1] - 1) for w in windows)
    prompt = tokenizer("The for statement", return_tensors="pt")
    sample = tokenizer.decode(model.generate(**prompt, max_new_tokens=12, do_sample=False)[0])
    return total / (tokens.shape[1] - 1), sample


def first_and_last_loss(run: Path) -> tuple[float, float]:
    with (run / "metrics.csv").open() as table:
        first = float(next(row["val/loss"] for row in csv.DictReader(table) if row["val/loss"]))
    return first, json.loads((run / "summary.json").read_text())["val_loss"]


def verdict(name: str, before: float, after: float, *gaps: float) -> list[str]:
    if max(map(abs, gaps)) > TOLERANCE or not after < before:
        sys.exit(f"FAILED: {name} goes from {before} to {after}, and is off by {gaps}.")
    return [
        f"`{name}`",
        f"{abs(gaps[0]):.0e}",
        f"{before:.4f}",
        f"{after:.4f}",
        f"{abs(gaps[1]):.0e}",
    ]


def draw_shapes(folder: Path, count: int, seed: int) -> None:
    generator = random.Random(seed)
    for number, shape in itertools.product(range(count), ("ellipse", "rectangle")):
        image, (x, y) = Image.new("RGB", (300, 240), "white"), generator.choices(range(20, 90), k=2)
        colour = tuple(generator.choices(range(200), k=3))
        getattr(ImageDraw.Draw(image), shape)((x, y, x + 150, y + 130), colour)
        (folder / shape).mkdir(parents=True, exist_ok=True)
        image.save(folder / shape / f"{number}.png")


@torch.no_grad()
def check_classifier(name: str, steps: int, folder: Path) -> list[str]:
    load = transformers.AutoModelForImageClassification.from_pretrained
    job = f"train model=hf_image_classifier model.name={name} data.batch_size=8 {PIPELINE}"
    noise = "data=synthetic_images data.val_samples=8 trainer.max_steps=1 keep_checkpoints=0"
    shoal(f"{job} {noise} run_dir=noise", folder)
    pixels, labels = default_collate(list(synthetic_images(val_samples=8)[1]))
    gap = first_and_last_loss(folder / "noise")[0] - load(name)(pixels, labels=labels).loss.item()

    draw_shapes(folder / "shapes/train", 4 * steps, seed=0)
    draw_shapes(folder / "shapes/val", 4, seed=1)
    data = "data=image_folder data.path=shapes data.min_crop=0.8"
    shoal(f"{job} {data} optimizer.lr=1e-4 trainer.max_steps={steps} run_dir=run", folder)
    shoal("export run tuned", folder)
    images = [Image.open(path) for path in sorted(folder.glob("shapes/val/*/*"))]
    inputs = AutoImageProcessor.from_pretrained(folder / "tuned")(images, return_tensors="pt")
    exported = load(folder / "tuned")(**inputs, labels=torch.arange(8) // 4).loss.item()
    before, after = first_and_last_loss(folder / "run")
    return verdict(name, before, after, gap, after - exported)


def check_language_model(name: str, steps: int, folder: Path) -> list[str]:
    text = re.sub(r"\s+", " ", " ".join(topics.values()))
    held_out = text[100_000:103_000]
    (folder / "train.txt").write_text(text.replace(held_out, ""), encoding="utf-8")
    (folder / "val.txt").write_text(held_out, encoding="utf-8")
    job = (
        f"train model=hf_causal_lm model.name={name} data.path=train.txt data.val_path=val.txt "
        f"data.seq_len={LENGTH} data.batch_size=4 optimizer.lr=1e-4 trainer.max_steps={steps} "
        f"{PIPELINE}"
    )
    shoal(f"{job} run_dir=run", folder)
    shoal("export run tuned", folder)
    before, after = first_and_last_loss(folder / "run")
    theirs, _ = their_loss(name, held_out)
    exported, sample = their_loss(str(folder / "tuned"), held_out)
    print(f"{name}, fine-tuned, in transformers: {sample!r}", file=sys.stderr, flush=True)
    return verdict(name, before, after, before - theirs, after - exported)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=LANGUAGE_MODELS + CLASSIFIERS, help="names on the hub"
    )
    parser.add_argument("--steps", type=int, default=10)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    rows = []
    for name in arguments.models:
        sees = hasattr(transformers.AutoConfig.from_pretrained(name), "num_channels")
        check = check_classifier if sees else check_language_model
        with tempfile.TemporaryDirectory() as folder:
            rows.append(check(name, arguments.steps, Path(folder)))
    print_table(["model", "off transformers' by", "loss before", "after", "exported, off by"], rows)


if __name__ == "__main__":
    main()
