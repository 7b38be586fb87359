"""Records ATen operators on lazy tensors: looks up the rule, and adds a node."""

import zlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from shoal.strategies import compat
from shoal.strategies.graph.lazy import Lazy, NeedsValues
from shoal.strategies.graph.nodes import Graph, Node, Spec, Value
from shoal.strategies.graph.rewrites import REWRITES
from shoal.strategies.operands import operands
from shoal.strategies.rules.operators import Run, describe, filler, frozen, on_meta, runner
from shoal.strategies.rules.placements import JOINED, PARTIAL, WHOLE, Piece, Rows
from shoal.strategies.rules.table import Call, Split, linear
from shoal.strategies.seeds import derive_seed, reseed

_MEMORY = 4096  # how many distinct calls' outputs are remembered
_CONSTANTS = frozenset({"zeros_like", "ones_like", "full_like", "empty_like"})


def _on_a_copy(run: Run, has_grad: bool) -> Run:
    """For an in-place operator. Under `no_grad`, the tensor keeps the gradient that it had."""

    def on_a_copy(piece: Piece, given: list[Any]) -> Any:
        copy = given[0].clone()
        with torch.set_grad_enabled(has_grad and torch.is_grad_enabled()):
            return run(piece, [copy, *given[1:]])

    return on_a_copy


