"""Trials: whether a block may run on micro-batches, and what it returns.

That needs two things. A call must do nothing but return tensors. And it must treat its samples
apart: two samples together give the outputs and gradients that they give one at a time.

A trial runs on copies of the weights and buffers, and leaves the block as it was.
"""

import gc
import math
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shoal.strategies import compat
from shoal.strategies.attributes import Snapshot, attributes_of, everything_of, replaced_items
from shoal.strategies.containers import leaves_of, map_tensors, tensors_in, walk
from shoal.strategies.errors import ShoalError
from shoal.strategies.graph.block_state import PLAIN, BlockState
from shoal.strategies.graph.examples import random_like
from shoal.strategies.graph.one_rank import is_collective
from shoal.strategies.graph.operators import SLOT
from shoal.strategies.graph.placements import Rows
from shoal.strategies.model.no_dropout import without_dropout
from shoal.strategies.operands import (
    READS_SHAPE,
    READS_TYPE,
    READS_VALUES,
    op_name,
    operands,
    written_by,
)
from shoal.strategies.parallel.batchnorm.patching import patch_batch_norms
from shoal.strategies.parallel.batchnorm.pooling import PendingUpdates
from shoal.strategies.seeds import host_checksum, reseed

Cuts = Sequence[Rows | None]  # for each tensor, where it has the samples
_TOLERANCES = {8: 1e-5, 4: 2e-3, 2: 6e-2}  # by the bytes of the coarsest floating-point type
_CLOSED_GATE = 1e-3  # a weight with no larger value hides what it multiplies
_DRAWS = re.compile(r"(randn?|bernoulli|uniform|normal|exponential)(_like|_)?")
_AUTOCAST = {F.linear, F.conv1d, F.conv2d, F.conv3d, F.multi_head_attention_forward}
_AUTOCAST |= {torch.addmm, torch.matmul, torch.bmm, Tensor.matmul}
_SHOWS_VALUES = READS_VALUES | {"nonzero", "argwhere", "masked_select", "bincount", "unique"}
_SAME_IN_16_BITS = READS_SHAPE | READS_TYPE - {"dtype", "element_size"}


class Unfit(Exception):
    """The block cannot run on micro-batches. If it `may_pass` later, it may have filled a cache."""

    def __init__(self, reason: str, may_pass: bool = False) -> None:
        super().__init__(reason)
        self.may_pass = may_pass


@dataclass
class Outputs:
    """What a call gives for one sample. `tensors` ends with the inputs that it has `written`."""

    template: Any  # the block's result, with `SLOT` for each tensor
    tensors: list[tuple[Any, ...]]  # shape, order in memory, dtype, whether on the host, has grad
    written: list[int]
    draws_in_python: bool
    examples: list[list[Tensor]] = field(default_factory=list)  # of those that are not floats
    # Which of the block's own tensors it does nothing with but round to autocast's type.
    only_cast: list[int] = field(default_factory=list)


class _Watch(TorchFunctionMode):
    """Notes the tensors that a call makes. With `is_steady`, random draws are constants."""

    def __init__(self, inputs: list[Tensor], weights: Iterable[Tensor], is_steady: bool) -> None:
        super().__init__()
        self.derived = {id(tensor): weakref.ref(tensor) for tensor in (*inputs, *weights)}
        self._of_samples = {id(x) for x in inputs if x.dim() and x.is_floating_point()}
        self.written: set[int] = set()  # storages
        self._is_steady = is_steady
        self._autocast = {id(weight): _autocast_of(weight) for weight in weights}
        self.only_casts: dict[int, bool] = {}  # for each weight that it has read, by id
        self.may_branch = False  # on values, so that other samples could use a weight otherwise

    def _note_reads(self, func: Any, given: list[Tensor], result: Any) -> None:
        for each in given:
            if (dtype := self._autocast.get(id(each))) is not None:
                is_cast = func is Tensor.to and each is given[0] and result.dtype == dtype
                is_cast |= func in _AUTOCAST and _autocast_of(each) == dtype
                self.only_casts[id(each)] = is_cast and self.only_casts.get(id(each), True)

    def _is_derived(self, tensor: Tensor) -> bool:
        return (found := self.derived.get(id(tensor))) is not None and found() is tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given, kwargs, name = operands(args, kwargs), kwargs or {}, op_name(func)
        if is_collective(func):
            raise Unfit("calls torch.distributed")
        if name == "__set__" or written_by(name, args, kwargs):  # it may change no value this time
            self.written.update(map(compat.storage_id, given[:1]))
        if any(isinstance(each, nn.Parameter) and not self._is_derived(each) for each in given):
            raise Unfit("uses a weight of another module")
        if self._is_steady and func is F.scaled_dot_product_attention:
            args, kwargs = (*args[:4], *[0.0][: len(args[4:5])], *args[5:]), dict(kwargs)
            kwargs.pop("dropout_p", None)
        result = func(*args, **kwargs)
        is_masked = name == "__getitem__" and any(t.dtype == torch.bool for t in given[1:])
        self.may_branch |= is_masked or name in _SHOWS_VALUES or (name, len(args)) == ("where", 1)
        if name not in _SAME_IN_16_BITS:
            self._note_reads(func, given, result)
        if self._is_steady and _DRAWS.fullmatch(name) and isinstance(result, Tensor):
            result.detach().fill_(1 if name.startswith("bernoulli") else 0.7)
        if sources := [id(each) for each in given if self._is_derived(each)]:
            is_of_samples = not self._of_samples.isdisjoint(sources)
            for each in operands([result]):
                self.derived[id(each)] = weakref.ref(each)
                (self._of_samples.add if is_of_samples else self._of_samples.discard)(id(each))
                if is_of_samples and not each.dim() and each.is_floating_point():
                    raise Unfit("makes one number of its samples")  # which may only matter later
        return result


