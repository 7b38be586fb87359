"""The peak resident size of `shoal export`, for a tiny Llama and for one of several files.

Each is trained for a step under `strategy=fsdp`. The tiny one shows what the libraries take.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import transformers
from bench.runs import describe_cpu, mib, peak_resident, print_table, shoal

JOB = (
    "model=hf_causal_lm model.pretrained=false data=synthetic_tokens data.vocab_size=256 "
    "data.seq_len=4 data.batch_size=2 strategy=fsdp optimizer=sgd optimizer.momentum=0 "
    "trainer.max_steps=1 trainer.limit_val_batches=0"
)
EXPORT = [Path(sys.executable).with_name("shoal"), "export"]


def measure(folder: Path, width: int, layers: int) -> list[list[str]]:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    transformers.LlamaConfig(vocab_size=256, num_attention_heads=4, **sizes).save_pretrained(folder)
    shoal("train", *JOB.split(), f"model.name={folder}", f"run_dir={folder}/run")
    rows = []
    for kind, target in (("a folder", "folder"), ("one file", "file/model.safetensors")):
        peak = peak_resident([*EXPORT, folder / "run", folder / target])
        files = [f.stat().st_size for f in (folder / target.split("/")[0]).glob("*.safetensors")]
        rows.append([kind, *(mib([size]) for size in (sum(files), max(files), peak))])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=17, help="of 256 MiB each")
    rows = []
    for width, layers in ((16, 1), (2048, parser.parse_args().layers)):
        with tempfile.TemporaryDirectory() as folder:
            rows += measure(Path(folder), width, layers)
    print(f"{describe_cpu()}.\n")
    print_table(["as", "all weights, MiB", "largest file, MiB", "peak, MiB"], rows)


if __name__ == "__main__":
    main()
