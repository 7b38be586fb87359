"""Stands in for a tensor that another rank holds, for hooks and callbacks that go through them all.

It has the shape and the type, and no memory. What is computed from it is absent too, and a write to
it is left to its holder. So an average of the weights works unchanged, each rank keeping its own
part. `sharing.py` fetches the values where a hook needs them. Elsewhere, reading one is an error.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function_unary

from shoal.strategies import compat
from shoal.strategies.errors import CannotPickle, ShoalError

_ATEN = torch.ops.aten
_NEW = (_ATEN.new_zeros, _ATEN.new_ones, _ATEN.new_empty, _ATEN.new_full)


@dataclass
class Origin:
    name: str
    holders: frozenset[int]  # their ranks in the pipeline
    is_gradient: bool = False
    norm: Tensor | None = None  # where the holder has told it
    is_sparse: bool = False  # likewise


class Absent(Tensor):
    origin: Origin
    in_step: ClassVar[bool] = False
    __torch_function__ = compat.NO_TORCH_FUNCTION

    @staticmethod
    def __new__(cls: Any, like: Tensor, origin: Origin, device: Any = None) -> Any:
        tensor = compat.wrapper_of(
            cls, like.shape, like.stride(), like.dtype, device or like.device
        )
        tensor.origin = origin
        return tensor

    def __init__(self, *_: Any) -> None:
        pass

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        name, holder = self.origin.name, min(self.origin.holders)
        if self.origin.is_gradient:
            raise ShoalError(
                f"{name} lives on rank {holder} of the pipeline. Only its norm can be read here, "
                "in a step or in a batch's hooks.\nUse what this rank holds, or try strategy=ddp "
                "or strategy=fsdp."
            )
        if Absent.in_step:
            raise ShoalError(
                f"{name} is used on a rank that does not hold it, through a copy or in code that "
                "Shoal cannot see.\nMake the copy a parameter or a buffer, or try strategy=ddp."
            )
        raise ShoalError(
            f"{name} lives on rank {holder} of the pipeline, and its values cannot be read here.\n"
            "Read it in a hook on every rank, or use what this rank holds, from "
            "trainer.strategy.local_state_dict(). For the whole model, call "
            "trainer.save_checkpoint(path) on every rank, and load that file."
        )

    untyped_storage = refuse

    def __reduce_ex__(self, _: Any) -> NoReturn:
        raise CannotPickle

    def tolist(self) -> Any:
        return self._read(Tensor.tolist)

    def numpy(self, **options: Any) -> Any:
        return self._read(Tensor.numpy, **options)

    def _read(self, method: Any, **options: Any) -> Any:
        """A step or a hook has a torch function mode, which can get the values."""
        if not has_torch_function_unary(self):
            self.refuse()
        return handle_torch_function(method, (self,), self, **options)

    @property
    def is_sparse(self) -> bool:  # type: ignore[override]
        return self.origin.is_sparse

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        name, rank = self.origin.name, min(self.origin.holders)
        return f"Absent({name}, shape={list(self.shape)}, rank={rank})"

    def __deepcopy__(self, memo: Any) -> Tensor:
        if Absent.in_step and has_torch_function_unary(self):  # the calls that its holder makes
            if not isinstance(self, nn.Parameter):
                return handle_torch_function(Tensor.__deepcopy__, (self,), self, memo)
            values = self.data.clone(memory_format=torch.preserve_format)
            return nn.Parameter(values, self.requires_grad)
        copy = Absent(self, replace(self.origin, norm=None))
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        absent = next(item for item in compat.tree_leaves((args, kwargs)) if isinstance(item, cls))
        if op.overloadpacket in _NEW:
            return op(torch.empty(0, dtype=absent.dtype, device=absent.device), *args[1:], **kwargs)
        if op in (_ATEN.detach.default, _ATEN.alias.default):
            return cls(absent, absent.origin)
        if cls.in_step and not absent.origin.is_gradient:
            absent.refuse()
        if torch.Tag.nondeterministic_seeded in op.tags:  # the generator moves on as the holder's
            given, named = compat.tree_map(_with_values, (args, kwargs))
            op(*given, **named)
        if op.__name__.startswith("_foreach"):
            return _one_by_one(op, args, kwargs)
        if (norm := absent.origin.norm) is not None and _is_whole_norm(op, args, kwargs):
            return norm.to(kwargs.get("dtype") or absent.dtype, copy=True)
        if written := compat.written_arguments(op, args, kwargs):
            return _write(op, written, args, absent)
        return _derive(op, args, kwargs, absent)


def _with_values(item: Any) -> Any:
    if not isinstance(item, Absent):
        return item
    return torch.empty_strided(
        item.shape, item.stride(), dtype=item.dtype, device=item.device
    ).fill_(1)


def _one_by_one(op: Any, args: Any, kwargs: Any) -> Any:
    columns = [i for i, item in enumerate(args) if isinstance(item, list)]
    single = getattr(_ATEN, op.overloadpacket.__name__.removeprefix("_foreach_"))
    single = _ATEN.linalg_vector_norm if single is _ATEN.norm else single
    results = [
        single(*(item[row] if i in columns else item for i, item in enumerate(args)), **kwargs)
        for row in range(len(args[0]))
    ]
    return None if op.overloadpacket.__name__.endswith("_") else results


def _is_whole_norm(op: Any, args: Any, kwargs: Any) -> bool:
    order, dims = (*args[1:], None, None)[:2]
    is_norm = op.overloadpacket in (_ATEN.linalg_vector_norm, _ATEN.norm)
    return is_norm and order in (2, None) and not dims and not any(args[3:])


def _write(op: Any, written: list[Tensor], args: Any, absent: Absent) -> Tensor:
    for tensor in written:
        if not isinstance(tensor, Absent):
            absent.refuse()
        norm, tensor.origin.norm = tensor.origin.norm, None
        if norm is not None and op.overloadpacket in (_ATEN.mul_, _ATEN.div_):
            factor = torch.as_tensor(args[1])
            if not isinstance(factor, Absent) and not factor.dim():
                tensor.origin.norm = op.overloadpacket(norm.clone(), factor.abs())
    return written[0]


def _derive(op: Any, args: Any, kwargs: Any, absent: Absent) -> Any:
    def on_meta(item: Any) -> Any:
        if isinstance(item, Tensor):
            return torch.empty_strided(item.shape, item.stride(), dtype=item.dtype, device="meta")
        return torch.device("meta") if isinstance(item, torch.device) else item

    def wrap(item: Any) -> Absent:
        if not isinstance(item, Tensor):
            absent.refuse()
        return Absent(item, replace(absent.origin, norm=None), kwargs.get("device", absent.device))

    try:
        meta_args, meta_kwargs = compat.tree_map(on_meta, (args, kwargs))
        result = op(*meta_args, **meta_kwargs)
    except (RuntimeError, NotImplementedError):  # it needs values
        absent.refuse()
    return compat.tree_map(wrap, result)
