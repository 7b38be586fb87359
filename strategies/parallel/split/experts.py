"""Runs transformers' experts on a rank's own tokens.

They treat each token apart, which the rules cannot see, since they sort the tokens by expert.
"""

from typing import Any

from torch import Tensor, nn

from shoal.strategies.operands import map_call
from shoal.strategies.parallel.split.tensor import SplitTensor, part_of, whole


def experts_in(model: nn.Module) -> list[nn.Module]:
    """The modules that take (tokens, width), with each token's experts and their weights."""
    return [part for part in model.modules() if {"has_gate", "is_transposed"} <= vars(part).keys()]


def on_own_tokens(experts: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    hidden, forward = next(iter(args or kwargs.values())), type(experts).forward
    if type(hidden) is not SplitTensor or (hidden.axis.depth, hidden.cut.dim) != (1, 0):
        return forward(experts, *args, **kwargs)
    axis, cut = hidden.axis, hidden.cut

    def own(tensor: Tensor) -> Tensor:
        return part_of(tensor, axis, cut) if tensor.shape[:1] == hidden.shape[:1] else whole(tensor)

    args, kwargs = map_call(own, args, kwargs)
    return SplitTensor(whole(forward(experts, *args, **kwargs)), axis, cut)
