"""Counts a sample's floating-point operations, for the share of the devices' peak in use (MFU)."""

import contextlib

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.utils import flop_counter

from shoal.strategies.compat import without_modes
from shoal.strategies.lightning.base import MicrobatchStrategy, strategy_of
from shoal.strategies.profiling import sample_batch
from shoal.strategies.profiling.layer_timing import LayerProfiler, TracedLayer, time_passes
from shoal.strategies.seeds import preserve_rng_state
from shoal.trainer.config.schema import Config
from shoal.trainer.planning.devices import FORMULAS, peak_flops
from shoal.trainer.system.memory import reset_peak_memory

_SAMPLES = 2  # the fewest that BatchNorm takes


def _flops_of(layer: TracedLayer) -> int:
    with flop_counter.FlopCounterMode(display=False, custom_mapping=FORMULAS) as counter:
        time_passes(layer)
    return counter.get_total_flops()


def _flops_per_sample(strategy: MicrobatchStrategy, batch: sample_batch.FirstBatch) -> float:
    """Of the forward and backward pass, without recomputation. 0 if they cannot be counted."""
    with contextlib.suppress(Exception):  # the step's own mistakes show when it is trained
        trace = strategy.trace(strategy.find_blocks(), batch)
        flops = sum(LayerProfiler(trace, _SAMPLES).map_layers(_flops_of))
        return flops * strategy.context_parallel / len(trace.piece(_SAMPLES).rows)
    return 0.0


class Flops(Callback):
    """Sets `peak_samples_per_s`: the speed at which all the devices would be at their peak."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.peak_samples_per_s: float | None = None

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        device = (strategy := strategy_of(trainer)).root_device
        gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
        if not all(peaks := strategy.gather_objects(peak_flops(gpu, self._config))):
            return
        with preserve_rng_state(device), without_modes():
            # On every rank, in case reading a batch changes the loader's state.
            if (batch := sample_batch.first_batch(sample_batch.first_loader(trainer))) is None:
                return
            flops = strategy.on_rank(len(peaks) - 1, lambda: _flops_per_sample(strategy, batch))
        self.peak_samples_per_s = sum(peaks) / flops if flops else None
        reset_peak_memory(device)
