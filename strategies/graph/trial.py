"""Trials: whether a block may run on micro-batches, and what it returns.

That needs two things. A call must do nothing but return tensors. And it must treat its samples
apart: two samples together give the outputs and gradients that they give one at a time.

A trial runs on copies of the weights and buffers, and leaves the block as it was. Where weights or
tokens are split, it has only this rank's parts, on simulated axes.
"""

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoal.strategies import compat
from shoal.strategies.attributes import Snapshot, attributes_of, everything_of, replaced_items
from shoal.strategies.containers import leaves_of, map_tensors, tensors_in, walk
from shoal.strategies.errors import ShoalError
from shoal.strategies.graph.block_state import PLAIN, BlockState
from shoal.strategies.graph.comparing import is_close, norm_of, open_gate, tolerance_for
from shoal.strategies.graph.examples import random_like
from shoal.strategies.graph.watch import Steady, Unfit, Watch
from shoal.strategies.model.no_dropout import without_dropout
from shoal.strategies.parallel.batchnorm.patching import patch_batch_norms
from shoal.strategies.parallel.batchnorm.pooling import PendingUpdates
from shoal.strategies.parallel.split.axes import Axes
from shoal.strategies.parallel.split.tensor import (
    SplitTensor,
    as_parameter,
    innermost,
    on_part,
    whole,
)
from shoal.strategies.rules.operators import SLOT
from shoal.strategies.rules.placements import Rows
from shoal.strategies.seeds import host_checksum, reseed

Cuts = Sequence[Rows | None]  # for each tensor, where it has the samples
_LARGER = 4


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
        axes: Axes | None,
    ) -> None:
        self._block, self._state, self._fill = block, state, fill
        self._grads, self._device, self._axes = grads, device, axes
        self._copies: dict[int, Tensor] = {}

    def _copy(self, tensor: Tensor, opens_gates: bool) -> Tensor:
        def copied(own: Tensor) -> Tensor:
            copy = compat.lazy_clone(own)
            if not isinstance(own, nn.Parameter):
                return copy
            return nn.Parameter(open_gate(copy) if opens_gates else copy, own.requires_grad)

        if id(tensor) not in self._copies:
            copy = self._copies[id(tensor)] = on_part(copied, tensor)
            type(copy) is SplitTensor and as_parameter(copy)
        return self._copies[id(tensor)]

    def _parts(self) -> list[Tensor]:
        return list(map(innermost, self._copies.values()))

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

    def _call(self, inputs: Sequence[Tensor], is_steady: bool) -> tuple[Any, list[Tensor], Watch]:
        given = [tensor.clone() for tensor in inputs]
        args, kwargs = self._fill(given)
        containers = Snapshot(x for _, x in walk((args, kwargs)) if isinstance(x, list | dict))
        reseed(0, self._device)
        axes, weights = self._axes, [*self._copies.values(), *self._parts()]
        try:
            with (
                axes.in_block() if axes else nullcontext(),
                Steady() if is_steady else nullcontext(),
                Watch(given, weights, axes is not None) as watch,
            ):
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
        return [on_part(partial(_leaf, grad), tensor) for tensor, grad in pairs]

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
            parts_of = [tuple(map(innermost, pair)) for pair in copies]
            pairs = [(own, copy, compat.storage_id(copy)) for own, copy in parts_of]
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
                    [] if t.is_floating_point() else [whole(t).detach().to("cpu", copy=True)]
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
                outputs = [*tensors_in(result), *(given[i] for i in found.written)]
                tensors.append(list(map(innermost, outputs)))
            if results[1:] != results[:1] * 2 or {*map(len, tensors)} != {len(found.tensors)}:
                raise Unfit("returns numbers that depend on the samples")
            is_cast = compat.autocast_dtype(self._device) is not None
            tolerance = tolerance_for([*both, *tensors[0], *self._parts()], is_cast)
            outers = [cut.outer for cut in cuts if cut]
            places = [_place(each, outers, tolerance) for each in zip(*tensors, strict=True)]
            inputs = [list(map(innermost, own)) for own in inputs]
            self._compare_gradients(inputs, tensors, cuts, places, tolerance)
            return places

    def _compare_gradients(
        self, inputs: Any, outputs: Any, cuts: Cuts, places: Cuts, tolerance: float
    ) -> None:
        """The second backward pass has negated gradients, so the weights' must come back to 0.

        They are larger too. Passes add and scale gradients, so a block's must be linear in them.
        """
        together, apart = [], []
        for both, *singles, rows in zip(*outputs, places, strict=True):
            if both.requires_grad:
                together.append((both, grad := random_like(both.shape, both.dtype, both.device)))
                back = -_LARGER * grad
                parts = [rows.take(back, range(i, i + 1)) if rows else back / 2 for i in (0, 1)]
                apart += [
                    pair for pair in zip(singles, parts, strict=True) if pair[0].requires_grad
                ]
        sizes = []
        for pairs in (together, apart) if together and apart else ():
            with torch.autocast(self._device.type, enabled=False):
                torch.autograd.backward([root for root, _ in pairs], [grad for _, grad in pairs])
            for each in (*self._parts(), *inputs[0]) if pairs is together else ():
                each.grad is None or each.grad.mul_(_LARGER)
            grads = (each.grad for each in self._parts() if each.grad is not None)
            sizes.append(
                math.hypot(*(norm_of(g.coalesce().values() if g.is_sparse else g) for g in grads))
            )
        is_same = not sizes or sizes[1] <= tolerance * sizes[0]
        for *own, rows in zip(*inputs, cuts, strict=True):
            both, *singles = (torch.zeros_like(x) if x.grad is None else x.grad for x in own)
            gap = both + (_join(singles, rows) if rows else sum(singles))
            is_same &= not own[0].requires_grad or norm_of(gap) <= tolerance * max(
                norm_of(both), 1e-3
            )
        if not is_same:
            raise Unfit("has a gradient that mixes the samples, or is not linear")


def _leaf(has_grad: bool, tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(has_grad)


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


def _place(results: Sequence[Tensor], outers: list[int], tolerance: float) -> Rows | None:
    """Where an output has the samples, as found by joining the two single ones."""
    both, a, b = results
    if a.shape == b.shape and a.dim() == both.dim():
        grown = [dim for dim in range(a.dim()) if a.shape[dim] != both.shape[dim]]
        if not grown and is_close(both, a, tolerance) and is_close(both, b, tolerance):
            return None
        size = a.shape[grown[0]] if len(grown) == 1 else 0
        for outer in dict.fromkeys([*outers, 1, size]) if size else ():
            rows = Rows(grown[0], outer, size // outer)
            if size % outer == 0 and is_close(both, _join([a, b], rows), tolerance):
                return rows
    raise Unfit("mixes the samples")
