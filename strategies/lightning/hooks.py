"""Wraps the user's hooks, which on several ranks may use split weights, or gather results."""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from shoal.strategies.graph.lazy import Lazy
from shoal.strategies.packages import is_lightnings

_NOT_ON_EVERY_RANK = ("on_exception", "on_save_checkpoint", "on_load_checkpoint", "on_gpu")
_HOOKS = [
    name
    for name in sorted({*dir(Callback), *dir(LightningModule)})
    if name.startswith(("on_", "optimizer_", "configure_gradient", "lr_scheduler_step"))
    and name not in _NOT_ON_EVERY_RANK
]
# These get the steps' results, of which every rank has all.
OF_RESULTS = re.compile(r"on_(\w+_epoch|(validation|test|predict)(_batch)?)_end")


def users_hooks(trainer: Trainer) -> Iterator[tuple[Any, str]]:
    """The module and the callbacks, each with the name of a hook that is the user's code."""
    for owner in (trainer.lightning_module, *trainer.callbacks):  # type: ignore[attr-defined]
        for name in _HOOKS:
            hook = getattr(owner, name, None)
            is_ours = str(getattr(hook, "__module__", "")).startswith("shoal.")
            if callable(hook) and not (is_ours or is_lightnings(hook)):
                yield owner, name


def wrapped(hook: Any, context: Callable[[], AbstractContextManager[Any]]) -> Any:
    """A hook that a step calls, as in manual optimisation, is a part of that step."""

    @functools.wraps(hook)
    def in_context(*args: Any, **kwargs: Any) -> Any:
        if Lazy.record is not None:
            return hook(*args, **kwargs)
        with context():
            return hook(*args, **kwargs)

    return in_context
