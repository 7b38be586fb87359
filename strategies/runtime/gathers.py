"""Reads from a plan which sharded weights each stretch of its nodes needs.

Every rank has the same plan, so all gather the same weights in the same order, wherever the step
uses them: in a block, in the glue, or in both.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from shoal.strategies import compat
from shoal.strategies.graph.nodes import Node, Value
from shoal.strategies.parallel.sharding.weights import RESIDENT, Bucket, ShardedWeights
from shoal.strategies.parallel.split.tensor import innermost
from shoal.strategies.rules.placements import Piece
from shoal.strategies.runtime.plan import Source, StagePlan, layer_of

Env = dict[Value, Any]


@dataclass
class _Stretch:
    buckets: list[Bucket]
    only_looks_up: bool = False
    nodes: list[Node] = field(default_factory=list)


def _is_lookup(node: Node) -> bool:
    return node.call is not None and type(node.call.block) is nn.Embedding


class Gathers:
    """The values in `lasting` are read after the last node.

    `source` makes a weight's value from its whole parameter.
    """

    def __init__(
        self,
        plan: StagePlan,
        sharded: ShardedWeights,
        lasting: set[Value],
        source: Callable[[Value, Tensor], Tensor],
    ) -> None:
        self._sharded, self._lasting, self._source = sharded, lasting, source
        self._values: dict[Bucket, list[Value]] = defaultdict(list)  # the glue's weights
        weights = [value for value, kind in plan.sources.items() if kind is Source.WEIGHT]
        for value in weights:
            self._values[sharded.bucket_of[sharded.by_shard[id(value.weight)]]].append(value)
        self._is_weight, self._has_resident = set(weights).__contains__, False
        self._stretches = [_Stretch([])]
        for node in plan.nodes:
            needs, last = self._buckets_for(self._uses(node)), self._stretches[-1]
            is_lookup = bool(needs) and _is_lookup(node)
            if not set(needs) <= set(last.buckets) or is_lookup != last.only_looks_up:
                self._stretches.append(_Stretch(needs, is_lookup))
            self._stretches[-1].nodes.append(node)
        for value in (value for value in weights if value in lasting):
            self._stretches.append(_Stretch(self._buckets_for([(value.weight, None)])))

    def _uses(self, node: Node) -> list[tuple[Any, torch.dtype | None]]:
        """The node's weights, each with the type that it casts that one to, if it does no more."""
        own = [value.weight for value in filter(self._is_weight, node.inputs)]
        own += [place[2] for place in node.call.state.parameters] if node.call else []
        inner = (use for each in node.inner for use in self._uses(each))
        return [*((weight, node.casts.get(id(weight))) for weight in own), *inner]

    def _buckets_for(self, uses: list[tuple[Any, torch.dtype | None]]) -> list[Bucket]:
        sharded, buckets = self._sharded, {}
        for shard, dtype in uses:
            if (weight := sharded.by_shard.get(id(shard))) is not None:
                sharded.note_use(weight, dtype)
                buckets[sharded.bucket_of[weight]] = True
        self._has_resident |= buckets.pop(RESIDENT, False)
        return list(buckets)

    def forward(
        self,
        env: Env,
        piece: Piece,
        has_grad: bool,
        is_last: bool,
        run: Callable[[list[Node], bool], None],
    ) -> Tensor:
        """Calls `run` with each layer's nodes, and whether it may recompute them.

        Returns the token, with which the backward pass must start.
        """

        def work() -> None:
            resident = _Stretch([RESIDENT] * self._has_resident)
            with self._window(resident, env, has_grad, stays=True):
                for own in self._stretches:
                    outputs = (value for node in own.nodes for value in node.outputs)
                    grad = has_grad and (not own.nodes or any(v.requires_grad for v in outputs))
                    with self._window(own, env, grad, grad and own is self._stretches[-1]):
                        for _, nodes in groupby(own.nodes, layer_of):
                            run(list(nodes), not own.only_looks_up)

        with torch.set_grad_enabled(has_grad):
            return self._sharded.forward(work, piece.is_dummy, is_last)

    @contextmanager
    def _window(self, own: _Stretch, env: Env, has_grad: bool, stays: bool) -> Iterator[None]:
        """What outlives it is copied if it is a view of a weight, whose memory is then freed."""
        if not own.buckets:
            yield
            return
        sharded, values = self._sharded, [v for b in own.buckets for v in self._values[b]]
        with sharded.gathered(own.buckets, has_grad, own.only_looks_up, stays) as wholes:
            for value in values:
                weight = sharded.by_shard[id(value.weight)]
                env[value] = self._source(value, weight.as_used(wholes[weight]))
            yield
            for value in (value for value in values if value not in self._lasting):
                env.pop(value, None)
            storages = set(map(compat.storage_id, wholes.values()))
            for value, tensor in env.items():
                if isinstance(tensor, Tensor) and compat.storage_id(innermost(tensor)) in storages:
                    env[value] = tensor.clone()
