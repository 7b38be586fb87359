"""The part of every strategy between a backward pass and the next step: clipping, and optimizers.

Under manual optimisation the step's own code calls these, while it is being recorded.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from shoal.strategies.attributes import replaced_attributes
from shoal.strategies.graph.lazy import Lazy
from shoal.strategies.lightning.loading import LoadingStrategy
from shoal.strategies.parallel.stages.absent import Absent
from shoal.strategies.runtime.clipping import clip_gradients, squared_norm
from shoal.strategies.runtime.gradient_step import ManualStep
from shoal.strategies.runtime.loss_scale import LossScale

Closure = Callable[[], Any]


def _parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _with_gradients(optimizer: Optimizer) -> list[nn.Parameter]:
    held = (p for p in _parameters_of(optimizer) if not isinstance(p, Absent))
    return [p for p in held if p.grad is not None]


class UpdatingStrategy(LoadingStrategy):
    loss_scale: LossScale
    _manual_step: ManualStep | None = None  # while one is running

    def updates(self, optimizer: Optimizer, parameter: Tensor) -> bool:
        """Whether the optimizer updates the parameter on this rank, and so has its state."""
        return not isinstance(parameter, Absent)

    def _optimised(self) -> list[nn.Parameter]:
        return [p for optimizer in self.optimizers for p in _parameters_of(optimizer)]

    def _show_gradients(self, are_used: bool = True) -> None:
        """Called once gradients are in place. `are_used` says whether any code may look."""

    def _hide_gradients(self) -> None:
        """Takes away what `_show_gradients` has added."""

    def _before_update(self, optimizer: Optimizer) -> None:
        """Called within an optimizer's step, once the hooks and the clipping have run."""

    def _after_update(self, optimizer: Optimizer) -> None:
        """Undoes `_before_update`. It may be called again, and then does nothing."""

    def _outside_hook(self) -> AbstractContextManager[None]:
        """For Shoal's own work, when a hook such as the module's `optimizer_step` calls for it."""
        return nullcontext()

    def _squared_norm(self, parameters: list[nn.Parameter]) -> Tensor:
        """Of their gradients, with those of the parts that other ranks hold."""
        return squared_norm((p.grad for p in parameters), self.root_device)

    def grad_norm(self, optimizer: Optimizer) -> Tensor:
        """The norm of all the gradients that the optimizer takes. Every rank must call it."""
        return self._squared_norm(_with_gradients(optimizer)).sqrt()

    def _clip_gradients(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        step, norm = self._manual_step, functools.partial(self.grad_norm, optimizer)
        with self._outside_hook(), step.recorder.suspended() if step else nullcontext():
            clip_gradients(_with_gradients(optimizer), norm, *args, **kwargs)

    def optimizer_step(
        self, optimizer: Optimizer, closure: Closure, model: Any = None, **kwargs: Any
    ) -> Any:
        step = super().optimizer_step

        def run(recorded: Closure) -> Any:
            def unscaled() -> Any:
                loss = recorded()
                if self.loss_scale.is_on and not self.module.automatic_optimization:
                    self._hide_gradients()
                    self.loss_scale.unscale(optimizer)
                    self._show_gradients()
                return loss

            with self.loss_scale.in_step():
                return step(optimizer, unscaled, model, **kwargs)

        with self._outside_hook():
            return self._update(optimizer, closure, run)

    def _update(self, optimizer: Optimizer, closure: Closure, run: Callable[[Closure], Any]) -> Any:
        """`run` makes the update. A manual step's recording pauses for that, but for `closure`."""
        step, start = self._manual_step if Lazy.record else None, None
        weights: list[Any] = (
            [p for p in _parameters_of(optimizer) if p.requires_grad] if step else []
        )

        def pause() -> None:
            if step is not None:
                paused.enter_context(step.updating(weights))

        def recorded() -> Any:
            nonlocal start
            self._after_update(optimizer)  # an optimizer may call it again after an update
            paused.close()
            loss = closure()
            loss = step.real(loss) if step is not None and type(loss) is Lazy else loss
            pause()
            start = self.recorder.mark()
            return loss

        with ExitStack() as paused:
            pause()
            result = run(recorded)
            self.recorder.add("optimizer", start)
            self._after_update(optimizer)
        return result

    @contextmanager
    def _running_manually(self, step: ManualStep) -> Iterator[None]:
        """A step may also call torch's optimizer itself, without Lightning's wrapper."""

        def direct_step(optimizer: Optimizer) -> Any:
            @functools.wraps(usual := optimizer.step)
            def update(closure: Closure | None = None, **kwargs: Any) -> Any:
                def run(recorded: Closure) -> Any:
                    def prepared() -> Any:
                        loss = recorded()
                        self._before_update(optimizer)
                        return loss

                    return usual(prepared, **kwargs)

                if Lazy.record is None:
                    return usual(**kwargs | ({"closure": closure} if closure else {}))
                return self._update(optimizer, closure or (lambda: None), run)

            return update

        steps = [(optimizer, "step", direct_step(optimizer)) for optimizer in self.optimizers]
        with replaced_attributes([*steps, (self, "_manual_step", step)]):
            yield
