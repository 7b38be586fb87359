"""Chooses how tensor parallelism splits a model's weights, from a trace of its step."""

import fnmatch
import itertools
import logging
from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shoal.strategies import compat
from shoal.strategies.attributes import default_dtype, replaced_attributes, replaced_items
from shoal.strategies.errors import ShoalError
from shoal.strategies.graph.comparing import is_close, norm_of, open_gate, tolerance_for
from shoal.strategies.graph.examples import example_of, random_like
from shoal.strategies.graph.nodes import Node
from shoal.strategies.messages.objects import all_gather_object, broadcast_all
from shoal.strategies.model.no_dropout import without_dropout
from shoal.strategies.parallel.split.axes import Axes
from shoal.strategies.parallel.split.cuts import Cut
from shoal.strategies.parallel.split.tensor import SplitTensor, as_parameter, whole
from shoal.strategies.parallel.tensor.search import Search
from shoal.strategies.parallel.tensor.vocabulary import vocabulary_cuts
from shoal.strategies.profiling.trace import Trace
from shoal.strategies.seeds import reseed

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_FLOOR = 0.1  # of the largest gradient: a much smaller one may be rounding alone
_log = logging.getLogger(__name__)


def may_split(model: nn.Module, ranks: int) -> bool:
    """What the weights' shapes alone show: a pair has a width that the ranks divide."""
    owners = (part for part in model.modules() if not isinstance(part, _CONVOLUTIONS))
    weights = [w for part in owners for w in part.parameters(False) if w.dim() > 1]
    fitting = [weight for weight in weights if any(size % ranks == 0 for size in weight.shape[-2:])]
    return bool(fitting[1:] or vocabulary_cuts(model, ranks))


def nothing_splits(model: nn.Module, ranks: int) -> ShoalError:
    fewer = max(n for n in range(1, ranks) if ranks % n == 0)
    return ShoalError(
        f"tensor_parallel={ranks} can split no weight of {type(model).__name__}. It takes an "
        f"embedding, or a block with two linear layers between which the width is a multiple of "
        f"{ranks}.\nTry strategy.tensor_parallel={fewer}, or strategy=fsdp."
    )


def _hinted(model: nn.Module) -> set[nn.Module]:
    """The layers that the model's own `tp_plan`, or its config's, splits by columns."""
    patterns = set()
    for part in model.modules():
        config = vars(part).get("config")
        plan = getattr(config, "base_model_tp_plan", None) or vars(part).get("tp_plan") or {}
        patterns |= {f"*{name}" for name, style in plan.items() if "colwise" in str(style)}
    named = model.named_modules()
    return {part for name, part in named if any(fnmatch.fnmatch(name, p) for p in patterns)}


