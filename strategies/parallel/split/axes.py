"""The two axes within a replica's stage: `tensor` splits the weights, and `context` the tokens."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from shoal.strategies import compat
from shoal.strategies.attributes import replaced_attributes, replaced_class_attribute
from shoal.strategies.operands import call_with, operands
from shoal.strategies.parallel.mesh import Mesh
from shoal.strategies.parallel.split import products, vocabulary  # noqa: F401  (their handlers)
from shoal.strategies.parallel.split.axis import Axis
from shoal.strategies.parallel.split.cuts import Cut
from shoal.strategies.parallel.split.tensor import (
    SplitTensor,
    cannot_split,
    innermost,
    part_of,
    whole,
    wrapped,
    wrapping_of,
)
from shoal.strategies.rules.placements import Rows


def _checkpoint_on_parts(usual: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """torch saves the function's arguments, which are the last of `args`, and may detach them."""
    wrappings = list(map(wrapping_of, args))

    def on_parts(*parts: Any, **named: Any) -> Any:
        return function(*map(wrapped, parts, wrappings[len(wrappings) - len(parts) :]), **named)

    return usual(on_parts, *map(innermost, args), **kwargs)


class Axes:
    """Without a mesh, both are simulated."""

    def __init__(self, tensor: int = 1, context: int = 1, mesh: Mesh | None = None) -> None:
        self.tensor, self.context = (
            Axis(depth, size, *(mesh.index(name), mesh.group(name)) if mesh and size > 1 else ())
            for depth, (name, size) in enumerate((("tensor", tensor), ("context", context)))
        )
        self.all = [axis for axis in (self.tensor, self.context) if axis.size > 1]
        self.is_first = not (self.tensor.index or self.context.index)

    @contextmanager
    def simulated(self) -> Iterator[None]:
        with self.tensor.simulated(), self.context.simulated():
            yield

    @staticmethod
    def has_tokens(shape: Sequence[int], dtype: torch.dtype) -> bool:
        return len(shape) == 2 + dtype.is_floating_point

    def token_cut(self, shape: Sequence[int], dtype: torch.dtype, rows: Any) -> Cut | None:
        """For ids (samples, tokens), and for activations (samples, tokens, width).

        `rows` says whether the first two dimensions are the other way round. A wrong guess only
        costs time, since a tensor is gathered wherever its parts will not do.
        """
        if self.context.size == 1 or not self.has_tokens(shape, dtype):
            return None
        dim = int(rows.dim != 1 if type(rows) is Rows else shape[1] > 1)
        is_long = shape[dim] >= self.context.size
        return Cut.even(dim, shape[dim], self.context.size) if is_long else None

    def with_split_tokens(self, tensor: Tensor, rows: Any) -> Tensor:
        if type(tensor) is SplitTensor or not (
            cut := self.token_cut(tensor.shape, tensor.dtype, rows)
        ):
            return tensor
        return SplitTensor(part_of(tensor, self.context, cut), self.context, cut)

    def part_to_send(self, tensor: Any, cut: Cut | None) -> Tensor:
        """To the next stage, which knows no more than the `token_cut`."""
        is_ready = type(tensor) is SplitTensor and (tensor.axis, tensor.cut) == (self.context, cut)
        if is_ready:
            return whole(tensor.part)
        return cut.take(whole(tensor), self.context.index) if cut else whole(tensor)

    @contextmanager
    def in_block(self) -> Iterator[None]:
        """Refuses a write that a gathered copy would hide from its parts, or the reverse."""
        with replaced_class_attribute(SplitTensor, "viewed", viewed := []):  # type: ignore[var-annotated]
            yield
        if any(compat.version_counter(tensor) != version for tensor, version in viewed):
            raise cannot_split("writes to some tokens or features of a tensor through a view")

    @contextmanager
    def watching_functions(self) -> Iterator[None]:
        """Autograd functions and checkpoints take no torch function, and would lose a gradient."""
        apply: Any = classmethod(lambda cls, *args, **kwargs: self._apply(cls, args, kwargs))
        saving_parts = partial(_checkpoint_on_parts, getattr(*compat.CHECKPOINT_GENERATOR))
        with (
            replaced_class_attribute(compat.FUNCTION_BASE, "apply", apply),
            replaced_attributes([(*compat.CHECKPOINT_GENERATOR, saving_parts)]),
        ):
            yield

    def _apply(self, function: Any, args: Any, kwargs: Any) -> Any:
        """It gets whole tensors. The user's also gets whole gradients, as it may not be linear."""
        if function is CheckpointFunction:
            return checkpoint(args[0], *args[2:], use_reentrant=False, preserve_rng_state=args[1])
        apply = super(compat.FUNCTION_BASE, function).apply  # type: ignore[misc]
        tensors = operands(args, kwargs)
        if function.__module__.startswith(("torch.", "shoal.strategies.")):
            is_split = any(type(each) is SplitTensor for each in tensors)
            given = list(map(whole, tensors)) if is_split else None
            return call_with(apply, args, kwargs, given) if given else apply(*args, **kwargs)
        given = [each.view_as(each) if each.requires_grad else each for each in map(whole, tensors)]
        versions = list(map(compat.version_counter, given))
        outputs = operands([result := call_with(apply, args, kwargs, given)])
        is_written = versions != list(map(compat.version_counter, given))
        if is_written or any(type(each) is SplitTensor for each in outputs):
            raise cannot_split(f"calls {function.__name__}, an autograd function with side effects")
        with compat.no_torch_function():
            for each in (each for each in given if each.grad_fn and not self.is_first):
                each.register_hook(lambda grad: grad if grad is None else torch.zeros_like(grad))
            for each in (each for each in outputs if each.requires_grad):
                each.register_hook(self._whole_gradient)
        return result

    def _whole_gradient(self, grad: Tensor | None) -> Tensor | None:
        for axis in self.all if grad is not None else ():
            grad = axis.sum(grad)  # type: ignore[arg-type]
        return grad
