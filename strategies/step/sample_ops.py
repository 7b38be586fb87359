"""Says what a tensor operation does to the samples: whether it keeps, sums or mixes them."""

from typing import Any

from torch import Tensor

EXTREMES = {"max": "largest", "amax": "largest", "min": "smallest", "amin": "smallest"}
SUMS = frozenset({"sum", "count_nonzero"})
HISTOGRAMS = frozenset({"histc", "bincount"})
SCATTERS = frozenset({"scatter_add", "index_add"})
LOOKUPS = frozenset({"__getitem__", "index_select", "gather", "take_along_dim"})
PRODUCTS = frozenset({"matmul", "mm", "dot"})
# What no sum over the samples gives, if it is taken along them.
STATISTICS = frozenset(
    {"std", "var", "std_mean", "var_mean", "norm", "logsumexp", "median", "quantile", "prod"}
    | {"cumsum", "cumprod", "topk", "kthvalue", "softmax", "log_softmax", "diff", "roll", "unique"}
    | {"cov", "corrcoef", "pdist", "any", "all", "mode", "linalg_norm", "linalg_vector_norm"}
)
_DIM_IS_THIRD = frozenset({"norm", "topk", "kthvalue", "roll", "quantile", "diff", "linalg_norm"})
_LAST_BY_DEFAULT = frozenset({"topk", "kthvalue", "diff", "mode"})


def is_along_first(name: str, args: Any, kwargs: Any) -> bool:
    """Whether a reduction or a statistic is taken along the first dimension, among others."""
    place = 2 if name in _DIM_IS_THIRD or name == "linalg_vector_norm" else 1
    dim = args[place] if args[place:] else None
    dim = next((kwargs[key] for key in ("dim", "dims", "axis") if key in kwargs), dim)
    if dim is None:
        return name not in _LAST_BY_DEFAULT or args[0].dim() == 1
    dims = dim if isinstance(dim, tuple | list) else [dim]
    return any(type(d) is int and d in (0, -args[0].dim()) for d in dims)


def moves_first(name: str, args: Any, kwargs: Any) -> bool:
    """Whether the operation puts another dimension first."""
    if name == "stack":
        return bool(kwargs.get("dim", args[1] if args[1:] else 0) == 0)
    if name in ("T", "t", "mT"):
        return bool(args[0].dim() == 2)
    if name == "permute" and args[1:]:
        return bool((args[1][0] if isinstance(args[1], tuple | list) else args[1]) != 0)
    firsts = (0, -args[0].dim()) if name in ("transpose", "swapaxes", "movedim") else ()
    return sum(dim in firsts for dim in args[1:3] if type(dim) is int) == 1


def takes_rows_apart(name: str, args: Any, kwargs: Any) -> bool:
    """Whether the operation gives single items along the first dimension, as a loop does."""
    if name == "unbind":
        return bool(kwargs.get("dim", args[1] if args[1:] else 0) == 0)
    index = args[1] if name == "__getitem__" else None
    return type(index[0] if isinstance(index, tuple) and index else index) is int


def targets_that_count(input: Tensor, target: Tensor, options: dict[str, Any]) -> Any:
    """What the mean of `cross_entropy` or `nll_loss` divides by."""
    if target.is_floating_point():
        return input.numel() // input.shape[min(1, input.dim() - 1)]
    counted = target != options.get("ignore_index", -100)
    if (weight := options.get("weight")) is None:
        return counted.sum()
    return (weight.detach()[target * counted] * counted).sum()
