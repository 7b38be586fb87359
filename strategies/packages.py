"""Lets `pytorch_lightning` work as `lightning.pytorch` does.

The two packages have the same code, and each checks for its own classes. So an object from one is
given a subclass that also derives from the other's class, whose methods come first.
"""

import functools
import importlib.util
import sys
from types import ModuleType
from typing import Any, TypeVar

import lightning.pytorch
from lightning_utilities.core.overrides import is_overridden as _is_overridden
from torch import nn

T = TypeVar("T")
_NEW, _OLD = "lightning.pytorch", "pytorch_lightning"
_WITH_HOOKS = ("LightningModule", "LightningDataModule", "Callback")
# A package may import it only after it has been given a strategy. That takes a fifth of a second.
may_import_old = True


def _bases(kind: type, packages: tuple[str, ...] = (_NEW, _OLD)) -> list[type]:
    """Lightning's own classes among the bases, the nearest first."""
    prefixes = tuple(f"{package}." for package in packages)
    return [base for base in kind.__mro__ if base.__module__.startswith(prefixes)]


def _counterpart(base: type, package: str) -> Any:
    within = base.__module__.removeprefix(_NEW).removeprefix(_OLD)
    return getattr(importlib.import_module(package + within), base.__name__)


def is_lightnings(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith((f"{_NEW}.", f"{_OLD}."))


def package_of(item: object) -> ModuleType:
    """The package whose methods the object has."""
    is_old = any(base.__module__.startswith(_OLD) for base in _bases(type(item))[:1])
    return sys.modules[_OLD] if is_old else lightning.pytorch


def is_overridden(name: str, owner: object) -> bool:
    """Whether a module, a data module or a callback has its own method in place of a hook."""
    kind: Any = type(owner)
    return _is_overridden(name, owner, _base_with_hooks(kind))


@functools.cache
def _base_with_hooks(kind: type) -> type:
    return next(base for base in _bases(kind) if base.__name__ in _WITH_HOOKS)


@functools.cache
def _bridged(kind: type, package: str) -> type:
    bases = [base for base in _bases(kind) if not base.__name__.endswith(("Mixin", "Hooks"))]
    if not bases or bases[0].__module__.startswith(package):
        return kind
    base, other, make = bases[0], _counterpart(bases[0], package), type(kind)
    bridge = make(base.__name__, (other, base), {"__module__": other.__module__})
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return bridge if kind is base else make(kind.__name__, (kind, bridge), names)


def adopted(item: T, package: ModuleType = lightning.pytorch) -> T:
    """Makes an object of the other package fit this one's Trainer. Any other stays as it is."""
    for part in item.modules() if isinstance(item, nn.Module) else [item]:
        usual: Any = type(part)
        if (kind := _bridged(usual, package.__name__)) is not usual:
            part.__class__ = kind
    return item


def offer_to_old_trainer(strategy: object) -> None:
    """Gets a strategy past that Trainer's check of its type, after which it can be `adopted`."""
    if _OLD in sys.modules or (may_import_old and importlib.util.find_spec(_OLD)):
        _counterpart(_bases(type(strategy), (_NEW,))[0], _OLD).register(type(strategy))
