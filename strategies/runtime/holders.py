"""Tells a recording where the weights are, and does for it what needs them."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from shoal.strategies.errors import ShoalError
from shoal.strategies.graph.nodes import Node, Stages
from shoal.strategies.messages import codec
from shoal.strategies.parallel.sharding import dtensors
from shoal.strategies.parallel.stages.absent import Absent
from shoal.strategies.rules.placements import Piece
from shoal.strategies.runtime.engine import Engine
from shoal.strategies.seeds import preserve_rng_state, seed_of_call

T = TypeVar("T")


class Holders:
    """The part of a `Host` that is about weights."""

    is_tracing = False

    def __init__(self, engine: Engine, own_samples: Piece) -> None:
        self._engine, self.own_samples = engine, own_samples
        self.device, self.seed = engine.mesh.device, own_samples.seed
        self.holds_weights = engine.layout.ranks == 1 and not (engine.sharded or engine.split)
        self.axes = engine.axes

    def _agree(self, cause: str) -> None:
        """Returns once all the ranks have come to the same point."""
        raise NotImplementedError

    def dtype_of(self, weight: Tensor) -> torch.dtype:
        return weight.dtype

    def stages_of(self, weight: Tensor) -> Stages:
        partition = self._engine.partition
        return partition.stages_of(weight) if partition else None

    def stage_for(self, block: nn.Module, outer: nn.Module | None, lowest: int) -> int | None:
        """The stage that the trace has given this call, or else the first that will do."""
        if (partition := self._engine.partition) is None:
            return 0
        top = block if outer is None else outer
        planned, number = partition.calls.get(top, ()), self._engine.interception.called.count(top)
        holders = partition.stages_of_module(block) or ()
        stages = [*planned[number - 1 : number], *sorted(holders)]
        return next((stage for stage in stages if stage >= lowest and stage in holders), None)

    def on_holder(self, block: nn.Module, stage: int, work: Callable[[], T]) -> T:
        """Each replica does the work. If they differ, the block is opened."""
        engine, mesh = self._engine, self._engine.mesh
        self._agree(f"a call of {type(block).__name__}")
        result: Any = None
        if engine.layout.rank_of(stage) == mesh.index("stage"):
            with ExitStack() as stack:
                stack.enter_context(preserve_rng_state(self.device))
                has_grad = torch.is_grad_enabled()
                stack.enter_context(torch.inference_mode(False))
                stack.enter_context(torch.set_grad_enabled(has_grad))
                if (sharded := engine.sharded) is not None:
                    stack.enter_context(sharded.whole(block))
                if engine.split is not None:
                    stack.enter_context(engine.split.in_pass())
                if engine.axes is not None:
                    stack.enter_context(engine.axes.simulated())
                    stack.enter_context(engine.axes.watching_functions())
                try:
                    result = work()
                except ShoalError as error:
                    result = ShoalError(str(error))
        try:
            mesh.world_size == 1 or codec.dumps(result)
        except codec.Unsendable as error:
            result = type(result[0])(reason=f"returns {error.what}"), None
        axes = engine.axes.all if engine.axes else []
        collectives = [[kind for kind, _ in axis.log] for axis in axes]
        found = [pair for pair in mesh.gather_objects((result, collectives)) if pair[0] is not None]
        results = [result for result, _ in found]
        if errors := [each for each in results if isinstance(each, ShoalError)]:
            raise errors[0]
        if any(own != found[0][1] for _, own in found):  # in a pass, one would wait for another
            results.append((type(results[0][0])(reason="does something else on some ranks"), None))
        chosen: T = next((each for each in results if each[0].reason), results[0])
        return chosen

    def run_block(self, node: Node, piece: Piece, args: Any, kwargs: Any) -> Any:
        return self._engine.runner.run(node, piece, args, kwargs)

    def run_now(self, block: nn.Module, number: tuple[int, ...], args: Any, kwargs: Any) -> Any:
        return self._engine.runner.run_now(block, seed_of_call(self.seed, number), args, kwargs)

    def copy_of(self, tensor: Tensor) -> Tensor | None:
        if isinstance(tensor, dtensors.Sharded) or self._engine.split:
            self._agree("a write to a weight")
        return None if isinstance(tensor, Absent) else dtensors.whole(tensor).detach().clone()

    @torch.no_grad()
    def store(self, weight: Tensor, values: Tensor) -> None:
        is_cast = weight.dtype != values.dtype
        if weight.shape != values.shape or (is_cast and isinstance(weight, dtensors.Sharded)):
            raise ShoalError(
                "The step gives a weight data of another shape, or a sharded one of another type.\n"
                "Do that in the module's setup."
            )
        if is_cast:
            weight.data = Absent(values, weight.origin) if isinstance(weight, Absent) else values
        elif not isinstance(weight, Absent):
            dtensors.local(weight).data.copy_(dtensors.local(dtensors.shard_like(weight, values)))
