"""The passes of a rank that has the whole model, on torch's DistributedDataParallel."""

from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from shoal.strategies import compat
from shoal.strategies.data.batches import Microbatch
from shoal.strategies.lightning.distributed import DistributedStrategy, broadcast_all
from shoal.strategies.model.deferred_init import materialize
from shoal.strategies.parallel.herring.hook import Herring
from shoal.strategies.parallel.replicas.sparse_grads import sparse_tables, sum_sparse
from shoal.strategies.runtime.block_runner import BlockRunner
from shoal.strategies.step.objective import Objective


class _LossModule(nn.Module):
    """The module that torch's DDP wraps: it holds the parameters, and calls any loss function.

    `anchor` is a dummy parameter that every loss depends on, so that a rank with no samples can
    still run a backward pass and join the all-reduce.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], device: torch.device) -> None:
        super().__init__()
        self.weights = nn.ParameterList(parameters)
        dtype = self.weights[0].dtype if self.weights else None
        self.anchor = nn.Parameter(torch.zeros((), dtype=dtype, device=device))

    def forward(self, loss: Callable[[], Tensor | None]) -> Tensor:
        return 0 * self.anchor + (0 if (value := loss()) is None else value)


def _has_reentrant_checkpoint(loss: Tensor) -> bool:
    """Whether a reentrant checkpoint hides some weights from the graph, and so from torch's DDP."""
    nodes, seen = [loss.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            if "checkpoint" in node.name().lower():
                return True
            seen.add(node)
            nodes += (parent for parent, _ in node.next_functions)
    return False


class ReplicatedPasses:
    """Runs micro-batches. The gradients are all-reduced in the last backward pass, if it can."""

    def __init__(self, strategy: DistributedStrategy, settings: compat.DDPSettings) -> None:
        self._strategy, self._settings, self._recorder = strategy, settings, strategy.recorder
        self._module = materialize(strategy.module)
        self._sparse = sparse_tables(self._module)
        self._is_reduced = self._has_reentrant = False

    def start(self) -> None:
        """Makes the reducer, which gives all the ranks rank 0's weights."""
        self._trainable = [p.requires_grad for p in self._module.parameters()]
        # Until one step has shown what the backward pass does, the all-reduce waits for its end.
        self._knows_backward = False
        # The reducer is given sums, which a rank without samples must join too. So it has to find
        # unused parameters. That also keeps the buckets, and so the order of summation, fixed.
        options: dict[str, Any] = {"gradient_as_bucket_view": True} | self._settings.ddp_kwargs
        options |= {"find_unused_parameters": True, "static_graph": False}
        sparse, device = set(self._sparse), self._strategy.root_device
        dense = (p for p in self._module.parameters() if p not in sparse)
        self._ddp = DistributedDataParallel(_LossModule(dense, device), **options)
        broadcast_all(self._sparse, 0)
        state, wrapper = self._settings.ddp_comm_state, self._settings.ddp_comm_wrapper
        if isinstance(state, Herring):
            state.connect()
        if (hook := self._settings.ddp_comm_hook) is not None:  # Lightning skips this on a CPU
            self._ddp.register_comm_hook(state, wrapper(hook) if wrapper else hook)
        broadcast_all(self._module.buffers(), 0)

    def follow_freezing(self) -> None:
        """Makes a new reducer if need be: the old one would never reduce an unfrozen layer."""
        if self._trainable != [p.requires_grad for p in self._module.parameters()]:
            self.start()

    def run(
        self,
        runner: BlockRunner,
        microbatches: list[Microbatch],
        objective: Objective,
        recomputed: Container[int],
        is_due: bool,
    ) -> None:
        """`is_due` says that the gradients are to be reduced just as these passes leave them."""
        if not objective.training:
            for microbatch in (microbatch for microbatch in microbatches if microbatch.samples):
                runner.forward(objective, microbatch)
            return
        # The all-reduce overlaps the last backward pass, if every rank has samples for that pass.
        self._is_reduced = overlaps = (
            is_due
            and self._knows_backward
            and not self._has_reentrant
            and objective.samples // len(microbatches) >= self._strategy.world_size
        )
        for i, microbatch in enumerate(microbatches):
            forward = partial(runner.forward, objective, microbatch, i in recomputed)
            if microbatch.samples:
                reduces = overlaps and i == len(microbatches) - 1
                with nullcontext() if reduces else self._ddp.no_sync():
                    with self._recorder.span("forward", i):
                        loss = self._ddp(forward)
                    if not self._knows_backward:
                        self._has_reentrant |= _has_reentrant_checkpoint(loss)
                    with self._recorder.span("backward", i), self._timing(loss, i, reduces):
                        loss.backward()
            elif self._strategy.sync_kernel is not None:
                self._run_dummy_batch(forward)

    @contextmanager
    def _timing(self, loss: Tensor, index: int, reduces: bool) -> Iterator[None]:
        """Records how long the backward pass waits for the gradient all-reduce.

        torch's DDP waits for its buckets in an autograd callback, which runs after the one here.
        """
        marks: list[Any] = []
        if reduces and self._recorder.step is not None:
            queue = compat.after_backward_pass
            loss.register_hook(lambda _: queue(lambda: marks.append(self._recorder.mark())))
        yield
        for mark in marks:
            self._recorder.add("gradient exchange", mark, chunk=index)

    def _run_dummy_batch(self, forward: Callable[[], Tensor | None]) -> None:
        """Runs a dummy batch to join SyncBatchNorm's collectives, without changing any gradient."""
        if (loss := forward()) is not None and loss.requires_grad:
            trainable = [p for p in self._module.parameters() if p.requires_grad]
            torch.autograd.grad(loss, trainable, allow_unused=True)

    def _learn_backward(self) -> None:
        """Tells all ranks of the reentrant checkpoints and sparse gradients that any has met."""
        parameters, gather = list(self._module.parameters()), self._strategy.gather_objects
        own = [i for i, p in enumerate(parameters) if p.grad is not None and p.grad.is_sparse]
        found, reentrant = zip(*gather((own, self._has_reentrant)), strict=True)
        self._has_reentrant = any(reentrant)
        if new := {parameters[i] for own in found for i in own} - set(self._sparse):
            self._sparse = [p for p in parameters if p in new or p in set(self._sparse)]
            self.start()
        self._knows_backward = True

    def _use_gradients(self) -> Any:
        """A loss of 0 that tells a new reducer which parameters have gradients already."""
        return sum(p.flatten()[:0].sum() for p in self._ddp.module.weights if p.grad is not None)

    def average_gradients(self) -> None:
        if is_new := not self._knows_backward:
            self._learn_backward()
        if not self._is_reduced or self._sparse:
            self._finish_reducing(is_new)
        # They are the reducer's own views of its buckets, which assigning to `data` would redirect.
        for parameter in self._ddp.module.weights:
            parameter.grad = None if parameter.grad is None else parameter.grad.detach()

    def _finish_reducing(self, is_new: bool) -> None:
        with self._recorder.span("gradient exchange"):
            if not self._is_reduced:
                self._ddp(self._use_gradients if is_new else lambda: None).backward()
            for parameter in self._sparse:
                sum_sparse(parameter)
                if parameter.grad is not None:
                    parameter.grad /= self._strategy.world_size
