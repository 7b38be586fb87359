"""Runs the planner on a job's own ranks, after they have met and before the model is built."""

import math
import time
from dataclasses import replace
from functools import partial
from typing import Any

import psutil
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from shoal.strategies import seeds
from shoal.strategies.chain import is_sequential, named_layers
from shoal.strategies.errors import ShoalError, plural
from shoal.strategies.pipeline import peek
from shoal.strategies.pipeline.balance import stage_costs
from shoal.strategies.pipeline.costs import ENOUGH_SECONDS, trial
from shoal.strategies.pipeline.strategy import PipelineStrategy
from shoal.trainer import builders, machine
from shoal.trainer.events import Chosen, Notice, Send, Surveyed
from shoal.trainer.meters import strategy_of
from shoal.trainer.plan import Plan
from shoal.trainer.planning.choices import Answer, Choice
from shoal.trainer.planning.links import find_links
from shoal.trainer.planning.predictor import Predictor
from shoal.trainer.planning.profile import Profile, measure_model
from shoal.trainer.planning.search import candidates, search
from shoal.trainer.planning.wording import nothing_fits

_THOROUGH_SECONDS = 10.0
_USABLE = 0.9  # of a device's memory: the rest is for its libraries, and for fragments


class Planned(Exception):
    """Ends a job that only plans, on all its ranks."""


class Planner(Callback):
    def __init__(self, plan: Plan, send: Send) -> None:
        assert plan.question is not None
        self._plan, self._question, self._send = plan, plan.question, send
        self._notes: list[str] = []

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        strategy, began = strategy_of(trainer), time.perf_counter()
        with seeds.isolated(strategy.root_device):
            loader = peek.first_loader(trainer)
            batch = peek.first_batch(loader)  # on every rank, in case looking changes the loader
            if batch is None:
                return self._give_up()
            answer, seconds = self._answer(trainer, loader, batch, began)
        if self._plan.only_plans:
            self._send(Surveyed(answer))
            raise Planned
        self._apply(trainer, answer, seconds)

    def _give_up(self) -> None:
        text = "The data is empty or can be read only once, so there is no batch to plan with."
        if self._plan.only_plans:
            raise ShoalError(f"{text}\nMake each __iter__ start anew, or plan with synthetic data.")
        if self._plan.open_keys != ("schedule",) or self._question.limit:
            self._send(Notice(f"{text} The run takes the defaults."))

    def _room(self, device: torch.device) -> int:
        if device.type == "cuda":
            return int(_USABLE * torch.cuda.get_device_properties(device).total_memory)
        return int(_USABLE * psutil.virtual_memory().total / self._plan.placement.local_ranks)

    def _profile(self, trainer: Trainer, batch: Any, sizes: list[int], limit: int) -> Profile:
        config, strategy = self._plan.config, strategy_of(trainer)
        layers = list(named_layers(strategy.module.get_submodule("layers")).values())
        usual = _THOROUGH_SECONDS if sizes[1:] or self._plan.only_plans else ENOUGH_SECONDS
        modes = {"never": [False], "always": [True]}.get(self._question.checkpoint or "")
        seconds = config.plan.seconds or usual
        gather = strategy.gather_objects if self._plan.only_plans else lambda value: [value]
        with trial(strategy, layers, batch) as bench_for:
            build = partial(builders.build_optimizer, config)
            return measure_model(
                bench_for, sizes, build, limit, seconds, modes or [False, True], gather
            )

    def _answer(
        self, trainer: Trainer, loader: Any, batch: Any, began: float
    ) -> tuple[Answer, list[float]]:
        """With the seconds of each stage of the best choice."""
        plan, strategy, config = self._plan, strategy_of(trainer), self._plan.config
        model, rank = strategy.module.get_submodule("layers"), trainer.global_rank
        room = min(strategy.gather_objects(self._room(strategy.root_device)))
        per_machine = strategy.gather_objects(self._question.per_machine)[0]
        question = self._question = replace(self._question, per_machine=per_machine)
        question = replace(question, limit=question.limit or room)
        samples = peek.samples_in(strategy, loader, batch)
        if not plan.only_plans:  # a run takes ready-made batches that are too short for its chunks
            replicas = question.ranks // (question.stages or 1)
            samples = max(samples, replicas * (question.chunks or 1))
        choices = list(
            candidates(question, len(named_layers(model)), samples, is_sequential(model))
        )
        if not choices:
            raise ShoalError(
                f"These settings cannot split a batch of {samples} over "
                f"{plural(question.ranks, 'rank')}.\nTry data.batch_size={8 * question.ranks}, "
                "fewer trainer.devices, or leave strategy, chunks and strategy.stages open."
            )
        if not is_sequential(model) and question.ranks > 1:
            self._notes.append("The model is not an nn.Sequential, so it cannot be pipelined.")
        inside, between, on_links = find_links(strategy, plan, question)
        self._notes += on_links
        sizes = sorted({math.ceil(samples * c.stages / question.ranks / c.chunks) for c in choices})
        # A survey keeps all its ranks busy, as a run would. A run spares all but the last one the
        # memory of the loss.
        result, last = None, trainer.world_size - 1
        if plan.only_plans or rank == last:
            profile = self._profile(trainer, batch, sizes, min(room, question.limit or room))
        if plan.only_plans:
            profile.loading_s = peek.loading_seconds(loader)
        if rank == last:
            measured = time.perf_counter()
            on_cpu = plan.placement.accelerator == "cpu"
            accumulated, sync_bn = config.trainer.accumulate_grad_batches, config.strategy.sync_bn
            predictor = Predictor(
                profile, question, inside, between, samples, accumulated, on_cpu, sync_bn
            )
            if not plan.only_plans and any(layers[1:] for layers in profile.weights):
                # With both ends of a tie on one rank, its gradient is summed in another order.
                choices = [choice for choice in choices if choice.schedule != "zbv"] or choices
            predictions = search(predictor, choices)
            if max(profile.times) < sizes[-1]:
                most = plural(max(profile.times), "sample")
                self._notes.append(f"Chunks of more than {most} are extrapolated.")
            answer = Answer(
                question,
                predictions,
                samples * accumulated,
                samples * accumulated * profile.targets if plan.counts_tokens else None,
                self._notes,
                measured - began,
                time.perf_counter() - measured,
                any(profile.norms),
            )
            best = predictions[0].choice
            stages = stage_costs(predictor.costs(best), best.balance) if best.balance else []
            result = answer, [stage.seconds for stage in stages]
        shared: tuple[Answer, list[float]] = strategy.gather_objects(result)[last]
        return shared

    def _apply(self, trainer: Trainer, answer: Answer, seconds: list[float]) -> None:
        best, config, strategy = answer.predictions[0], self._plan.config, strategy_of(trainer)
        if not best.fits and self._question.limit:
            raise ShoalError(nothing_fits(answer))
        choice: Choice = best.choice
        mode: Any = choice.checkpoint
        strategy.chunks = config.chunks = choice.chunks
        strategy.checkpoint = config.checkpoint = mode
        if isinstance(strategy, PipelineStrategy):
            schedule: Any = choice.schedule
            config.schedule = schedule
            strategy.settle(schedule, list(choice.balance or ()), seconds)
        if {"chunks", "checkpoint"} & set(self._plan.open_keys) or self._question.limit:
            machine.forget_peak(strategy.root_device)  # of trials with chunks that were not chosen
        self._send(Chosen(best))
