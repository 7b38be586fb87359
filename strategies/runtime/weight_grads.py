"""Defers the weight gradients of linear layers, so that a backward pass can be split in two.

torch splits a backward pass by walking the autograd graph, keeping it, and running parts of it
again for each group of parameters. Under activation checkpointing, every such run recomputes the
activations. Here the graph runs once and is freed, and each `nn.Linear` queues a `DeferredGrad`:
the operands of the matrix multiplication that gives its weight gradient. The result is added
straight into `weight.grad`, with no temporary of the weight's size. Schedules that defer nothing
add it in the same way, so that the choice of schedule does not change the rounding.

A small layer is left to autograd: going through Python would cost the host more than it saves.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import handle_torch_function

from shoal.strategies import compat
from shoal.strategies.graph.lazy import Lazy
from shoal.strategies.model.forward_override import ForwardOverride
from shoal.strategies.model.shared_casts import as_autocast
from shoal.strategies.parallel.split.products import product
from shoal.strategies.parallel.split.tensor import SplitTensor
from shoal.strategies.runtime.embedding_grads import DeferredEmbedding, PendingEmbeddingGrads

DeferredGrad = tuple[nn.Parameter, Tensor, Tensor]  # a weight, whose gradient is `[1].t() @ [2]`

SMALLEST_WEIGHT = 128 * 128
_CONV1D = ("Conv1D", "transformers.pytorch_utils")


class _Linear(torch.autograd.Function):
    """The backward pass of `F.linear`, which can queue the weight gradient. The weight may be
    transposed, as in GPT-2's `Conv1D`.

    The caller gives the output its values afterwards. A recomputation stops at the last tensor
    that is saved, so as with torch's own layer it then skips a block's last product.

    It makes few torch calls: each is slow, as the matmul before it has emptied the CPU's caches.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, owner: "WeightGrads", is_transposed: bool
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.weight, ctx.owner = weight, owner  # checkpointing restores only a copy of `weight`
        ctx.is_transposed = is_transposed
        return x.new_empty_strided((*x.shape[:-1], weight.shape[is_transposed]), (0,) * x.dim())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        weight = weight.t() if ctx.is_transposed else weight
        (needs_x, _, needs_bias, *_), (outputs, inputs) = ctx.needs_input_grad, weight.shape
        grad = grad.reshape(-1, outputs)
        weight = weight if weight.dtype == grad.dtype else weight.to(grad.dtype)
        grad_x = grad.mm(weight).view(x.shape) if needs_x else None
        grad_bias = grad.sum(0) if needs_bias else None
        rows = (x.detach() if (defers := ctx.owner.may_defer()) else x).reshape(-1, inputs)
        left, right = (rows, grad) if ctx.is_transposed else (grad, rows)
        if defers:
            ctx.owner.queue((ctx.weight, left, right))
        return grad_x, None if defers else left.t() @ right, grad_bias, None, None


def is_linear(module: nn.Module) -> bool:
    """Whether it is a plain `nn.Linear`, or transformers' `Conv1D`."""
    kind = type(module)
    return kind is nn.Linear or (kind.__name__, kind.__module__) == _CONV1D


def is_intercepted(module: Any) -> bool:
    is_known = type(module) is nn.Embedding or is_linear(module)
    return is_known and module.weight.numel() >= SMALLEST_WEIGHT


def _is_deferrable(weight: Tensor, input: Tensor) -> bool:
    return not (
        torch.compiler.is_compiling()
        or Lazy.record is not None  # the layer is opened, and this is glue
        or compat.in_functorch_transform()
        or type(weight) is not nn.Parameter
        or not (weight.requires_grad and weight.is_floating_point() and weight.is_contiguous())
        or type(input) is SplitTensor
        or input.is_nested
        or input.layout != torch.strided
    )


