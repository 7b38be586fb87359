"""Runs the planner on a job's ranks, after the rendezvous and before the weights are allocated."""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import psutil
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from shoal.strategies import seeds
from shoal.strategies.compat import without_modes
from shoal.strategies.containers import walk
from shoal.strategies.errors import ShoalError, plural
from shoal.strategies.lightning.base import strategy_of
from shoal.strategies.lightning.pipeline import PipelineStrategy
from shoal.strategies.model.blocks import Blocks
from shoal.strategies.parallel.sharding import optimizer_scope
from shoal.strategies.parallel.split.axes import Axes
from shoal.strategies.parallel.stages.layers import Layers
from shoal.strategies.profiling import sample_batch
from shoal.strategies.profiling.balance import stage_costs
from shoal.strategies.profiling.layer_timing import TIME_BUDGET_S
from shoal.strategies.profiling.tensor_split import split_trace
from shoal.strategies.profiling.trace import Trace
from shoal.trainer.planning.axes import over_axes
from shoal.trainer.planning.devices import DEVICES, peak_flops
from shoal.trainer.planning.links import find_links
from shoal.trainer.planning.paper import Paper
from shoal.trainer.planning.predictor import Predictor
from shoal.trainer.planning.profile import TIMED_MODES, Profile, measure_model
from shoal.trainer.planning.search import candidates, ranked, search
from shoal.trainer.protocol.events import Chosen, Notice, Planned, Send
from shoal.trainer.protocol.planning import (
    Choice,
    PlanResult,
    Prediction,
    SearchSpace,
    nothing_fits_message,
)
from shoal.trainer.protocol.run_spec import RunSpec
from shoal.trainer.system.memory import reset_peak_memory
from shoal.trainer.worker import builders

_THOROUGH_SECONDS = 10.0
_USABLE_MEMORY = 0.9  # of a device: the rest is for libraries and fragmentation


class PlanningDone(Exception):
    """Ends a job that only plans, on all its ranks."""


