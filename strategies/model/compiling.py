"""Compiles a model block by block, and leaves its modules and their names as they are.

Shoal's own work between the blocks then stays out of the graphs, and a block that repeats is
compiled once.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from shoal.strategies import compat
from shoal.strategies.attributes import replaced_attributes
from shoal.strategies.errors import ShoalError
from shoal.strategies.model.blocks import Blocks

# Blocks of several types may share one `forward`. Each needs a graph for training and one for
# validation, each for the first shape, for any shape and for a single sample.
_GRAPHS_PER_FUNCTION = 64


def check_no_cuda_graphs(settings: Mapping[str, Any]) -> None:
    """For a step that calls a block again before its backward pass, or that moves its weights."""
    options = settings.get("options") or {}
    if settings.get("mode") in ("reduce-overhead", "max-autotune") or options.get(
        "triton.cudagraphs"
    ):
        raise ShoalError(
            f"compile={dict(settings)} records CUDA graphs, in which one micro-batch would "
            "overwrite the outputs of the one before.\n"
            'Try compile={"mode": "max-autotune-no-cudagraphs"}, or compile=True.'
        )


def _compiler(settings: Mapping[str, Any]) -> Callable[[Any], Any]:
    """Unless the settings say otherwise, dropout draws the masks that it does without compiling."""
    is_default = not {"backend", "mode", "options"} & settings.keys()
    options: dict[str, Any] = {"options": {"fallback_random": True}} if is_default else {}
    return partial(torch.compile, **settings, **options)


def _is_one_operation(block: nn.Module) -> bool:
    return type(block).__module__.startswith("torch.nn.") and not compat.children_table(block)


def _explaining_failure(name: str, compiled: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
    try:
        return compiled(*args, **kw)
    except compat.compile_error() as error:
        reason = str(error).strip().partition("\n\n")[0]
        raise ShoalError(
            f"torch.compile has failed on {name}: {reason}\nTry compile=false."
        ) from error


def compiled(function: Callable[..., Any], name: str, blocks: Blocks) -> Callable[..., Any]:
    """Compiles a function as the blocks are. A failure has its `name`."""
    return partial(_explaining_failure, name, _compiler(blocks.compile or {})(function))


class CompiledBlocks:
    """`modules` has the blocks that are compiled.

    Those are the ones that the user has compiled, or a module that holds them, and with
    `blocks.compile` all the others.
    """

    def __init__(self, blocks: Blocks) -> None:
        self._compilers = {b: own for b in blocks.index if (own := compat.compiler_of(b))}
        self._calls = {block: compat.call_of(block) for block in self._compilers}
        # Whether a graph break is known to be allowed. Of the user's own settings, none is known.
        self.may_break = not (blocks.compile or {}).get("fullgraph") and not any(
            map(compat.compiler_of, blocks.model.modules())
        )
        self._changes: list[tuple[Any, str, Any]] = []
        for holder in blocks.outside:
            if compiler := compat.compiler_of(holder):
                for block in blocks.index.keys() & set(holder.modules()) - self._calls.keys():
                    self._compilers[block], self._calls[block] = compiler, compiler(block.forward)
                self._changes += compat.uncompiled(holder)
        for block in blocks.index if blocks.compile is not None else ():
            if block not in self._calls and not _is_one_operation(block):
                self._compilers[block] = partial(
                    compiled, name=blocks.name_of(block), blocks=blocks
                )
                self._calls[block] = self._compilers[block](block.forward)
        self.modules = set(self._calls)
        self.parts = {part for block in self.modules for part in block.modules()}
        self._parts = blocks.parts
        self._in_use = self._calls

    def call_of(self, block: nn.Module) -> Any:
        """What a block's call runs, without its own hooks."""
        return self._in_use.get(block) or block.forward

    def compiler_of(self, block: nn.Module) -> Any:
        """What compiles a function as the block is compiled, or None."""
        return self._compilers[block] if block in self._in_use else None

    def is_in_use(self, block: nn.Module) -> bool:
        return block in self._in_use

    @contextmanager
    def in_use(self, is_selective: bool) -> Iterator[None]:
        """A block runs as it is while it or a module within it has a hook, which must be seen.

        If `is_selective`, the compiler recomputes all but attention and matrix products.
        """
        calls = self._calls.items()
        self._in_use = {b: f for b, f in calls if not any(map(compat.has_hooks, self._parts[b]))}
        with (
            replaced_attributes(self._changes),
            compat.keeping_graphs(_GRAPHS_PER_FUNCTION) if self.modules else nullcontext(),
            compat.recomputing_cheap_operators()
            if is_selective and self.modules
            else nullcontext(),
        ):
            yield
