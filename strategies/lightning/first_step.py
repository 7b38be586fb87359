"""Runs or records a module's step on its first batch, before training has begun."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import Strategy

from shoal.strategies import compat, seeds
from shoal.strategies.data import batches
from shoal.strategies.errors import ShoalError
from shoal.strategies.lightning import module_contract, setup_hooks
from shoal.strategies.lightning.logs import Logs
from shoal.strategies.lightning.objectives import LayersAndLoss, OwnStep
from shoal.strategies.model.blocks import Blocks
from shoal.strategies.model.deferred_init import dtype_of
from shoal.strategies.parallel.split.axes import Axes
from shoal.strategies.profiling.sample_batch import FirstBatch, first_batch, first_loader
from shoal.strategies.profiling.trace import Trace

Objective = Callable[[str, Sequence[Any]], OwnStep | LayersAndLoss]  # for a kind of step


def _prepared(strategy: Any, module: LightningModule, first: Any) -> Any:
    return compat.before_batch_transfer(
        module, strategy.precision_plugin.convert_input(first.batch)
    )


def trace(
    strategy: Any, objective: Objective, blocks: Blocks, first: FirstBatch, axes: Axes | None
) -> Trace:
    """Records the step, before the weights are made."""
    module, precision = strategy.module, strategy.precision_plugin
    kind = module_contract.kind_of_run(module.trainer)
    if kind == "train" and not module.automatic_optimization:
        raise ShoalError(
            "A step of manual optimisation cannot be traced, since it calls its optimizers.\n"
            "Choose the strategy, chunks and checkpoint yourself."
        )
    batch = Strategy.batch_to_device(strategy, _prepared(strategy, module, first))
    found = batches.find_samples(batch, first.dims)
    if found.axes and found.size < first.samples:
        batch = batches.resized(batch, found, first.samples)
        found = batches.find_samples(batch, first.dims)
    traced = Trace(module, blocks, found, strategy.root_device, dtype_of(precision), axes)
    with (
        Logs(module, None).holding_back(),
        setup_hooks.with_an_optimizer(strategy),
        precision.forward_context(),
        traced.recording(kind == "train"),
    ):
        step = objective(kind, module_contract.first_arguments(module, kind))
        result = step.run(traced.lazy_batch(batch), found.size, traced)
        traced.finish(result.loss, result.scores["loss"].targets if result.scores else 0)
    return traced


def run_copy(strategy: Any, module: LightningModule) -> None:
    """Runs a copy of the strategy's module, as one process would, on the CPU."""
    trainer, precision, cpu = (
        strategy.module.trainer,
        strategy.precision_plugin,
        torch.device("cpu"),
    )
    kind, module.trainer = module_contract.kind_of_run(trainer), trainer
    precision.convert_module(module)
    with seeds.preserve_rng_state(cpu), Logs(module, None).holding_back():
        batch = _prepared(strategy, module, first_batch(first_loader(trainer)))
        batch = compat.transfer_batch(module, batch, cpu)
        with setup_hooks.with_an_optimizer(strategy), precision.forward_context():
            if module_contract.has_own_step(module, kind):
                arguments = module_contract.first_arguments(module, kind)
                getattr(module, module_contract.STEPS[kind])(batch, *arguments)
            else:
                input, _ = getattr(module, "split_batch", batches.split_batch)(batch)
                module_contract.call_layers(module, input)
