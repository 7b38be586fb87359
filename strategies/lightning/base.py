"""The base of all strategies: runs a step as micro-batches, in Lightning's automatic optimisation.

Lightning expects `training_step` to return a loss, and then calls backward on it. With
micro-batches, forward and backward passes interleave, so both happen in `training_step`. Manual
optimisation would allow that too, but gives up gradient accumulation and clipping.
"""

import warnings
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from shoal.strategies import compat
from shoal.strategies.data.batches import Microbatch
from shoal.strategies.errors import ShoalError
from shoal.strategies.head.fusion import FusedHead, LayersAndFusedLoss
from shoal.strategies.lightning import module_contract, setup_hooks
from shoal.strategies.lightning.layers_and_loss import LayersAndLoss
from shoal.strategies.lightning.loading import LoadingStrategy
from shoal.strategies.lightning.metric_sums import MetricSums
from shoal.strategies.model.blocks import Blocks, Patterns, find_blocks
from shoal.strategies.model.deferred_init import named_tensors
from shoal.strategies.model.inventory import take_gradients
from shoal.strategies.options import (
    CheckpointMode,
    ShardMode,
    check_accelerator,
    check_checkpoint,
    check_precision,
)
from shoal.strategies.parallel.batchnorm.patching import (
    Kernel,
    batch_norms_in,
    local_kernel,
    patch_batch_norms,
    warn_of_split,
)
from shoal.strategies.parallel.batchnorm.pooling import PendingUpdates
from shoal.strategies.parallel.stages.absent import Absent
from shoal.strategies.runtime.accumulation import Accumulation
from shoal.strategies.runtime.clipping import clip_gradients, squared_norm
from shoal.strategies.runtime.loss_scale import LossScale
from shoal.strategies.seeds import preserve_rng_state
from shoal.strategies.step import merging
from shoal.strategies.step.forward_state import Change, ForwardState, KnownState
from shoal.strategies.step.host_copies import HostCopies
from shoal.strategies.step.objective import Objective, Outcome, StepResult
from shoal.strategies.step.own_step import OwnStep
from shoal.strategies.step.torchmetrics_calls import unsynchronised

T = TypeVar("T")
Compile = bool | Mapping[str, Any]  # whether each block is compiled, or `torch.compile`'s arguments


@dataclass(frozen=True)
class StageInfo:
    """One row of a strategy's `stage_table`: a stage's rank, layers, parameter count and time."""

    rank: int | None  # None if every rank holds the stage
    layers: tuple[str, ...]
    parameters: int
    seconds: float | None = None  # forward and backward of one micro-batch, if measured


class Report(NamedTuple):
    """What a rank's micro-batches of one batch gave, or all the ranks' together."""

    sums: MetricSums
    outcomes: list[Outcome]
    changes: list[Change]


