"""The base of all strategies: runs each step through the runtime."""

import logging
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from shoal.strategies import compat, seeds
from shoal.strategies.attributes import replaced_attributes
from shoal.strategies.errors import ShoalError
from shoal.strategies.graph.batch_changes import handing_on_changes
from shoal.strategies.graph.metric_calls import unsynchronised
from shoal.strategies.lightning import first_step, hooks, module_contract, setup_hooks
from shoal.strategies.lightning.gradients import GradientStrategy
from shoal.strategies.lightning.lazy_layers import size_lazy_layers
from shoal.strategies.lightning.loading import Loaded
from shoal.strategies.lightning.logs import Logs
from shoal.strategies.lightning.metric_sums import MetricSums
from shoal.strategies.lightning.objectives import LayersAndLoss, OwnStep
from shoal.strategies.model.blocks import Blocks, Patterns, find_blocks
from shoal.strategies.model.compiling import check_no_cuda_graphs
from shoal.strategies.model.deferred_init import named_tensors
from shoal.strategies.options import (
    CheckpointMode,
    ShardMode,
    check_accelerator,
    check_checkpoint,
    check_precision,
)
from shoal.strategies.parallel.batchnorm.patching import warn_of_split
from shoal.strategies.parallel.split.axes import Axes
from shoal.strategies.profiling.sample_batch import FirstBatch
from shoal.strategies.profiling.trace import Trace
from shoal.strategies.runtime.engine import Engine
from shoal.strategies.runtime.gradient_step import GradientStep, ManualStep
from shoal.strategies.runtime.loss_scale import LossScale
from shoal.strategies.runtime.step import Step

T = TypeVar("T")
Compile = bool | Mapping[str, Any]  # whether each block is compiled, or `torch.compile`'s arguments
_LOOPS = {"val": "validation"}  # as the names of hooks have it


@dataclass(frozen=True)
class StageInfo:
    """One row of a strategy's `stage_table`: a stage's rank, layers, parameter count and time."""

    rank: int | None  # None if every rank holds the stage
    layers: tuple[str, ...]
    parameters: int
    seconds: float | None = None  # forward and backward of one micro-batch, if measured
    split: int | None = None  # how many of the parameters tensor parallelism splits