class WeightGrads:
    """Takes over linear and embedding layers, so that their weight gradients can be deferred.

    Run the forward pass within `intercepting`, and the backward pass within `deferring`.
    """

    def __init__(self) -> None:
        self.queue: Callable[[DeferredGrad], None] | None = None
        self.rows: PendingEmbeddingGrads | None = None

    def intercepting(
        self, parts: Iterable[nn.Module], override: ForwardOverride | None = None
    ) -> AbstractContextManager[None]:
        """Replaces the `forward` of the linear and embedding layers among `parts`.

        A caller that does this repeatedly passes its own `override`. Kept here, that would make a
        reference cycle that holds on to the layers.
        """
        override = override or ForwardOverride(self.forward)
        return override.on(filter(is_intercepted, parts))

    def may_defer(self) -> bool:
        """Whether the current backward pass may defer weight gradients.

        One that the model runs itself, with `torch.autograd.grad` or `create_graph`, may not.
        """
        is_whole = compat.is_whole_backward()
        return self.queue is not None and is_whole and not torch.is_grad_enabled()

    def forward(self, module: nn.Module, input: Tensor) -> Tensor:
        return (self._embedding if type(module) is nn.Embedding else self._linear)(module, input)

    def _embedding(self, table: Any, input: Tensor) -> Tensor:
        is_special = table.sparse or table.scale_grad_by_freq or table.max_norm is not None
        if is_special or not _is_deferrable(table.weight, input):
            return nn.Embedding.forward(table, input)
        output = DeferredEmbedding.apply(input.reshape(-1), table.weight, table.padding_idx, self)
        return output.view(*input.shape, output.shape[1])

    def _linear(self, linear: Any, input: Tensor) -> Tensor:
        weight, is_transposed = linear.weight, type(linear) is not nn.Linear
        if SplitTensor in (type(input), type(weight)) and Lazy.record is None:
            given = partial(self._multiply, is_transposed), input, weight, linear.bias
            return handle_torch_function(product, (input, weight), *given, is_transposed)
        if not _is_deferrable(weight, input):
            return type(linear).forward(linear, input)
        return self._multiply(is_transposed, input, weight, linear.bias)

    def _multiply(self, is_transposed: bool, input: Tensor, weight: Tensor, bias: Any) -> Tensor:
        if not _is_deferrable(weight, input):  # the weight is whole, and this is a part of it
            return F.linear(input, weight.t() if is_transposed else weight, bias)
        device = "cpu" if input.is_cpu else input.device.type
        if torch.is_autocast_enabled(device) and input.dtype != torch.float64:
            input = as_autocast(input).to(torch.get_autocast_dtype(device))
        output: Tensor = _Linear.apply(input, weight, bias, self, is_transposed)
        with torch.no_grad():
            output.data = F.linear(input, weight.t() if is_transposed else weight, bias)
        return output

    @contextmanager
    def deferring(
        self,
        queue: Callable[[DeferredGrad], None] | None = None,
        rows: PendingEmbeddingGrads | None = None,
    ) -> Iterator[None]:
        """Sends the block's linear weight gradients to `queue`, and its embeddings' to `rows`.

        With no arguments, it turns deferral off.
        """
        outer, self.queue, self.rows = (self.queue, self.rows), queue, rows
        try:
            yield
        finally:
            self.queue, self.rows = outer


def accumulate_weight_grad(deferred: DeferredGrad) -> None:
    """Computes a deferred weight gradient, and adds it to `weight.grad`.

    Call it with grad mode off, as it is in a backward pass.
    """
    weight, grad, x = deferred
    if (so_far := weight.grad) is None:
        weight.grad = (grad.t() @ x).to(weight.dtype)
    elif so_far.dtype == grad.dtype and not so_far.is_sparse:
        so_far.addmm_(grad.t(), x)
    else:
        weight.grad = (grad.t() @ x).to(weight.dtype).add_(so_far)


@torch.no_grad()
def accumulate_weight_grads(
    queue: list[DeferredGrad], add: Callable[[DeferredGrad], None] = accumulate_weight_grad
) -> None:
    while queue:
        add(queue.pop(0))
