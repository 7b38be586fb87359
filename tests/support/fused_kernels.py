"""Stand-ins on the CPU for the five kernels of SyncBatchNorm that torch has only on CUDA.

They keep the kernels' demands on types and strides, and the merge keeps its weak spots: it divides
by the count so far, may count in 32 bits, and takes a variance over one value less.
"""

from contextlib import contextmanager
from unittest import mock

import torch

from shoal.strategies.parallel.batchnorm import fused


def _wide(dtype):
    return torch.promote_types(dtype, torch.float32)


def _columns(x):
    return x.movedim(1, -1).reshape(-1, x.shape[1]).to(_wide(x.dtype))


def _shaped_as(x, columns):
    return torch.empty_like(x).copy_(columns.view(x.movedim(1, -1).shape).movedim(-1, 1))


def _check(x, *vectors):
    assert x.numel()
    assert all(v.dtype == _wide(x.dtype) and v.is_contiguous() for v in vectors)


def stats(x, eps):
    _check(x)
    var, mean = torch.var_mean(_columns(x), 0, correction=0)
    return mean, (var + eps).rsqrt().nan_to_num(posinf=0)


def gather_stats_with_counts(x, means, invstds, running_mean, running_var, momentum, eps, counts):
    assert counts.dtype == (x if running_mean is None else running_mean).dtype
    assert means.dtype == invstds.dtype == _wide(counts.dtype)
    mean, squares = torch.zeros_like(means[:1].expand(2, -1))
    seen = torch.zeros((), dtype=torch.int32 if x.numel() < 2**31 - 1 else torch.int64)
    for part, invstd, count in zip(means, invstds, counts, strict=True):
        share = count * (1 / (seen + count))
        squares = squares + (invstd**-2 - eps) * count + (part - mean) ** 2 * seen * share
        mean = mean * (1 - share) + part * share
        seen = (seen + count).to(seen.dtype)
    for buffer, value in ((running_mean, mean), (running_var, squares / (seen - 1))):
        if buffer is not None:
            buffer.copy_(buffer * (1 - momentum) + value * momentum)
    return mean, (squares / seen + eps).rsqrt()


def elemt(x, weight, bias, mean, invstd, eps):
    _check(x, weight, bias, mean, invstd)
    return _shaped_as(x, (_columns(x) - mean) * invstd * weight + bias)


def backward_reduce(grad, x, mean, invstd, weight, *wanted):
    _check(x, mean, invstd, weight)
    assert all(wanted)
    assert grad.dtype == x.dtype
    sums, products = _columns(grad).sum(0), (_columns(grad) * (_columns(x) - mean)).sum(0)
    return sums, products, products * invstd, sums.clone()


def backward_elemt(grad, x, mean, invstd, weight, sums, products, counts):
    _check(x, mean, invstd, weight, sums, products)
    assert counts.dtype == torch.int32
    assert counts.is_contiguous()
    explained = (sums + (_columns(x) - mean) * invstd**2 * products) / counts.sum()
    return _shaped_as(x, (_columns(grad) - explained) * invstd * weight)


KERNELS = (stats, gather_stats_with_counts, elemt, backward_reduce, backward_elemt)
_library = torch.library.Library("aten", "IMPL")
for _kernel in KERNELS:
    _library.impl(f"batch_norm_{_kernel.__name__}", _kernel, "CPU")


@contextmanager
def as_on_cuda(enabled=True):
    """Makes SyncBatchNorm choose its kernels as it does on CUDA, within the block."""
    applies, tensor = fused.applies, mock.Mock(is_cuda=enabled)
    with mock.patch.object(fused, "applies", lambda _, eps: applies(tensor, eps)):
        yield
