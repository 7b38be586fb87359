"""Predicts the step time and the memory of one choice, from a profile and the links."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shoal.strategies.options import MIN_BATCH_NORM_SAMPLES
from shoal.strategies.parallel.layout import Layout
from shoal.strategies.parallel.replicas.grad_sync import bucket_bytes_for
from shoal.strategies.profiling.balance import (
    Cost,
    layer_ranges,
    simulate,
    simulate_forward,
    stage_costs,
)
from shoal.strategies.profiling.link import Link
from shoal.strategies.runtime.schedules import order_for
from shoal.trainer.planning import gradients, sharding
from shoal.trainer.planning.memory import Layer, peak_of_passes
from shoal.trainer.planning.messages import with_messages
from shoal.trainer.planning.profile import Profile, Weights
from shoal.trainer.protocol.planning import HEADROOM, Choice, Prediction, SearchSpace

_LOOP_S = 0.003  # the overhead of Lightning's loop and the meters, per batch
_SMALL_COLLECTIVES = 2  # per batch: one for its checksum, and one for its loss


def _layers_by_rank(layout: Layout, ranges: Sequence[range]) -> list[frozenset[int]]:
    return [
        frozenset(
            i for stage, own in enumerate(ranges) if layout.rank_of(stage) == place for i in own
        )
        for place in range(layout.ranks)
    ]


@dataclass
class Predictor:
    """Predicts any choice in a search space, for one model and one batch size.

    Under tensor or context parallelism, the ranks that share a stage count as one in `space`, and
    `profile` is that of one of them.
    """

    profile: Profile
    space: SearchSpace
    inside: Link  # between the ranks of one machine
    between: Link  # between machines
    batch: int  # samples, over all the replicas
    accumulated: int  # batches in one optimizer step
    on_cpu: bool  # where the cores that compute also move the bytes within a machine
    sync_bn: bool = False
    shard_group_size: int | None = None
    devices_per_machine: int = 1

    def __post_init__(self) -> None:
        tensor, self._context = self.space.tensor_parallel or 1, self.space.context_parallel or 1
        self._spans_machines = tensor * self._context > max(1, self.devices_per_machine)
        # Every rank of a machine sends at once, and so has only its share of the machine's link.
        senders = min(tensor * self._context, self.devices_per_machine)
        shared = {
            "send": self.between.send * senders,
            "sum": self.between.sum * min(tensor, senders),
        }
        self.between = self.between._replace(**shared)
        self._layers = functools.cache(self._layers_at)
        self._costs = functools.cache(self.profile.costs)
        self._largest_share = functools.cache(sharding.largest_share)
        self._tied = [(key, w.trained) for key, w in self.profile.weights.items() if key[1:]]

    def layout(self, choice: Choice) -> Layout:
        per_rank = len(choice.balance) // choice.stages if choice.balance else 1
        replicas = self.space.ranks // choice.stages
        return Layout(choice.schedule or "1f1b", choice.stages, per_rank, replicas, choice.chunks)

    def _sharers(self, choice: Choice) -> int:
        """How many ranks share out one copy."""
        replicas = self.space.ranks // choice.stages
        return min(replicas, self.shard_group_size or replicas) * self._context

    def _copies(self, choice: Choice) -> int:
        """How many ranks sum each gradient."""
        return self.space.ranks // choice.stages * self._context

    def _with_exchanges(self, costs: list[Cost], samples: float, recomputed: float) -> list[Cost]:
        """Adds the waits within each block. The backward pass sends what the forward pass does."""
        tensor, changed = self.space.tensor_parallel or 1, []
        inside = self.inside if tensor <= self.devices_per_machine else self.between
        across = self._link(0, 0)
        for (f, b, *rest), (sums, moves) in zip(costs, self.profile.exchanges, strict=True):
            wait = sums[0] * 2 * (tensor - 1) * inside.latency + samples * sums[1] * inside.sum
            wait += moves[0] * across.latency + samples * moves[1] * across.send
            changed.append(Cost(f + wait, b + (1 + recomputed) * wait, *rest))
        return changed

    def _layers_at(self, parts: int) -> list[Layer]:
        """Returns each layer's memory for the largest of `parts` micro-batches of the batch."""
        largest = math.ceil(self.batch / parts)
        costs, footprints = self._costs(largest, 0), self.profile.footprints(largest)
        trained = {layers: weights.trained for layers, weights in self.profile.weights.items()}
        return [
            Layer(own, costs[i].sent, trained.get((i,), 0), linears=self.profile.linears[i])
            for i, own in enumerate(footprints)
        ]

    def _with_tied_gradients(
        self, layers: list[Layer], own: Sequence[range], choice: Choice
    ) -> list[Layer]:
        """Adds the gradients of tied weights and of a fused head, on the rank with ranges `own`.

        A pipeline accumulates each layer's contribution at once. Otherwise autograd holds the
        contributions, and sums them into a new tensor. A fused head adds to a gradient that exists.
        """
        layers, in_pipeline, head = (
            list(layers),
            choice.balance is not None,
            self.profile.fused_head,
        )
        is_in_place = head and choice.shard != "all" and choice.chunks * self.accumulated > 1

        def add(index: int, field: str, size: int) -> None:
            layers[index] = layers[index]._replace(**{field: getattr(layers[index], field) + size})

        for holders, size in self._tied:
            if here := [i for i in holders if any(i in part for part in own)]:
                from_head = bool(is_in_place) and here[-1] == len(layers) - 1
                add(here[-1 if in_pipeline or from_head else 0], "gradients", size)
                for i in () if in_pipeline else range(here[0], here[-1]):
                    add(i, "waiting", size * ((not from_head) + (i in here)))
        add(-1, "waiting" if choice.shard == "all" else "early", head)
        return layers

    def costs(self, choice: Choice) -> list[Cost]:
        """Returns each layer's cost per micro-batch, with activation checkpointing and SyncBN."""
        replicas, chunks = self.space.ranks // choice.stages, choice.chunks
        share = {"except_last": 1 - 1 / chunks, "never": 0}.get(choice.checkpoint, 1)
        costs = self._costs(
            self.batch / (replicas * chunks), share, choice.checkpoint == "selective"
        )
        if self.profile.exchanges:
            costs = self._with_exchanges(costs, self.batch / (replicas * chunks), share)
        if not self.sync_bn or replicas == 1:
            return costs
        exchange = self._link(0, self.space.ranks - 1).latency
        return [
            Cost(f + n * exchange, b + (1 + share) * n * exchange, *rest)
            for (f, b, *rest), n in zip(costs, self.profile.norms, strict=True)
        ]

    def _link(self, first: int, second: int) -> Link:
        size = self.space.per_machine
        is_near = first // size == second // size and not self._spans_machines
        return self.inside if is_near else self.between

    def _weights_by_rank(
        self, layout: Layout, ranges: Sequence[range]
    ) -> dict[tuple[int, ...], Weights]:
        """Sums the weights, grouped by the ranks of one pipeline that hold them."""
        owner_ranks = [layout.rank_of(stage) for stage, layers in enumerate(ranges) for _ in layers]
        held: dict[tuple[int, ...], Weights] = {}
        for layers, weights in self.profile.weights.items():
            places = tuple(sorted({owner_ranks[layer] for layer in layers}))
            held[places] = weights.plus(held.get(places, Weights()))
        return held

    def _updated(self, choice: Choice, layers: frozenset[int]) -> float:
        """The bytes of parameters that the optimizer of a rank with these layers updates."""
        sizes = [
            w.trained for own, w in self.profile.tensors if w.trained and not layers.isdisjoint(own)
        ]
        replicas = self._sharers(choice)
        if choice.shard == "optimizer":
            return self._largest_share(tuple(sizes), replicas)
        return sum(sizes) / (replicas if choice.shard == "all" else 1)

    def _updated_by_rank(
        self, choice: Choice, layout: Layout, ranges: Sequence[range]
    ) -> list[float]:
        """`_updated` for each rank of a replica."""
        if choice.shard == "none":
            held = self._weights_by_rank(layout, ranges).items()
            return [
                sum(w.trained for own, w in held if place in own) for place in range(layout.ranks)
            ]
        return [self._updated(choice, own) for own in _layers_by_rank(layout, ranges)]

    def _trained(self) -> int:
        return sum(weights.trained for weights in self.profile.weights.values())

    def _untimed_s(self, choice: Choice, layers: frozenset[int]) -> float:
        """The seconds in which a rank with these layers fills and adds gradients."""
        size = functools.partial(gradients.untimed_bytes, self.profile, layers)
        if choice.shard == "all":  # each pass makes them anew
            return self.profile.copy_s * self.accumulated * choice.chunks * size(1, 1, False)
        return self.profile.copy_s * size(self.accumulated, choice.chunks, bool(choice.balance))

    def _all_reduce_s(self, choice: Choice, places: tuple[int, ...], size: int) -> float:
        """Returns the seconds to all-reduce `size` bytes of gradients held by `places`."""
        ranks, per_machine = self.space.ranks, self.space.per_machine
        replicas, machines = ranks // choice.stages, math.ceil(ranks / per_machine)
        link = self._link(places[0], places[-1] + ranks - choice.stages)
        if link is self.between and replicas > 1:  # a machine's stages share its link
            link = link._replace(sum=link.sum * min(choice.stages, per_machine))
        if self.space.cost_model(choice.strategy).hierarchical and machines > 1:
            return max(self.inside.all_reduce(size, per_machine), link.all_reduce(size, machines))
        return link.all_reduce(size, len(places) * self._copies(choice)) if size else 0.0

    def step_s(self, choice: Choice) -> float:
        """Predicts the seconds of one optimizer step, with its gradient accumulation."""
        layout, costs, optimizer = self.layout(choice), self.costs(choice), self.profile.optimizer
        balance = choice.balance or (len(costs),)
        order, stages = order_for(layout, choice.chunks), stage_costs(costs, balance)
        widest = self._link(0, self.space.ranks - 1)
        owner_ranks = map(layout.rank_of, range(layout.stages))
        links = [self._link(*pair) for pair in itertools.pairwise(owner_ranks)]
        batch = simulate(order, stages, links)
        if self.profile.passes > 1 and choice.chunks > 1:  # a single one keeps its activations
            batch += simulate_forward(order, stages, links)
        batch += _LOOP_S + self.profile.loading_s / layout.replicas
        batch += _SMALL_COLLECTIVES * widest.latency * (self.space.ranks > 1)
        overlaps, ranges = not (self.on_cpu and widest is self.inside), layer_ranges(balance)
        sharers = self._sharers(choice)
        in_group = self._link(0, sharers // self._context * choice.stages - 1)
        if choice.shard == "all" and self._copies(choice) > 1:
            arguments = self.profile, stages[0], in_group, sharers, self.on_cpu
            batch += choice.chunks * sharding.seconds_per_pass(*arguments)
            if (groups := self._copies(choice) // sharers) > 1:  # a machine's shards share its link
                batch += widest.all_reduce(self._trained(), groups)
        updated = self._updated_by_rank(choice, layout, ranges)
        update_s = [
            size * optimizer.byte_s + self._untimed_s(choice, own)
            for size, own in zip(updated, _layers_by_rank(layout, ranges), strict=True)
        ]
        for places, (_, size, tensors, *_) in self._weights_by_rank(layout, ranges).items():
            exchange = 0.0 if choice.shard == "all" else self._all_reduce_s(choice, places, size)
            if overlaps and size and not choice.balance and self.profile.passes == 1:
                hidden = stages[0].backward + stages[0].weights  # overlaps all but the last bucket
                exchange = max(exchange - hidden, exchange * min(1, bucket_bytes_for(size) / size))
            if choice.shard != "all" and self._copies(choice) > 1:  # into buckets
                exchange += size * self.profile.copy_s
            if choice.shard == "optimizer":  # sending the weights on is half of an all-reduce
                exchange += in_group.all_reduce(size, sharers) / 2
            for place in places:
                update_s[place] += exchange + tensors * optimizer.tensor_s
        return self.accumulated * batch + max(update_s)

    def traffic(self, choice: Choice) -> int:
        """Predicts the most bytes that a rank sends in an optimizer step, with ring collectives."""
        layout, costs = self.layout(choice), self.costs(choice)
        passes, replicas = self.accumulated * choice.chunks, self._copies(choice)
        sharers, samples = self._sharers(choice), self.accumulated * self.batch / layout.replicas
        in_blocks = sum(size for own in self.profile.exchanges for _, size in own) / layout.ranks
        in_blocks *= samples * (2 + choice.recomputes)
        if choice.shard == "all":
            across = self._trained() / sharers * (2 - 2 * sharers / replicas)
            inside = sharding.bytes_per_pass(self.profile, sharers)
            return round(passes * inside + self.accumulated * across + in_blocks)
        ranges, sent = layer_ranges(choice.balance or (len(costs),)), [0.0] * layout.ranks
        for stage, layers in enumerate(ranges[:-1]):
            if len(ends := {layout.rank_of(stage), layout.rank_of(stage + 1)}) > 1:
                for place in ends:
                    sent[place] += passes * costs[layers[-1]].sent
        for places, weights in self._weights_by_rank(layout, ranges).items():
            times = 2 - 2 / (len(places) * replicas) + (choice.shard != "none") * (1 - 1 / sharers)
            for place in places:
                sent[place] += times * weights.trained
        return round(max(sent) + in_blocks)

    def memory(self, choice: Choice) -> tuple[int, ...]:
        """Predicts the peak bytes of tensors on each rank of one replica."""
        layout, optimizer = self.layout(choice), self.profile.optimizer
        every = self._layers(layout.replicas * choice.chunks)
        ranges = layer_ranges(choice.balance or (len(every),))
        held, in_pipeline = self._weights_by_rank(layout, ranges), choice.balance is not None
        peaks, updated = [], self._updated_by_rank(choice, layout, ranges)
        for place, events in enumerate(with_messages(layout)):
            own = [weights for places, weights in held.items() if place in places]
            size, trained = sum(w.size for w in own), sum(w.trained for w in own)
            parts = {i: part for i, part in enumerate(ranges) if layout.rank_of(i) == place}
            layers = self._with_tied_gradients(every, list(parts.values()), choice)
            if choice.shard == "all":
                sharers, profile = self._sharers(choice), self.profile
                layers = sharding.with_gathered_weights(layers, profile, sharers, choice.recomputes)
                size -= round(sum(w.parameters for w in own) * (1 - 1 / sharers))
                size += sharding.tied_bytes(profile)
                trained //= sharers
            stages = {
                stage: (layers[part.start : part.stop], layers[part.start - 1].sent if stage else 0)
                for stage, part in parts.items()
            }
            mode: Any = choice.checkpoint
            passes = peak_of_passes(events, stages, mode, in_pipeline, self.accumulated > 1)
            flat = min(trained, bucket_bytes_for(trained)) * (
                choice.shard != "all" and self._copies(choice) > 1
            )
            at_update = trained + max(flat, updated[place] * optimizer.scratch)
            fixed = size + updated[place] * optimizer.state
            fixed += self.profile.sample_bytes * math.ceil(self.batch / layout.replicas)
            peaks.append(round(fixed + max(passes, at_update)))
        return tuple(peaks)

    def has_small_norm_batches(self, choice: Choice) -> bool:
        """Whether BatchNorm would see too few samples, and fewer than another choice allows."""
        shares = 1 if self.sync_bn else self.space.ranks // choice.stages
        most = self.batch // (1 if self.sync_bn else self.space.ranks)
        seen = self.batch // (shares * choice.chunks)
        return any(self.profile.norms) and seen < min(MIN_BATCH_NORM_SAMPLES, most)

    def memory_ratio(self, memory: Sequence[int]) -> float:
        """Returns the peak, with headroom, as a fraction of the limit. Over 1 does not fit."""
        return max(memory) * HEADROOM / self.space.limit if self.space.limit else 0.0

    def predict(self, choice: Choice) -> Prediction:
        memory = self.memory(choice)
        fits = self.memory_ratio(memory) <= 1
        return Prediction(choice, self.step_s(choice), memory, fits, self.traffic(choice))
