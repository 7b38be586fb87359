"""Trains the README's FineTuner as `model._target_`, and holds its first loss to plain torch's.

    python scripts/check_fine_tuner.py [NAME]

The model is in the type that `from_pretrained` gives it, which for SmolLM2 is bfloat16.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from bench.runs import print_table

TOLERANCE = 1e-4
SHOAL = [sys.executable, "-c", "from shoal.trainer.cli import main; main()"]
MODULE = """
from pydoc_data.topics import topics

import lightning as L
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

{fine_tuner}

def windows():
    tokens = AutoTokenizer.from_pretrained({name!r})(topics["for"] + topics["while"]).input_ids
    return torch.tensor(tokens[:256]).view(8, 32)
"""


def main() -> None:
    name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M"
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    [fine_tuner] = re.findall(r"class FineTuner.*?\n\n\n", readme, re.DOTALL)
    exec(module := MODULE.format(fine_tuner=fine_tuner, name=name), names := {"__name__": "mine"})
    with torch.no_grad():
        expected = names["FineTuner"](name).training_step(names["windows"](), 0).item()
    job = f"train model._target_=mine.FineTuner +model.name={name} data._target_=mine.windows"
    job += " data.batch_size=8 trainer.limit_val_batches=0 trainer.max_steps=1 keep_checkpoints=0"
    rows, gaps = [("plain torch", f"{expected:.6f}", "", "")], []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "mine.py").write_text(module)
        for strategy in ("single", "pipe", "fsdp"):
            line = f"{job} data.shuffle=false strategy={strategy} run_dir={strategy}".split()
            subprocess.run([*SHOAL, *line], cwd=folder, check=True, stdout=sys.stderr)
            summary = json.loads(Path(folder, strategy, "summary.json").read_text())
            gaps.append(abs(summary["train_loss"] - expected))
            peaks = ", ".join(f"{peak >> 20:,}" for peak in summary["peak_memory_bytes"])
            rows.append((f"`{strategy}`", f"{summary['train_loss']:.6f}", f"{gaps[-1]:.0e}", peaks))
    print_table(["", "first loss", "off by", "peak MiB by rank"], rows)
    sys.exit(max(gaps) > TOLERANCE)


if __name__ == "__main__":
    main()
