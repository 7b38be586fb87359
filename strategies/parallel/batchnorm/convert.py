"""Synchronised BatchNorm for any model, in a plain loop or under Lightning's own strategies."""

from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist
from lightning.pytorch.plugins import LayerSync
from torch import Tensor, nn

from shoal.strategies.errors import ShoalError
from shoal.strategies.parallel.batchnorm.exchange import Exchange, new_subgroup
from shoal.strategies.parallel.batchnorm.moments import Moments, Running
from shoal.strategies.parallel.batchnorm.patching import (
    PatchedForward,
    batch_norms_in,
    local_kernel,
)
from shoal.strategies.parallel.batchnorm.sync_kernel import SyncKernel

Model = TypeVar("Model", bound=nn.Module)


class _Connection:
    """A SyncBatchNorm kernel that connects on first use.

    A model can therefore be converted before `torch.distributed` is initialised.
    """

    def __init__(self, group: Any = None, timeout: timedelta | None = None) -> None:
        self._group, self._timeout = group, timeout
        self._kernel: SyncKernel | None = None

    def __call__(
        self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, running: Running | None
    ) -> tuple[Tensor, Moments | None]:
        if not dist.is_initialized():
            return local_kernel(x, weight, bias, eps, running)
        if self._kernel is None:
            self._kernel = SyncKernel(Exchange(self._group or dist.group.WORLD, self._timeout))
        return self._kernel(x, weight, bias, eps, running)

    def __deepcopy__(self, memo: Any) -> "_Connection":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _Connection, (None, self._timeout)  # a group means nothing in another job


def convert_sync_batchnorm(
    model: Model, process_group: Any = None, timeout: timedelta | None = None
) -> Model:
    """Makes the model's BatchNorm layers train on the statistics of the whole group, in place.

    The layers keep their classes, parameters and state-dict keys. In eval mode they send nothing.
    """
    if isinstance(process_group, int | str):
        raise ShoalError(f"{process_group!r} is no process group.\nPass one from dist.new_group.")
    connection = _Connection(process_group, timeout)
    for layer in batch_norms_in(model):
        vars(layer)["forward"] = PatchedForward(layer, connection)
    return model


def revert_sync_batchnorm(model: Model) -> Model:
    """Undoes `convert_sync_batchnorm`, in place."""
    for layer in batch_norms_in(model):
        if isinstance(forward := vars(layer).get("forward"), PatchedForward):
            del vars(layer)["forward"]
            if forward.patched is not None:
                vars(layer)["forward"] = forward.patched
    return model


def is_synchronised(layer: nn.Module) -> bool:
    return isinstance(layer, nn.SyncBatchNorm) or isinstance(
        vars(layer).get("forward"), PatchedForward
    )


class SyncBatchNormPlugin(LayerSync):
    """Applies `convert_sync_batchnorm` under Lightning's own strategies.

    It suits a module with a `training_step` of its own: `Trainer(strategy="ddp", plugins=...)`.
    """

    def __init__(self, group_size: int | None = None, timeout: timedelta | None = None) -> None:
        self.group_size, self._timeout = group_size, timeout

    def apply(self, model: nn.Module) -> nn.Module:
        group = new_subgroup(self.group_size, self._timeout)
        return convert_sync_batchnorm(model, group, self._timeout)

    def revert(self, model: nn.Module) -> nn.Module:
        return revert_sync_batchnorm(model)