class MicrobatchStrategy(LoadingStrategy):
    """A strategy that splits each batch into `chunks` micro-batches, and runs a step on each.

    Subclasses say how the micro-batches run, and how the ranks reduce gradients and metrics.

    After each batch, `tally` has its loss and metrics and `samples` its size, on every rank. Where
    ranks do not communicate during gradient accumulation, the last batch's `tally` covers the
    earlier ones too. For a module with `layers` and `loss`, callbacks get these and the `loss` as
    `outputs`. For a module's own step, they get what that returns.
    """

    cuts_model = False  # into stages
    shard: ShardMode = "none"

    def __init__(
        self,
        chunks: int | None,
        checkpoint: CheckpointMode,
        blocks: Patterns,
        logger: bool,
        compile: Compile = False,
        **kwargs: Any,
    ) -> None:
        check_checkpoint(checkpoint)
        if not isinstance(compile, bool | Mapping | None):
            raise ShoalError(
                f"compile={compile!r} is neither a bool nor torch.compile's arguments.\n"
                'Try compile=True, or compile={"mode": "max-autotune"}.'
            )
        super().__init__(chunks, **kwargs)
        self.checkpoint = checkpoint
        self.blocks = blocks
        self.compile = compile
        self.tally = MetricSums()
        self.stage_table: list[StageInfo] = []
        # Whether this rank asks to stop, and whether any rank did when metrics were last reduced.
        # `stop_agreed` is the same on all ranks.
        self.wants_to_stop: Callable[[], bool] = lambda: False
        self.stop_agreed = False
        self._logger = logger
        self._accumulation: Accumulation | None = None
        self._known_state = KnownState()
        self._kinds_run: set[str] = set()
        self._norm_kernel: Kernel = local_kernel
        self._norms_checked = False
        self._shared_norms: list[compat.BatchNormBase] = []  # that stages on several ranks call
        self._stashed_grads: list[tuple[nn.Parameter, Tensor]] = []
        self._until_setup, self._until_teardown = ExitStack(), ExitStack()

    @abstractmethod
    def _run_microbatches(self, microbatches: list[Microbatch], objective: Objective) -> None:
        """Runs forward and, in training, backward, adding to the parameters' gradients."""

    def gather_objects(self, value: Any) -> list[Any]:
        """All-gathers a Python object, without waiting for a GPU. Every rank must call it."""
        return [value]

    def on_rank(self, rank: int, work: Callable[[], T]) -> T:
        """Runs `work` on one rank. Every rank must call it, and gets its result or its refusal."""
        result: Any = None
        try:
            result = work() if getattr(self, "global_rank", 0) == rank else None
        except ShoalError as error:
            result = ShoalError(str(error))
        if isinstance(result := self.gather_objects(result)[rank], ShoalError):
            raise result
        return result

    def local_state_dict(self) -> dict[str, Any]:
        """The entries of the module's state dict that this rank holds."""
        return self.module.state_dict()

    def updates(self, parameter: Tensor) -> bool:
        """Whether this rank's optimizer updates the parameter, and so has its state."""
        return not isinstance(parameter, Absent)

    def _norm_samples(self, samples: int) -> int:
        """How many of a batch's samples BatchNorm sees together."""
        return samples // (self.chunks or 1)

    def _gather_reports(self, report: Report, objective: Objective) -> Report:
        """Joins the ranks' reports, and sets `stop_agreed`."""
        self.stop_agreed = self.wants_to_stop()
        return report

    def _share_norm_updates(self, pool: PendingUpdates) -> None:
        """Adds the other ranks' updates of the `_shared_norms` to `pool`."""

    def _show_gradients(self) -> None:
        """Called once a batch's gradients are in place, before the hooks that follow backward."""

    def _reduces_after(self, objective: Objective) -> bool:
        """Whether the gradients are to be reduced just as the objective's passes leave them."""
        if not objective.training or self._accumulation is None:
            return False
        return self._accumulation.reduces_after_backward(
            compat.is_accumulating(self.module.trainer)
        )

    def _reduce_gradients(self) -> None:
        """Finishes reducing the gradients over the ranks."""

    def _gradient_divisor(self) -> int:
        """What reducing the gradients divides their sums by."""
        return 1

    def _sum_over_parts(self, value: Tensor) -> Tensor:
        """Sums a value over all the ranks, if they hold different parts of the model."""
        return value

    def _squared_grad_norm(self) -> Tensor:
        return squared_norm((p.grad for p in self._optimized_parameters()), self.root_device)

    @property
    def splits_weights(self) -> bool:
        """Whether no rank has them all."""
        return self.cuts_model

    @property
    def _fused_head(self) -> FusedHead | None:
        head = vars(self.module).get("fused_head")
        return head if isinstance(head, FusedHead) else None

    def find_blocks(self, for_any_split: bool = False) -> Blocks:
        keep_compiled = not (for_any_split or self.splits_weights) and self.checkpoint == "never"
        blocks = find_blocks(module_contract.model_of(self.module), self.blocks, keep_compiled)
        settings = self.compile if isinstance(self.compile, Mapping) else None
        settings = {} if self.compile is True else settings
        return replace(blocks, head=self._fused_head, compile=settings)

    def connect(self, model: LightningModule) -> None:
        check_precision(self.precision_plugin.precision)
        check_accelerator(type(self.accelerator).__name__)
        module_contract.install_step_methods(model, type(self).__name__)
        warnings.filterwarnings("ignore", "You defined a `validation_step` but have no")
        warnings.filterwarnings("ignore", "It is recommended to use .*sync_dist=True")
        # `LightningModule.clip_gradients` calls the plug-in, which sees only one rank's parameters.
        vars(self.precision_plugin)["clip_gradients"] = partial(
            clip_gradients, self._optimized_parameters, self.grad_norm
        )
        super().connect(model)

    def setup_environment(self) -> None:
        super().setup_environment()
        self._until_setup.enter_context(setup_hooks.before_weights(self.module))

    def setup_precision_plugin(self) -> None:
        """Lightning calls this in every kind of run, once the module is complete."""
        super().setup_precision_plugin()
        self._until_teardown.enter_context(unsynchronised(self.module))

    def setup(self, trainer: Trainer) -> None:
        self._until_setup.close()
        self._set_up(trainer)
        setup_hooks.set_up_averaging(self.module)

    def _set_up(self, trainer: Trainer) -> None:
        """Subclasses make the weights before they call this, and their runner after."""
        self._seed = self.broadcast(torch.initial_seed())
        self._accumulation, self._known_state, self._kinds_run = None, KnownState(), set()
        self.recorder.device = self.root_device
        self._norms = batch_norms_in(self.module)
        self.loss_scale = LossScale(self.precision_plugin, self.root_device, self._sum_over_parts)
        self._set_up_lightning(trainer)
        if self._cuts_batches and trainer.is_global_zero:
            module_contract.warn_of_batch_counts(self.module)

    def _set_up_lightning(self, trainer: Trainer) -> None:
        super().setup(trainer)

    def teardown(self) -> None:
        self._until_setup.close()
        self._until_teardown.close()
        if self.lightning_module is not None:
            module_contract.remove_step_methods(self.lightning_module)
            if any(tensor.is_meta for _, tensor in named_tensors(self.lightning_module)):
                return  # set-up failed, and moving meta tensors would raise and hide the cause
        super().teardown()

    def objective_for(self, kind: str, samples: int, arguments: Sequence[Any]) -> Objective:
        if not module_contract.has_own_step(self.module, kind):
            kind_of_loss = LayersAndFusedLoss if self._fused_head else LayersAndLoss
            return kind_of_loss(self.module, kind, samples, self._logger)
        return OwnStep(self.module, kind, samples, arguments)

    def _norm_context(
        self, microbatches: list[Microbatch], samples: int, pool: PendingUpdates | None
    ) -> AbstractContextManager[None]:
        """Patches the BatchNorm layers for one training batch.

        Each micro-batch is normalised by its own statistics, but the running statistics are updated
        once, from the whole batch.
        """
        norms = [norm for norm in self._norms if norm.training]
        if norms and not self._norms_checked:
            warn_of_split(max(1, self._norm_samples(samples)), samples)
        self._norms_checked = True
        is_ordinary = self._norm_kernel is local_kernel and not pool and microbatches[0].samples > 1
        return patch_batch_norms([] if is_ordinary else norms, self._norm_kernel, pool)

    def _step(self, kind: str, batch: Any, *arguments: Any) -> StepResult:
        batch_idx = arguments[0] if arguments else 0
        microbatches = self._cut(batch, batch_idx, kind)
        objective = self.objective_for(kind, self.samples, arguments)
        if self._cuts_batches or self.cuts_model:
            is_first = batch_idx == 0 or kind not in self._kinds_run
            objective.state = ForwardState(self.module, self._known_state, is_first)
            self._kinds_run.add(kind)
        is_pooled = objective.training and self._norms and (self.chunks != 1 or self._shared_norms)
        if pool := PendingUpdates() if is_pooled else None:
            objective.before_pass = pool.begin_pass
        is_shared = self.module.trainer.world_size > 1
        last = next((each for each in reversed(microbatches) if each.samples), None)

        # It takes the objective, since a cycle with it would keep the batch beyond its step.
        def after_pass(own: Objective, microbatch: Microbatch, root: Tensor | None) -> Any:
            # The step's one wait for the device. The host then runs ahead, through the backward
            # pass, the optimizer's step and the loading of the next batch.
            if microbatch is last:
                own.to_host_when_complete(is_shared)
            return self.loss_scale.scale(root) if own.training and root is not None else root

        objective.after_pass = after_pass
        if microbatches:
            norms = (
                self._norm_context(microbatches, self.samples, pool) if objective.training else None
            )
            with preserve_rng_state(self.root_device), norms or nullcontext():
                self._run_microbatches(microbatches, objective)
        if pool:
            self._share_norm_updates(pool)
            pool.finish()
        objective.to_host(is_shared)
        with HostCopies() as copies:
            changes = objective.state.end_passes() if objective.state else []
            own = Report(
                objective.sums, objective.outcomes, merging.to_host(changes, copies, is_shared)
            )
        sums, *notes = self._gather_reports(own, objective)
        outcomes, changes = merging.to_device(notes, self.root_device)
        if objective.state is not None:
            objective.state.finish(changes, self.samples, objective.warn)
        result = objective.finish(sums, sorted(outcomes, key=lambda each: each.rows[0]))
        self.tally = result.sums
        return result

    def training_step(self, batch: Any, batch_idx: int = 0) -> Any:
        trainer = self.module.trainer
        accumulation = self._accumulation = self._accumulation or Accumulation(
            self.module,
            trainer.accumulate_grad_batches,
            self._reduce_gradients,
            self._gradient_divisor(),
            is_watched=module_contract.has_hook(trainer, "on_after_backward"),
        )
        accumulation.begin_batch()
        self.loss_scale.start()
        result = self._step("train", batch, batch_idx)
        self.loss_scale.targets = result.sums.loss.targets
        is_last = not compat.is_accumulating(trainer)
        accumulation.end_batch(result.sums.loss.targets, result.is_mean, is_last)
        self._accumulation = None if is_last else accumulation
        if result.output is None and trainer.world_size == 1:
            return None  # Lightning then calls no `backward`. It refuses None from several ranks.
        # Lightning zeroes the gradients between here and `backward`, which puts them back.
        self._stashed_grads = take_gradients(self.module)
        return torch.zeros(()) if result.output is None else result.output

    def validation_step(self, batch: Any, batch_idx: int = 0, *_: int) -> Any:
        return self._step("val", batch, batch_idx, *_).output

    def test_step(self, batch: Any, batch_idx: int = 0, *_: int) -> Any:
        return self._step("test", batch, batch_idx, *_).output

    def predict_step(self, batch: Any, batch_idx: int = 0, *_: int) -> Any:
        return self._step("predict", batch, batch_idx, *_).output

    def backward(self, closure_loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Restores the gradients that `training_step` computed, and runs the backward hooks."""
        self.precision_plugin.pre_backward(closure_loss, self.module)
        for parameter, grad in self._stashed_grads:
            parameter.grad = grad
        self._stashed_grads = []
        if not compat.is_accumulating(self.module.trainer):
            self.loss_scale.unscale(self.optimizers[0])
        self._show_gradients()
        return self.precision_plugin.post_backward(closure_loss, self.module)

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        start = None

        def timed_closure() -> Any:
            nonlocal start
            loss = closure()
            start = self.recorder.mark()
            return loss

        with self.loss_scale.in_step():
            result = super().optimizer_step(optimizer, timed_closure, model, **kwargs)
        self.loss_scale.after_step()
        self.recorder.add("optimizer", start)
        return result

    def grad_norm(self) -> Tensor:
        """The norm of the whole model's gradient. Every rank must call it."""
        return self._squared_grad_norm().sqrt()

    def _optimized_parameters(self) -> list[nn.Parameter]:
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        held = (p for group in groups for p in group["params"] if not isinstance(p, Absent))
        return [p for p in held if p.grad is not None]


def strategy_of(trainer: Trainer) -> MicrobatchStrategy:
    assert isinstance(trainer.strategy, MicrobatchStrategy)
    return trainer.strategy