class Operators:
    """Adds a step's operators to its graph. `force` gives the real tensors of some values."""

    _outputs: dict[Hashable, tuple[Any, list[Spec], int]] = {}  # noqa: RUF012
    _splits: dict[Hashable, Split | None] = {}  # noqa: RUF012

    def __init__(
        self,
        graph: Graph,
        force: Callable[[list[Value]], list[Tensor]],
        cause: Callable[[], str],
        device: torch.device,
        seed: int,
    ) -> None:
        self.graph, self.force, self._cause = graph, force, cause
        self._device, self._seed, self._draws = device, seed, 0
        self.aranges: dict[int, Tensor] = {}  # those that number the samples, by their storage
        self.rebound: list[tuple[Lazy, Value, Any]] = []  # by the function that is being recorded

    def value_of(self, tensor: Tensor) -> Value:
        """Counts and other reductions of the batch are computed as soon as they are used."""
        if type(tensor) is not Lazy:
            return self.graph.source(tensor.clone() if _is_numpys(tensor) else tensor)
        value = tensor.value
        if value.is_data and type(value.placement) is not Rows:
            return self.graph.source(self.force([value])[0])
        return value if tensor.resolved is None else self.graph.source(tensor.resolved)

    def emit(
        self, node: Node, split: Split, specs: Sequence[Spec], detail: int, stage: int | None = None
    ) -> list[Value]:
        """Cuts the node's inputs as `split` says, and adds it to the graph."""
        node.inputs = list(map(self.graph.cut, node.inputs, split.cuts))
        has_grad = node.grad_enabled and any(value.requires_grad for value in node.inputs)
        grads = (has_grad and spec.is_differentiable for spec in specs)
        if node.is_random:
            node.run = self._seeded(node.run, any(type(cut) is Rows for cut in split.outputs))
            detail += self._draws
        return self.graph.add(node, zip(specs, split.outputs, grads, strict=True), detail, stage)

    def _seeded(self, run: Run, by_piece: bool) -> Run:
        self._draws = number = self._draws + 1
        device, of_step = self._device, self._seed

        def seeded(piece: Piece, given: list[Any]) -> Any:
            reseed(derive_seed(piece.seed if by_piece else of_step, "glue", number), device, True)
            return run(piece, given)

        return seeded

    def infer(self, op: Any, args: Any, kwargs: Any, values: list[Value]) -> tuple[Hashable, Any]:
        """Runs the operator on meta tensors, once for each kind of call."""
        specs = [value.spec for value in values]
        key = op, frozen(args), frozen(list(kwargs.items())), *specs
        if (known := self._outputs.get(key)) is None:
            metas = [torch.empty_strided(*s[:2], dtype=s.dtype, device="meta") for s in specs]
            devices = (spec.device for spec in specs if spec.device.type != "cpu")
            device = kwargs.get("device") or next(devices, specs[0].device)
            device = self._device if device.type == self._device.type else device
            try:
                result = on_meta(op, args, kwargs, metas)
            except Exception as error:  # as when the output's shape depends on the values
                raise NeedsValues(op) from error
            results = result if isinstance(result, tuple | list) else [result]
            if not results or not all(isinstance(each, Tensor) for each in results):
                raise NeedsValues(op)
            if len(self._outputs) > _MEMORY:
                self._outputs.clear()
                self._splits.clear()
            detail = zlib.crc32(repr((*key[:3], [spec.shape for spec in specs])).encode())
            detail = zlib.crc32(str(op).encode()) if "device" in kwargs else detail
            form = type(result) if results is result else None
            known = self._outputs[key] = form, [Spec.of(each, device) for each in results], detail
        return key, known

    def split(
        self, op: Any, arguments: dict[str, Any], values: list[Value], specs: list[Spec]
    ) -> Split | None:
        """Applies the rule. Raises if it would apply once some small operands are real."""
        info, placements = describe(op), [value.placement for value in values]
        shapes = [value.spec.shape for value in values]
        call = Call(arguments, shapes, placements, [s.shape for s in specs], self.graph.samples)
        if not any(type(each) is Rows for each in placements):
            if JOINED in placements:
                return None
            if PARTIAL in placements:
                return linear(info.name, call, specs[0].dtype)
            return Split([None] * len(values), [WHOLE] * len(specs))
        unknown = [value for value in values if value.placement in (PARTIAL, JOINED)]
        call.placements = [each if type(each) is Rows else WHOLE for each in placements]
        if (split := info.rule and info.rule(call)) and unknown:
            if all(value.is_data for value in values if type(value.placement) is Rows):
                return None
            raise NeedsValues(op, unknown)
        return split

    def record(self, op: Any, args: Any, kwargs: Any) -> Any:
        """If the operator needs only the batch's values, nothing else is forced."""
        try:
            return self._record(op, args, kwargs)
        except NeedsValues:
            values = list(map(self.value_of, operands(args, kwargs)))
            if compat.is_mutable(op) or describe(op).is_random or op.is_view:
                raise
            if not all(value.is_data for value in values):
                raise
        args, kwargs = filler(args, kwargs)(self.force(values))
        return op(*args, **kwargs)

    def _record(self, op: Any, args: Any, kwargs: Any) -> Any:
        info, tensors = describe(op), operands(args, kwargs)
        if info.name.startswith("new_") or info.name.endswith("_like"):
            return self._make_like(op, args, kwargs)
        values = list(map(self.value_of, tensors))
        if all(v.real is not None and v.placement is WHOLE and v.is_data for v in values):
            if compat.is_mutable(op):
                raise NeedsValues(op)
            args, kwargs = filler(args, kwargs)([value.real for value in values])
            return op(*args, **kwargs)
        rewrite = any(type(v.placement) is Rows for v in values) and REWRITES.get(op)
        if rewrite and (result := rewrite(self, op, values, *args)) is not None:
            return result
        if not info.can_wait or (info.is_in_place and not _is_alone(args[0])):
            raise NeedsValues(op)
        key, (form, specs, detail) = self.infer(op, args, kwargs, values)
        key = key, self.graph.samples, *(v.placement for v in values)
        if (split := self._splits.get(key)) is None:
            arguments = compat.arguments_of(op, args, kwargs)
            split = self._splits[key] = self.split(op, arguments, values, specs)
        outputs = self.add(op, args, kwargs, values, split, specs, detail)
        if info.is_in_place:
            self.rebound.append((args[0], args[0].value, args[0].aliases))
            args[0].bind(outputs[0])
            return args[0]
        base = args[0] if info.is_view and type(args[0]) is Lazy else None
        lazies = [Lazy(value, base) for value in outputs]
        return lazies[0] if form is None else list(lazies) if form is list else tuple(lazies)

    def add(
        self,
        op: Any,
        args: Any,
        kwargs: Any,
        values: list[Value],
        split: Split | None,
        specs: list[Spec],
        detail: int,
    ) -> list[Value]:
        info, cause = describe(op), ""
        if split is None:
            if info.is_random:
                raise NeedsValues(op)
            split = Split([None] * len(values), [JOINED] * len(specs))
            earlier = (v.node.cause for v in values if v.node and v.placement is JOINED)
            cause = next(earlier, None) or self._cause()
        run = runner(op, args, kwargs, split, specs[0].shape)
        node = Node(info.name, run, values, self.graph.layer)
        if info.is_in_place:
            node.run = _on_a_copy(run, node.grad_enabled)
            node.grad_enabled |= values[0].requires_grad
        node.is_view, node.is_random, node.cause = info.is_view, info.is_random, cause
        node.grad_enabled &= info.name != "detach"
        return self.emit(node, split, specs, detail)

    def _make_like(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Such an operator reads no values. A random one draws what one process would."""
        like, rest, name = args[0].value, args[1:], describe(op).name
        shape, strides, dtype, device = like.spec
        if name not in _CONSTANTS or type(like.placement) is not Rows or operands(rest):
            layout = (shape, strides) if name.endswith("_like") else ((0,), (1,))
            return op(torch.empty_strided(*layout, dtype=dtype, device=device), *rest, **kwargs)
        _, (_, specs, detail) = self.infer(op, args, kwargs, [like])
        size = Value(like.spec, like.placement, False, 0).shape_in

        def run(piece: Piece, _: Any) -> Any:
            return [op(torch.empty(size(piece), dtype=dtype, device=device), *rest, **kwargs)]

        node = Node(name, run, [], self.graph.layer)
        return Lazy(self.emit(node, Split([], [like.placement]), specs, detail)[0])


def _is_numpys(tensor: Tensor) -> bool:
    """Whether NumPy may share its memory, and so may write to it unseen."""
    is_plain = type(tensor) is Tensor and tensor.is_cpu and compat.has_values(tensor)
    return is_plain and not tensor.untyped_storage().resizable()


def _is_alone(tensor: Tensor) -> bool:
    """Whether a write to the tensor can be seen through nothing else."""
    if type(tensor) is not Lazy or tensor.resolved is not None:
        return False
    return tensor.aliases.root.weight is None and len(tensor.aliases.alive()) == 1
