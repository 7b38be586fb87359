"""Logits that are not computed unless something other than the fused loss reads them."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from shoal.strategies import compat
from shoal.strategies.errors import ShoalError
from shoal.strategies.head.linear_cross_entropy import linear_cross_entropy
from shoal.strategies.step import glue

_OF_LAYOUT = (glue.READS_TYPE | glue.READS_SHAPE) - {"__hash__"}
_OF_ITSELF = {"__hash__", "requires_grad", "grad_fn", "is_inference", "_version", "_base"}


class LazyLogits(Tensor):
    """Stands for `F.linear(hidden, weight, bias)`, whose shape and type it says that it has.

    Its memory and its place in the graph are those of `hidden`, which `linear_cross_entropy` gets
    in its place. Any other operation gets the logits, which the first one has `computed`.
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    product_dtype: torch.dtype
    computed: Tensor | None = None
    is_spent: bool = False

    @classmethod
    def of(cls, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Self:
        device = hidden.device.type
        is_cast = torch.is_autocast_enabled(device) and weight.dtype != torch.float64
        own = hidden.as_subclass(cls)
        own.hidden, own.weight, own.bias = hidden, weight, bias
        own.product_dtype = torch.get_autocast_dtype(device) if is_cast else weight.dtype
        return own

    def _layout(self) -> Tensor:
        shape = *self.hidden.shape[:-1], self.weight.shape[0]
        return self.hidden.new_empty((), dtype=self.product_dtype).expand(shape)

    def _values(self) -> Tensor:
        if self.is_spent:
            raise ShoalError(
                "The model's logits are read after the loss, which has not made them.\n"
                "Try task.fuse_head=false."
            )
        if self.computed is None:
            # As at the head's call. A checkpoint may repeat this within another operation.
            with (
                torch.set_grad_enabled(self.hidden.requires_grad),
                torch.autocast(self.hidden.device.type, enabled=False),
                saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
            ):
                parts = self.hidden, self.weight, self.bias
                cast: Any = (None if t is None else t.to(self.product_dtype) for t in parts)
                self.computed = F.linear(*cast)
        return self.computed

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = glue.op_name(func), kwargs or {}
        if func is linear_cross_entropy:
            args[0].is_spent = args[0].computed is None
            return func(args[0].hidden, *args[1:], **kwargs)
        if name in _OF_ITSELF:
            return compat.NO_TORCH_FUNCTION(func, types, args, kwargs)
        read = cls._layout if name in _OF_LAYOUT else cls._values
        args, kwargs = glue.map_operands(lambda t: read(t) if type(t) is cls else t, (args, kwargs))
        return func(*args, **kwargs)
