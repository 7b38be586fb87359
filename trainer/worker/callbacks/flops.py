"""Counts a sample's floating-point operations, for the share of the devices' peak in use (MFU)."""

import contextlib
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.utils import flop_counter

from shoal.strategies.compat import private, without_modes
from shoal.strategies.lightning.base import MicrobatchStrategy, strategy_of
from shoal.strategies.profiling import sample_batch
from shoal.strategies.profiling.layer_timing import LayerProfiler, TracedLayer, time_passes
from shoal.strategies.seeds import preserve_rng_state
from shoal.trainer.config.schema import Config
from shoal.trainer.system.memory import reset_peak_memory

# NVIDIA's data sheets, without sparsity, in TFLOP/s: float32, TF32, float16 and bfloat16. A name
# must match exactly, since an L40S is no L4, and a MIG slice is no whole GPU.
_A100, _HOPPER_SXM, _V100_SXM = (19.5, 156, 312, 312), (67, 494, 989, 989), (15.7, 15.7, 125, 0)
_PEAKS = {
    **dict.fromkeys(("NVIDIA A100-SXM4-40GB", "NVIDIA A100-SXM4-80GB"), _A100),
    **dict.fromkeys(("NVIDIA A100-PCIE-40GB", "NVIDIA A100 80GB PCIe"), _A100),
    **dict.fromkeys(("NVIDIA H100 80GB HBM3", "NVIDIA H200"), _HOPPER_SXM),
    **dict.fromkeys(("Tesla V100-SXM2-16GB", "Tesla V100-SXM2-32GB"), _V100_SXM),
    "NVIDIA H100 PCIe": (51, 378, 756, 756),
    "NVIDIA L40S": (91.6, 183, 362, 362),
    "NVIDIA L4": (30.3, 60, 121, 121),
    "Tesla T4": (8.1, 8.1, 65, 0),
}
_SAMPLES = 2  # the fewest that BatchNorm takes


def peak_flops(gpu: str | None, config: Config) -> float | None:
    """One device's peak FLOP/s in the run's precision, or None if that is not known."""
    in_float32 = int(config.matmul_precision != "highest")
    column = {"32-true": in_float32, "16-mixed": 2, "bf16-mixed": 3, "bf16-true": 3}
    if config.peak_flops or gpu not in _PEAKS or config.trainer.precision not in column:
        return config.peak_flops
    return _PEAKS[gpu][column[config.trainer.precision]] * 1e12 or None


def _convolution_backward(grad: Any, x: Any, weight: Any, *rest: Any, **_: Any) -> int:
    """Each gradient costs a forward pass. torch's formula takes a grouped one for a dense one."""
    is_transposed, wanted = rest[4], rest[-1]
    return flop_counter.conv_flop_count(x, weight, grad, is_transposed) * sum(wanted[:2])


def _flops_of(layer: TracedLayer) -> int:
    aten, name = torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu"
    cpu_attention = private(aten, name), private(aten, f"{name}_backward")
    formulas = {
        aten.addmm_: lambda _, a, b, **__: 2 * a.numel() * b[1],  # a deferred weight gradient
        aten.convolution_backward: _convolution_backward,
        cpu_attention[0]: lambda q, k, v, *_, **__: flop_counter.sdpa_flop_count(q, k, v),
        cpu_attention[1]: lambda *shapes, **_: flop_counter.sdpa_backward_flop_count(*shapes[:4]),
    }
    with flop_counter.FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        time_passes(layer)
    return counter.get_total_flops()


def _flops_per_sample(strategy: MicrobatchStrategy, batch: sample_batch.FirstBatch) -> float:
    """Of the forward and backward pass, without recomputation. 0 if they cannot be counted."""
    with contextlib.suppress(Exception):  # the step's own mistakes show when it is trained
        trace = strategy.trace(strategy.find_blocks(), batch)
        flops = sum(LayerProfiler(trace, _SAMPLES).map_layers(_flops_of))
        return flops / len(trace.piece(_SAMPLES).rows)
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
