"""A block's attributes at the time of a call, which runs later and must find them the same."""

from collections.abc import Hashable
from enum import Enum
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shoal.strategies import compat
from shoal.strategies.attributes import MODULE_INTERNALS, Snapshot, attributes_of
from shoal.strategies.containers import items_of
from shoal.strategies.graph.lazy import Lazy
from shoal.strategies.model.inventory import modules_of
from shoal.strategies.parallel.batchnorm.patching import batch_norms_in

PLAIN = (type(None), bool, int, float, str, slice, Enum, torch.dtype, torch.device, type(...))
_OURS = (compat.CALL_OVERRIDE, "_flat_weights", "_flat_weight_refs")


def plain_keys(value: Any) -> tuple[Hashable, Hashable]:
    """What of a setting may change what a block does, and what may change its outputs' sizes."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value == 0, value
    if isinstance(value, Tensor):
        return (type(value) is Lazy, value.dtype, value.dim()), tuple(value.shape)
    if isinstance(value, tuple | list | dict):
        pairs = [plain_keys(item) for item in list(items_of(value))[:16]]
        return tuple(pair[0] for pair in pairs), (len(value), *(pair[1] for pair in pairs))
    if isinstance(value, PLAIN):
        return repr(value), None
    if isinstance(value, partial):
        given = [each for each in value.args if not isinstance(each, nn.Module)]
        return plain_keys([value.func, given, value.keywords])
    return id(getattr(value, "__func__", value)), None


class BlockState:
    """It is kept for as long as `is_current`, which is quick to ask.

    Blocks of one `kind` need one trial between them. Those that also have the same `sizes` give
    outputs of the same shapes. Both are numbers, from the table `known`. If `is_rough`, the kind
    leaves out transformers' `layer_idx`.
    """

    def __init__(self, block: nn.Module, known: dict[Hashable, int], is_rough: bool) -> None:
        self.parts, self.norms = modules_of(block), batch_norms_in(block)
        self.attributes = Snapshot(attributes_of(self.parts))
        # A recurrent layer lists its weights anew whenever they are replaced.
        self.watched = Snapshot(
            attributes_of(p for p in self.parts if not isinstance(p, nn.RNNBase))
        )
        tables = [table for part in self.parts for table in compat.tables_of(part)]
        self._members = Snapshot(table for table in tables if isinstance(table, dict))
        # Each parameter, buffer and other tensor, with the dict that has it, and its key there.
        self.tensors: list[tuple[Any, str, Tensor]] = [
            (table, name, item)
            for table in (*tables, *map(vars, self.parts))
            for name, item in table.items()
            if isinstance(item, Tensor)
        ]
        self.parameters = [place for place in self.tensors if isinstance(place[2], nn.Parameter)]
        self.trainable = [place[2].requires_grad for place in self.parameters]
        in_norms = {id(buffer) for norm in self.norms for buffer in norm.buffers()}
        others = (own for _, _, own in self.tensors if not isinstance(own, nn.Parameter))
        self.buffers = [own for own in others if id(own) not in in_norms]
        # What the step has computed, or a gradient by the batch's counts, needs the whole batch.
        self.is_glue = any(type(own) is Lazy or own.requires_grad for own in self.buffers) or any(
            vars(part).get("scale_grad_by_freq") for part in self.parts
        )
        settings: list[tuple[Any, ...]] = [
            (type(part), name, *plain_keys(item))
            for part in self.parts
            for name, item in (("", None), *vars(part).items())
            if name not in MODULE_INTERNALS and name not in _OURS
        ]
        settings += [(None, name, *plain_keys(item)) for _, name, item in self.tensors]
        index = [own[3] for own in settings if own[1] == "layer_idx"]
        settings = [own for own in settings if own[1] != "layer_idx"]
        general = (*(own[:3] for own in settings), *self.trainable)
        self.kind = known.setdefault((general, *index * (not is_rough)), len(known))
        self.sizes = known.setdefault((general, *(own[3] for own in settings)), len(known))

    def is_as_then(self) -> bool:
        """Whether the block has the same attributes, and trains the same weights."""
        trainable = [place[2].requires_grad for place in self.parameters]
        return trainable == self.trainable and self.attributes.is_current()

    def is_current(self) -> bool:
        return self._members.is_current() and self.is_as_then()

    def versions(self) -> list[int]:
        return list(map(compat.version_counter, self.buffers))
