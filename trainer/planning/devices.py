"""What GPUs can do, from their makers' data sheets, and what operators ask of them."""

from typing import Any, NamedTuple

import torch
from torch.utils import flop_counter

from shoal.strategies.compat import private
from shoal.trainer.config.schema import Config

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


class Device(NamedTuple):
    """One that `plan.device` can name."""

    name: str
    memory: int  # bytes
    bandwidth: float  # of that memory, in bytes a second
    link: str  # NVLink, in each direction


DEVICES = {
    "A100": Device("NVIDIA A100-SXM4-80GB", 80 << 30, 2.039e12, "300GB/s"),
    "H100": Device("NVIDIA H100 80GB HBM3", 80 << 30, 3.35e12, "450GB/s"),
    "H200": Device("NVIDIA H200", 140 << 30, 4.8e12, "450GB/s"),
}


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


_aten, _NAME = torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu"
ATTENTION = private(_aten, _NAME), private(_aten, f"{_NAME}_backward")
# Operations by the operands' shapes, where torch's flop counter has no formula or a wrong one.
FORMULAS: dict[Any, Any] = {
    _aten.addmm_: lambda _, a, b, **__: 2 * a.numel() * b[1],  # a deferred weight gradient
    _aten.convolution_backward: _convolution_backward,
    ATTENTION[0]: lambda q, k, v, *_, **__: flop_counter.sdpa_flop_count(q, k, v),
    ATTENTION[1]: lambda *shapes, **_: flop_counter.sdpa_backward_flop_count(*shapes[:4]),
}
