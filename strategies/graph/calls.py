"""Records the calls of blocks. A call computes nothing: it adds a node, and gives lazy tensors.

A block that fails its trial is *opened*: its own code runs as glue, once and on the whole batch,
and its children are blocks. So is one with a hook on a module within it, so that the hook sees
the whole batch too.
"""

import itertools
import logging
import zlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shoal.strategies import compat
from shoal.strategies.containers import leaves_of, map_tensors, tensors_in, walk
from shoal.strategies.errors import ShoalError
from shoal.strategies.graph.block_state import PLAIN, BlockState, plain_keys
from shoal.strategies.graph.examples import example_of, two_samples
from shoal.strategies.graph.host import Host
from shoal.strategies.graph.nodes import Graph, Node, Spec, Value
from shoal.strategies.graph.trial import Cuts, Outputs, Trial
from shoal.strategies.graph.watch import Unfit
from shoal.strategies.parallel.split.axes import Axes
from shoal.strategies.rules.operators import SLOT, Run
from shoal.strategies.rules.placements import WHOLE, Piece, Rows

_CPU = torch.device("cpu")
_GUESSES = 12  # of where a call's real arguments have the samples
_SHAPES = 4096  # how many distinct calls' outputs are remembered
_RETRIES = 2  # of a block that has changed its state, in later steps
_log = logging.getLogger(__name__)


@dataclass
class BlockCall:
    """A call of a block, with the state that it was made in."""

    block: nn.Module
    name: str
    state: BlockState
    number: tuple[int, ...]  # for its seed: the layer, and which call within an opened block
    autocast: torch.dtype | None
    has_rows: bool = True
    draws_in_python: bool = True
    # The old contents of the weights and buffers that the step has since written to.
    replaced: list[tuple[Any, str, Tensor]] = field(default_factory=list)
    has_expired: bool = False  # since an optimizer has changed its weights, and kept no copy


class Verdict(NamedTuple):
    """Where a call's tensors and its outputs have the samples; or else why it is opened."""

    cuts: Cuts = ()
    places: Cuts = ()
    reason: str = ""
    may_pass: bool = False


class Trials:
    """What earlier steps have learnt of the blocks. It is the same on all ranks."""

    def __init__(self, is_rough: bool = False) -> None:
        self.step, self._is_rough = 0, is_rough
        self.verdicts: dict[Hashable, Verdict] = {}
        self.outputs: OrderedDict[Hashable, Outputs | Verdict] = OrderedDict()
        self._failures: dict[Hashable, tuple[int, int]] = {}  # how many, and the last one's step
        self._states: dict[nn.Module, BlockState] = {}
        self._settings: dict[Hashable, int] = {}

    def state_of(self, block: nn.Module) -> BlockState:
        if (state := self._states.get(block)) is None or not state.is_current():
            if len(self._settings) > _SHAPES:
                self.__init__(self._is_rough)  # type: ignore[misc]
            state = self._states[block] = BlockState(block, self._settings, self._is_rough)
        return state

    def get(self, table: dict[Hashable, Any], key: Hashable) -> Any:
        found = table.get(key)
        if isinstance(found, Verdict) and found.may_pass:
            count, step = self._failures.setdefault(key, (0, self.step))
            if step != self.step and count < _RETRIES:
                self._failures[key] = count + 1, self.step
                return None
        return found


def _guesses(values: Sequence[Value], samples: int) -> Iterator[Cuts]:
    """Ways to cut a call's tensors, the likeliest first. A real tensor has no known placement.

    Without other rows to go with, a vector or a square of integers is taken for positions.
    """

    def is_batch(spec: Spec) -> bool:
        is_table = not spec.is_differentiable and spec.shape == spec.shape[:1] * 2
        return len(spec.shape) > 1 and not is_table and 0 == spec.shape[0] % samples < spec.shape[0]

    has_rows = any(type(value.placement) is Rows for value in values)
    may_cut = samples > 1 and (has_rows or any(is_batch(value.spec) for value in values))
    options: dict[tuple[int, ...], list[Rows | None]] = {}
    for spec in (value.spec for value in values if value.placement is WHOLE):
        exact: list[Rows | None] = [Rows(d) for d, size in enumerate(spec.shape) if size == samples]
        times, rest = divmod(spec.shape[0] if spec.shape else 0, samples)
        flat: list[Rows | None] = [Rows(0, inner=times)] * (times > 1 and not rest)
        ways = [*exact, None, *flat] if has_rows or not is_batch(spec) else [*flat, *exact, None]
        options[spec.shape] = ways if may_cut else [None]
    for choice in itertools.islice(itertools.product(*options.values()), _GUESSES):
        chosen = dict(zip(options, choice, strict=True))
        yield [v.placement if type(v.placement) is Rows else chosen[v.spec.shape] for v in values]


