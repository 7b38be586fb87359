"""Chooses how tensor parallelism splits a model's weights, from a trace of its step."""

import fnmatch
import itertools
from collections.abc import Container, Hashable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shoal.strategies import compat
from shoal.strategies.attributes import default_dtype, replaced_attributes, replaced_items
from shoal.strategies.errors import ShoalError
from shoal.strategies.graph.comparing import is_close, norm_of, open_gate, tolerance_for
from shoal.strategies.graph.examples import random_like
from shoal.strategies.graph.nodes import Value
from shoal.strategies.graph.watch import Steady
from shoal.strategies.messages.objects import all_gather_object, broadcast_all
from shoal.strategies.model.no_dropout import without_dropout
from shoal.strategies.parallel.split.axes import Axes
from shoal.strategies.parallel.split.cuts import Cut
from shoal.strategies.parallel.split.tensor import SplitTensor, as_parameter, whole
from shoal.strategies.parallel.tensor.search import Search
from shoal.strategies.parallel.tensor.vocabulary import vocabulary_cuts
from shoal.strategies.profiling.layer_timing import TracedLayer
from shoal.strategies.profiling.trace import Trace
from shoal.strategies.seeds import reseed

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_FLOOR = 0.1  # of the largest gradient: a much smaller one may be rounding alone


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


def _hinted(model: nn.Module) -> set[Tensor]:
    """The weights that the model's own `tp_plan`, or its config's, splits by columns."""
    patterns = set()
    for part in model.modules():
        config = vars(part).get("config")
        plan = getattr(config, "base_model_tp_plan", None) or vars(part).get("tp_plan") or {}
        patterns |= {f"*{name}" for name, style in plan.items() if "colwise" in str(style)}
    named = model.named_parameters()
    return {w for name, w in named if any(fnmatch.fnmatch(name, f"{p}.*") for p in patterns)}


