"""Calls that reach every rule of the table, on a tensor `x` of 4 x 4 x 4 x 4."""

import torch
import torch.nn.functional as F

N = 4  # samples, and the size of every dimension, so that no rule can go by sizes
aten = torch.ops.aten


def real(*shape):
    return torch.rand(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


def ids(*shape):
    return torch.randint(N, shape, generator=torch.Generator().manual_seed(2))


def each(names, call):
    return {name: lambda x, name=name: call(getattr(torch, name), x) for name in names.split()}


def functional(names, call):
    return {name: lambda x, name=name: call(getattr(F, name), x) for name in names.split()}


def resized(x, mode):
    return F.interpolate(x, scale_factor=2, mode=mode)


CALLS = {
    "arithmetic": lambda x: (1 - x * x + real(N, 1)) / real(N, 1, 1, N) // 0.3,
    "two_layouts": lambda x: x * x.transpose(0, 1),
    "copies": lambda x: (x.float().clone().detach(), x[...], aten.alias(x), aten.lift_fresh(x * 1)),
    "writes": lambda x: ((+x.clone()).fill_(2), x.clone().zero_(), x.clone().copy_(x * 2)),
    "choices": lambda x: (x.masked_fill(x > 0.5, 0), torch.where(x > 0.5, x, real(N))),
    "complex": lambda x: (torch.polar(x, x), torch.complex(x, x)),
    **functional("logsigmoid hardswish hardsigmoid hardtanh leaky_relu", lambda f, x: f(x - 0.5)),
    **functional("elu softplus mish gelu glu", lambda f, x: f(x - 0.5)),
    "threshold": lambda x: (F.threshold(x, 0.5, 0), F.prelu(x - 0.5, real(N))),
    "certain_draws": lambda x: (torch.bernoulli(x.round()), aten.native_dropout(x, 0.0, True)),
    **each("softmax log_softmax cumsum cumprod logcumsumexp sort", lambda f, x: f(x, 1)),
    **each("argmax argmin amax amin max min median mode prod logsumexp", lambda f, x: f(x, 2)),
    **each("var std var_mean std_mean sum nansum mean", lambda f, x: f(x, (1, 3), keepdim=True)),
    **each("any all", lambda f, x: (f(x > 0.2, 1), f(x > 0.2))),
    **each("unbind unsqueeze", lambda f, x: f(x, -2)),
    **each("tril triu", lambda f, x: f(x)),
    "totals": lambda x: (x.sum(), x.mean(), x.mean(0), x.sum((0, 2))),
    "sums_of_totals": lambda x: torch.stack([1 - x.mean(), x.sum() * 3 + 2, -x.sum() / 4]).mean(),
    "product_of_totals": lambda x: x.mean() * x.sum() + 2 / x.sum(),
    "safe_softmax": lambda x: aten._safe_softmax(x, 1),
    "reorder": lambda x: (x.flip(1), x.roll(1, 2), x.topk(2, 3), x.kthvalue(2, 1)),
    "norms": lambda x: (x.norm(dim=1), aten.norm.ScalarOpt_dim(x, 2, [3])),
    "gather": lambda x: (x.gather(1, ids(N, 2, N, N)), x.index_select(2, ids(3))),
    "scatter": lambda x: (
        x.scatter(1, ids(N, 1, N, N), 0.0),
        x.scatter_add(2, ids(N, N, N, N), x),
        x.scatter_reduce(3, ids(N, N, N, N), x, "amax"),
    ),
    "select": lambda x: (x[:, 1], x[:, 1:3], x[..., ::2], x[:, :1].squeeze(1)),
    "every_other": lambda x: (x.flatten(1)[:, 1::2], x.flatten(0, 1)[::4], x.flatten(2)[..., 2::2]),
    "join": lambda x: (torch.stack([x, x * 2], 1), torch.cat([x, real(N, N, 2, N)], 2)),
    "join_and_split": lambda x: (torch.cat([x, -x]).chunk(2), torch.cat([x, -x]).split([N, N])),
    "split": lambda x: (x.split(3, 1), x.split([1, 3], 2)),
    "permute": lambda x: (x.permute(2, 0, 3, 1), x.transpose(1, 3), x.sum((2, 3)).t()),
    "view": lambda x: (x.view(-1, N), x.view(N, -1), x.view(2, -1, 2), x.mT.reshape(-1)),
    "repeat": lambda x: (x.repeat(2, 1, 3, 1), x[:, :1].expand(3, N, 2, N, N)),
    "index": lambda x: (x[:, ids(2)], x[:, ids(2), :, ids(2)], real(N, 3)[(x * N).long()]),
    "products": lambda x: (x @ real(N, 3), x @ x, x @ real(N), F.linear(x, real(3, N), real(3))),
    "matrices": lambda x: (
        (own := x.sum((2, 3))).T @ own,
        torch.addmv(real(N), own, real(N)),
        torch.baddbmm(real(N, 1, N), x.sum(3), x.sum(2)),
        own.sum(1) @ own.mean(1),
    ),
    "embedding": lambda x: F.embedding((x * N).long(), real(N, 3)),
    **functional(
        "mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy "
        "binary_cross_entropy_with_logits",
        lambda f, x: [f(x, real(N, N, N, N), reduction=how) for how in ("mean", "sum", "none")],
    ),
    "nll_loss": lambda x: (
        F.nll_loss(x, ids(N, N, N), real(N), ignore_index=1, reduction="sum"),
        F.nll_loss(x.sum((2, 3)), torch.arange(N), ignore_index=0),
        F.nll_loss(x.sum((2, 3)), ids(N), reduction="none"),
    ),
    "convolution": lambda x: F.conv2d(x, real(3, N, 3, 3), real(3), padding=1),
    "layer_norm": lambda x: F.layer_norm(x, (N, N), real(N, N)),
    "rms_norm": lambda x: F.rms_norm(x, (N,), real(N)),
    "as_complex": lambda x: torch.view_as_real(torch.view_as_complex(x.view(N, N, N, 2, 2)) * 1j),
    "grouped_product": lambda x: F.grouped_mm(
        x.flatten(0, 1).flatten(1).float(),
        real(2, N * N, N).float(),
        offs=torch.tensor([5, 16]).int(),
    ),
    "group_norm": lambda x: F.group_norm(x, 2, real(N)),
    "fft": lambda x: (torch.fft.irfft(torch.fft.rfft(x), dim=2), torch.fft.fft(x * 1j, dim=1)),
    "resize": lambda x: (
        [resized(x.flatten(2), mode) for mode in ("nearest", "linear")],
        [resized(x, mode) for mode in ("nearest", "bilinear", "bicubic")],
        [resized(x[:, None], mode) for mode in ("nearest", "trilinear")],
    ),
    **functional(
        "max_pool2d avg_pool2d adaptive_avg_pool2d adaptive_max_pool2d max_pool3d avg_pool3d "
        "adaptive_avg_pool3d pixel_shuffle pixel_unshuffle unfold",
        lambda f, x: f(x, 2),
    ),
    "pad": lambda x: (
        [F.pad(x, (1, 0, 0, 2), mode) for mode in ("constant", "reflect", "replicate")],
        F.pad(x.flatten(2), (1, 1), "reflect"),
        x.unfold(2, 2, 1),
    ),
}


def flat(result):
    return [t for r in result for t in flat(r)] if isinstance(result, tuple | list) else [result]
