"""`verify`, for a script with a stock Trainer."""

import copy
import tempfile
from collections.abc import Callable
from typing import Any, get_args

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from shoal.strategies.containers import walk
from shoal.strategies.errors import ShoalError, not_a_choice
from shoal.strategies.lightning.base import MicrobatchStrategy
from shoal.strategies.packages import adopted
from shoal.strategies.seeds import preserve_rng_state, reseed
from shoal.strategies.verification.comparison import Against, Comparison
from shoal.strategies.verification.runs import Job
from shoal.strategies.verification.verdict import Verdict

_CPU = torch.device("cpu")


class _ScriptJob(Job):
    def __init__(
        self, module: Any, data: tuple[Any, Any], strategy: Any, arguments: dict[str, Any]
    ) -> None:
        self._module, self._data, self._strategy = module, data, strategy
        self._arguments = arguments
        self.validates = arguments.get("limit_val_batches") != 0

    def new_strategy(self) -> MicrobatchStrategy:
        strategy: MicrobatchStrategy = copy.deepcopy(self._strategy)
        return strategy

    def new_module(self) -> LightningModule:
        torch.manual_seed(0)
        reseed(0, _CPU)
        is_built = isinstance(self._module, torch.nn.Module)
        module: LightningModule = copy.deepcopy(self._module) if is_built else self._module()
        return adopted(module)

    def new_trainer(self, strategy: MicrobatchStrategy, **changes: Any) -> Trainer:
        arguments = dict(self._arguments)
        arguments |= {key: copy.deepcopy(arguments.get(key)) for key in ("callbacks", "plugins")}
        for _, item in walk([arguments["callbacks"], arguments["plugins"]]):
            adopted(item)
        return Trainer(strategy=strategy, **arguments | changes)

    def fit(self, trainer: Trainer, module: LightningModule) -> None:
        train, val = self._data
        owners = (train, getattr(train, "sampler", None))
        found = (getattr(owner, "generator", None) for owner in owners)
        states = [(each, each.get_state()) for each in found if isinstance(each, torch.Generator)]
        reseed(0, _CPU)
        try:
            is_module = hasattr(train, "train_dataloader")
            trainer.fit(module, adopted(copy.copy(train)) if is_module else train, val)
        finally:
            for generator, state in states:
                generator.set_state(state)


def verify(
    module: LightningModule | Callable[[], LightningModule],
    train_dataloaders: Any = None,
    val_dataloaders: Any = None,
    *,
    strategy: MicrobatchStrategy,
    datamodule: LightningDataModule | None = None,
    steps: int = 3,
    tolerance: float | None = None,
    against: Against = "auto",
    float64: bool = True,
    **trainer_arguments: Any,
) -> Verdict:
    """Trains for a few steps under `strategy` and in one plain process, and compares the two.

    Like `Trainer.fit`, it starts the other ranks by running the script again, and every rank must
    call it. It works on copies, so the script can go on to train.

    Args:
        module: The LightningModule, or a function that builds it.
        strategy: One of Shoal's, which no Trainer has used.
        steps: Optimizer steps, after which it validates on two batches.
        tolerance: Of each tensor's relative difference. By default 1e-6, or in float32 1e-3.
        against: "process"; "split", for other micro-batches and cuts; or "auto", for the first
            if the model fits one device.
        float64: False runs in float32, which takes half the memory.
        **trainer_arguments: `devices`, `callbacks`, `gradient_clip_val` and the like.
    """
    if not isinstance(strategy, MicrobatchStrategy) or strategy.accelerator is not None:
        raise ShoalError(
            "verify takes one of Shoal's strategies, which no Trainer has yet.\n"
            "Try strategy=PipelineStrategy(chunks=8), written in the call itself."
        )
    if isinstance(module, torch.nn.Module) and not hasattr(module, "training_step"):
        raise ShoalError(
            f"verify takes a LightningModule, and not a plain {type(module).__name__}.\n"
            "Wrap it in one with a training_step, or try shoal verify model._target_=..."
        )
    if against not in get_args(Against):
        raise not_a_choice("against", against, get_args(Against))
    if steps < 1:
        raise ShoalError(f"steps={steps} compares nothing.\nTry steps=3.")
    seed, data = torch.initial_seed(), (datamodule or train_dataloaders, val_dataloaders)
    with tempfile.TemporaryDirectory() as folder, preserve_rng_state(_CPU):
        job = _ScriptJob(module, data, strategy, trainer_arguments | {"default_root_dir": folder})
        try:
            return Comparison(job, steps, tolerance, float64).verdict(against)
        finally:
            torch.manual_seed(seed)  # for the GPUs
