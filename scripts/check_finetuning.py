"""Fine-tunes real models by the manual's commands, and checks the results with other tools.

It downloads the models, and reads Fashion-MNIST as `data=fashion_mnist` does. Name `chat`,
`images`, `files` or `jobs` to run only those; or one of the jobs, such as `DPO`.
"""

import builtins
import contextlib
import csv
import gzip
import json
import math
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from bench import job_peers
from bench.jobs import CHAT_MODEL, JOBS, write_records
from bench.runs import describe_cpu, print_table
from check_gpu import SHOAL, require, summary_of

CHAT = f"model=hf_causal_lm model.name={CHAT_MODEL} data=chat data.path=chats.jsonl lora.rank=8"
IMAGES = (
    "model=hf_image_classifier model.name=microsoft/resnet-50 data=image_folder data.path=clothes "
    "freeze=resnet optimizer.lr=3e-3 decay_norms_and_biases=false task.label_smoothing=0.1 "
    "task.mixup=0.2 monitor=val_accuracy callbacks=[ema,early_stopping] callbacks.ema.decay=0.9 "
    "data.image_size=112 data.min_crop=0.7 trainer.max_epochs=3"
)

Rows = list[tuple[str, str]]


def shoal(line: str, *more: str) -> str:
    done = subprocess.run([*SHOAL, *line.split(), *more], capture_output=True, text=True)
    print(done.stdout, done.stderr, file=sys.stderr, flush=True)
    require(not done.returncode, f"shoal {line} failed")
    return done.stdout


def size_of(folder: str, pattern: str) -> int:
    return sum(file.stat().st_size for file in Path(folder).rglob(pattern) if file.is_file())


def write_questions() -> list[list[dict[str, str]]]:
    """Python's own docstrings, as answers. Returns the conversations that are held out."""
    chats = [
        [
            {"role": "user", "content": f"What is {owner.__name__}.{name} in Python?"},
            {"role": "assistant", "content": text.strip().splitlines()[0]},
        ]
        for owner in (builtins, math, os, str, dict, list, set)
        for name in dir(owner)
        if name[0] != "_" and callable(member := getattr(owner, name)) and (text := member.__doc__)
    ]
    random.Random(0).shuffle(chats)
    for name, own in (("chats", chats[40:]), ("held_out", chats[:40])):
        Path(f"{name}.jsonl").write_text("".join(json.dumps({"messages": c}) + "\n" for c in own))
    return chats[:40]


@torch.no_grad()
def loss_on_answers(model: Any, tokenizer: Any, chats: list[Any]) -> float:
    total = count = 0.0
    for chat in chats:
        prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
        tokens = tokenizer.apply_chat_template(chat)["input_ids"][:-1]  # to the end token
        labels = [-100] * len(prompt) + tokens[len(prompt) :]
        loss = model(torch.tensor([tokens]), labels=torch.tensor([labels])).loss.item()
        total, count = total + loss * (own := len(tokens) - len(prompt)), count + own
    return total / count


def chat() -> Rows:
    import peft
    import transformers

    def load(name: str) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    held_out = write_questions()
    shoal(
        f"train {CHAT} strategy=pipe data.val_path=held_out.jsonl trainer.max_steps=40 run_dir=lm"
    )
    shoal("export lm adapter adapter=true"), shoal("export lm merged")
    ours, tokenizer = summary_of(Path("lm")), transformers.AutoTokenizer.from_pretrained("merged")
    before = loss_on_answers(base := load(CHAT_MODEL), tokenizer, held_out)
    models = peft.PeftModel.from_pretrained(base, "adapter"), load("merged")
    gaps = [abs(loss_on_answers(m, tokenizer, held_out) - ours["val_loss"]) for m in models]
    require(ours["val_loss"] < before and max(gaps) < 1e-4, f"{before=}, {gaps=}")
    shoal("predict lm data.path=held_out.jsonl max_tokens=12 out=answers.csv")
    with Path("answers.csv").open(newline="") as file:
        answers = [row["answer"] for row in csv.DictReader(file)]
    for (question, _), answer in zip(held_out[:5], answers, strict=False):
        prompt = tokenizer.apply_chat_template(
            [question], add_generation_prompt=True, return_tensors="pt"
        )
        for model in models:
            tokens = model.generate(**prompt, max_new_tokens=12, do_sample=False)[0]
            theirs = tokenizer.decode(
                tokens[prompt["input_ids"].shape[1] :], skip_special_tokens=True
            )
            require(theirs.lstrip() == answer, f"{theirs!r} is not {answer!r}")
    saved, adapter = size_of("lm/checkpoints/step_40", "*"), size_of("adapter", "*.safetensors")
    return [
        ("held-out loss on answers", f"{before:.3f} before, {ours['val_loss']:.3f} after"),
        ("its difference from peft's on the adapter", f"{gaps[0]:.0e}"),
        ("and from transformers' on the merged model", f"{gaps[1]:.0e}"),
        ("greedy answers of those two and Shoal", "the same, to 5 questions"),
        ("a checkpoint", f"{saved / 1e6:.0f} MB, {saved / adapter:.1f} times the adapter"),
    ]


