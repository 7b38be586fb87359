"""Reads a model's weights one at a time, renamed and converted as `from_pretrained` would.

transformers offers only to load a whole model, so this is the one place that uses its inner parts.
"""

import copy
import json
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from shoal.models import hf_files

Readers = dict[str, Callable[[], Tensor]]

FILE_BYTES = 2 << 30  # of an exported file, unless one layer is larger


def configs_of(auto_class: Any) -> Container[type]:
    """The config classes that an Auto class opens."""
    return auto_class._model_mapping  # noqa: SLF001


def _convert(
    model: Any, converter: Any, first: str, sources: list[tuple[str, str, Path]], key: str
) -> Tensor:
    """Makes the weight `key` from stored ones, as when a layer's experts are stacked."""
    converter = copy.deepcopy(converter)
    for pattern, stored, path in sources:
        converter.add_tensor(first, stored, pattern, partial(hf_files.read_tensor, path, stored))
    made = converter.convert(first, model=model, config=model.config)[key]
    tensor: Tensor = made[0] if isinstance(made, list) else made
    return tensor


def readers_for(model: Any, files: Mapping[str, Path]) -> Readers:
    """A reader for each of the model's state-dict keys that the files have the makings of."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms, state = get_model_conversion_mapping(model), model.state_dict()
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    rename = partial(
        loading.rename_source_key, base_model_prefix=model.base_model_prefix, meta_state_dict=state
    )
    readers: Readers = {}
    sources = defaultdict(list)
    for stored in sorted(files, key=loading.dot_natural_key):
        key, pattern = rename(stored, renamings, converters)
        if key not in state and stored in state:
            key, pattern = rename(stored, [], [])
        if key in state and pattern is None:
            readers.setdefault(key, partial(hf_files.read_tensor, files[stored], stored))
        elif key in state:
            sources[key].append((pattern, stored, files[stored]))
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    for first, parts in sources.items():
        converter = by_pattern[parts[0][0]]
        for target in converter.target_patterns:
            if (key := first.replace(converter.target_patterns[0], target)) in state:
                readers[key] = partial(_convert, model, converter, first, parts, key)
    return readers


def is_stored_untied(model: Any, files: Mapping[str, Path]) -> bool:
    """Whether the files have different values for weights that the config ties."""
    readers = readers_for(model, files)
    pairs = model.all_tied_weights_keys.items()
    return any(
        not torch.equal(readers[a](), readers[b]()) for a, b in pairs if {a, b} <= readers.keys()
    )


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
            path = (folder / hf_files.WEIGHTS_FILE).rename(folder / f".{name}")
            with safetensors.safe_open(path, "pt") as file:
                where |= dict.fromkeys(file.keys(), name)
            total += path.stat().st_size
    for name in set(where.values()):
        (folder / f".{name}").rename(folder / name)
    if where:
        index = json.dumps({"metadata": {"total_size": total}, "weight_map": where}, indent=2)
        (folder / f"{hf_files.WEIGHTS_FILE}.index.json").write_text(index + "\n", encoding="utf-8")
