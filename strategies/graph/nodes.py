"""The graph of one step: values, and the nodes that compute them from each other."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoal.strategies import compat
from shoal.strategies.rules.operators import Run
from shoal.strategies.rules.placements import PARTIAL, WHOLE, Piece, Placement, Rows, term_of

Stages = frozenset[int] | None  # None stands for all of them


class Spec(NamedTuple):
    """All that is known of a tensor before it is computed."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor, device: torch.device | None = None) -> "Spec":
        if tensor.layout != torch.strided:
            return cls.dense(tuple(tensor.shape), tensor.dtype, device or tensor.device)
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, device or tensor.device)

    @classmethod
    def dense(
        cls,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        order: Sequence[int] | None = None,
    ) -> "Spec":
        """`order` lists the dimensions from the outermost in memory to the innermost."""
        strides, step = [0] * len(shape), 1
        for dim in reversed(order or range(len(shape))):
            strides[dim], step = step, step * max(1, shape[dim])
        return cls(tuple(shape), tuple(strides), dtype, device)

    @property
    def order(self) -> tuple[int, ...]:
        """As `dense` takes it. Only channels-last is told from the usual order."""
        dims = tuple(range(len(self.shape)))
        is_channels_last = len(dims) > 3 and self.strides[1] == 1 < min(self.strides[2:])
        return (0, *dims[2:], 1) if is_channels_last else dims

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize

    @property
    def is_differentiable(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex


class Value:
    """One tensor of the step. It comes from a `node`, or is a source: a weight, or a real tensor.

    `real` has the whole tensor once that is known. `loaded` has a replica's rows of a tensor of
    the batch. `kept` has the pieces that an earlier pass left on this rank, by micro-batch.
    """

    node: "Node | None" = None
    real: Tensor | None = None
    loaded: Tensor | None = None
    weight: Tensor | None = None
    weight_before: Tensor | None = None  # its contents, if the step has written to it since
    has_expired = False  # whether an optimizer has changed `weight` since, and kept no copy
    kept: dict[int, Tensor] | None = None
    kept_grads: dict[int, Tensor] | None = None  # None until a later pass has a gradient for it
    number: Tensor | None = None  # a scalar's copy on the host
    version: int | None = None  # of `real`, when a node first read it
    examples: list[Tensor] | None = None  # of a block's integer output, for later blocks' trials
    is_data = False  # whether it follows from real tensors alone, with no gradient
    was_dropped = False  # by a pass that computed it while the step still referred to it
    is_bypassed = False  # whether a pass has used it, so that `real` misses some of its gradient
    stages: Stages = None  # the pipeline stages that have it, or can compute it without messages
    is_anchored = False  # to one stage, since it depends on a block
    lazy: "weakref.ref[Any] | None" = None

    def __init__(self, spec: Spec, placement: Placement, requires_grad: bool, key: int) -> None:
        self.spec, self.placement, self.requires_grad = spec, placement, requires_grad
        self.key = key  # a hash of how it is computed, which is the same on every rank

    @property
    def is_source(self) -> bool:
        return self.node is None or self.real is not None or self.kept is not None

    @property
    def is_scalar(self) -> bool:
        return all(size == 1 for size in self.spec.shape) and type(self.placement) is not Rows

    @property
    def home(self) -> int:
        """The first stage that has it."""
        return min(self.stages) if self.stages and self.real is None else 0

    def shape_in(self, piece: Piece) -> tuple[int, ...]:
        rows, shape = self.placement, self.spec.shape
        return rows.shape(shape, piece.rows) if type(rows) is Rows else shape

    def part_of(self, whole: Tensor, piece: Piece) -> Tensor:
        if type(rows := self.placement) is Rows:
            return whole if len(piece.rows) == piece.samples else rows.take(whole, piece.rows)
        return term_of(whole, piece) if rows is PARTIAL else whole

    def source_piece(self, piece: Piece) -> Tensor:
        if self.real is not None:
            return self.part_of(self.real, piece)
        if self.kept is not None:
            return self.kept[piece.chunk]
        assert self.loaded is not None
        return Rows(0).take(self.loaded, piece.loaded)


class Node:
    """One call of an operator or a block. `run` takes a piece, and that piece of each input."""

    call: Any = None  # of a block: its `BlockCall`
    inner: Sequence["Node"] = ()  # the nodes that it runs itself, to differentiate them
    casts: Mapping[int, torch.dtype] = {}  # the weights that it only casts to 16 bits, by id
    is_view = False  # of its first input
    is_random = False
    has_effects = False  # so it runs even if nothing reads its outputs
    is_checkpointed = False  # by the model's own code
    later_writes = 0  # to tensors that it may save, which autograd would not have noticed
    passes = 0  # how many of the step's passes have run it
    cause = ""  # of a `JOINED` node: the operation, and the user's line
    head: "list[Value] | None" = None  # of a language model's head: its weight, and any bias
    compiled_loss: Any = None  # and what differentiates its logits, if the blocks are compiled
    # Of a fused head: if it is set, the backward pass computes the value, and then calls this.
    on_loss: Callable[[], None] | None = None
    unfused: "Node | None" = None  # of a fused head and loss: the loss alone, on the logits

    def __init__(self, name: str, run: Run, inputs: list[Value], layer: int) -> None:
        self.name, self.run, self.inputs, self.layer = name, run, inputs, layer
        self.outputs: list[Value] = []
        self.grad_enabled = torch.is_grad_enabled()
        self.order = 0

    @property
    def is_costly(self) -> bool:
        return self.call is not None or self.unfused is not None or bool(self.inner)


class Graph:
    """The nodes in the order of their recording, and the real tensors that they read."""

    def __init__(self, samples: int) -> None:
        self.samples = samples
        self.nodes: list[Node] = []
        self.layer = 0  # counts the calls of blocks
        self.by_key: dict[int, Value] = {}
        self.by_storage: dict[int, list[Value]] = {}  # the values that have a `real`
        self._sources: dict[tuple[int, Placement, bool], Value] = {}
        self._alike: Counter[int] = Counter()

    def new_source(self, spec: Spec, placement: Placement, requires_grad: bool) -> Value:
        kind = hash((spec.shape, spec.dtype.itemsize, getattr(placement, "dim", -1)))
        self._alike[kind] += 1
        value = Value(spec, placement, requires_grad, hash((kind, self._alike[kind])))
        value.is_data, self.by_key[value.key] = not requires_grad, value
        return value

    def source(self, tensor: Tensor, placement: Placement = WHOLE) -> Value:
        """The value of a real tensor, as it is now."""
        key = id(tensor), placement, tensor.requires_grad
        if (value := self._sources.get(key)) is None or value.real is not tensor:
            value = self._sources[key] = self.new_source(Spec.of(tensor), placement, key[2])
            self.resolve(value, tensor)
        return value

    def resolve(self, value: Value, real: Tensor) -> None:
        value.real = real
        value.version = None if value.version is None else compat.version_counter(real)
        self.by_storage.setdefault(compat.storage_id(real), []).append(value)

    def add(
        self,
        node: Node,
        outputs: Iterable[tuple[Spec, Placement, bool]],
        detail: int,
        stage: int | None = None,
    ) -> list[Value]:
        """Adds a node, with the spec and placement of each output, and whether it has a gradient.

        `detail` is a hash of the operation and its arguments. A node runs on `stage`, or on the
        first stage that has all its inputs. One that depends on no block can run wherever its
        weights are, and each stage that needs it computes it for itself.
        """
        pending = [value for value in node.inputs if value.real is None]
        for value in node.inputs:
            if value.version is None:
                value.version = 0 if value.real is None else compat.version_counter(value.real)
        limits = [value.stages for value in pending if value.stages is not None]
        stages = frozenset.intersection(*limits) if limits else None
        is_anchored = stage is not None or stages == frozenset()
        if is_anchored := is_anchored or any(value.is_anchored for value in pending):
            stages = frozenset([max([stage or 0, *(value.home for value in pending)])])
        is_data = (
            stage is None and not node.is_random and all(value.is_data for value in node.inputs)
        )
        key = hash((detail, node.grad_enabled, *(value.key for value in node.inputs)))
        for number, (spec, placement, requires_grad) in enumerate(outputs):
            value = Value(spec, placement, requires_grad, hash((key, number)))
            value.node, value.is_data = node, is_data
            value.stages, value.is_anchored = stages, is_anchored
            node.outputs.append(value)
            self.by_key[value.key] = value
        node.order = len(self.nodes)
        self.nodes.append(node)
        return node.outputs

    def cut(self, value: Value, placement: Placement | None) -> Value:
        """A `WHOLE` value, as `Rows` or as `PARTIAL`. Any other is returned as it is."""
        if placement is None or value.placement == placement:
            return value
        if value.real is not None:
            return self.source(value.real, placement)
        like = Value(value.spec, placement, False, 0)
        node = Node(
            "cut", lambda piece, whole: [like.part_of(whole[0], piece)], [value], self.layer
        )
        node.grad_enabled = True
        output = value.spec, placement, value.requires_grad
        return self.add(node, [output], getattr(placement, "dim", -1))[0]

    def clear(self) -> None:
        """Breaks the cycles, so that the batch is freed without the garbage collector."""
        for node in self.nodes:
            for value in node.outputs:
                value.node = None
            vars(node).clear()
        vars(self).clear()


def nodes_for(values: Iterable[Value], is_known: Callable[[Value], bool]) -> list[Node]:
    """The nodes that lead from known values to these, in an order in which they can run."""
    found: dict[Node, None] = {}
    waiting = list(values)
    while waiting:
        value = waiting.pop()
        if (node := value.node) is not None and node not in found and not is_known(value):
            found[node] = None
            waiting += node.inputs
    return sorted(found, key=lambda node: node.order)


def evaluate(
    values: Sequence[Value], piece: Piece, known: Callable[[Value], Tensor | None]
) -> dict[Value, Any]:
    """Computes a piece of the values here and now. `known` gives those that need no computing."""
    env: dict[Value, Any] = {}

    def is_known(value: Value) -> bool:
        if value not in env and (tensor := known(value)) is not None:
            env[value] = tensor
        return value in env

    has_grad = torch.is_grad_enabled()
    for node in nodes_for([value for value in values if not is_known(value)], is_known):
        with torch.set_grad_enabled(has_grad and node.grad_enabled):
            results = node.run(piece, [env[v] if is_known(v) else None for v in node.inputs])
        for value, result in zip(node.outputs, results, strict=True):
            env.setdefault(value, result)
    return env
