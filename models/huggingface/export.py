"""Writes a model as transformers' `save_pretrained` does, but holds only one file at a time."""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor

from shoal.models.huggingface.files import WEIGHTS_FILE

FILE_BYTES = 2 << 30  # of an exported file, unless one layer is larger


def _files_of(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """Groups the keys into files. A layer's stay together, as a conversion may join them."""
    layers = defaultdict(list)
    for key in tensors:
        numbered = re.match(r".*?\.\d+\.", key)
        layers[numbered[0] if numbered else key.rpartition(".")[0]].append(key)
    files, room = list[list[str]](), 0
    for keys in layers.values():
        if (size := sum(tensors[key].nbytes for key in keys)) > room or not files:
            files, room = [*files, []], FILE_BYTES
        files[-1] += keys
        room -= size
    return files


def save(model: Any, read: Callable[[str], Tensor], folder: Path) -> None:
    """Has transformers write these weights, in their own type, and reads a file's at a time."""
    from transformers.utils import logging

    logging.disable_progress_bar()
    state, names = model.state_dict(keep_vars=True), dict[Tensor, str]()
    for key in sorted(state, key=lambda key: key in model.all_tied_weights_keys):
        names.setdefault(state[key], key)
    first = next(tensor for tensor in model.parameters() if tensor.is_floating_point())
    model.to(read(names[first]).dtype)
    files = _files_of({key: tensor for tensor, key in names.items()})
    where, total = dict[str, str](), 0
    for number, keys in enumerate(files, 1):
        model.save_pretrained(
            folder, state_dict={key: read(key) for key in keys}, max_shard_size=sys.maxsize
        )
        if files[1:]:  # under a name that the next call would not take for a stale file's
            name = f"model-{number:05}-of-{len(files):05}.safetensors"
            path = (folder / WEIGHTS_FILE).rename(folder / f".{name}")
            with safetensors.safe_open(path, "pt") as file:
                where |= dict.fromkeys(file.keys(), name)
            total += path.stat().st_size
    for name in set(where.values()):
        (folder / f".{name}").rename(folder / name)
    if where:
        index = json.dumps({"metadata": {"total_size": total}, "weight_map": where}, indent=2)
        (folder / f"{WEIGHTS_FILE}.index.json").write_text(index + "\n", encoding="utf-8")