def _autocast_of(tensor: Tensor) -> torch.dtype | None:
    kind = tensor.device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def _fixed_statistics(x: Tensor, weight: Tensor, bias: Tensor, eps: float, _: Any) -> Any:
    """A BatchNorm kernel that treats samples apart. BatchNorm has a rule of its own."""
    return F.batch_norm(x, torch.zeros_like(bias), torch.ones_like(bias), weight, bias), None


def _take_back(escaped: list[Tensor]) -> None:
    """Removes a trial's tensors from the lists and dicts, such as globals, that have them."""
    ids = set(map(id, escaped))
    for holder in gc.get_referrers(*escaped):
        if type(holder) is list and holder is not escaped:
            holder[:] = [item for item in holder if id(item) not in ids]
        elif isinstance(holder, dict):
            holder.update({key: None for key, item in holder.items() if id(item) in ids})


class Trial:
    """Tries one call. `fill` makes its arguments from tensors, and `grads` says which need one."""

    def __init__(
        self,
        block: nn.Module,
        state: BlockState,
        fill: Callable[[Sequence[Tensor]], tuple[Any, Any]],
        grads: list[bool],
        device: torch.device,
    ) -> None:
        self._block, self._state, self._fill = block, state, fill
        self._grads, self._device = grads, device
        self._copies: dict[int, Tensor] = {}

    def _copy(self, tensor: Tensor, opens_gates: bool) -> Tensor:
        if id(tensor) not in self._copies:
            copy = compat.lazy_clone(tensor)
            if isinstance(tensor, nn.Parameter):
                is_gate = opens_gates and copy.is_floating_point() and copy.numel()
                if is_gate and torch.linalg.vector_norm(copy, math.inf) < _CLOSED_GATE:
                    copy = 0.1 * random_like(copy.shape, copy.dtype, copy.device)
                copy = nn.Parameter(copy, tensor.requires_grad)
            self._copies[id(tensor)] = copy
        return self._copies[id(tensor)]

    @contextmanager
    def _on_copies(self, opens_gates: bool) -> Iterator[list[tuple[Any, str, Tensor]]]:
        """Yields the places of the originals."""
        places = [(table, name, table[name]) for table, name, _ in self._state.tensors]
        before = Snapshot(everything_of(self._state.parts))
        copies = ((table, name, self._copy(own, opens_gates)) for table, name, own in places)
        try:
            with (
                replaced_items(copies),
                patch_batch_norms(self._state.norms, _fixed_statistics, PendingUpdates()),
            ):
                yield places
        finally:
            before.restore()
            self._copies = {}
            torch.clear_autocast_cache()

    def _call(self, inputs: Sequence[Tensor], is_steady: bool) -> tuple[Any, list[Tensor], _Watch]:
        given = [tensor.clone() for tensor in inputs]
        args, kwargs = self._fill(given)
        containers = Snapshot(x for _, x in walk((args, kwargs)) if isinstance(x, list | dict))
        reseed(0, self._device)
        try:
            with _Watch(given, self._copies.values(), is_steady) as watch:
                result = self._block.forward(*args, **kwargs)
        except (Unfit, torch.OutOfMemoryError):
            raise
        except Exception as error:  # a true fault shows again when the block is opened
            raise Unfit(f"fails on a few samples ({type(error).__name__})") from None
        if not containers.is_current():
            raise Unfit("changes a list or a dict among its arguments")
        if not all(isinstance(leaf, (Tensor, *PLAIN)) for leaf in leaves_of(result)):
            raise Unfit("returns an object that is no container of tensors")
        if any(t.layout != torch.strided or t.is_nested for t in tensors_in(result)):
            raise Unfit("returns a sparse or nested tensor")
        return result, given, watch

    def _leaves(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(inputs, self._grads, strict=True)
        return [tensor.detach().clone().requires_grad_(grad) for tensor, grad in pairs]

    def outputs(self, inputs: Sequence[Tensor]) -> Outputs:
        """Calls the block once, as it is. Raises `Unfit` if that has any effect but its result."""
        derived: dict[int, Any] = {}
        try:
            found: Outputs | Unfit = self._outputs(inputs, derived)
        except Unfit as error:  # its frames hold tensors of the trial
            found = Unfit(str(error), error.may_pass)

        def escaped() -> list[Tensor]:
            return [tensor for each in derived.values() if (tensor := each()) is not None]

        if escaped() and gc.collect() is not None and escaped():
            _take_back(escaped())
            found = Unfit("leaves a tensor in a global")
            if escaped():
                raise ShoalError(
                    f"{type(self._block).__name__} keeps a tensor where Shoal cannot follow it.\n"
                    "Return it, or keep it in an attribute of the module or in a list."
                )
        if isinstance(found, Unfit):
            raise found
        return found

    def _outputs(self, inputs: Sequence[Tensor], derived: dict[int, Any]) -> Outputs:
        with self._on_copies(opens_gates=False) as places:
            parts = [part for part in self._state.parts if not isinstance(part, nn.RNNBase)]
            attributes = Snapshot([*attributes_of(parts), *map(compat.parameters_table, parts)])
            copies = [(own, self._copies[id(own)]) for _, _, own in places]
            pairs = [(own, copy, compat.storage_id(copy)) for own, copy in copies]
            reseed(0, self._device)
            unused = host_checksum(only_python=True)
            result, given, watch = self._call(self._leaves(inputs), is_steady=False)
            derived.update(watch.derived)
            counters = {id(norm.num_batches_tracked) for norm in self._state.norms}
            if not attributes.is_current() or any(
                storage in watch.written or _is_written(own, copy)
                for own, copy, storage in pairs
                if id(copy) not in counters
            ):
                raise Unfit("changes its own state", may_pass=True)
            written = [i for i, each in enumerate(given) if compat.version_counter(each)]
            tensors = [*tensors_in(result), *(given[i] for i in written)]
            draws = host_checksum(only_python=True) != unused
            casts = {} if watch.may_branch or draws else watch.only_casts
            return Outputs(
                map_tensors(lambda _: SLOT, result),
                list(map(_described, tensors)),
                written,
                draws,
                [
                    [] if t.is_floating_point() else [t.detach().to("cpu", copy=True)]
                    for t in tensors
                ],
                [i for i, (_, copy) in enumerate(copies) if casts.get(id(copy))],
            )

    def placements(self, samples: Sequence[Sequence[Tensor]], cuts: Cuts, found: Outputs) -> Cuts:
        """Returns where each output has the samples. Raises `Unfit` if the block mixes them."""
        with self._on_copies(opens_gates=True), without_dropout(self._block):
            both = [_join(pair, cut) for *pair, cut in zip(*samples, cuts, strict=True)]
            inputs = [self._leaves(each) for each in (both, *samples)]
            results, tensors = [], []
            for own in inputs:
                result, given, _ = self._call(own, is_steady=True)
                results.append([x for x in leaves_of(result) if not isinstance(x, Tensor)])
                tensors.append([*tensors_in(result), *(given[i] for i in found.written)])
            if results[1:] != results[:1] * 2 or {*map(len, tensors)} != {len(found.tensors)}:
                raise Unfit("returns numbers that depend on the samples")
            tolerance = _tolerance([*both, *tensors[0], *self._copies.values()], self._device)
            outers = [cut.outer for cut in cuts if cut]
            places = [_place(each, outers, tolerance) for each in zip(*tensors, strict=True)]
            self._compare_gradients(inputs, tensors, cuts, places, tolerance)
            return places

    def _compare_gradients(
        self, inputs: Any, outputs: Any, cuts: Cuts, places: Cuts, tolerance: float
    ) -> None:
        """The second backward pass has negated gradients, so the weights' must come back to 0."""
        together, apart = [], []
        for both, *singles, rows in zip(*outputs, places, strict=True):
            if both.requires_grad:
                together.append((both, grad := random_like(both.shape, both.dtype, both.device)))
                parts = [-rows.take(grad, range(i, i + 1)) if rows else -grad / 2 for i in (0, 1)]
                apart += [
                    pair for pair in zip(singles, parts, strict=True) if pair[0].requires_grad
                ]
        sizes = []
        for pairs in (together, apart) if together and apart else ():
            with torch.autocast(self._device.type, enabled=False):
                torch.autograd.backward([root for root, _ in pairs], [grad for _, grad in pairs])
            grads = (each.grad for each in self._copies.values() if each.grad is not None)
            sizes.append(
                math.hypot(*(_norm(g.coalesce().values() if g.is_sparse else g) for g in grads))
            )
        is_same = not sizes or sizes[1] <= tolerance * sizes[0]
        for *own, rows in zip(*inputs, cuts, strict=True):
            both, *singles = (torch.zeros_like(x) if x.grad is None else x.grad for x in own)
            gap = both + (_join(singles, rows) if rows else sum(singles))
            is_same &= not own[0].requires_grad or _norm(gap) <= tolerance * max(_norm(both), 1e-3)
        if not is_same:
            raise Unfit("has a gradient that mixes the samples")


def _is_written(own: Tensor, copy: Tensor) -> bool:
    if compat.version_counter(copy) or copy.shape != own.shape:
        return True
    if not compat.has_values(copy) or compat.is_unwritten(own, copy):
        return False
    return not torch.equal(own, copy)  # some kernels ask for writable memory that they only read


def _described(tensor: Tensor) -> tuple[Any, ...]:
    dims = range(tensor.dim())
    order = dims if tensor.is_contiguous() else sorted(dims, key=lambda d: -tensor.stride()[d])
    return tuple(tensor.shape), tuple(order), tensor.dtype, tensor.is_cpu, tensor.requires_grad


def _join(pair: Sequence[Tensor], rows: Rows | None) -> Tensor:
    if rows is None:
        return pair[0]
    parts = [each.unflatten(rows.dim, (rows.outer, 1, -1)) for each in pair]
    return torch.cat(parts, rows.dim + 1).flatten(rows.dim, rows.dim + 2)


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.detach().nan_to_num(0, 0, 0).to(_wide(tensor))))


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _tolerance(tensors: Sequence[Tensor], device: torch.device) -> float:
    sizes = [each.element_size() for each in tensors if each.is_floating_point()]
    is_cast = torch.is_autocast_enabled(device.type)
    return _TOLERANCES[2 if is_cast else max(2, min(sizes, default=8))]


