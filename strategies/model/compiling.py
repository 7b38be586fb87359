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


class CompiledBlocks:
    """`calls` has what each block's call runs, and `modules` the blocks that are compiled.

    Those are the ones that the user has compiled, or a module that holds them, and with
    `blocks.compile` all the others.
    """

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self.calls = {block: compat.call_of(block) for block in blocks.index}
        self.modules = {block for block in blocks.index if compat.compiler_of(block)}
        self._changes: list[tuple[Any, str, Any]] = []
        for holder in blocks.outside:
            if compiler := compat.compiler_of(holder):
                for block in blocks.index.keys() & set(holder.modules()):
                    if not compat.compiler_of(block):
                        self.calls[block] = compiler(compat.call_of(block))
                        self.modules.add(block)
                self._changes += compat.uncompiled(holder)
        self._forwards: dict[nn.Module, Any] = {}
        if blocks.compile is not None:
            for block in blocks.index:
                if block not in self.modules and not _is_one_operation(block):
                    compiled = _compiler(blocks.compile)(block.forward)
                    name = blocks.name_of(block)
                    self._forwards[block] = partial(_explaining_failure, name, compiled)
        self.modules.update(self._forwards)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """A block runs as it is while a module within it has a hook, which must be seen."""
        forwards = [
            (block, "forward", forward)
            for block, forward in self._forwards.items()
            if not any(map(compat.has_output_hooks, self._blocks.parts[block][1:]))
        ]
        with (
            replaced_attributes(self._changes + forwards),
            compat.keeping_graphs(_GRAPHS_PER_FUNCTION) if self.modules else nullcontext(),
        ):
            yield
