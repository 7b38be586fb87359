"""Lists a module's parts, as torch's methods do, in a fraction of their time.

Those build every name, through a generator for each level. A step needs several such lists, and
cannot keep them, as a hook may change the module at any time.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from shoal.strategies import compat

Taken = list[tuple[nn.Parameter, Tensor]]  # parameters, and the gradients that they had


def modules_of(module: nn.Module) -> list[nn.Module]:
    found: dict[nn.Module, None] = {}
    waiting = [module]
    while waiting:
        if (part := waiting.pop()) is not None and part not in found:
            found[part] = None
            if children := compat.children_table(part):
                waiting += list(children.values())[::-1]
    return list(found)


def parameters_in(parts: list[nn.Module]) -> list[nn.Parameter]:
    tables = filter(None, map(compat.parameters_table, parts))
    return list({id(p): p for table in tables for p in table.values() if p is not None}.values())


def take_gradients(parameters: Iterable[nn.Parameter]) -> Taken:
    """Also sets them to None."""
    taken = [(p, grad) for p in parameters if (grad := p.grad) is not None]
    for parameter, _ in taken:
        parameter.grad = None
    return taken


def scale_gradients(grads: list[Tensor], factor: Tensor) -> None:
    """With a factor of another type, torch would launch a kernel for each gradient."""
    grads = list(map(compat.local_tensor, grads))
    for dtype in dict.fromkeys(grad.dtype for grad in grads):
        alike = [grad for grad in grads if grad.dtype == dtype]
        compat.foreach_mul_(alike, factor.to(alike[0].device, dtype.to_real(), non_blocking=True))


@torch.no_grad()
def add_gradients(taken: Taken) -> None:
    """Adds gradients that were taken to those that the parameters have now."""
    for parameter, grad in taken:
        if (own := parameter.grad) is None:
            parameter.grad = grad
        elif own.is_sparse:
            parameter.grad = grad + own
        else:
            compat.local_tensor(own).add_(compat.local_tensor(grad))
