"""A weight that is gathered outside a step is a copy, whose gradient would be lost."""

import torch
from torch import Tensor

from shoal.strategies.errors import ShoalError


def without_gradient(copy: Tensor, weight: Tensor, name: str) -> Tensor:
    """Returns the copy, which refuses a backward pass that would train the weight."""

    def refuse(_: Tensor) -> None:
        raise ShoalError(
            f"A backward pass outside a step has reached {name}, of which this rank has only a "
            "copy.\nTrain in training_step. For an input's gradient, call torch.autograd.grad."
        )

    if weight.requires_grad and torch.is_grad_enabled():
        copy.requires_grad_().register_hook(refuse)
    return copy
