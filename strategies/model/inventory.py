"""Lists a module's parts, as torch's methods do, in a fraction of their time.

Those build every name, through a generator for each level. A step needs several such lists, and
cannot keep them, as a hook may change the module at any time.
"""

from torch import Tensor, nn

from shoal.strategies import compat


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


def buffers_in(parts: list[nn.Module]) -> list[Tensor]:
    tables = filter(None, map(compat.buffers_table, parts))
    return list({id(b): b for table in tables for b in table.values() if b is not None}.values())


class Inventory:
    """A module's modules, parameters and buffers, as they are now."""

    def __init__(self, module: nn.Module) -> None:
        self.modules = modules_of(module)
        self.parameters = parameters_in(self.modules)
        self.buffer_ids = set(map(id, buffers_in(self.modules)))


def gradients_of(module: nn.Module) -> list[tuple[nn.Parameter, Tensor]]:
    return [(p, grad) for p in parameters_in(modules_of(module)) if (grad := p.grad) is not None]


def take_gradients(module: nn.Module) -> list[tuple[nn.Parameter, Tensor]]:
    """Also sets them to None."""
    for parameter, _ in (taken := gradients_of(module)):
        parameter.grad = None
    return taken
