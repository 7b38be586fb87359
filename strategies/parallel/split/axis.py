"""The collectives along one axis of the mesh, with their gradients.

A whole tensor has the same values on every rank of the axis, but each rank has only a term of its
gradient. So nothing is sent where a whole tensor meets a split one, and the gradients of whole
weights are summed once for each step, as those of replicas are.

    forward                      backward
    take a part of the whole     pad with zeros
    gather the parts             sum each part on its rank
    sum the ranks' terms         sum the ranks' terms
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.strategies.parallel.split.cuts import Cut
from shoal.strategies.seeds import derive_seed, preserve_torch_state, reseed
from shoal.strategies.spans import Recorder

_axes: dict[str, "Axis"] = {}  # an operator's arguments can only name one


# Both are operators, and not autograd functions, so that a compiled block can have them.
@torch.library.custom_op("shoal::all_reduce", mutates_args=())
def _all_reduce(tensor: Tensor, axis: str) -> Tensor:
    own, total = _axes[axis], tensor.clone(memory_format=torch.contiguous_format)
    with own.spans.span("activation exchange"):
        dist.all_reduce(total, group=own.group)
    return total


@torch.library.custom_op("shoal::all_to_all", mutates_args=())
def _all_to_all(flat: Tensor, sent: list[int], received: list[int], axis: str) -> Tensor:
    own, result = _axes[axis], flat.new_empty(sum(received))
    given, size = flat.contiguous().view(torch.uint8), flat.element_size()
    into, out_of = ([size * count for count in each] for each in (received, sent))
    with own.spans.span("activation exchange"):
        dist.all_to_all_single(result.view(torch.uint8), given, into, out_of, own.group)
    return result


def _keep_arguments(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.arguments = inputs[1:]


def _all_to_all_back(ctx: Any, grad: Tensor) -> Any:
    sent, received, axis = ctx.arguments
    return _all_to_all(grad, received, sent, axis), None, None, None


_all_reduce.register_fake(lambda tensor, _: tensor.new_empty(tensor.shape))
_all_reduce.register_autograd(
    lambda ctx, grad: (_all_reduce(grad, *ctx.arguments), None), setup_context=_keep_arguments
)
_all_to_all.register_fake(lambda flat, _, received, __: flat.new_empty(sum(received)))
_all_to_all.register_autograd(_all_to_all_back, setup_context=_keep_arguments)


class Axis:
    """One rank's view of an axis. Where axes meet, the tensor of the `depth` 0 wraps the other.

    A simulated axis sends nothing, and makes up the other ranks' parts from its own. Shapes, time
    and memory are then those of a rank, and samples stay apart, which is all that a trial or a
    profile needs. It notes each collective in `log`, with the bytes that it would send.
    """

    def __init__(self, depth: int, size: int, index: int = 0, group: Any = None) -> None:
        self.depth, self.size, self.index, self.group = depth, size, index, group
        self.is_simulated, self.spans = group is None, Recorder()
        self.log: list[tuple[str, float]] = []
        self._key = f"{depth} {getattr(group, 'group_name', '')}"
        _axes[self._key] = self

    @contextmanager
    def simulated(self) -> Iterator[None]:
        before, self.is_simulated, self.log = self.is_simulated, True, []
        try:
            yield
        finally:
            self.is_simulated = before

    @contextmanager
    def own_draws(self, device: torch.device) -> Iterator[None]:
        """Random numbers differ between the ranks within the block, and agree again after it."""
        seed = derive_seed(int(torch.randint(2**62, (), device="cpu")), self.index)
        with preserve_torch_state(device):
            reseed(seed, device, only_torch=True)
            yield

    def _note(self, kind: str, nbytes: float) -> None:
        self.log.append((kind, nbytes * (self.size - 1) / self.size))

    def sum(self, term: Tensor) -> Tensor:
        if self.is_simulated:
            self._note("sum", 2 * term.nbytes)
            return term.clone()
        return _all_reduce(term, self._key)

    def _exchange(self, parts: list[list[Tensor]], shapes: list[list[Any]]) -> list[list[Tensor]]:
        """Sends rank r `parts[r]`, and gets tensors of `shapes[r]` from it, in one message."""
        sent = [sum(part.numel() for part in own) for own in parts]
        sizes = [[math.prod(shape) for shape in own] for own in shapes]
        flat = torch.cat([part.reshape(-1) for own in parts for part in own])
        flat = _all_to_all(flat, sent, list(map(sum, sizes)), self._key)
        pieces = iter(flat.split([size for own in sizes for size in own]))
        return [[next(pieces).view(shape) for shape in own] for own in shapes]

    def gather(self, part: Tensor, cut: Cut) -> Tensor:
        if self.is_simulated:
            self._note("gather", (whole := cut.made_up_from(part)).nbytes)
            return whole
        shapes = [[cut.shape(part.shape, rank)] for rank in range(self.size)]
        return cut.join([own for [own] in self._exchange([[part]] * self.size, shapes)])

    def move(self, moves: Sequence[tuple[Tensor, Cut, Cut]]) -> list[Tensor]:
        """Turns each part under one cut into the part under another, of another dimension."""
        ranks, own = range(self.size), self.index
        if self.is_simulated:
            self._note("move", sum(part.nbytes for part, _, _ in moves))
            return [old.made_up_from(new.take(part, own)) for part, old, new in moves]
        parts = [[new.take(part, rank) for part, _, new in moves] for rank in ranks]
        shapes = [
            [old.shape(new.shape(part.shape, own), rank) for part, old, new in moves]
            for rank in ranks
        ]
        received = zip(*self._exchange(parts, shapes), strict=True)
        return [old.join(each) for (_, old, _), each in zip(moves, received, strict=True)]