class _LayerTrial:
    """A layer of the trace on one sample. The block has short-lived `weights`."""

    def __init__(self, trace: Trace, layer: TracedLayer, axes: Axes) -> None:
        self._layer, self._axes, self._current = layer, axes, trace.meta_weights.current
        self.weights: dict[str, Tensor] = dict(layer.block.named_parameters())
        reseed(0, layer.device)
        self.inputs = {value: own.detach().clone() for value, own in layer.inputs().items()}
        for weight in self._current.values():
            weight.data = open_gate(weight.data)

    def call(self, inputs: dict[Value, Tensor] | None = None) -> dict[Value, Tensor]:
        with without_dropout(self._layer.block), Steady():
            return self._layer.outputs(inputs or self.inputs)

    def handed_on(self) -> list[Tensor]:
        return list(map(self.call().__getitem__, self._layer.sent))

    def _run(self, leaves: list[Tensor], counts: bool) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs, and the gradients of the `leaves` and then of the inputs."""
        given = {v: x.detach().requires_grad_(v.requires_grad) for v, x in self.inputs.items()}
        outputs = list(map(whole, self.call(given).values()))
        reseed(1, self._layer.device)
        if roots := [each for each in outputs if each.requires_grad]:
            seeds = [random_like(x.shape, x.dtype, x.device) * counts for x in roots]
            torch.autograd.backward(roots, seeds)
        grads = []
        for leaf in (*leaves, *(each for each in given.values() if each.requires_grad)):
            grads.append(torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.to_dense())
            leaf.grad = None
        return [each.detach() for each in outputs], grads

    def _run_split(self, trained: list[Tensor], cuts: dict[int, Cut]) -> Any:
        axes, axis, changes = self._axes, self._axes.tensor, []
        parts: dict[int, nn.Parameter] = {}
        for table in (self._current, *map(compat.parameters_table, self._layer.block.modules())):
            for key, own in table.items():
                if cut := cuts.get(id(own)):
                    part = nn.Parameter(cut.take(own.detach(), axis.index), own.requires_grad)
                    part = parts.setdefault(id(own), part)
                    changes.append((table, key, as_parameter(SplitTensor(part, axis, cut))))
        with replaced_items(changes), axes.watching_functions():
            outputs, grads = self._run([parts.get(id(w), w) for w in trained], not axis.index)
        pairs = itertools.zip_longest(grads, [cuts.get(id(w)) for w in trained])
        return outputs, [axis.gather(grad, cut) if cut else axis.sum(grad) for grad, cut in pairs]

    def agrees(self, cuts: dict[int, Cut]) -> bool:
        """Whether the split layer gives the outputs and gradients of the whole one."""
        group, weights = self._axes.tensor.group, list(self._current.values())
        given = (x for x in self.inputs.values() if x.device == self._layer.device)
        broadcast_all([*weights, *given], dist.get_global_rank(group, 0), group)
        outputs, grads = self._run(trained := [w for w in weights if w.requires_grad], True)
        try:
            found = self._run_split(trained, cuts)
        except ShoalError:  # which every rank of the axis has met
            return False
        tolerance = tolerance_for([*outputs, *weights], self._layer.is_cast)
        floor = _FLOOR * max(map(norm_of, grads), default=0)
        is_same = all(map(partial(is_close, tolerance=tolerance), outputs, found[0])) and all(
            norm_of(own - other) <= tolerance * max(norm_of(own), floor)
            for own, other in zip(grads, found[1], strict=True)
        )
        return all(all_gather_object(is_same, group))


def _cuts_of(
    trace: Trace, layer: TracedLayer, axes: Axes, open_to: Container[str], hinted: set[str]
) -> dict[str, Cut]:
    """By the weights' names within the block."""
    with trace.as_on_device(), trace.meta_weights.in_place_of(layer.weights):
        trial, group = _LayerTrial(trace, layer, axes), axes.tensor.group
        weights = {name: w for name, w in trial.weights.items() if name in open_to}
        try:
            search = Search(trial.handed_on, weights.values(), axes.tensor.size)
            cuts, sums = search.cuts({id(weights[name]) for name in hinted}), search.sums
            del search
        except torch.OutOfMemoryError:
            raise
        except Exception:  # it fails outside its step, which may have given it other parts
            cuts, sums = {}, 0
        named = {name: cuts[id(weight)] for name, weight in weights.items() if id(weight) in cuts}
        own = named, sums, [tuple(x.shape) for x in trial.inputs.values()], len(layer.weights)
        if any(other != own for other in all_gather_object(own, group)):  # it asks for its rank
            return {}
        return named if not cuts or group is None or trial.agrees(cuts) else {}


def find_cuts(trace: Trace, axes: Axes) -> dict[str, Cut]:
    """The cut of each weight that is split, by its name. Every rank of the axis must call it.

    A simulated axis cannot try the cuts, and so keeps all that the search finds.
    """
    axis, model = axes.tensor, trace.blocks.model
    found, hinted = vocabulary_cuts(model, axis.size), _hinted(model)
    by_kind: dict[Hashable, dict[str, Cut]] = {}
    with (
        replaced_attributes([(trace, "axes", None)]),
        default_dtype(trace.default_dtype),
        torch.enable_grad(),
    ):
        layers = [TracedLayer(trace, index, 1) for index in range(len(trace.called))]
        keys = [layer.key for layer in layers]
        kinds = zip(*all_gather_object(list(map(keys.index, keys)), axis.group), strict=False)
        for layer, kind in zip(layers, kinds, strict=False):
            open_to = {name: w for name, w in layer.block.named_parameters() if w not in found}
            if sum(weight.dim() > 1 for weight in open_to.values()) < 2:
                continue
            if (key := (*kind, *open_to)) not in by_kind:
                first = {name for name, weight in open_to.items() if weight in hinted}
                by_kind[key] = _cuts_of(trace, layer, axes, open_to, first)
            found |= {open_to[name]: cut for name, cut in by_kind[key].items()}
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
