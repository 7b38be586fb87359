"""The base of a LoRA run: its frozen weights and their config, which checkpoints leave out."""

import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shoal.strategies.model.deferred_init import materialized_copy
from shoal.strategies.model.pretrained import transformers_models
from shoal.trainer.config.values import as_text, dotted

_BASE = "_shoal_base_weights"
# Keys of a config that do not change what the model computes in eval mode.
_IRRELEVANT = re.compile(
    r"(^|\.)(_.*|transformers_version|architectures|dtype|use_cache|output_\w+|problem_type)$"
    r"|id2label|label2id|dropout|pdrop|drop_path|layerdrop|drop_connect|loss_coef"
)


def set_base(model: nn.Module, base: set[nn.Parameter]) -> None:
    named = model.named_parameters(remove_duplicate=False)
    vars(model)[_BASE] = frozenset(name for name, parameter in named if parameter in base)


def base_names(model: nn.Module) -> frozenset[str]:
    """The state-dict keys of the base. There are none without LoRA."""
    names: frozenset[str] = vars(model).get(_BASE, frozenset())
    return names


def checksum_of(tensors: Iterable[Tensor]) -> int:
    """A CRC-32 of their values, which are read one tensor at a time."""
    checksum = 0
    for tensor in tensors:
        values = materialized_copy(tensor).detach().cpu().contiguous().view(-1)
        checksum = zlib.crc32(values.view(torch.uint8).numpy().data, checksum)
    return checksum


def base_checksum(model: nn.Module, sort_key: Callable[[str], str] = str) -> int | None:
    """The checksum of the base's weights, in the order of their names."""
    if not (names := base_names(model)):
        return None
    base = {name: parameter for name, parameter in model.named_parameters() if name in names}
    return checksum_of(base[name] for name in sorted(base, key=sort_key))


def base_configs(model: nn.Module) -> dict[str, Any]:
    """The config of each of transformers' models in the base, by the name of its asset file."""
    found = transformers_models(model) if base_names(model) else {}
    return {f"{path}.config.json".lstrip("."): part.config for path, part in found.items()}


def config_changes(before: str, config: Any) -> Iterator[str]:
    """Describes each difference between the text of a config.json and a config."""
    then, now = (
        dict(dotted(type(config).from_dict(json.loads(text)).to_dict()))
        for text in (before, config.to_json_string())
    )
    for key in sorted(then.keys() | now.keys()):
        if then.get(key) != now.get(key) and not _IRRELEVANT.search(key):
            yield f"{key} was {as_text(then.get(key))}, and is {as_text(now.get(key))}"
