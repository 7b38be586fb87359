"""Prints the first choices of `shoal plan plan.device=H100` for Llama 3.1. They are estimates."""

import sys
import tempfile

import transformers
from bench.runs import plan, print_table

WIDTHS = {"8B": (32, 4096, 14336, 32), "70B": (80, 8192, 28672, 64)}
JOBS = [  # the model, tokens in a sample, samples in a batch, machines of 8, and other settings
    ("70B", 8192, 128, 8, ""),
    ("8B", 128_000, 1, 1, ""),
    ("8B", 8192, 16, 1, "strategy=fsdp chunks=1 checkpoint=selective"),
]
COMMON = (
    "model=hf_causal_lm model.pretrained=false data=synthetic_tokens data.vocab_size=128256 "
    "trainer.precision=bf16-mixed trainer.limit_val_batches=0 trainer.devices=8 "
    "plan.device=H100 plan.link=3200Gbit/s"
)


def save_config(size: str, folder: str) -> None:
    layers, width, inner, heads = WIDTHS[size]
    transformers.LlamaConfig(
        vocab_size=128_256,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=8,
        max_position_embeddings=131_072,
    ).save_pretrained(folder)


def main() -> None:
    rows = []
    for size, length, samples, machines, more in JOBS:
        line = f"{COMMON} data.seq_len={length} data.batch_size={samples} {more}"
        line = line if machines > 1 else line.replace("plan.link=3200Gbit/s", "")
        with tempfile.TemporaryDirectory() as folder:
            save_config(size, folder)
            found = plan([*line.split(), f"trainer.num_nodes={machines}", f"model.name='{folder}'"])
        best = found["predictions"][0]
        shown = " ".join(each for each in best["overrides"] if "balance" not in each)
        speed = best["samples_per_s"] * length / (8 * machines)
        job = f"{size}, {samples} x {length:,} tokens, {8 * machines} H100s"
        memory = max(best["peak_tensor_bytes"]) / 2**30
        rows.append(
            [job, f"`{shown}`" + ", as given" * bool(more), f"{speed:,.0f}", f"{memory:.0f}"]
        )
        print(rows[-1], file=sys.stderr, flush=True)
    print_table(["Llama 3.1", "split", "estimated tokens/s for each GPU", "estimated GiB"], rows)


if __name__ == "__main__":
    main()
