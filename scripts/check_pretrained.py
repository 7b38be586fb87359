"""Fine-tunes real Hugging Face models in a two-stage pipeline, and holds them to transformers.

It downloads the models. It compares the loss before training, requires training to lower it, and
has transformers score and sample the exported folder.
"""

import argparse
import csv
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from bench.runs import print_table

MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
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


def check(name: str, steps: int, folder: Path) -> list[str]:
    text = re.sub(r"\s+", " ", " ".join(topics.values()))
    held_out = text[100_000:103_000]
    (folder / "train.txt").write_text(text.replace(held_out, ""), encoding="utf-8")
    (folder / "val.txt").write_text(held_out, encoding="utf-8")
    job = (
        f"train model=hf_causal_lm model.name={name} data.path=train.txt data.val_path=val.txt "
        f"data.seq_len={LENGTH} data.batch_size=4 strategy=pipe trainer.devices=2 chunks=2 "
        f"optimizer.lr=1e-4 trainer.max_steps={steps} trainer.num_sanity_val_steps=-1 logger=csv"
    )
    shoal(f"{job} run_dir=run", folder)
    shoal("export run tuned", folder)
    with (folder / "run/metrics.csv").open() as table:
        before = float(next(row["val/loss"] for row in csv.DictReader(table) if row["val/loss"]))
    after = json.loads((folder / "run/summary.json").read_text())["val_loss"]
    theirs, _ = their_loss(name, held_out)
    exported, sample = their_loss(str(folder / "tuned"), held_out)
    print(f"{name}, fine-tuned, in transformers: {sample!r}", flush=True)
    if max(abs(before - theirs), abs(after - exported)) > TOLERANCE or not after < before:
        sys.exit(f"FAILED: Shoal has {before} and {after}; transformers {theirs} and {exported}.")
    gaps = (f"{abs(gap):.0e}" for gap in (before - theirs, after - exported))
    return [name, f"{before:.4f}", next(gaps), f"{after:.4f}", next(gaps)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="names on the hub")
    parser.add_argument("--steps", type=int, default=10)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    rows = []
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(check(name, arguments.steps, Path(folder)))
    print_table(["model", "loss before", "off transformers'", "after", "off, exported"], rows)


if __name__ == "__main__":
    main()
