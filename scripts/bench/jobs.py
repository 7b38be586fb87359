"""The fine-tuning jobs, each with its one line, and records of unequal lengths for it.

The texts are the functions and docstrings of Python's standard library.
"""

import ast
import functools
import json
import random
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

PACKAGES = ("asyncio", "email", "logging", "tkinter", "unittest", "importlib")
CHAT_MODEL, SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
TEACHER = "openai-community/gpt2"

Record = dict[str, Any]


class Function(NamedTuple):
    package: str
    code: str  # its start, without the docstring
    summary: str  # the docstring's first paragraph


@functools.cache
def functions() -> list[Function]:
    """No two have the same code or summary, and no package has more than 150."""
    found, seen, chance = [], set(), random.Random(0)
    for package in PACKAGES:
        own = []
        for file in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
            for node in ast.walk(ast.parse(file.read_bytes())) if "test" not in file.parts else ():
                if isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)):
                    node.body = node.body[1:]
                    code = " ".join(ast.unparse(node).split())[:300]
                    summary = " ".join(text.split("\n\n")[0].split())[:200]
                    if node.body and seen.isdisjoint(texts := {code.lower(), summary.lower()}):
                        seen |= texts
                        own.append(Function(package, code, summary))
        found += chance.sample(own, min(len(own), 150))
    return chance.sample(found, len(found))


def _preference(own: Function, other: Function) -> Record:
    """The function's own docstring is preferred to its neighbour's name and code."""
    return {
        "prompt": f"{own.code}\nThis function:",
        "chosen": f" {own.summary}",
        "rejected": f" {other.code[: len(other.summary)]}",
    }


def _conversation(own: Function, _: Function) -> Record:
    turns = {"user": own.code, "assistant": own.summary}
    return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}


class Job(NamedTuple):
    model: str
    line: str
    record: Callable[[Function, Function], Record]
    metric: str
    batch_size: int


JOBS = {
    "DPO": Job(SMALL_MODEL, "model=hf_causal_lm data=preferences", _preference, "val_loss", 4),
    "reward model": Job(
        SMALL_MODEL, "model=hf_text_classifier data=preferences", _preference, "val_accuracy", 4
    ),
    "classifier": Job(
        "distilbert/distilbert-base-uncased",
        "model=hf_text_classifier",
        lambda own, _: {"text": own.summary, "label": own.package},
        "val_f1",
        16,
    ),
    "sequence to sequence": Job(
        "google-t5/t5-small",
        "model=hf_seq2seq",
        lambda own, _: {"source": own.code, "target": own.summary},
        "val_loss",
        8,
    ),
    "embeddings": Job(
        "sentence-transformers/all-MiniLM-L6-v2",
        "model=hf_embedding",
        lambda own, _: {"source": own.summary, "target": own.code},
        "val_mrr",
        32,
    ),
    "distillation": Job(
        SMALL_MODEL,
        f"model=hf_causal_lm data=chat task=distillation task.teacher={TEACHER}",
        _conversation,
        "val_loss",
        4,
    ),
    "chat with LoRA": Job(
        CHAT_MODEL, "model=hf_causal_lm data=chat lora.rank=8", _conversation, "val_loss", 4
    ),
}


def write_records(name: str, part: slice, path: str) -> list[Record]:
    every = functions()
    records = list(map(JOBS[name].record, every, [*every[1:], every[0]]))[part]
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return records