class Planner(Callback):
    """Profiles the model, searches the run's search space, and applies the best choice.

    For `shoal plan` it sends the predictions instead, and raises `PlanningDone`.
    """

    def __init__(self, spec: RunSpec, send: Send) -> None:
        assert spec.space is not None
        self._spec, self._space, self._send = spec, spec.space, send
        self._notes: list[str] = []
        self._predictors: dict[tuple[int, int], Predictor] = {}  # by the sizes of the axes
        self._loading_s = self._searching_s = 0.0
        self._layers: Layers | None = None
        name = spec.config.plan.device if spec.plan_only else None
        self._device = DEVICES[name] if name else None  # on paper
        self._paper: Paper | None = None

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        strategy, began = strategy_of(trainer), time.perf_counter()
        with seeds.preserve_rng_state(strategy.root_device), without_modes():
            loader = sample_batch.first_loader(trainer)
            # On every rank, in case reading a batch changes the loader's state.
            batch = sample_batch.first_batch(loader)
            if batch is None:
                text = (
                    "The data is empty or can be read only once, so there is no batch to plan with."
                )
                return self._give_up(
                    text, "Make each __iter__ start anew, or plan with synthetic data."
                )
            blocks = strategy.find_blocks(for_any_split=self._spec.plan_only)
            with self._on_device():
                trace, failure = self._trace(trainer, blocks, batch)
            if failure:
                text = f"The step does not run on made-up values before on_fit_start ({failure})."
                return self._give_up(text, "Set its attributes in __init__ or in setup.")
            plan, seconds = self._plan(trainer, loader, trace, batch.samples, began)
        if self._spec.plan_only:
            self._send(Planned(plan))
            raise PlanningDone
        self._apply(trainer, plan, seconds)

    def _on_device(self) -> contextlib.AbstractContextManager[Any]:
        if (device := self._device) is None:
            return contextlib.nullcontext()
        if not (flops := peak_flops(device.name, self._spec.config)):
            raise ShoalError(
                f"plan.device has no peak for {self._spec.config.trainer.precision}.\n"
                "Try trainer.precision=bf16-mixed, or set peak_flops."
            )
        self._paper = self._paper or Paper(flops, device.bandwidth)
        return self._paper

    def _trace(self, trainer: Trainer, blocks: Blocks, batch: Any) -> tuple[Trace | None, str]:
        """Traces the step on the ranks that will profile it. All learn its layers or failure."""
        strategy, trace, failure = strategy_of(trainer), None, ""
        if self._spec.plan_only or trainer.global_rank == trainer.world_size - 1:
            try:
                context = self._space.context_parallel or 1
                trace = strategy.trace(blocks, batch, Axes(1, context) if context > 1 else None)
            except Exception as error:  # a true fault shows again in the first step
                if self._spec.plan_only and isinstance(error, ShoalError):
                    raise
                failure = f"{type(error).__name__}: {error}".partition("\n")[0]
        self._layers, failure = strategy.gather_objects((trace and trace.layers, failure))[-1]
        if self._layers is not None:
            self._check_cuts(blocks, self._layers)
        return trace, failure

    def _give_up(self, text: str, fix: str) -> None:
        if self._spec.plan_only:
            raise ShoalError(f"{text}\n{fix}")
        if self._spec.auto_keys != ("schedule",) or self._space.limit:
            self._send(Notice(f"{text} The run takes the defaults."))

    def _usable_memory(self, device: torch.device) -> int:
        """Returns the bytes that one rank can use."""
        if self._device is not None:
            return int(_USABLE_MEMORY * self._device.memory)
        if device.type == "cuda":
            return int(_USABLE_MEMORY * torch.cuda.get_device_properties(device).total_memory)
        return int(
            _USABLE_MEMORY * psutil.virtual_memory().total / self._spec.placement.local_ranks
        )

    def _profile(
        self,
        trainer: Trainer,
        trace: Trace,
        sizes: list[int],
        limit: int,
    ) -> Profile:
        config, strategy = self._spec.config, strategy_of(trainer)
        usual = _THOROUGH_SECONDS if sizes[1:] or self._spec.plan_only else TIME_BUDGET_S
        fixed = self._space.checkpoint
        modes = ["never", "always"] if fixed == "except_last" else fixed and [fixed]
        seconds = 0 if self._device else config.plan.seconds or usual
        gather = strategy.gather_objects if self._spec.plan_only else lambda value: [value]
        sizes = sorted({min(size, 2) for size in sizes}) if self._device else sizes
        arguments = self._optimizer_builder(trainer), limit, seconds, modes or TIMED_MODES, gather
        with self._on_device():
            return measure_model(trace, sizes, *arguments)

    def _optimizer_builder(self, trainer: Trainer) -> Callable[[list[Any]], Any]:
        """Returns a function that makes the run's kind of optimizer, for any parameters."""
        module = trainer.lightning_module
        if getattr(module, "wraps_model", False) or "configure_optimizers" in vars(module):
            return partial(builders.build_optimizer, self._spec.config)
        if self._spec.plan_only:  # in a run, a second call of the user's method could do harm
            with contextlib.suppress(Exception):
                made = (item for _, item in walk(module.configure_optimizers()))
                own = next(item for item in made if isinstance(item, torch.optim.Optimizer))
                return optimizer_scope.builder_like(own, own.param_groups[0])
        return partial(torch.optim.AdamW, foreach=True)

    def _exact(self, trainer: Trainer, choices: list[Choice]) -> list[Choice]:
        """Leaves out the sharding that training would refuse, or warn of."""
        is_cut = choices[0].tensor_parallel > 1
        if (modes := {choice.shard for choice in choices}) == {"none"} and not is_cut:
            return choices
        device = strategy_of(trainer).root_device
        found = optimizer_scope.obstacles(self._optimizer_builder(trainer), device)
        if is_cut and found and "all" in found and not self._space.tensor_parallel:
            self._notes.append(f"{found['all']}, so tensor_parallel is left out.")
            return []
        if found is None:
            found = dict.fromkeys(
                modes - {"none"} if "none" in modes else (), "Shoal cannot try the optimizer"
            )
        if modes <= found.keys():
            raise optimizer_scope.refusal(found, min(modes))
        self._notes += [
            f"{found[mode]}, so shard={mode} is left out." for mode in sorted(modes & found.keys())
        ]
        return [choice for choice in choices if choice.shard not in found]

    def _check_cuts(self, blocks: Blocks, layers: Layers) -> None:
        """Refuses a pipeline that the model cannot be cut into, or notes why none is listed."""
        space, layout = self._space, self._spec.layout
        stages = len(space.balance) if space.balance else layout.stages if layout else space.stages
        if all(model.pipelined for model in space.strategies):
            layers.check_stages(blocks, stages or 2, "strategy.")
            if space.balance:
                layers.check_balance(space.balance)
        elif space.ranks > 1 and any(model.pipelined for model in space.strategies):
            try:
                layers.check_stages(blocks, 2)
            except ShoalError as error:
                self._notes.append(str(error).splitlines()[0])

    def _plan(
        self, trainer: Trainer, loader: Any, trace: Any, samples: int, began: float
    ) -> tuple[PlanResult, list[float]]:
        """Returns the planner's result, and the seconds of each stage of the best choice.

        Every rank must call it. The last rank searches, and shares what it finds.
        """
        spec, strategy, config = self._spec, strategy_of(trainer), self._spec.config
        rank, last = trainer.global_rank, trainer.world_size - 1
        usable = min(strategy.gather_objects(self._usable_memory(strategy.root_device)))
        per_machine = strategy.gather_objects(self._space.per_machine)[0]
        space = self._space = replace(self._space, per_machine=per_machine)
        space = replace(space, limit=space.limit or usable)
        if not spec.plan_only:  # a run accepts pre-made batches with fewer samples than `chunks`
            replicas = space.ranks // (space.stages or 1) // config.strategy.ranks_per_stage
            samples = max(samples, replicas * (space.chunks or 1))
        *links, link_notes = find_links(strategy, spec, space)
        self._notes += link_notes
        if spec.plan_only and self._device is None:
            self._loading_s = sample_batch.loading_seconds(loader)
        predict = partial(self._predict, trainer, trace, space, samples, links, usable)
        if not (predictions := over_axes(space, predict, self._device is not None)):
            raise ShoalError(
                f"These settings cannot split a batch of {samples} over "
                f"{plural(space.ranks, 'rank')}.\nTry data.batch_size={8 * space.ranks}, "
                "fewer trainer.devices, or leave strategy, chunks and strategy.stages open."
            )
        result = None
        if rank == last:
            first = next(iter(self._predictors.values()))
            predictions, profile = ranked(first, predictions), first.profile
            accumulated, best = config.trainer.accumulate_grad_batches, predictions[0].choice
            plan = PlanResult(
                space,
                predictions,
                samples * accumulated,
                samples * accumulated * profile.targets if spec.counts_tokens else None,
                list(dict.fromkeys(self._notes)),
                time.perf_counter() - began - self._searching_s,
                self._searching_s,
                any(profile.norms),
            )
            costs = self._predictors[best.tensor_parallel, best.context_parallel].costs(best)
            stages = stage_costs(costs, best.balance) if best.balance else []
            result = plan, [stage.seconds for stage in stages]
        shared: tuple[PlanResult, list[float]] = strategy.gather_objects(result)[last]
        return shared

    def _predict(
        self,
        trainer: Trainer,
        trace: Any,
        whole: SearchSpace,
        samples: int,
        links: list[Any],
        usable: int,
        tensor: int,
        context: int,
    ) -> list[Prediction] | None:
        """The predictions with these sizes of the axes, or None if the model cannot be split so.

        `shoal plan` profiles on every rank, to load the machine as training would. A training run
        profiles only on the last, so that the others never need the memory of the loss.
        """
        spec, strategy, config = self._spec, strategy_of(trainer), self._spec.config
        space, last = whole.of_groups(tensor, context), trainer.world_size - 1
        if not (choices := list(candidates(space, len(self._layers or ()), samples))):
            return []
        with self._on_device():
            can_split = trace is None or split_trace(trace, tensor, context)
        if spec.plan_only and not all(strategy.gather_objects(can_split)):
            return None
        sizes = sorted({math.ceil(samples * c.stages / space.ranks / c.chunks) for c in choices})
        if trace is not None:
            profile = self._profile(trainer, trace, sizes, min(usable, space.limit or usable))

        def work() -> list[Prediction]:
            start, profile.loading_s = time.perf_counter(), self._loading_s
            on_cpu = spec.placement.accelerator == "cpu" and self._device is None
            groups = config.strategy.sync_bn, config.strategy.shard_group_size, whole.per_machine
            sizing = samples, config.trainer.accumulate_grad_batches, on_cpu
            predictor = Predictor(profile, space, links[0], links[1], *sizing, *groups)
            self._predictors[tensor, context], own = predictor, choices
            if not spec.plan_only and any(layers[1:] for layers in profile.weights):
                # zbv puts tied weights on one rank, which sums their gradient in another order.
                own = [choice for choice in choices if choice.schedule != "zbv"] or choices
            if max(profile.times) < sizes[-1] and self._device is None:
                most = plural(max(profile.times), "sample")
                self._notes.append(f"Chunks of more than {most} are extrapolated.")
            predictions = search(predictor, self._exact(trainer, own))
            self._searching_s += time.perf_counter() - start
            return predictions

        return strategy.on_rank(last, work)

    def _apply(self, trainer: Trainer, plan: PlanResult, seconds: list[float]) -> None:
        best, config, strategy = plan.predictions[0], self._spec.config, strategy_of(trainer)
        if not best.fits and self._space.limit:
            raise ShoalError(nothing_fits_message(plan))
        choice: Choice = best.choice
        mode: Any = choice.checkpoint
        strategy.chunks = config.chunks = choice.chunks
        strategy.checkpoint = config.checkpoint = mode
        if isinstance(strategy, PipelineStrategy):
            schedule: Any = choice.schedule
            config.schedule = schedule
            strategy.settle(schedule, list(choice.balance or ()), seconds, self._layers)
        if {"chunks", "checkpoint"} & set(self._spec.auto_keys) or self._space.limit:
            reset_peak_memory(strategy.root_device)  # forgets the peaks of profiling
        self._send(Chosen(best))
