"""Converts a pipeline's balance that counts the layers that a model used to have."""

import itertools

from torch import nn

from shoal.strategies.model.blocks import find_blocks
from shoal.trainer.config.schema import Config
from shoal.trainer.protocol.checkpoint import Checkpoint
from shoal.trainer.tuning.former_names import former_name_in


def _blocks_per_former_layer(model: nn.Module) -> list[int]:
    """Such as [2, 1, 1, 2], where `embed` and `head` have become two blocks each."""
    former_name = former_name_in(model)

    def former_layer(block: str) -> list[str]:
        parts = former_name(block).split(".")
        pairs = enumerate(zip(parts, block.split("."), strict=False), 1)
        return parts[: next((depth for depth, (then, now) in pairs if then != now), None)]

    layers = itertools.groupby(find_blocks(model).names, former_layer)
    return [len(list(blocks)) for _, blocks in layers]


def convert(config: Config, model: nn.Module, saved: Checkpoint | None) -> None:
    """Changes `strategy.balance`, and the checkpoint's, so that they cut where they used to."""
    if config.strategy.blocks or not any(hasattr(part, "former_name") for part in model.modules()):
        return
    sizes = _blocks_per_former_layer(model)
    for owner in (config.strategy, saved.metadata) if saved else (config.strategy,):
        if isinstance(owner.balance, list) and sum(owner.balance) == len(sizes):
            rest = iter(sizes)
            owner.balance = [sum(itertools.islice(rest, layers)) for layers in owner.balance]
