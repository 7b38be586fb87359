"""Finds a model's blocks: the modules that Shoal cuts between, checkpoints and times."""

import fnmatch
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import nn
from torch.nn.utils import parametrize
from torchmetrics import Metric, MetricCollection

from shoal.strategies import compat
from shoal.strategies.errors import ShoalError, closest

METRIC_TYPES = (Metric, MetricCollection)
Patterns = str | Sequence[str] | None

_NEVER_CALLED = (nn.ModuleList, nn.ModuleDict)
_NO_BLOCKS = (nn.ParameterList, nn.ParameterDict, *METRIC_TYPES)


@dataclass(frozen=True)
class Blocks:
    """The blocks of `model`, in the order in which it declares them.

    `in_sequence` says they are the layers of a plain `nn.Sequential`, which run in this order.
    """

    model: nn.Module
    names: tuple[str, ...]
    modules: tuple[nn.Module, ...]
    in_sequence: bool = False
    fuses_head: bool = False  # with the loss, if it is a language model's
    compile: Mapping[str, Any] | None = None  # the arguments of `torch.compile`, for each block
    is_mixed: bool = False  # whether the steps run under autocast
    by_calls: bool = False  # whether every call of a block is a layer of its own

    def __len__(self) -> int:
        return len(self.modules)

    @cached_property
    def index(self) -> dict[nn.Module, int]:
        """Each block's first place in `modules`."""
        return {module: i for i, module in reversed(list(enumerate(self.modules)))}

    @cached_property
    def parts(self) -> dict[nn.Module, list[nn.Module]]:
        """Each block and all the modules in it."""
        return {block: list(block.modules()) for block in self.modules}

    @cached_property
    def outside(self) -> list[nn.Module]:
        """The modules that are in no block."""
        inside = {part for parts in self.parts.values() for part in parts}
        return [part for part in self.model.modules() if part not in inside]

    def name_of(self, block: nn.Module) -> str:
        return self.names[self.index[block]]


def is_sequential(model: object) -> bool:
    """Whether the model calls its layers in turn, each on the output of the one before."""
    return isinstance(model, nn.Sequential) and type(model).forward is nn.Sequential.forward


def _size(module: nn.Module) -> int:
    return sum(max(1, parameter.numel()) for parameter in module.parameters())


def _members(module: nn.Module) -> dict[str, nn.Module]:
    """The children that could be blocks, or hold some."""
    if parametrize.is_parametrized(module):
        return {}
    children = module.named_children()
    return {n: child for n, child in children if _size(child) and not isinstance(child, _NO_BLOCKS)}


def blocks_within(block: nn.Module) -> Iterator[nn.Module]:
    """What takes the place of a block that is opened: its children with weights or BatchNorm."""
    for child in () if parametrize.is_parametrized(block) else block.children():
        if isinstance(child, _NEVER_CALLED):
            yield from blocks_within(child)
        elif not isinstance(child, _NO_BLOCKS):
            has_norm = any(isinstance(part, compat.BatchNormBase) for part in child.modules())
            yield from [child] * bool(_size(child) or has_norm)


def _is_stack(module: nn.Module) -> bool:
    """Whether the module lists layers: a `ModuleList`, or a `Sequential` that repeats a type."""
    kinds = [type(child) for child in _members(module).values()]
    repeats = isinstance(module, nn.Sequential) and len(set(kinds)) < len(kinds)
    return repeats or isinstance(module, nn.ModuleList)


def _holds_stack(module: nn.Module) -> bool:
    return _is_stack(module) or any(map(_holds_stack, _members(module).values()))


def _find(
    module: nn.Module, prefix: str, total: int, keep_compiled: bool
) -> Iterator[tuple[str, nn.Module]]:
    members = _members(module)
    in_stack = _is_stack(module) and len(members) > 1
    for name, child in members.items():
        is_most = 2 * _size(child) > total and not isinstance(child, nn.MultiheadAttention)
        opens = isinstance(child, _NEVER_CALLED) or (
            not in_stack and bool(_members(child)) and (is_most or _holds_stack(child))
        )
        if opens and not (keep_compiled and compat.compiler_of(child)):
            yield from _find(child, f"{prefix}{name}.", total, keep_compiled)
        else:
            yield prefix + name, child


def _matches(name: str, pattern: str) -> bool:
    """As `fnmatch`, part by part, so that `*` does not match a dot."""
    parts, wanted = name.split("."), pattern.split(".")
    return len(parts) >= len(wanted) and all(
        map(fnmatch.fnmatchcase, parts[-len(wanted) :], wanted)
    )


def _named(model: nn.Module, patterns: Sequence[str]) -> dict[str, nn.Module]:
    """The outermost modules whose names end in one of the patterns, or whose class one names."""
    modules = {name: module for name, module in model.named_modules() if name}
    chosen: dict[str, nn.Module] = {}
    for pattern in patterns:
        found = {
            name: module
            for name, module in modules.items()
            if _matches(name, pattern) or type(module).__name__ == pattern
        }
        if not found:
            usual = next((name for name in find_blocks(model).names if name[-1].isdigit()), "*")
            guess = closest(pattern, modules) or usual.rstrip("0123456789").removesuffix("*") + "*"
            raise ShoalError(
                f"The pattern {pattern} of blocks matches no module of {type(model).__name__}.\n"
                f"Try strategy.blocks='[{guess}]', or leave it out."
            )
        for name, module in found.items():
            listed = module.named_children() if isinstance(module, _NEVER_CALLED) else ()
            chosen |= {f"{name}.{key}": child for key, child in listed} or {name: module}
    return {
        name: module
        for name, module in modules.items()
        if name in chosen and not any(name.startswith(f"{outer}.") for outer in chosen)
    }


def find_blocks(model: nn.Module, patterns: Patterns = None, keep_compiled: bool = False) -> Blocks:
    """Returns the modules that `patterns` name or, by default, those that the model repeats.

    Those are the layers of a plain `nn.Sequential`. In any other model they are the members of its
    lists of layers, and the other modules with parameters beside and above those lists.
    `keep_compiled` makes a compiled module one block, so that it runs as one graph.
    """
    whole = Blocks(model, (type(model).__name__,), (model,))
    if patterns:
        named = _named(model, [patterns] if isinstance(patterns, str) else patterns)
    elif keep_compiled and compat.compiler_of(model):
        return whole
    elif is_sequential(model):
        named = {n: child for n, child in compat.children_table(model).items() if child is not None}
        return Blocks(model, tuple(named), tuple(named.values()), in_sequence=True)
    else:
        named = dict(_find(model, "", _size(model), keep_compiled))
    return Blocks(model, tuple(named), tuple(named.values())) if named else whole
