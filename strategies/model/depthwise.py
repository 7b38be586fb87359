"""Speeds up the backward pass of depthwise convolutions on small feature maps, on a CPU.

oneDNN has no direct kernel for the weight gradient once a feature map is smaller than the filter,
and its fallback is several times slower. That is over a third of EfficientNet's step on images of
64 px. Here the feature map is padded first, so that the direct kernel applies.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoal.strategies import compat


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, conv: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride, ctx.padding = conv.stride, conv.padding
        return F.conv2d(x, weight, bias, conv.stride, conv.padding, 1, len(weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (rows, columns) = ctx.saved_tensors, ctx.padding

        def gradients(x: Tensor, padding: tuple[int, int], *wanted: bool) -> Any:
            geometry = (ctx.stride, padding, (1, 1), False, (0, 0), len(weight))
            backward = torch.ops.aten.convolution_backward
            return backward(grad, x, weight, [len(weight)], *geometry, wanted)

        needs_x, needs_weight, needs_bias, _ = ctx.needs_input_grad
        padded = F.pad(x, (columns, columns, rows, rows))
        _, grad_weight, grad_bias = gradients(padded, (0, 0), False, needs_weight, needs_bias)
        grad_x = gradients(x, ctx.padding, True, False, False)[0] if needs_x else None
        return grad_x, grad_weight, grad_bias if needs_bias else None, None


def depthwise_in(layer: nn.Module) -> list[nn.Conv2d]:
    """The depthwise convolutions in `layer` that `convolve` supports."""
    return [
        conv
        for conv in layer.modules()
        if type(conv) is nn.Conv2d
        and 1 < conv.groups == conv.in_channels == conv.out_channels
        and (conv.dilation, conv.padding_mode) == ((1, 1), "zeros")
        and not isinstance(conv.padding, str)
    ]


def convolve(conv: nn.Conv2d, input: Tensor) -> Tensor:
    """Replaces `conv.forward`, using the faster backward pass where it applies."""
    is_faster = (
        not (torch.compiler.is_compiling() or compat.in_functorch_transform())
        and type(input) is Tensor
        and input.is_cpu
        and input.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and input.is_contiguous(memory_format=torch.channels_last)
        and any(size < width for size, width in zip(input.shape[2:], conv.kernel_size, strict=True))
        and conv.weight.requires_grad
    )
    if is_faster and torch.is_grad_enabled():
        return _Convolution.apply(input, conv.weight, conv.bias, conv)
    return nn.Conv2d.forward(conv, input)
