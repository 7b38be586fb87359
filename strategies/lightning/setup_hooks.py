"""Lightning's `setup` hooks run before a strategy has made the weights, or cut the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch.overrides import TorchFunctionMode

from shoal.strategies import compat
from shoal.strategies.attributes import replaced_attributes
from shoal.strategies.model.deferred_init import is_deferred, materialize_tensor, named_tensors
from shoal.strategies.operands import (
    READS_SHAPE,
    READS_TYPE,
    op_name,
    operands,
)
from shoal.strategies.packages import package_of

_NEEDS_NO_VALUES = READS_TYPE | READS_SHAPE | {"requires_grad", "requires_grad_", "grad"}


class _MaterializeOnUse(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op_name(func)
        sets_flag = name == "__set__" and not isinstance(args[1], torch.Tensor)
        if name not in _NEEDS_NO_VALUES and not sets_flag:
            for tensor in filter(is_deferred, operands(args, kwargs)):
                materialize_tensor(tensor)
        return func(*args, **(kwargs or {}))


def _averagers(module: LightningModule) -> list[Any]:
    callbacks = module.trainer.callbacks  # type: ignore[attr-defined]
    known = package_of(module).callbacks
    kinds = known.WeightAveraging, known.StochasticWeightAveraging
    return [callback for callback in callbacks if isinstance(callback, kinds)]


@contextmanager
def before_weights(module: LightningModule) -> Iterator[None]:
    """Makes a deferred tensor when a hook first uses it. Skips the `setup` of weight averaging."""
    with replaced_attributes((each, "setup", lambda *_, **__: None) for each in _averagers(module)):
        if any(is_deferred(tensor) for _, tensor in named_tensors(module)):
            with _MaterializeOnUse():
                yield
        else:
            yield


@contextmanager
def with_an_optimizer(strategy: Strategy) -> Iterator[None]:
    """Gives the strategy an optimizer and a scheduler, to trace a step that logs its rate."""
    optimizer, before = torch.optim.SGD([torch.zeros(1)], lr=0.0), strategy.optimizers
    schedule = LRSchedulerConfig(torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0))
    strategy.optimizers = [optimizer]
    try:
        with replaced_attributes([(strategy, "lr_scheduler_configs", [schedule])]):
            yield
    finally:
        strategy.optimizers = before


def set_up_averaging(module: LightningModule) -> None:
    """Lets weight averaging copy the module, now that it has just this rank's weights."""
    stage = module.trainer.state.fn
    with replaced_attributes(compat.as_if_moved(module, torch.device("cpu"), None)):  # as it was
        for callback in _averagers(module):
            callback.setup(module.trainer, module, stage)
