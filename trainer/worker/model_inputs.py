"""Turns a batch into a model's arguments and a task's target.

A model that computes its own loss gets the target too.
"""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoal.strategies.containers import tensors_in
from shoal.strategies.data import batches
from shoal.strategies.data.batches import IGNORED, TARGET_KEYS
from shoal.strategies.errors import ShoalError
from shoal.strategies.lightning.module_contract import call_model
from shoal.strategies.model.blocks import find_blocks, is_sequential
from shoal.strategies.profiling.trace import Trace

_CPU = torch.device("cpu")


@functools.lru_cache(maxsize=8)
def _signature_of(forward: Any) -> inspect.Signature:
    return inspect.signature(forward)


def _parameters_of(model: nn.Module) -> dict[str, inspect.Parameter]:
    """The parameters of the model's `forward`, without `self`."""
    return dict(list(_signature_of(type(model).forward).parameters.items())[1:])


def _takes(model: nn.Module, name: str) -> bool:
    parameters = _parameters_of(model)
    return name in parameters or any(p.kind == p.VAR_KEYWORD for p in parameters.values())


def _by_name(model: nn.Module, input: Any) -> dict[str, Any]:
    if isinstance(input, Mapping):
        return dict(input)
    given = input if isinstance(input, tuple) else (input,)
    return dict(zip(_parameters_of(model), given, strict=False))


def _next_tokens(tokens: Tensor, labels: Tensor) -> Tensor:
    """Shifts labels that repeat the tokens, as Hugging Face's do. Others stay as they are."""
    if labels.shape != tokens.shape:
        return labels
    are_aligned = ((labels == tokens) | (labels == IGNORED)).all()
    return torch.where(are_aligned, F.pad(labels[..., 1:], (0, 1), value=IGNORED), labels)


def _without_mask(model: nn.Module, input: dict[str, Any]) -> Any:
    """Drops an attention mask that the model does not take. Padding at the end needs none."""
    first = next(iter(model.children()), model) if is_sequential(model) else model
    takes_tuple = is_sequential(model) and getattr(model, "modality", None) != "tokens"
    if takes_tuple and not isinstance(first, nn.Embedding):
        return input
    if input.keys() != {"input_ids", "attention_mask"} or _takes(model, "attention_mask"):
        return input
    if not is_sequential(model) and len(_parameters_of(model)) == 1:
        return input  # it takes the dict
    if (input["attention_mask"].long().diff() > 0).any():
        raise ShoalError(
            f"The batch is padded on the left, and {type(model).__name__} takes no attention_mask."
            '\nPad on the right, with the tokenizer\'s padding_side="right".'
        )
    return input["input_ids"]


def split(model: nn.Module, task: Any, batch: Any, target_argument: str | None) -> tuple[Any, Any]:
    """Returns the model's input and the task's target."""
    if hasattr(task, "split_batch"):
        input, target = task.split_batch(batch)
    elif getattr(task, "predicts_next_token", False) and _is_tokenised(batch):
        tokens, mask = batch["input_ids"], batch.get("attention_mask")
        if not any(key in batch for key in TARGET_KEYS):
            labels = tokens if mask is None else tokens.masked_fill(mask == 0, IGNORED)
            batch = {**batch, "labels": labels}
        input, target = batches.split_batch(batch)
        input = _without_mask(model, input) if isinstance(input, dict) else input
        if target_argument != "labels":  # a model that takes `labels` shifts them itself
            target = _next_tokens(tokens, target)
    else:
        input, target = batches.split_batch(batch)
    if target_argument is not None:
        input = _by_name(model, input) | {target_argument: target}
    return input, target


def _is_tokenised(batch: Any) -> bool:
    return isinstance(batch, Mapping) and isinstance(batch.get("input_ids"), Tensor)


def _gives_a_tensor(model: nn.Module, input: Any) -> bool:
    """Traces the model, which makes its weights for one block at a time."""
    floats = (each.dtype for each in tensors_in(input) if each.is_floating_point())
    trace = Trace(
        model, find_blocks(model), batches.find_samples(input, {}), _CPU, next(floats, None)
    )
    try:
        with trace.recording(is_training=False):
            return isinstance(call_model(model, trace.lazy_batch(input)), Tensor)
    except Exception:  # it may need the target; any other fault shows when the run starts
        return False


def may_take_target(model: nn.Module) -> bool:
    return not _parameters_of(model).keys().isdisjoint(TARGET_KEYS)


def find_target_argument(model: nn.Module, task: Any, batch: Any) -> str | None:
    """The argument of `forward` that is to get the target, if the model computes its own loss.

    A model that gives plain predictions without the target is scored by the task. So is one of
    transformers' on a batch without `labels`, whose targets it would shift a second time.
    """
    input, _ = split(model, task, batch, None)
    parameters = _parameters_of(model)
    unfilled = [name for name in parameters if name not in _by_name(model, input)]
    name = next((name for name in unfilled if name in TARGET_KEYS), None)
    if name is None or parameters[name].default is inspect.Parameter.empty:
        return name
    if hasattr(model, "main_input_name") or (name == "labels" and "input_ids" in parameters):
        has_labels = _is_tokenised(batch) and name in batch
        if not has_labels or hasattr(model, "main_input_name"):
            return name if has_labels else None
    return None if _gives_a_tensor(model, input) else name