def _resized(rows: Rows | None, size: int) -> Rows | None:
    """The placement that a trial has found, for a tensor with `size` rows for each sample."""
    if rows is None or rows.outer * rows.inner == size:
        return rows
    is_outer = rows.inner == 1 < rows.outer
    return Rows(rows.dim, size, 1) if is_outer else Rows(rows.dim, rows.outer, size // rows.outer)


def container_filler(args: Any, kwargs: Any) -> Callable[[Sequence[Tensor]], tuple[Any, Any]]:
    if not kwargs and all(isinstance(each, Tensor) for each in args):
        return lambda tensors: (tensors, {})
    template = map_tensors(lambda _: SLOT, (args, kwargs))

    def fill(tensors: Sequence[Tensor]) -> Any:
        given = iter(tensors)
        return map_tensors(lambda _: next(given), template)

    return fill


def settings_among(args: Any, kwargs: Any, samples: int) -> tuple[Hashable, Hashable] | None:
    """Keys for the arguments that are not tensors. None if one may hold samples, or state."""
    if not kwargs and all(isinstance(each, Tensor) for each in args):
        return (), ()
    keys: list[tuple[Any, Any]] = []
    for path, item in walk((args, kwargs)):
        if isinstance(item, Tensor):
            keys.append((path, None))
        elif callable(item):
            keys.append(((path, getattr(item, "__code__", type(item))), None))
        elif isinstance(item, PLAIN):
            kind, size = plain_keys(item)
            keys.append(((path, kind), size))
        elif leaves_of(item) == [item]:
            return None
        elif path[1:] and isinstance(item, list | tuple) and len(item) == samples > 1:
            has_samples = type(item) is list or isinstance(item[0], str)
            if has_samples and not tensors_in(item):
                return None
    return tuple(key[0] for key in keys), tuple(key[1] for key in keys)


class Calls:
    """Adds a step's calls of blocks to its graph."""

    def __init__(self, graph: Graph, host: Host, trials: Trials) -> None:
        self._graph, self._host, self._trials = graph, host, trials
        trials.step += 1

    def find(
        self,
        call: BlockCall,
        args: Any,
        kwargs: Any,
        values: list[Value],
        settings: Any,
        stage: int,
    ) -> tuple[Cuts, Cuts, Outputs] | None:
        """Returns the placements of the tensors and the outputs, or None to open the block."""
        trials, samples = self._trials, self._graph.samples
        kind = call.state.kind, settings[0], call.autocast, torch.is_grad_enabled(), samples > 1
        kind += tuple(self._kind_of(value) for value in values)  # type: ignore[assignment]
        if (verdict := trials.get(trials.verdicts, kind)) is None:
            found = self._on_holder(call, stage, args, kwargs, values, None)
            verdict = trials.verdicts[kind] = found[0]
        else:
            found = None
        if verdict.reason:
            return None
        cuts, shapes = [], []
        for value, cut in zip(values, verdict.cuts, strict=True):
            own, shape = value.placement, value.spec.shape
            rows = own if type(own) is Rows else cut and _resized(cut, shape[cut.dim] // samples)
            cuts.append(rows)
            shapes.append(rows.shape(shape, range(1)) if rows else shape)
        sizes = call.state.sizes, kind[1:], settings[1], *shapes
        if found is None and (outputs := trials.get(trials.outputs, sizes)) is None:
            found = self._on_holder(call, stage, args, kwargs, values, cuts)
        if found is not None:
            outputs = trials.outputs[sizes] = found[0] if found[0].reason else found[1]
            if len(trials.outputs) > _SHAPES:
                trials.outputs.popitem(last=False)
        if isinstance(outputs, Verdict) or len(outputs.tensors) != len(verdict.places):
            return None
        pairs = zip(verdict.places, outputs.tensors, strict=True)
        return cuts, [rows and _resized(rows, own[0][rows.dim]) for rows, own in pairs], outputs

    def _kind_of(self, value: Value) -> Hashable:
        shape, samples, rows = value.spec.shape, self._graph.samples, value.placement
        if type(rows) is Rows:
            form: Any = rows.dim, rows.outer > 1, rows.inner > 1, len(shape)
        else:
            is_multiple = bool(shape) and shape[0] % samples == 0
            form = is_multiple, *(size == samples for size in shape)
        return form, value.spec.dtype, value.requires_grad

    def _on_holder(
        self, call: BlockCall, stage: int, args: Any, kwargs: Any, values: list[Value], cuts: Any
    ) -> tuple[Verdict, Any]:
        """Runs the whole trial or, if the `cuts` are known, only finds the outputs' shapes."""
        grads = [value.requires_grad and torch.is_grad_enabled() for value in values]
        host, fill = self._host, container_filler(args, kwargs)
        trial = Trial(call.block, call.state, fill, grads, host.device, host.axes)

        def work() -> tuple[Verdict, Any]:
            failure = Unfit("")
            for guess in [cuts] if cuts is not None else _guesses(values, self._graph.samples):
                try:
                    samples = self._examples(values, guess, 2 if cuts is None else 1)
                    outputs = trial.outputs(samples[0])
                    places: Cuts = [None] * len(outputs.tensors)
                    # Without rows, each piece still sends its own part of the gradient through it.
                    if cuts is None and (any(guess) or any(own[4] for own in outputs.tensors)):
                        places = trial.placements(samples, guess, outputs)
                    return Verdict(guess, places), outputs
                except Unfit as error:
                    failure = Unfit(str(error), error.may_pass)
                    if error.may_pass:
                        break
            return Verdict(reason=str(failure), may_pass=failure.may_pass), None

        found = self._host.on_holder(call.block, stage, work)
        if found[0].reason:
            _log.debug("%s is opened, since it %s.", call.name, found[0].reason)
        return found

    def _examples(self, values: list[Value], cuts: Cuts, count: int) -> list[list[Tensor]]:
        """The tensors for each of `count` samples. Equal samples would hide that a block mixes."""
        pieces = two_samples(self._host.own_samples)[:count]
        columns = []
        for value, cut in zip(values, cuts, strict=True):
            if type(value.placement) is Rows:
                column = [example_of(value, piece) for piece in pieces]
            else:
                whole = example_of(value, pieces[0])
                column = [cut.take(whole, piece.rows) if cut else whole for piece in pieces]
            if cut and column[1:] and value.is_data and torch.equal(*column):
                is_float = column[1].is_floating_point()
                column[1] = column[1] * 0.75 if is_float else column[1].roll(1, -1)
            columns.append(column)
        samples = ([column[i] for column in columns] for i in range(count))
        return [_with_split_tokens(self._host.axes, own, cuts) for own in samples]

    def add(
        self,
        call: BlockCall,
        args: Any,
        kwargs: Any,
        values: list[Value],
        found: tuple[Cuts, Cuts, Outputs],
        stage: int,
    ) -> Node:
        (cuts, places, outputs), graph = found, self._graph
        call.has_rows, call.draws_in_python = any(cuts), outputs.draws_in_python
        results = []
        for rows, (shape, order, dtype, is_cpu, grad) in zip(places, outputs.tensors, strict=True):
            whole = rows.shape(shape, range(graph.samples)) if rows else shape
            spec = Spec.dense(whole, dtype, _CPU if is_cpu else self._host.device, order)
            results.append((spec, rows or WHOLE, grad))
        node = Node(call.name, _unset, list(map(graph.cut, values, cuts)), graph.layer)
        node.call, node.has_effects = call, any(norm.training for norm in call.state.norms)
        if call.autocast:
            node.casts = {id(call.state.tensors[i][2]): call.autocast for i in outputs.only_cast}
        node.run = _runner(self._host, node, container_filler(args, kwargs), outputs)
        detail = zlib.crc32(call.name.encode(), hash(call.number) % 2**32)
        for value, examples in zip(
            graph.add(node, results, detail, stage), outputs.examples, strict=True
        ):
            value.examples = examples
        return node


def _with_split_tokens(axes: Axes | None, given: list[Tensor], places: Any) -> list[Tensor]:
    """Splits a block's first tensor. The others are cut wherever they meet a split one."""
    return [axes.with_split_tokens(given[0], places[0]), *given[1:]] if axes and given else given


def _unset(piece: Piece, given: list[Any]) -> Sequence[Any]:
    raise AssertionError("A node has run before it was complete.")


def _runner(host: Host, node: Node, fill: Any, outputs: Outputs) -> Run:
    """Calls the block, and checks that it does what it did in its trial."""
    written, plain = (
        outputs.written,
        outputs.template is SLOT or isinstance(outputs.template, Tensor),
    )
    others = [] if plain else [x for x in leaves_of(outputs.template) if not isinstance(x, Tensor)]
    is_dense = [order == tuple(sorted(order)) for _, order, *_ in outputs.tensors]

    def run(piece: Piece, given: list[Tensor]) -> Sequence[Tensor]:
        if (axes := host.axes) is not None:
            given = _with_split_tokens(axes, given, [value.placement for value in node.inputs])
        if written:
            given = [each.clone() if i in written else each for i, each in enumerate(given)]
        with axes.in_block() if axes else nullcontext():
            result = host.run_block(node, piece, *fill(given))
        if plain and isinstance(result, Tensor):
            tensors, is_alike = [result], True
        else:
            tensors = tensors_in(result)
            is_alike = others == [x for x in leaves_of(result) if not isinstance(x, Tensor)]
        tensors += [given[i] for i in written]
        is_alike &= len(tensors) == len(node.outputs)
        for i, value in enumerate(node.outputs if is_alike else ()):
            tensor = tensors[i] = tensors[i].contiguous() if is_dense[i] else tensors[i]
            is_alike &= tensor.shape == value.shape_in(piece) and tensor.dtype == value.spec.dtype
            is_alike &= (
                value.requires_grad or not tensor.requires_grad or any(tensor is x for x in given)
            )
        if not is_alike:
            raise ShoalError(
                f"What {node.name} returns depends on the values of its samples, which a trial on "
                "two of them has not shown.\nName the modules within it in strategy.blocks, so "
                "that its own code sees the whole batch."
            )
        return tensors

    return run


def has_inner_hooks(state: BlockState) -> bool:
    return any(map(compat.has_hooks, state.parts[1:]))
