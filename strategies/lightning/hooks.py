"""Wraps the user's hooks, which on several ranks may use split weights, or gather results."""

import dis
import functools
import inspect
import operator
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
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


def _reads_argument(hook: Any, index: int) -> bool:
    try:
        parameters = list(inspect.signature(hook).parameters.values())
        code = list(dis.get_instructions(inspect.unwrap(hook)))
    except (TypeError, ValueError):  # it is no function, so there is no telling
        return True
    rest = [each for each in parameters[:index] if each.kind is each.VAR_POSITIONAL]
    names = {each.name for each in rest or parameters[index : index + 1]}
    used = (each.argval for each in code if each.opcode in (*dis.haslocal, *dis.hasfree))
    return any(names & set(own if isinstance(own, tuple) else [own]) for own in used)


def loops_with_read_batches(trainer: Trainer) -> set[str]:
    """The loops, as hooks' names have them, in which a hook's code uses its argument `batch`."""
    return {
        loop
        for owner in (trainer.lightning_module, *trainer.callbacks)  # type: ignore[attr-defined]
        if not getattr(owner, "reads_only_totals", False)
        for loop in ("train", "validation", "test", "predict")
        for index, when in enumerate(("start", "end"), 2 * (owner is not trainer.lightning_module))
        if _reads_argument(getattr(owner, f"on_{loop}_batch_{when}"), index)
    }


class Wrapped:
    """Calls a hook in a context. One that a step calls is a part of that step, and needs none."""

    def __init__(self, hook: Any, context: Callable[[], AbstractContextManager[Any]]) -> None:
        functools.update_wrapper(self, hook)
        self._hook, self._context = hook, context

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._context() if Lazy.record is None else nullcontext():
            return self._hook(*args, **kwargs)

    def __reduce__(self) -> Any:
        """A copy or a pickle of its owner has the bare hook."""
        return operator.getitem, ([self._hook], 0)
