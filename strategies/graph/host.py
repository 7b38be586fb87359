"""What a recorder needs from whatever runs its graph: a training step, or the planner's trace."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol, TypeVar

import torch
from torch import Tensor, nn

from shoal.strategies.graph.nodes import Node, Stages, Value
from shoal.strategies.parallel.split.axes import Axes
from shoal.strategies.rules.placements import Piece

T = TypeVar("T")
# What the step does with a forced tensor: reads its numbers, computes with it, hooks it, or starts
# a backward pass from it.
Use = Literal["read", "compute", "hook", "backward"]


class Host(Protocol):
    device: torch.device
    seed: int
    axes: Axes | None  # if each block's weights or tokens are split
    # The tensors that ranks may lack, or whose gradients they sum. Each is listed under its own id,
    # and under that of any placeholder for it.
    weights: Mapping[int, Tensor]
    holds_weights: bool  # whether this rank has all of them, whole
    is_immediate: bool  # whether blocks run as they are called, since the batch is not cut at all
    is_tracing: bool  # whether the weights are yet to be made, and moved to the device
    own_samples: Piece  # all that this rank has loaded

    def force(self, values: Sequence[Value], cause: str, use: Use) -> list[Tensor]:
        """Computes the whole tensors, on every rank."""

    def in_backward(self) -> AbstractContextManager[None]:
        """Wraps a backward pass that the step's own code starts."""

    def use_gradient(self, tensor: Tensor, is_replaced: bool) -> None:
        """Called before the step's own code reads a real tensor's `grad`, or replaces it."""

    def update_statistics(self, buffers: list[Tensor]) -> None:
        """Gives BatchNorm's running statistics the updates of the calls so far."""

    def dtype_of(self, weight: Tensor) -> torch.dtype:
        """The weight's type in a step."""

    def stages_of(self, weight: Tensor) -> Stages:
        """The stages whose ranks hold the weight."""

    def stage_for(self, block: nn.Module, outer: nn.Module | None, lowest: int) -> int | None:
        """The stage for a call, from `lowest` on, or None. `outer` is an opened block round it."""

    def on_holder(self, block: nn.Module, stage: int, work: Callable[[], T]) -> T:
        """Runs `work` where the block has its weights. Every rank gets the result."""

    def run_block(self, node: Node, piece: Piece, args: Any, kwargs: Any) -> Any:
        """Calls a node's block, without its own hooks, in the state in which it was recorded."""

    def run_now(self, block: nn.Module, number: tuple[int, ...], args: Any, kwargs: Any) -> Any:
        """Calls a block on real tensors, if `is_immediate`."""

    def copy_of(self, tensor: Tensor) -> Tensor | None:
        """A whole copy of a weight or a buffer, or None if only other ranks hold it."""

    def store(self, weight: Tensor, values: Tensor) -> None:
        """Sets as much of a weight as this rank holds."""