def images() -> Rows:
    from PIL import Image

    from shoal.trainer.data.fashion_mnist import load_fashion_mnist

    for split, data, count in zip(("train", "val"), load_fashion_mnist(), (1000, 300), strict=True):
        for index in range(count):
            folder = Path("clothes", split, data.classes[data.labels[index]])
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(data.images[index]).save(folder / f"{index}.png")
    shoal(f"train {IMAGES} strategy=pipe run_dir=net")
    shoal("eval net/checkpoints/best data.path=clothes/val run_dir=scored")
    shoal("predict net/checkpoints/best data.path=clothes/val out=labels.csv")
    rows = list(csv.DictReader(Path("labels.csv").read_text().splitlines()))
    right = sum(Path(row["input"]).parent.name == row["label"] for row in rows) / len(rows)
    scored = summary_of(Path("scored"))["val_accuracy"]
    require(right == scored > 0.5, f"predict has {right}, and eval {scored}")
    return [("ResNet-50's accuracy", f"{scored:.1%} by `shoal eval`, and by `shoal predict`")]


def files() -> Rows:
    """Tokenises 30 MB and 300 MB, each in a process of its own."""
    import pyarrow
    from pyarrow import parquet

    def write(path: Path, count: int) -> None:
        texts = [f"{number} {'some words ' * 90}" for number in range(count)]
        if path.suffix == ".parquet":
            parquet.write_table(pyarrow.table({"text": texts}), path, compression="none")
        elif path.suffix == ".gz":
            path.write_bytes(gzip.compress(json.dumps(texts).encode(), 1))
        else:
            path.write_text("\n".join(["text", *texts]))

    rows = []
    for name in ("a.parquet", "a.json.gz", "a.csv"):
        peaks = []
        for count in (30_000, 300_000):
            write(Path(name), count)
            code = (
                "from shoal.trainer.data.text import load_text; from shoal.trainer.system.memory "
                f"import peak_memory; import torch; load_text('{name}', cache_dir='.'); "
                "print(peak_memory(torch.device('cpu')) >> 20)"
            )
            peaks.append(subprocess.check_output([sys.executable, "-c", code]).split()[-1].decode())
        rows.append((f"peak MiB in reading `{name}` of 30 and 300 MB", " and ".join(peaks)))
    return rows


def check_job(name: str) -> list[str]:
    """The first loss is of a second run, from the export, so that both sides have the same head."""
    job, count = JOBS[name], 12 if name in ("DPO", "distillation") else 48
    write_records(
        name,
        slice(count, count + 8 * job.batch_size * (4 if name == "classifier" else 1)),
        "train.jsonl",
    )
    held_out = write_records(name, slice(count), "held_out.jsonl")
    size = count if name == "classifier" else 8  # which keeps its head only for the same classes
    first = write_records(name, slice(size), "first.jsonl")
    line = f"train {job.line} model.name={job.model} data.path=train.jsonl"
    line += f" data.batch_size={job.batch_size}"
    shoal(
        f"{line} data.val_path=held_out.jsonl data.val_batch_size={count} trainer.max_epochs=1 "
        "run_dir=run"
    )
    shoal("export run model")
    after = summary_of(Path("run"))[job.metric]
    before, exported = (
        job_peers.figures(name, own, held_out)[job.metric] for own in (job.model, "model")
    )
    start = job.model if name == "DPO" else "model"
    once = f"data.val_fraction=0 data.batch_size={size} trainer.max_steps=1 model.dropout=0"
    shoal(
        f"train {job.line} model.name={start} data.path=first.jsonl {once} keep_checkpoints=0 "
        "run_dir=first"
    )
    loss = summary_of(Path("first"))["train_loss"]
    gaps = abs(loss - job_peers.figures(name, start, first)["val_loss"]), abs(exported - after)
    has_improved = after < before if job.metric == "val_loss" else after > before
    require(has_improved and max(gaps) < 1e-4, f"{name}: {before=}, {after=}, {gaps=}")
    return [
        name,
        f"{loss:.4f}",
        f"{gaps[0]:.0e}",
        f"`{job.metric}`",
        f"{before:.3f}",
        f"{after:.3f}",
        f"{gaps[1]:.0e}",
    ]


def jobs(names: list[str]) -> None:
    job_peers.install()
    rows = []
    for name in names:
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.chdir(folder),
            contextlib.redirect_stdout(sys.stderr),
        ):
            rows.append(check_job(name))
            print(rows[-1])
    print_table(
        [
            "job",
            "first loss",
            "off the peer's by",
            "held out",
            "before",
            "after",
            "the export, off by",
        ],
        rows,
    )


def main() -> None:
    words = sys.argv[1:] or ["chat", "images", "files", "jobs"]
    print(f"{describe_cpu()}; torch {torch.__version__}.\n")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        if rows := [row for f in (chat, images, files) if f.__name__ in words for row in f()]:
            print_table(["", "result"], rows)
    if names := [name for name in JOBS if name != "chat with LoRA" and {name, "jobs"} & {*words}]:
        jobs(names)


if __name__ == "__main__":
    main()
