"""The layers of a step, between which a pipeline is cut: its calls of blocks, in their order.

Calls of one block that do not depend on each other are one layer.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from shoal.strategies.errors import ShoalError, plural
from shoal.strategies.model.blocks import Blocks
from shoal.strategies.model.deferred_init import named_tensors
from shoal.strategies.parallel.layout import as_override, even_balance


@dataclass
class Layers:
    """What a trace of the step has found. Cut `i` lies after layer `i`."""

    calls: list[int]  # for each layer, its block's place in `Blocks`
    users: dict[str, set[int]] | None = None  # the layers whose glue uses each parameter

    @classmethod
    def as_declared(cls, blocks: Blocks) -> "Layers":
        """For a step that has not been traced. Any other order still works, but more slowly."""
        return cls(list(range(len(blocks))))

    def __len__(self) -> int:
        return len(self.calls)

    def names(self, blocks: Blocks) -> list[str]:
        return [blocks.names[index] for index in self.calls]

    def of_blocks(self, blocks: Blocks) -> dict[nn.Module, list[int]]:
        """The layers of each block. One that was not called goes with the block declared before."""
        layers = defaultdict(list)
        for layer, index in enumerate(self.calls):
            layers[blocks.modules[index]].append(layer)
        latest = 0
        for block in blocks.modules:
            latest = layers.setdefault(block, [latest])[-1]
        return dict(layers)

    def holders(self, module: nn.Module, blocks: Blocks) -> dict[Tensor, set[int]]:
        """The layers that need each of the module's parameters and buffers."""
        holders: dict[Tensor, set[int]] = defaultdict(set)
        for block, layers in self.of_blocks(blocks).items():
            for _, tensor in named_tensors(block):
                holders[tensor].update(layers)
        may_be_anywhere = self.users is None and not blocks.in_sequence
        for name, tensor in named_tensors(module):
            holders[tensor] |= (self.users or {}).get(name, set())
            if not holders[tensor]:
                holders[tensor] = set(range(len(self))) if may_be_anywhere else {len(self) - 1}
        return dict(holders)

    def check_stages(self, blocks: Blocks, stages: int, prefix: str = "") -> None:
        """Raises unless there are enough places to cut at."""
        if (most := len(self)) >= stages:
            return
        names = ", ".join(self.names(blocks)[:3]) or "none"
        fixes = [f"{prefix}stages={most} schedule=1f1b"] if most > 1 else []
        fixes.append(f"{prefix}blocks, to name smaller modules that it calls")
        raise ShoalError(
            f"{type(blocks.model).__name__} cannot be cut into {stages} stages: its step makes "
            f"only {plural(most, 'call')} of a block ({names}).\n"
            f"Try {', or '.join(['strategy=ddp (DataParallelStrategy)', *fixes])}."
        )

    def check_balance(self, balance: Sequence[int]) -> None:
        if sum(balance) != len(self):
            even = as_override(even_balance(len(self), len(balance)))
            raise ShoalError(
                f"balance={as_override(balance)} adds up to {sum(balance)}, but the model makes "
                f"{plural(len(self), 'call')} of its blocks.\n"
                f"Try strategy.balance={even}, or strategy.balance=auto."
            )