class _BlockTrial:
    """One call of a block on one sample, with the same short-lived weights on every rank."""

    def __init__(self, trace: Trace, node: Node, axes: Axes) -> None:
        self._trace, self._node, self._axes, self._piece = trace, node, axes, trace.piece(1)
        self.weights: dict[str, Tensor] = dict(node.call.block.named_parameters())
        reseed(0, trace.device)
        self._given = [example_of(value, self._piece).clone() for value in node.inputs]
        for weight in self.weights.values():
            weight.data = open_gate(weight.data)
        if (group := axes.tensor.group) is not None:
            on_device = (x for x in self._given if x.device == trace.device)
            first = torch.distributed.get_global_rank(group, 0)
            broadcast_all([*self.weights.values(), *on_device], first, group)

    def call(self, given: list[Tensor] | None = None) -> list[Tensor]:
        self._trace.runner.stale = set()
        with (
            replaced_attributes([(self._trace, "axes", None)]),
            without_dropout(self._node.call.block),
        ):
            return list(self._node.run(self._piece, given or self._given))

    def _run(self, leaves: list[Tensor], counts: bool) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs, and the gradients of the `leaves` and then of the inputs."""
        pairs = zip(self._given, self._node.inputs, strict=True)
        given = [x.detach().requires_grad_(value.requires_grad) for x, value in pairs]
        outputs = list(map(whole, self.call(given)))
        reseed(1, self._trace.device)
        roots = [each for each in outputs if each.requires_grad]
        seeds = [random_like(x.shape, x.dtype, x.device) * counts for x in roots]
        if roots:
            torch.autograd.backward(roots, seeds)
        grads = []
        for leaf in (*leaves, *(each for each in given if each.requires_grad)):
            grads.append(torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.to_dense())
            leaf.grad = None
        return [each.detach() for each in outputs], grads

    def _run_split(self, trained: list[Tensor], cuts: dict[int, Cut]) -> Any:
        axes, axis, changes = self._axes, self._axes.tensor, []
        parts: dict[int, nn.Parameter] = {}
        for table in map(compat.parameters_table, self._node.call.block.modules()):
            for key, own in table.items():
                if cut := cuts.get(id(own)):
                    part = nn.Parameter(cut.take(own.detach(), axis.index), own.requires_grad)
                    part = parts.setdefault(id(own), part)
                    changes.append((table, key, as_parameter(SplitTensor(part, axis, cut))))
        with replaced_items(changes), axes.watching_functions(), axes.in_block():
            outputs, grads = self._run([parts.get(id(w), w) for w in trained], not axis.index)
        pairs = itertools.zip_longest(grads, [cuts.get(id(w)) for w in trained])
        return outputs, [axis.gather(grad, cut) if cut else axis.sum(grad) for grad, cut in pairs]

    def agrees(self, cuts: dict[int, Cut]) -> bool:
        """Whether the split block gives the outputs and gradients of the whole one."""
        trained = [weight for weight in self.weights.values() if weight.requires_grad]
        outputs, grads = self._run(trained, True)
        try:
            found = self._run_split(trained, cuts)
        except ShoalError as error:  # which every rank of the axis has met
            _log.debug("%s stays whole: %s", self._node.name, error)
            return False
        is_cast = self._node.call.autocast is not None
        tolerance = tolerance_for([*outputs, *self.weights.values()], is_cast)
        floor = _FLOOR * max(map(norm_of, grads), default=0)
        is_same = all(map(partial(is_close, tolerance=tolerance), outputs, found[0])) and all(
            norm_of(own - other) <= tolerance * max(norm_of(own), floor)
            for own, other in zip(grads, found[1], strict=True)
        )
        return all(all_gather_object(is_same, self._axes.tensor.group))


def find_cuts(trace: Trace, axes: Axes) -> dict[str, Cut]:
    """The cut of each weight that is split, by its name. Every rank of the axis must call it.

    A simulated axis cannot try the cuts, and so keeps all that the search finds.
    """
    axis, model = axes.tensor, trace.blocks.model
    found, hinted = vocabulary_cuts(model, axis.size), _hinted(model)
    by_kind: dict[Hashable, dict[str, Cut]] = {}
    calls = (node for node in trace.graph.nodes if node.call is not None)
    for node in sorted(calls, key=lambda node: not node.grad_enabled):
        block = node.call.block
        open_to = {name: w for name, w in block.named_parameters() if w not in found}
        if sum(weight.dim() > 1 for weight in open_to.values()) < 2:
            continue
        if (kind := (node.call.state.sizes, *open_to)) not in by_kind:
            first = {id(p) for part in block.modules() if part in hinted for p in part.parameters()}
            names = {name for name, weight in open_to.items() if id(weight) in first}
            by_kind[kind] = _cuts_of(trace, node, axes, set(open_to), names)
        found |= {open_to[name]: cut for name, cut in by_kind[kind].items()}
    return {name: found[w] for name, w in trace.module.named_parameters() if w in found}


def split_trace(trace: Trace, tensor: int, context: int) -> bool:
    """Has a trace's layers run as on one rank of such axes. Returns whether both split any."""
    axes, trace.meta_weights.cuts = Axes(tensor, context), {}
    cuts = find_cuts(trace, Axes(tensor)) if tensor > 1 else {}
    named = dict(trace.module.named_parameters())
    trace.meta_weights.cuts = {id(named[name]): (axes.tensor, cut) for name, cut in cuts.items()}
    trace.axes = axes if axes.all else None
    firsts = (node.inputs[0] for node in trace.graph.nodes if node.call and node.inputs)
    has_tokens = any(axes.token_cut(v.spec.shape, v.spec.dtype, v.placement) for v in firsts)
    return (tensor == 1 or bool(cuts)) and (context == 1 or has_tokens)


def _cuts_of(
    trace: Trace, node: Node, axes: Axes, open_to: set[str], hinted: set[str]
) -> dict[str, Cut]:
    with (
        trace.as_on_device(),
        default_dtype(trace.default_dtype),
        trace.meta_weights.in_place_of(node.call.block.parameters()),
        torch.set_grad_enabled(node.grad_enabled),
    ):
        trial = _BlockTrial(trace, node, axes)
        weights = {name: w for name, w in trial.weights.items() if name in open_to}
        try:
            search = Search(trial.call, weights.values(), axes.tensor.size)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # as when the step has given the block other parts
            _log.debug("%s stays whole, since it fails outside its step: %r", node.name, error)
            return {}
        cuts = search.cuts({id(weights[name]) for name in hinted})
        del search
        if cuts and not axes.tensor.is_simulated and not trial.agrees(cuts):
            return {}
        return {name: cuts[id(weight)] for name, weight in weights.items() if id(weight) in cuts}
