"""Autograd functions and torch's checkpoint, which a step calls past any torch function mode."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch.utils.checkpoint import CheckpointFunction

from shoal.strategies import compat
from shoal.strategies.attributes import replaced_attributes, replaced_class_attribute
from shoal.strategies.graph import one_rank
from shoal.strategies.graph.lazy import Lazy
from shoal.strategies.operands import operands


class AutogradCalls:
    """`on_real_tensors(name, function, args, kwargs)` forces the arguments, and makes the call."""

    def __init__(self, is_immediate: bool, on_real_tensors: Callable[..., Any]) -> None:
        self._is_immediate, self._on_real_tensors = is_immediate, on_real_tensors
        self.is_checkpointing = False  # whether the model's own code has asked for that

    def watching_checkpoints(self) -> AbstractContextManager[None]:
        usual = getattr(*compat.CHECKPOINT_GENERATOR)

        def checkpointing(*args: Any, **kwargs: Any) -> Any:
            return usual(*args, **kwargs) if Lazy.record is None else self._checkpointing()

        return replaced_attributes([(*compat.CHECKPOINT_GENERATOR, checkpointing)])

    def _checkpointing(self) -> Iterator[None]:
        """Stands in for torch's checkpoint, and passes the request on to the blocks within it."""
        outer, self.is_checkpointing = self.is_checkpointing, True
        try:
            yield
        finally:
            self.is_checkpointing = outer

    def watching_functions(self) -> AbstractContextManager[None]:
        apply: Any = classmethod(lambda cls, *args, **kwargs: self._apply(cls, args, kwargs))
        return replaced_class_attribute(compat.FUNCTION_BASE, "apply", apply)

    def _apply(self, function: Any, args: Any, kwargs: Any) -> Any:
        """An autograd function has its own backward pass, so it gets the whole batch."""
        apply = super(compat.FUNCTION_BASE, function).apply  # type: ignore[misc]
        if Lazy.record is None:
            return apply(*args, **kwargs)
        if function is CheckpointFunction and not self._is_immediate:
            with contextmanager(self._checkpointing)():
                return args[0](*args[2:])
        return self._on_real_tensors(function.__name__, partial(_applied, apply), args, kwargs)


def _applied(apply: Any, /, *args: Any, **kwargs: Any) -> Any:
    with one_rank.acting():
        result = apply(*args, **kwargs)
    for node in {each.grad_fn for each in operands([result])} - {None}:
        assert node is not None
        node.register_prehook(one_rank.enter)
        node.register_hook(one_rank.leave)
        node.register_hook(_no_zeros_for_none)
    return result


def _no_zeros_for_none(inputs: Any, outputs: Any) -> Any:
    """A segment may pass None to an autograd function, which would go on with zeros."""
    return (None,) * len(inputs) if all(grad is None for grad in outputs) else None
