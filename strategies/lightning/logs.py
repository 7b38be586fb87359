"""Holds back what a step logs until its tensors have values."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from shoal.strategies.graph.lazy import Lazy
from shoal.strategies.packages import package_of

_OPTIONS = ("prog_bar", "logger", "on_step", "on_epoch", "reduce_fx")


def as_logged(value: Any) -> Any:
    """Makes a number a tensor on the host. Lightning would wait to copy it to the device."""
    dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
    return torch.tensor(value, dtype=dtype) if isinstance(value, int | float) else value


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1


@contextmanager
def without_sync(module: LightningModule) -> Iterator[None]:
    """Within the block, a logged value is not reduced over the ranks, which all have the same."""
    base = package_of(module).LightningModule
    usual = base.log
    base.log = lambda *args, **options: usual(*args, **options | {"sync_dist": False})
    try:
        yield
    finally:
        base.log = usual


class Logs:
    """`batch_size` is that of a value that states none, if Lightning would not see the batch's."""

    def __init__(self, module: LightningModule, batch_size: int | None) -> None:
        self._base, self._batch_size = package_of(module).LightningModule, batch_size
        self._calls: list[tuple[LightningModule, str, Any, dict[str, Any]]] = []

    @contextmanager
    def holding_back(self) -> Iterator[None]:
        """It replaces the base class's method, so that a module's own `log` runs as usual."""

        def log(module: Any, /, name: str, value: Any, *args: Any, **options: Any) -> None:
            if _is_scalar(value) and type(value) is not Lazy:  # the step may go on to change it
                value = value.detach().clone()
            options = dict(zip(_OPTIONS, args, strict=False)) | options
            self._calls.append((module, name, value, options))

        usual, self._base.log = self._base.log, log
        try:
            yield
        finally:
            self._base.log = usual

    @property
    def scalars(self) -> list[Tensor]:
        return [value for _, _, value, _ in self._calls if _is_scalar(value)]

    def release(self, on_host: Sequence[Tensor]) -> dict[str, tuple[Any, int | None]]:
        """Logs them, with `on_host` for the `scalars`. Returns each mean, and its batch size.

        Every rank has the whole batch's value, so none is reduced over the ranks.
        """
        copies, means = iter(on_host), {}
        for module, name, value, options in self._calls:
            value = next(copies) if _is_scalar(value) else as_logged(value)
            size = options.get("batch_size") or self._batch_size
            options |= {"sync_dist": False, "batch_size": size}
            self._base.log(module, name, value, **options)
            if _is_scalar(value) and options.get("reduce_fx", "mean") == "mean":
                means[name] = value, size
        return means
