"""Logits that are not computed unless something other than the fused loss reads them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function

from shoal.strategies import compat
from shoal.strategies import operands as glue
from shoal.strategies.errors import ShoalError
from shoal.strategies.model.linear_cross_entropy import Options, linear_cross_entropy

_NEEDS_NO_VALUES = glue.READS_TYPE | glue.READS_SHAPE
_NEEDS_NO_VALUES |= {"requires_grad", "grad_fn", "is_inference", "_version", "_base"}
# These go to a tensor's memory, and not through the dispatcher.
_NEEDS_MEMORY = {"numpy", "__array__", "tolist", "data_ptr", "untyped_storage", "__dlpack__"}
_NEEDS_MEMORY |= {"__repr__", "__deepcopy__", "__reduce_ex__", "__set__"}


def _refusal(what: str) -> ShoalError:
    return ShoalError(f"{what}, which a fused head does not allow.\nTry task.fuse_head=false.")


def _version_of(weight: Tensor) -> int:
    with compat.no_torch_function():  # or a pipeline's scout would give that of its draft
        return compat.version_counter(weight)


@dataclass(eq=False)
class HeadCall:
    """The arguments of the head's `F.linear`, as they were when the model called it."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype  # of the product
    version: int  # of the weight, which is too large to copy
    is_in_step: Callable[[], bool]
    values: Tensor | None = None

    def check(self) -> None:
        if not self.is_in_step():
            raise _refusal("The model's logits are first read after their batch has ended")
        if _version_of(self.weight) != self.version:
            raise _refusal("The model changes its head's weight after it has called the head")

    def compute(self) -> Tensor:
        if self.values is None:
            with (
                compat.with_torch_function(),  # by which a sharded weight is gathered
                glue.outside_glue(),
                torch.inference_mode(self.hidden.is_inference()),
                torch.no_grad(),
                torch.autocast(self.hidden.device.type, enabled=False),
            ):
                self.check()
                parts = self.hidden, self.weight, self.bias
                cast: Any = (None if t is None else t.to(self.dtype) for t in parts)
                self.values = F.linear(*cast)
        return self.values


class LazyLogits(Tensor):
    """Has the shape, type and gradient of the result of `call`, and no memory until it is read."""

    call: HeadCall

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Python's calls. One that only adds a hook reads the logits too."""
        if (name := glue.op_name(func)) not in _NEEDS_NO_VALUES:
            read = glue.map_operands(_values, (args, kwargs or {}))
            if name in _NEEDS_MEMORY:
                return func(*read[0], **read[1])
        if not all(issubclass(cls, kind) for kind in types):
            return NotImplemented  # so that the other class has its turn
        return compat.NO_TORCH_FUNCTION(func, types, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Every operator, from TorchScript and C++ too."""
        if torch.Tag.inplace_view in op.tags and isinstance(args[0], cls):
            raise _refusal(f"The model reshapes its logits in place, with {op}")
        args, kwargs = glue.map_operands(_values, (args, kwargs or {}))
        return op(*args, **kwargs)


def _values(tensor: Tensor) -> Tensor:
    return tensor.call.compute() if isinstance(tensor, LazyLogits) else tensor


class _LazyLinear(torch.autograd.Function):
    """Its backward pass runs only for logits that have been read."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, call: HeadCall) -> Tensor:
        # Not saved: a checkpoint would hold them as if for a backward pass that will run.
        ctx.operands = hidden, weight
        shape = *hidden.shape[:-1], weight.shape[0]
        logits = compat.wrapper_of(LazyLogits, shape, call.dtype, hidden.device)
        logits.call = call
        return logits

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.operands
        needs_hidden, needs_weight, needs_bias, _ = ctx.needs_input_grad
        rows, inputs = (t.reshape(-1, t.shape[-1]) for t in (grad, hidden.to(grad.dtype)))
        return (
            grad @ weight.to(grad.dtype) if needs_hidden else None,
            rows.t() @ inputs if needs_weight else None,
            rows.sum(0) if needs_bias else None,
            None,
        )


def lazy_linear(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, is_in_step: Callable[[], bool]
) -> Tensor:
    """`F.linear`, as `LazyLogits`. They can be read for as long as `is_in_step`."""
    device = hidden.device.type
    is_cast = torch.is_autocast_enabled(device) and weight.dtype != torch.float64
    dtype = torch.get_autocast_dtype(device) if is_cast else weight.dtype
    # The model may go on to change either in place.
    parts = hidden.clone(), weight, None if bias is None else bias.clone()
    call = HeadCall(*parts, dtype, _version_of(weight), is_in_step)
    return _LazyLinear.apply(*parts, call)


def fused_loss(logits: LazyLogits, weight: Tensor, target: Tensor, options: Options) -> Tensor:
    """Their summed cross-entropy. Shoal's function modes see one operation on the head's weight."""
    if compat.has_function_modes():
        return handle_torch_function(fused_loss, (), logits, weight, target, options)
    (call := logits.call).check()
    return linear_cross_entropy(call.hidden, weight, call.bias, target, options)
