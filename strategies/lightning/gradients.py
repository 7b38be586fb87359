"""The part of every strategy that shows Lightning and the hooks the gradients of one process.

In automatic optimisation, Lightning expects `training_step` to return a loss. It then zeroes the
gradients, and calls backward. With micro-batches, forward and backward passes interleave, so both
happen in `training_step`, and the new gradients wait for that call.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from shoal.strategies import compat
from shoal.strategies.errors import ShoalError
from shoal.strategies.lightning.hooks import users_hooks
from shoal.strategies.lightning.module_contract import has_hook
from shoal.strategies.lightning.objectives import Result
from shoal.strategies.lightning.updates import UpdatingStrategy
from shoal.strategies.runtime.accumulation import Accumulation
from shoal.strategies.runtime.engine import Engine
from shoal.strategies.runtime.gradient_step import GradientStep

# The hooks that may look at gradients, by when they are called.
_ZEROING = {"on_before_zero_grad", "optimizer_zero_grad"}
_BEFORE, _AFTER = {"on_before_backward"}, {"on_after_backward"}
_UPDATING = {"on_before_optimizer_step", "configure_gradient_clipping"}
_BETWEEN = {"on_train_batch_start", "on_train_batch_end"}


class GradientStrategy(UpdatingStrategy):
    engine: Engine
    _accumulation: Accumulation | None = None

    @abstractmethod
    def gather_objects(self, value: Any) -> list[Any]: ...

    @abstractmethod
    def _engine_for_step(self) -> Engine: ...

    @abstractmethod
    def _step(self, kind: str, batch: Any, arguments: Sequence[Any], reduces: bool = False) -> Any:
        """Records the step, runs it, and returns its output."""

    def _find_hooks(self, trainer: Trainer) -> None:
        """A callback may be on one rank alone. Lightning's own read no gradient between batches."""
        own = {name for name in _ZEROING | _BEFORE | _AFTER | _UPDATING if has_hook(trainer, name)}
        own |= _BETWEEN & {
            name
            for owner, name in users_hooks(trainer)
            if not getattr(owner, "reads_only_totals", False)
        }
        self._hooks: set[str] = set().union(*self.gather_objects(sorted(own)))
        self._uses_gradients = bool(self._hooks & _ZEROING)  # or a training step has used them
        self._accumulation = None

    def training_step(self, batch: Any, *arguments: int) -> Any:
        with self._outside_hook():
            trainer, engine = self.module.trainer, self._engine_for_step()
            if not self.module.automatic_optimization:
                return self._step("train", batch, arguments, reduces=True)
            batches, own = trainer.accumulate_grad_batches, self._accumulation
            if own is None or not compat.batch_index(trainer) % batches:  # Lightning zeroes then
                own = self._accumulation = Accumulation(batches)
            own.begin(engine.trained, self._uses_gradients)
            self._hide_gradients()
            if self._uses_gradients:
                self._show_gradients()
            is_last = not compat.is_accumulating(trainer)
            is_seen = bool(self._hooks & (_BEFORE | _AFTER | _BETWEEN))
            output = self._step("train", batch, arguments, reduces=is_last or is_seen)
            # Lightning calls no `backward` for None, which it refuses from several ranks.
            is_skipped = output is None and trainer.world_size == 1
            own.hold_back(has_new=not is_skipped)
            if self._hooks & (_ZEROING | _BEFORE):
                self._show_gradients()
            return torch.zeros(()) if output is None and not is_skipped else output

    def _loss_gradient(self, step: GradientStep, result: Result, scale: Any) -> Tensor | None:
        """Called once a step is recorded. Makes room for its gradients."""
        if (own := step.accumulation) is None:
            return None
        with step.recorder.suspended():
            self._hide_gradients()
            are_seen = bool(self._hooks & (_ZEROING if own.is_first else _BEFORE))
            own.set_aside(are_seen, self.engine.grad_sync)
        if result.loss is None or not result.weighs_by_count:
            return scale.double() / own.batches
        count = step.real(result.scores["loss"].targets)
        with step.recorder.suspended():
            weight = own.weight_of_target(count)
            return scale * (weight if result.is_sum else weight * count)

    def _sum_gradients(self, step: GradientStep, reduces: bool) -> None:
        """Called once a step has run. Accumulated batches wait for the last, if nothing looks."""
        if (own := step.accumulation) is not None:
            self._uses_gradients |= step.agreement.uses_gradients
            own.hooks, own.has_hooks = step.hooks, step.agreement.has_hooks
            if sums := reduces or own.has_hooks or self._uses_gradients:
                step.sum_gradients(has_others=own.is_partial)
            own.is_partial = not sums

    def _evaluation_step(self, kind: str, batch: Any, *arguments: int) -> Any:
        sync, own = self._engine_for_step().grad_sync, self._accumulation
        if sync is not None and own is not None and own.is_partial:  # it may add to them
            self._hide_gradients()
            sync.sum_gradients()
            own.is_partial = False
        return self._step(kind, batch, arguments)

    def backward(self, closure_loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Adds the gradients that `training_step` computed, and runs the backward hooks."""
        if not self.module.automatic_optimization:
            if self._manual_step is not None:
                self._manual_step.losses += [closure_loss.detach()] * (closure_loss.numel() == 1)
            elif self.mesh.world_size > 1:
                raise ShoalError(
                    "manual_backward is called outside training_step, where the ranks cannot sum "
                    "the gradients.\nMove it into training_step."
                )
            return super().backward(closure_loss, *args, **kwargs)
        with self._outside_hook():
            self.precision_plugin.pre_backward(closure_loss, self.module)
            self._hide_gradients()
            assert self._accumulation is not None
            self._accumulation.release()
            if is_last := not compat.is_accumulating(self.module.trainer):
                self.loss_scale.unscale(self.optimizers[0])
            later = _UPDATING if is_last else _BETWEEN
            self._show_gradients(are_used=bool(self._hooks & (_AFTER | later)))
            return self.precision_plugin.post_backward(closure_loss, self.module)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        result = super().optimizer_step(*args, **kwargs)
        if self._hooks & _BETWEEN and self.module.automatic_optimization:  # clipped by now
            with self._outside_hook():
                self._hide_gradients()
                self._show_gradients()
        return result