class MicrobatchStrategy(GradientStrategy):
    """A strategy that calls a step once for each batch, and runs it as `chunks` micro-batches.

    Subclasses make the mesh and the `engine`. After each batch, on every rank, `tally` has its loss
    and metrics, `samples` its size, and `passes` how often its micro-batches went forward.
    For a module with `layers` and `loss`, callbacks get the first two and the `loss` as `outputs`.
    """

    cuts_model = False  # into stages
    shard: ShardMode = "none"
    tensor_parallel = context_parallel = 1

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
                'Try compile=True, or compile={"mode": "max-autotune-no-cudagraphs"}.'
            )
        super().__init__(chunks, **kwargs)
        self.checkpoint, self.blocks, self.compile = checkpoint, blocks, compile
        self.tally = MetricSums()
        self.passes, self.has_fused_head = 1, False
        self.stage_table: list[StageInfo] = []
        # Whether each step has a seed of its own, and does not go on with the global generators.
        self.seeds_steps = False
        self.inform: Callable[[str], object] = logging.getLogger("lightning.pytorch").info
        # Whether this rank asks to stop, and whether any rank did in the last step.
        self.wants_to_stop: Callable[[], bool] = bool
        self.stop_agreed = False
        self._logger = logger
        self._said: set[str] = set()
        self._until_setup, self._until_teardown = ExitStack(), ExitStack()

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

    def _norm_samples(self, samples: int) -> int:
        """How many of a batch's samples BatchNorm sees together."""
        return samples // (self.chunks or 1)

    def _sum_over_parts(self, value: Tensor) -> Tensor:
        """Sums a value over all the ranks, if they hold different parts of the model."""
        return value

    @property
    def splits_weights(self) -> bool:
        """Whether no rank has them all."""
        return self.cuts_model or self.shard == "all" or self.tensor_parallel > 1

    # Set-up

    def find_blocks(self, for_any_split: bool = False) -> Blocks:
        keep_compiled = not (for_any_split or self.splits_weights) and self.checkpoint == "never"
        blocks = find_blocks(module_contract.model_of(self.module), self.blocks, keep_compiled)
        settings = self.compile if isinstance(self.compile, Mapping) else None
        settings = {} if self.compile is True else settings
        fuses, precision = getattr(self.module, "fuse_head", True), self.precision_plugin.precision
        is_mixed = precision.endswith("-mixed")
        return replace(blocks, fuses_head=fuses, compile=settings, is_mixed=is_mixed)

    def trace(self, blocks: Blocks, first: FirstBatch, axes: Axes | None = None) -> Trace:
        """Records the step on the first batch, before the weights are made.

        By default its blocks have their whole weights, and a rank's share of the tokens.
        """
        axes = axes or (Axes(context=self.context_parallel) if self.context_parallel > 1 else None)
        return first_step.trace(self, self._objective, blocks, first, axes)

    def connect(self, model: LightningModule) -> None:
        check_precision(self.precision_plugin.precision)
        check_accelerator(type(self.accelerator).__name__)
        module_contract.install_step_methods(model, type(self).__name__)
        warnings.filterwarnings("ignore", "You defined a `validation_step` but have no")
        warnings.filterwarnings("ignore", "It is recommended to use .*sync_dist=True")
        # `LightningModule.clip_gradients` calls the plug-in, which sees only one rank's parameters.
        vars(self.precision_plugin)["clip_gradients"] = self._clip_gradients
        super().connect(model)

    def setup_environment(self) -> None:
        super().setup_environment()
        self._until_setup.enter_context(setup_hooks.before_weights(self.module))

    def setup_precision_plugin(self) -> None:
        """Lightning calls this in every kind of run, once the module is complete."""
        super().setup_precision_plugin()
        self._until_teardown.enter_context(unsynchronised(self.module))

    def setup(self, trainer: Trainer) -> None:
        loops = self.gather_objects(sorted(hooks.loops_with_read_batches(trainer)))
        self._loops_with_read_batches = set().union(*loops)
        self._until_setup.close()
        size_lazy_layers(self.module, partial(first_step.run_copy, self))
        self._set_up(trainer)
        self.engine = self._new_engine()
        hook = compat.before_update(self.precision_plugin, self._before_update)
        self._until_teardown.enter_context(replaced_attributes(hook))
        setup_hooks.set_up_averaging(self.module)

    def _set_up(self, trainer: Trainer) -> None:
        """Subclasses make the mesh and the weights before they call this."""
        self._seed = self.broadcast(torch.initial_seed())
        self._find_hooks(trainer)
        self.recorder.device = self.root_device
        is_plain = self.chunks == 1 and self.checkpoint == "never" and not self.splits_weights
        if isinstance(self.compile, Mapping) and self.root_device.type != "cpu" and not is_plain:
            check_no_cuda_graphs(self.compile)
        self.loss_scale = LossScale(self.precision_plugin, self.root_device, self._sum_over_parts)
        self._set_up_lightning(trainer)

    def _set_up_lightning(self, trainer: Trainer) -> None:
        super().setup(trainer)

    @abstractmethod
    def _new_engine(self) -> Engine:
        """Called once the weights are on their device."""

    def teardown(self) -> None:
        self._until_setup.close()
        self._until_teardown.close()
        if self.lightning_module is not None:
            module_contract.remove_step_methods(self.lightning_module)
            if any(tensor.is_meta for _, tensor in named_tensors(self.lightning_module)):
                return  # set-up failed, and moving meta tensors would raise and hide the cause
        super().teardown()

    # A step

    def _follow_weights(self, parameters: list[nn.Parameter]) -> bool:
        """Splits any parameters that the module has gained since set-up. Returns whether it had."""
        return False

    def _engine_for_step(self) -> Engine:
        self.engine.list_parts(self._optimised())
        if self._follow_weights(self.engine.parameters):
            self.engine = self._new_engine()
            self.engine.list_parts(self._optimised())
        return self.engine

    def _objective(self, kind: str, arguments: Sequence[Any]) -> OwnStep | LayersAndLoss:
        if module_contract.has_own_step(self.module, kind):
            return OwnStep(self.module, kind, arguments)
        return LayersAndLoss(self.module, kind, self._logger)

    def _say(self, text: str) -> None:
        if text not in self._said and self.mesh.rank == 0:
            self._said.add(text)
            self.inform(text)

    @contextmanager
    def _random_state(self, seed: int) -> Iterator[None]:
        with seeds.preserve_rng_state(self.root_device) if self.seeds_steps else ExitStack():
            if self.seeds_steps:
                seeds.reseed(seeds.derive_seed(seed, "step"), self.root_device)
            yield

    @contextmanager
    def _new_step(
        self, kind: str, loaded: Loaded, scale: Tensor | None, reduces: bool
    ) -> Iterator[GradientStep]:
        pieces = loaded.pieces, loaded.own_samples
        arguments = self.engine, kind, *pieces, self._checksums, scale, reduces
        around = self._hide_gradients, self._show_gradients
        if kind != "train" or self.module.automatic_optimization:
            own = self._accumulation if kind == "train" else None
            with GradientStep(*arguments, around_backward=around, accumulation=own) as step:
                yield step
            return
        manual = ManualStep(*arguments, around_backward=around)
        with manual, self._running_manually(manual):
            yield manual

    def _step(self, kind: str, batch: Any, arguments: Sequence[Any], reduces: bool = False) -> Any:
        index = arguments[0] if arguments else compat.batch_index(self.module.trainer)
        loaded = self._deal(batch, index, kind)
        objective, samples = self._objective(kind, arguments), self.samples
        logs, scale = Logs(self.module, None if loaded.is_whole else samples), None
        if kind == "train":
            scale = self.loss_scale.scale(
                torch.ones((), dtype=torch.float32, device=self.root_device)
            )
        with (
            ExitStack() as after_step,
            self._random_state(loaded.own_samples.seed),
            self._new_step(kind, loaded, scale, reduces) as step,
        ):
            with self.precision_plugin.forward_context(), logs.holding_back(), step.recording():
                lazy = step.recorder.lazy_batch(*loaded[:3])
                if loaded.is_whole and _LOOPS.get(kind, kind) in self._loops_with_read_batches:
                    after_step.enter_context(handing_on_changes(batch, lazy))
                result = objective.run(lazy, samples, step)
                grad = self._loss_gradient(step, result, scale)
                del lazy
            self._check_recorded(step)
            step.agreement.wants_to_stop = self.wants_to_stop()
            parts = [part for score in result.scores.values() for part in score]
            scalars = [*(part for part in parts if isinstance(part, Tensor)), *logs.scalars]
            on_host = iter(step.finish(result.loss, grad, scalars))
            self.stop_agreed = step.agreement.wants_to_stop
            self._sum_gradients(step, reduces)
        self.tally = MetricSums.of(result.scores, result.means, on_host)
        self._note(step, loaded, kind)
        with self.precision_plugin.forward_context():  # which sets the type of what is logged
            return objective.report(result, self.tally, logs.release(list(on_host)), samples)

    def _check_recorded(self, step: Step) -> None:
        """Refuses a step that the strategy's settings would do nothing for."""

    def _note(self, step: Step, loaded: Loaded, kind: str) -> None:
        """Tells the user, once, of what costs time or changes the result."""
        if not loaded.axes and (self.chunks != 1 or self.mesh.size("replica") > 1):
            self._say("The batch has no dimension of samples in common, so it runs as one piece.")
        if kind != "train":
            return
        self.passes, self.has_fused_head = step.passes, step.has_fused_head
        if attention := self.engine.runner.tuning.attention.description():
            self._say(attention)
        if (graphs := self.engine.runner.split_graphs) and graphs.left_out:
            self._say(
                f"{next(iter(graphs.left_out))} is split and not compiled, since it reads values, "
                "draws random numbers, has an autograd function, or has had too many shapes."
            )
        if step.second_pass_cause:
            self._say(
                f"Each micro-batch goes forward twice, since {step.second_pass_cause} needs the "
                "whole batch. The result is exact."
            )
        if "norms" not in self._said and any(norm.training for norm in self.engine.norms):
            self._said.add("norms")
            if loaded.axes:
                warn_of_split(max(1, self._norm_samples(self.samples)), self.samples)

    def validation_step(self, batch: Any, *arguments: int) -> Any:
        return self._evaluation_step("val", batch, *arguments)

    def test_step(self, batch: Any, *arguments: int) -> Any:
        return self._evaluation_step("test", batch, *arguments)

    def predict_step(self, batch: Any, *arguments: int) -> Any:
        return self._evaluation_step("predict", batch, *arguments)


def strategy_of(trainer: Trainer) -> MicrobatchStrategy:
    assert isinstance(trainer.strategy, MicrobatchStrategy)
    return trainer.strategy