def _is_close(first: Tensor, second: Tensor, tolerance: float) -> bool:
    if first.shape != second.shape or not (first.is_floating_point() or first.is_complex()):
        return first.shape == second.shape and torch.equal(first, second)
    is_mask = ~(first.abs() < 1e4) & ((first == second) | first.isnan() & second.isnan())
    first, second = first.masked_fill(is_mask, 0), second.masked_fill(is_mask, 0)
    return _norm(gap := first - second) <= tolerance * _norm(first) and bool(gap.isfinite().all())


def _place(results: Sequence[Tensor], outers: list[int], tolerance: float) -> Rows | None:
    """Where an output has the samples, as found by joining the two single ones."""
    both, a, b = results
    if a.shape == b.shape and a.dim() == both.dim():
        grown = [dim for dim in range(a.dim()) if a.shape[dim] != both.shape[dim]]
        if not grown and _is_close(both, a, tolerance) and _is_close(both, b, tolerance):
            return None
        size = a.shape[grown[0]] if len(grown) == 1 else 0
        for outer in dict.fromkeys([*outers, 1, size]) if size else ():
            rows = Rows(grown[0], outer, size // outer)
            if size % outer == 0 and _is_close(both, _join([a, b], rows), tolerance):
                return rows
    raise Unfit("mixes the samples")
