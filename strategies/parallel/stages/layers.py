"""An outline: the order in which a step calls its blocks, and what joins one call to the next."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn

from shoal.strategies.errors import ShoalError, plural
from shoal.strategies.model.blocks import Blocks
from shoal.strategies.model.deferred_init import named_tensors
from shoal.strategies.parallel.layout import as_override
from shoal.strategies.pipeline.transcript import Ref


@dataclass
class Outline:
    """What the scout found. A *layer* is one call of a block, with the glue that follows it.

    Cut `i` lies after layer `i`. Without a scout, the blocks are taken to run in their own order.
    """

    calls: list[int]  # for each layer, its block's place in `Blocks`
    barred: dict[int, str] = field(default_factory=dict)  # cuts that cannot be made, and why
    users: dict[str, set[int]] | None = None  # the layers that use each parameter and buffer
    events: list[str] = field(default_factory=list)  # the names in a training step's transcript
    last_use: dict[Ref, int] = field(default_factory=dict)  # the layer, for each derived tensor
    sent: list[tuple[int, int]] = field(default_factory=list)  # bytes and tensors, at each cut
    python_s: list[float] = field(default_factory=list)  # each layer's waits between operations

    @classmethod
    def assumed(cls, blocks: Blocks) -> "Outline":
        return cls(list(range(len(blocks))))

    def __len__(self) -> int:
        return len(self.calls)

    def names(self, blocks: Blocks) -> list[str]:
        return [blocks.names[index] for index in self.calls]

    def layers_of(self, blocks: Blocks) -> dict[nn.Module, list[int]]:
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
        for block, layers in self.layers_of(blocks).items():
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
        if (most := len(self) - len(self.barred)) >= stages:
            return
        model = type(blocks.model).__name__
        if self.barred:
            why, fixes = next(iter(self.barred.values())), []
        else:
            names = ", ".join(self.names(blocks)[:3]) or "none"
            why = f"its step makes only {plural(len(self), 'call')} of a block ({names})"
            fixes = [f"{prefix}blocks, to name smaller modules that it calls"]
        fixes = [*([f"{prefix}stages={most} schedule=1f1b"] if most > 1 else []), *fixes]
        raise ShoalError(
            f"{model} cannot be cut into {stages} stages: {why}.\n"
            f"Try {', or '.join(['strategy=ddp (DataParallelStrategy)', *fixes])}."
        )

    def check_balance(self, blocks: Blocks, balance: Sequence[int], fitting: list[int]) -> None:
        """Raises unless `balance` covers the layers, and makes no barred cut. `fitting` does."""
        given, end = f"balance={as_override(balance)}", 0
        fix = f"Try strategy.balance={as_override(fitting)}, or strategy.balance=auto."
        if sum(balance) != len(self):
            raise ShoalError(
                f"{given} adds up to {sum(balance)}, but the model makes "
                f"{plural(len(self), 'call')} of its blocks.\n{fix}"
            )
        for count in balance:
            if (end := end + count) - 1 in self.barred:
                after = self.names(blocks)[end - 1]
                raise ShoalError(f"{given} cuts after {after}, but {self.barred[end - 1]}.\n{fix}")
