"""Gives the readers files that are past their limits, and times long conversations.

    python scripts/check_limits.py

Each file must be refused within 15 seconds, and in 1 GiB beyond the imports.
"""

import gzip
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import pyarrow
import transformers
from bench.runs import describe_cpu, print_table
from pyarrow import feather, parquet

from shoal.strategies.errors import ShoalError
from shoal.trainer.data.chat.source import load_chat
from shoal.trainer.data.text import load_text

MAX_SECONDS, MAX_MIB = 15, 1024
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def endless(start: str, more: str, path: str) -> None:
    """Writes some 4 GB, in gzip members of a megabyte."""
    member = gzip.compress((more * ((1 << 20) // len(more))).encode())
    Path(path).write_bytes(gzip.compress(start.encode()) + member * 4000)


def table(write: Callable[..., None], column: str, rows: int, size: int, path: str) -> None:
    texts = [f"{row} " + "word " * (size // 5) for row in range(rows)]
    write(pyarrow.table({column: pyarrow.array(texts, pyarrow.large_string())}), path)


to_parquet = partial(parquet.write_table, compression="zstd")
to_feather = partial(feather.write_feather, compression="zstd")
FILES: dict[str, tuple[str, Any, Callable[[str], None]]] = {
    "a JSON text": ("a.jsonl.gz", load_text, partial(endless, '{"text": "', "word ")),
    "the same, of emoji": (
        "a.jsonl.gz",
        load_text,
        partial(endless, '{"text": "', "\U0001f41f\\n word"),
    ),
    "a JSON list of objects": ("a.json.gz", load_text, partial(endless, '[{"a": [', "{},")),
    "a CSV cell": ("a.csv.gz", load_text, partial(endless, 'id,text\n1,"', "word\n")),
    "a CSV line": ("a.csv.gz", load_text, partial(endless, "id,text\n1,", "word ")),
    "a TSV row of many cells": ("a.tsv.gz", load_text, partial(endless, 'id\ttext\n"', 'ab\n"\t"')),
    "a conversation": (
        "a.jsonl.gz",
        load_chat,
        partial(endless, '{"messages": [', '{"role": "user"},'),
    ),
    "a Parquet row": ("a.parquet", load_text, partial(table, to_parquet, "text", 1, 900_000_000)),
    "a Parquet row group": (
        "a.parquet",
        load_text,
        partial(table, to_parquet, "text", 600, 2_000_000),
    ),
    "a Parquet conversation": (
        "a.parquet",
        load_chat,
        partial(table, to_parquet, "prompt", 1, 120_000_000),
    ),
    "an Arrow row": ("a.feather", load_text, partial(table, to_feather, "text", 1, 500_000_000)),
    "an Arrow batch": ("a.feather", load_text, partial(table, to_feather, "text", 600, 2_000_000)),
}


def refusal(load: Any, path: str) -> tuple[float, int, bool]:
    """Runs in a forked process, which has the imports."""
    before, began = psutil.Process().memory_info().rss, time.perf_counter()
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    try:
        load(path, cache_dir="cache")
        is_refused = False
    except ShoalError as error:
        is_refused = "limit" in str(error)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    return time.perf_counter() - began, (peak - before) >> 20, is_refused


def tokenising(messages: int) -> float:
    roles, sys.stdout = ("user", "assistant"), open(os.devnull, "w")  # noqa: SIM115
    with Path(path := f"{messages}.jsonl").open("w") as file:
        for chat in range(10_000 // messages):
            own = [
                {"role": roles[n % 2], "content": f"{chat} {n} " + "word " * 18}
                for n in range(messages)
            ]
            print(json.dumps({"messages": own}), file=file)
    began = time.perf_counter()
    load_chat(path, template="chatml.jinja", seq_len=200_000, cache_dir="cache")
    return time.perf_counter() - began


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, arguments)


def main() -> None:
    assert transformers.PreTrainedTokenizerFast  # so that it counts among the imports
    rows, is_fine = [], True
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for title, (path, load, write) in FILES.items():
            apart(write, path)
            seconds, mib, is_refused = apart(refusal, load, path)
            is_fine &= is_refused and seconds < MAX_SECONDS and mib < MAX_MIB
            rows.append((title + ", NOT REFUSED" * (not is_refused), f"{seconds:.1f}", f"{mib:,}"))
        Path("chatml.jinja").write_text(CHATML)
        for count in (10, 100, 1000):
            rows.append(
                (f"conversations of {count:,} messages", f"{apart(tokenising, count):.1f}", "")
            )
    print(f"{describe_cpu()}.\n")
    print_table(["input", "seconds", "MiB"], rows)
    sys.exit(not is_fine)


if __name__ == "__main__":
    main()
