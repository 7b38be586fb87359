"""One step on one batch: records the user's code, and runs the graph when values are needed."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from shoal.strategies.attributes import default_dtype, replaced_attributes
from shoal.strategies.graph.lazy import Lazy
from shoal.strategies.graph.metric_calls import MetricCalls
from shoal.strategies.graph.nodes import Node, Value, nodes_for
from shoal.strategies.model.inventory import add_gradients
from shoal.strategies.parallel.batchnorm.patching import patch_batch_norms
from shoal.strategies.parallel.stages.absent import Absent
from shoal.strategies.rules.placements import JOINED, PARTIAL, WHOLE
from shoal.strategies.runtime.agreement import Purpose
from shoal.strategies.runtime.engine import Engine
from shoal.strategies.runtime.forcing import Forcing
from shoal.strategies.runtime.plan import unfuse_heads
from shoal.strategies.runtime.segments import operands_of_joined
from shoal.strategies.runtime.totals import check_memory


class Step(Forcing):
    """Use it as a context manager. Call the user's code within `recording`, and then `finish`.

    It takes the arguments of `Forcing`.
    """

    def __init__(self, engine: Engine, *arguments: Any) -> None:
        super().__init__(engine, *arguments)
        self.metric_calls = MetricCalls(self.recorder, engine.metric_results, self._unless_none)
        self.passes = 1
        self._has_run_backward = False  # in a last segment

    def __enter__(self) -> "Step":
        engine = self._engine
        with ExitStack() as stack:
            stack.callback(self._forget)
            Absent.in_step = True
            stack.enter_context(engine.in_step(self._scale is not None))
            stack.enter_context(engine.interception.installed(self.recorder))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)

    def _forget(self) -> None:
        """Breaks the cycles, so that the batch is freed without the garbage collector."""
        Absent.in_step = False
        self._engine.runner.stale = set()
        self._token = self._pieces = None  # type: ignore[assignment]
        for part in (self.metric_calls, *self._segments):
            vars(part).clear()
        self.agreement.close()
        self.recorder.close()

    def _unless_none(self, result: Any) -> Any:
        self._agree("a metric")
        return result if all(self._engine.mesh.gather_objects(result is not None)) else None

    def real(self, number: Any) -> Tensor:
        """Forces a tensor of the step, or makes one of a number."""
        if not isinstance(number, Tensor):
            return torch.tensor(number, dtype=torch.float64, device="cpu")
        return (
            self.recorder.force([number.value], "the count")[0] if type(number) is Lazy else number
        )

    @contextmanager
    def recording(self) -> Iterator[None]:
        self._dtype = torch.get_default_dtype()
        engine, is_alone = self._engine, self.is_immediate and self.graph.samples == 1
        with (
            engine.spans.span("forward", 0)
            if self.is_immediate
            else engine.spans.span("recording"),
            replaced_attributes(self.metric_calls.changes(engine.metrics)),
            patch_batch_norms(engine.norms * is_alone),  # torch's refuses a single value
            self.recorder.recording(),
        ):
            yield

    def finish(
        self,
        loss: Tensor | None = None,
        grad: Tensor | None = None,
        scalars: Sequence[Tensor] = (),
    ) -> list[Tensor]:
        """Runs what is left, and the backward pass of `loss` with that gradient.

        Every lazy tensor that is still in use becomes a real one. Returns `scalars`, on the host.
        """
        self._stack.enter_context(default_dtype(self._dtype))
        value = loss.value if type(loss) is Lazy else None
        grad = grad if loss is not None and (value or loss).requires_grad else None
        root = value if grad is not None and value and value.real is None else None
        copies, live = self._start_copies(scalars), self._live()
        wanted = operands_of_joined([value, *live] if value else live)
        wanted = [each for each in wanted if not (each.is_data and self._is_local([each]))]
        unfuse_heads(wanted)
        effects = self._calls_with_effects()
        calls = len(self._engine.interception.called)
        subject = hash((value.key if value else loss is None, calls))
        wanted = self.agreement.agree(Purpose.END, "the end of the step", wanted, (), subject)[0]
        cause, roots = self._cause_of([value] if value else []), None
        if root and grad is not None and root.placement in (PARTIAL, WHOLE):
            roots = self._run_last_segment(wanted, effects, root, grad)
        elif wanted or effects:
            sums = [
                each for each in operands_of_joined([root] if root else []) if each.requires_grad
            ]
            guess = self._guess_loss(sums, [], is_read=False) if len(sums) == 1 else None
            self._run_segment(wanted, [], cause, guess, effects, root is not None)
        elif self._copying_from is not None:
            torch.zeros((), device=self._copying_from).item()
        self._compute_data([each for each in operands_of_joined(live) if each.is_data], cause)
        self._evaluate(live)
        on_host = [self._on_host(*pair) for pair in zip(scalars, copies, strict=True)]
        if roots is not None:
            self._backward(roots)
        elif grad is not None:
            real: Any = loss if value is None else value.real
            self._backward([(real, grad.to(real.dtype).expand_as(real))])
        for lazy in self.recorder.lazies():
            if lazy.aliases.root.weight is not None:
                self.recorder.note_former_view(lazy.value.real)  # type: ignore[arg-type]
            lazy.become(lazy.value.real)  # type: ignore[arg-type]
        self._update_norms()
        runs = max((node.passes for node in self.graph.nodes if node.is_costly), default=1)
        self.passes = max(runs, 1 + bool(self.second_pass_cause))
        return on_host

    def sum_gradients(self, has_others: bool) -> None:
        """Sums the gradients that ranks share. `has_others` says that earlier batches left some.

        Those of a segment's guess may have been summed already.
        """
        taken = [segment.take_gradients() for segment in self._segments]
        summed = [own for _, own in taken if own is not None]
        has_others |= self._has_run_backward or any(has_added for has_added, _ in taken)
        if self._engine.grad_sync is not None and (has_others or not summed):
            with self._engine.spans.span("gradient exchange"):
                self._engine.grad_sync.sum_gradients()
        for own in summed:
            add_gradients(own)

    def _cause_of(self, values: list[Value]) -> str:
        joins = nodes_for(values, lambda value: value.placement is not JOINED)
        return joins[0].cause if joins else "A tensor that outlives the step"

    def _run_last_segment(
        self, joined: list[Value], effects: list[Node], root: Value, grad: Tensor
    ) -> list[tuple[Any, Any]]:
        """One pass, forward and backward. Returns the real tensors where the gradient goes on."""
        check_memory(joined, "A tensor that outlives the step")
        segment = self._segment(joined, [], effects)
        segment.totals.waits_for = self._copying_from
        is_all, self._has_run_backward = not segment.has_inputs_with_grad, True
        results = segment.run_with_backward(root, grad, self._reduces and is_all)
        inputs = [(value.real, own) for value, own in segment.finish_backward().items()]
        for value, real in zip(joined, results, strict=True):
            self.graph.resolve(value, real)
        return inputs if is_all or not self._segments else [*inputs, (self._token, None)]

    def _backward(self, roots: list[tuple[Any, Any]]) -> None:
        if roots:
            with self._engine.spans.span("backward", 0) if self.is_immediate else ExitStack():
                torch.autograd.backward([root for root, _ in roots], [grad for _, grad in roots])

    def _start_copies(self, scalars: Sequence[Tensor]) -> list[Tensor | None]:
        """Those that are real already go to the host now, so that the device is waited for once."""
        data = [each.value for each in scalars if type(each) is Lazy and each.value.is_data]
        self.force([value for value in data if self._is_local([value])], "", "compute")
        copies: list[Tensor | None] = []
        for scalar in scalars:
            real = scalar.value.real if type(scalar) is Lazy else scalar
            is_known = type(scalar) is Lazy and scalar.value.number is not None
            if real is not None and not real.is_cpu and not is_known:
                self._copying_from = real.device
            copies.append(
                None if real is None or is_known else real.detach().to("cpu", non_blocking=True)
            )
        return copies

    def _on_host(self, scalar: Any, copy: Tensor | None) -> Tensor:
        if copy is not None:
            return copy
        value = scalar.value
        return (
            value.real.detach().cpu() if value.number is None else value.number.to(value.spec.dtype)
        )
