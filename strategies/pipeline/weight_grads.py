"""Lets a backward pass put off the weight gradients of its linear layers.

torch splits a backward pass by walking the autograd graph, keeping it, and running parts of it
again for each group of parameters. Every such run triggers a recomputation of its own. Here the
graph runs once and is freed, and each `nn.Linear` leaves its one large product for later. That
product is added straight into `weight.grad`, with no temporary of the weight's size. Schedules that
put nothing off add it in the same way, so that the choice among them does not change the rounding.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoal.strategies import compat
from shoal.strategies.model.forward_override import ForwardOverride
from shoal.strategies.pipeline.embedding_grads import Lookup, PendingRows

Product = tuple[nn.Parameter, Tensor, Tensor]  # weight, gradient of the output, input


class _Linear(torch.autograd.Function):
    """Each call of torch's from here counts, as the product before it has emptied the caches."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: nn.Parameter, bias: Tensor | None, owner: "WeightGrads"
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.weight, ctx.owner = weight, owner  # what a checkpoint gives back is only a copy
        return F.linear(x, weight, bias).detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        (of_x, _, of_bias, _), (outputs, inputs) = ctx.needs_input_grad, weight.shape
        grad = grad.reshape(-1, outputs)
        weight = weight if weight.dtype == grad.dtype else weight.to(grad.dtype)
        grad_x = grad.mm(weight).view(x.shape) if of_x else None
        grad_bias = grad.sum(0) if of_bias else None
        if not ctx.owner.may_put_off():
            return grad_x, grad.t() @ x.reshape(-1, inputs), grad_bias, None
        ctx.owner.queue((ctx.weight, grad, x.detach().reshape(-1, inputs)))
        return grad_x, None, grad_bias, None


def _is_plain(weight: Tensor, input: Tensor) -> bool:
    return not (
        torch.compiler.is_compiling()
        or compat.in_functorch_transform()
        or type(weight) is not nn.Parameter
        or not (weight.requires_grad and weight.is_floating_point() and weight.is_contiguous())
        or compat.has_grad_hooks(weight)  # a hook must see the gradient
        or input.is_nested
        or input.layout != torch.strided
    )


class WeightGrads:
    def __init__(self) -> None:
        self.queue: Callable[[Product], None] | None = None
        self.rows: PendingRows | None = None

    def intercepting(
        self, layers: Iterable[nn.Module], override: ForwardOverride | None = None
    ) -> AbstractContextManager[None]:
        """Within the block, plain linear layers and embeddings can put their gradients off.

        A caller that does this repeatedly passes its own `override`. Kept here, that would make a
        reference cycle that holds on to the layers.
        """
        override = override or ForwardOverride(self.forward)
        modules = (module for layer in layers for module in layer.modules())
        return override.on(m for m in modules if type(m) in (nn.Linear, nn.Embedding))

    def may_put_off(self) -> bool:
        """Not in a pass that the model runs itself, for some gradients only or for their graph."""
        is_whole = compat.is_whole_backward()
        return self.queue is not None and is_whole and not torch.is_grad_enabled()

    def forward(self, module: nn.Module, input: Tensor) -> Tensor:
        return (self._linear if type(module) is nn.Linear else self._look_up)(module, input)

    def _look_up(self, table: Any, input: Tensor) -> Tensor:
        is_special = table.sparse or table.scale_grad_by_freq or table.max_norm is not None
        if is_special or not _is_plain(table.weight, input):
            return nn.Embedding.forward(table, input)
        output = Lookup.apply(input.reshape(-1), table.weight, table.padding_idx, self)
        return output.view(*input.shape, output.shape[1])

    def _linear(self, linear: Any, input: Tensor) -> Tensor:
        weight = linear.weight
        if not _is_plain(weight, input):
            return F.linear(input, weight, linear.bias)
        device = "cpu" if input.is_cpu else input.device.type
        if torch.is_autocast_enabled(device) and input.dtype != torch.float64:
            input = input.to(torch.get_autocast_dtype(device))
        return _Linear.apply(input, weight, linear.bias, self)

    @contextmanager
    def queuing(
        self, queue: Callable[[Product], None] | None = None, rows: PendingRows | None = None
    ) -> Iterator[None]:
        """Backward passes within the block hand on their products, and their tables' rows."""
        outer, self.queue, self.rows = (self.queue, self.rows), queue, rows
        try:
            yield
        finally:
            self.queue, self.rows = outer


def add_product(product: Product) -> None:
    """Call it with gradients off, as they are in a backward pass."""
    weight, grad, x = product
    if (so_far := weight.grad) is None:
        weight.grad = (grad.t() @ x).to(weight.dtype)
    elif so_far.dtype == grad.dtype and not so_far.is_sparse:
        so_far.addmm_(grad.t(), x)
    else:
        weight.grad = (grad.t() @ x).to(weight.dtype).add_(so_far)


@torch.no_grad()
def add_products(queue: list[Product]) -> None:
    while queue:
        add_product(queue.pop(0))
