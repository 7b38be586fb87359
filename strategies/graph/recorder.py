"""Records a step: the one torch function mode, which sees the glue between the blocks.

For each call of a torch function, it does one of three things:

    no operand is lazy         calls it, as if Shoal were not there
    the operators have rules   lets `Operators` record them, and returns lazy tensors
    it needs values            forces its operands, and calls it on the real tensors
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shoal.strategies import compat
from shoal.strategies.containers import map_tensors
from shoal.strategies.errors import ShoalError
from shoal.strategies.graph import one_rank
from shoal.strategies.graph.autograd_calls import AutogradCalls
from shoal.strategies.graph.callers import callers
from shoal.strategies.graph.functions import FUNCTIONS
from shoal.strategies.graph.host import Host, Use
from shoal.strategies.graph.lazy import Lazy, NeedsValues
from shoal.strategies.graph.nodes import Graph, Spec, Value, nodes_for
from shoal.strategies.graph.operators import Operators
from shoal.strategies.graph.writes import Writes
from shoal.strategies.operands import (
    READS_SHAPE,
    READS_TYPE,
    READS_VALUES,
    call_with,
    map_call,
    op_name,
    operands,
    written_by,
)
from shoal.strategies.parallel.sharding.dtensors import Sharded
from shoal.strategies.parallel.stages.absent import Absent
from shoal.strategies.rules.placements import WHOLE, Rows

_METADATA = READS_TYPE | READS_SHAPE | {"stride", "is_contiguous", "is_inference", "_version"}
_OF_AUTOGRAD = frozenset({"requires_grad", "grad_fn", "is_leaf", "grad"})
_READS = READS_VALUES | {"__repr__"}
# These go to a tensor's memory or its autograd node, and not through the dispatcher.
_NEEDS_TENSORS = frozenset(
    {"grad", "data_ptr", "untyped_storage", "tensor", "as_subclass"}
    | {"__deepcopy__", "__reduce_ex__", "__dlpack__", "requires_grad_", "__set__"}
)
_HOOKS = frozenset({"register_hook", "retain_grad"})
_USES: dict[str, Use] = {**dict.fromkeys(_READS, "read"), **dict.fromkeys(_HOOKS, "hook")}
_USES["backward"] = "backward"
_former_views: WeakValueDictionary[int, Any] = WeakValueDictionary()  # storages, by their ids
_SOME_NODE = torch.ones((), requires_grad=True).clone().grad_fn


def _hidden_writes(name: str, args: Any, kwargs: Any) -> list[Tensor]:
    """The tensors that a function changes, although its name does not say so."""
    if name in ("batch_norm", "instance_norm"):
        given = [*args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")]
        return (
            operands(given) if kwargs.get("training", kwargs.get("use_input_stats", True)) else []
        )
    return [args[1]] if name.startswith("embedding") and kwargs.get("max_norm") is not None else []


class Recorder(TorchFunctionMode):
    """Run the step within `recording`. `replicas` is how many ranks sum a weight's gradient."""

    has_one_rank = True

    def __init__(self, graph: Graph, host: Host, replicas: int = 1) -> None:
        super().__init__()
        self.graph, self.host, self._replicas = graph, host, replicas
        self.operators = Operators(graph, self.force, self.cause, host.device, host.seed)
        self.writes = Writes(graph, host, self.force)
        self.autograd = AutogradCalls(host.is_immediate, self._on_real_tensors)
        self._count: Callable[[], Tensor] | None = None  # of the first class loss's targets
        self._made = Lazy.made = []
        # BatchNorm's buffers that recorded calls are yet to update, by their storages.
        self.statistics: dict[int, Tensor] = {}
        self._operation, self._started = "", compat.sequence_number()

    # Entering and leaving

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as stack:
            if not self.host.is_immediate:
                stack.enter_context(self.autograd.watching_checkpoints())
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(self.autograd.watching_functions())
            Lazy.record = self.operators.record
            stack.callback(setattr, Lazy, "record", None)
            with self:
                yield

    def close(self) -> None:
        """Breaks the cycles, so that the batch is freed without the garbage collector."""
        self.graph.clear()
        for part in (self.operators, self.autograd, self):
            vars(part).clear()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Within the block, torch works as usual, and a lazy tensor cannot be used."""
        record, Lazy.record = Lazy.record, None
        try:
            with compat.without_mode(self):
                yield
        finally:
            Lazy.record = record

    # Values

    def lazies(self) -> list[Lazy]:
        """Those that something still refers to."""
        return [lazy for each in self._made if type(lazy := each()) is Lazy]

    def lazy_batch(self, batch: Any, axes: Mapping[int, int], is_whole: bool) -> Any:
        """`axes` has the dimension of the samples, by the id of each tensor that has them."""

        def lazy(tensor: Tensor) -> Tensor:
            if (dim := axes.get(id(tensor))) is None:
                return tensor
            if is_whole:
                rows = Rows(dim, tensor.shape[dim] // self.graph.samples)
                return tensor if tensor.requires_grad else Lazy(self.graph.source(tensor, rows))
            spec = Spec.of(tensor)
            spec = Spec.dense((self.graph.samples, *spec.shape[1:]), *spec[2:], spec.order)
            (value := self.graph.new_source(spec, Rows(0), False)).loaded = tensor
            return Lazy(value)

        return (
            batch if self.host.is_immediate or self.graph.samples == 1 else map_tensors(lazy, batch)
        )

    def cause(self, operation: str = "") -> str:
        """The operation that is being recorded, and the line of the step that has called it."""
        return f"{operation or self._operation.strip('_')} at {callers().line}"

    def force(self, values: Sequence[Value], operation: str = "") -> list[Tensor]:
        if all(value.real is not None for value in values):
            return [value.real for value in values]  # type: ignore[misc]
        self._operation = operation or self._operation
        with self.suspended():
            return self.host.force(values, self.cause(), _USES.get(self._operation, "compute"))

    def refuse_transform(self, action: str) -> None:
        if compat.in_functorch_transform() or compat.in_forward_ad():
            raise ShoalError(
                f"The step {self.cause(action)}, within a transform of torch.func or forward-mode "
                "differentiation. Those cannot follow micro-batches.\nTry torch.autograd.grad or "
                "torch.autograd.functional, or strategy=single chunks=1."
            )

    def weight_value(self, tensor: Tensor) -> Value:
        weight = self.host.weights[id(tensor)]
        key = id(weight), weight.requires_grad
        if (value := self.writes.weights.get(key)) is None:
            spec = Spec.of(weight, self.host.device)._replace(dtype=self.host.dtype_of(weight))
            value = self.writes.weights[key] = self.graph.new_source(spec, WHOLE, key[1])
            value.weight, value.is_data, value.stages = weight, False, self.host.stages_of(weight)
        return value

    def _is_lazy_weight(self, tensor: Tensor, is_detached: bool = False) -> bool:
        if id(tensor) not in self.host.weights:
            return False
        has_grad = tensor.requires_grad and torch.is_grad_enabled() and not is_detached
        return has_grad or not self.host.holds_weights

    def before_reading(self, tensor: Tensor) -> None:
        """Running statistics are updated when the step ends, unless the step uses them itself."""
        if self.statistics and compat.storage_id(tensor) in self.statistics:
            pending, self.statistics = list(self.statistics.values()), {}
            with self.suspended():
                self.host.update_statistics(pending)

    def note_former_view(self, real: Tensor) -> None:
        """A lazy view of a weight is to become this copy, which will not follow the weight."""
        _former_views[compat.storage_id(real)] = real.untyped_storage()

    def lazily(self, tensor: Tensor) -> Tensor:
        """What the step has in the tensor's place: a lazy tensor, or a real one."""
        if type(tensor) is Lazy:
            if tensor.requires_grad:  # torch has set that unseen, as `zeros_like` may be asked to
                self._set(Tensor.requires_grad_, (tensor.requires_grad_(False),), {})
            value = tensor.value
            if tensor.aliases.in_numpy and tensor.resolved is None:
                self.writes.check_numpy(tensor)
            if value.is_data and type(value.placement) is not Rows:
                return self.force([value])[0]
            return tensor if (real := tensor.resolved) is None else real
        self.before_reading(tensor)
        if _former_views and compat.storage_id(tensor) in _former_views:
            raise ShoalError(
                f"The step calls {self.cause()} on a view of a weight that an earlier step has "
                "kept, and that has not followed the weight since.\nMake the view where it is "
                "used, or keep a clone."
            )
        if self._is_lazy_weight(tensor):
            value = self.weight_value(tensor)
            return Lazy(value) if value.real is None else value.real
        if self._replicas > 1 and tensor.grad_fn and compat.sequence_number(tensor) < self._started:
            # A hook has made it from weights, and every replica will get its whole gradient.
            (tensor := tensor.clone()).register_hook(lambda grad: grad / self._replicas)
        return tensor

    def value_of(self, tensor: Tensor) -> Value:
        return self.operators.value_of(_whole(self.lazily(tensor)))

    # Torch functions

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op_name(func), kwargs or {}
        if name in _METADATA or (name in _OF_AUTOGRAD and func is not torch.autograd.grad):
            return self._describe(name, func, args, kwargs)
        if one_rank.is_collective(func):
            self._operation, outputs = name, operands(args, kwargs)
            outputs = [
                each
                for each in outputs
                if not (each.value if type(each) is Lazy else each).requires_grad
            ]
            run = partial(self._write_now, args=args, kwargs=kwargs, written=outputs)
            return one_rank.collective(name, func, args, kwargs, run)
        if name == "_has_compatible_shallow_copy_type" and id(args[0]) in self.host.weights:
            return True  # so `Module.to` sets a weight's data, also where that has a placeholder
        self._operation = name
        if name in ("__set__", "requires_grad_"):
            return self._set(func, args, kwargs)
        if name == "backward":
            with self.suspended(), self.host.in_backward():
                return self._backward(func, args, kwargs)
        if func is torch.autograd.grad and self.host.axes is not None:
            raise ShoalError(
                f"The step calls {self.cause('torch.autograd.grad')}, and under tensor_parallel or "
                "context_parallel a rank has only a term of that gradient.\nTry strategy=fsdp."
            )
        if name in _HOOKS:
            return self._hook(func, *args, *kwargs.values())
        if func in (F.cross_entropy, F.nll_loss) and self._count is None:
            self._note_count(args[1], kwargs)
        if name == "data":
            func = (
                Tensor.detach
                if type(args[0]) is Lazy or self._is_lazy_weight(args[0], True)
                else func
            )
        if written := written_by(name, args, kwargs) or _hidden_writes(name, args, kwargs):
            return self._write(name, func, args, kwargs, written)
        if name in ("data", "detach") and self.host.holds_weights and type(args[0]) is not Lazy:
            return func(*args, **kwargs)
        result = self._call(name, func, args, kwargs)
        if name in ("numpy", "__array__") and type(args[0]) is Lazy:
            self.writes.note_numpy(args[0])
        if func is torch.arange and args in ((self.graph.samples,), (0, self.graph.samples)):
            self.operators.aranges[compat.storage_id(result)] = result
        return result

    def _note_count(self, target: Tensor, options: dict[str, Any]) -> None:
        if options.get("reduction") == "mean" and not target.is_floating_point():
            ignored, weight = options["ignore_index"], options["weight"]

            def count() -> Tensor:
                counts = target != ignored
                return (counts if weight is None else weight[target * counts] * counts).sum()

            self._count = count

    def count_of_loss(self, samples: int) -> Any:
        """What a mean loss is over: the targets of the step's first class loss, or the samples."""
        count, self._count = self._count, None
        return samples if count is None else count()

    def _describe(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        tensor = args[0] if args else None
        if type(tensor) is Lazy:
            if name in _OF_AUTOGRAD and tensor.requires_grad:
                self.lazily(tensor)
            if (real := tensor.resolved) is not None:
                return func(real, *args[1:], **kwargs)
            if name in _OF_AUTOGRAD:
                has_grad = tensor.value.requires_grad
                answers = {"requires_grad": has_grad, "is_leaf": not has_grad, "grad": None}
                return answers.get(name, _SOME_NODE if has_grad else None)
        elif name == "grad" and "_apply" not in (within := callers().functions):  # `Module.to`
            self.host.use_gradient(args[0], is_replaced="zero_grad" in within)
        elif name in READS_TYPE and name != "__hash__" and self.host.is_tracing:
            tensor = Lazy(self.weight_value(tensor)) if id(tensor) in self.host.weights else tensor  # type: ignore[arg-type]
            return func(tensor, *args[1:], **kwargs)
        return func(*args, **kwargs)

    def _call(self, name: str, func: Any, args: Any, kwargs: Any, written: Any = ()) -> Any:
        tensors = operands(args, kwargs)
        given = list(map(self.lazily, tensors))
        if not any(type(tensor) is Lazy for tensor in given):
            is_same = all(a is b for a, b in zip(tensors, given, strict=True))
            return func(*args, **kwargs) if is_same else call_with(func, args, kwargs, given)
        if compat.in_forward_ad():
            self.refuse_transform("uses the batch")
        given = list(map(_whole, given))
        if name not in _READS and (name not in _NEEDS_TENSORS or func in FUNCTIONS):
            try:
                return self._record(func, args, kwargs, given)
            except NeedsValues as error:
                own = [each.value for each in given if type(each) is Lazy]
                if wanted := error.values and _operands_for(own, error.values):
                    self.force(wanted)
                    return self._call(name, func, args, kwargs, written)
            except ShoalError:
                raise
            except Exception:  # if it is a true fault, the real tensors show it in torch's words
                pass
        if written:
            return self._write_now(func, args, kwargs, written)
        if func is torch.autograd.grad and any(id(each) in self.host.weights for each in args[1]):
            raise ShoalError(
                "The step takes a gradient with respect to a weight, through a tensor that needs "
                "the whole batch or through several stages.\nTry strategy=single chunks=1."
            )
        return call_with(func, args, kwargs, self._real(given))

    def _record(self, func: Any, args: Any, kwargs: Any, given: list[Tensor]) -> Any:
        """Autograd must not see the call, and nor must an absent tensor, so those are made lazy."""
        ops = self.operators

        def lazy(x: Tensor) -> Tensor:
            would_see = type(x) is not Lazy and (x.requires_grad or type(x) is Absent)
            return Lazy(ops.value_of(x)) if would_see else x

        lazies = iter(list(map(lazy, given)))
        args, kwargs = map_call(lambda _: next(lazies), args, kwargs)
        ops.rebound = []
        try:
            with compat.recording_operators():
                result = FUNCTIONS[func](ops, func, args, kwargs) if func in FUNCTIONS else None
                if result is None and func is torch.autograd.grad:
                    raise NeedsValues(func)
                return func(*args, **kwargs) if result is None else result
        except Exception:
            for lazy, value, aliases in reversed(ops.rebound):
                lazy.value, lazy.aliases = value, aliases
            raise
        finally:
            ops.rebound = []

    def _real(self, tensors: list[Tensor]) -> list[Tensor]:
        forced = iter(self.force([each.value for each in tensors if type(each) is Lazy]))
        return [next(forced) if type(each) is Lazy else each for each in tensors]

    def _on_real_tensors(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        self._operation = name
        with self.suspended():
            given = self._real(list(map(self.lazily, operands(args, kwargs))))
            return call_with(func, args, kwargs, given)

    def _write(self, name: str, func: Any, args: Any, kwargs: Any, written: list[Tensor]) -> Any:
        first = written[0]
        is_lazy = type(first) is Lazy and self.lazily(first) is first
        if is_lazy and len(written) == 1 and args and first is args[0]:
            return self._call(name, func, args, kwargs, written)
        return self._write_now(func, args, kwargs, written)

    def _write_now(self, func: Any, args: Any, kwargs: Any, written: list[Tensor]) -> Any:
        targets = {}
        for tensor in written:
            self.before_reading(tensor)
            lazy = Lazy(self.weight_value(tensor)) if self._is_lazy_weight(tensor) else tensor
            if type(lazy) is Lazy:
                self.writes.make_real(lazy)
            targets[id(tensor)] = self.lazily(lazy)
        tensors = operands(args, kwargs)
        given = self._real(
            [targets[id(x)] if id(x) in targets else self.lazily(x) for x in tensors]
        )
        for target in targets.values():
            self.operators.aranges.pop(compat.storage_id(target), None)
        with self.writes.writing(list(targets.values()), None, op_name(func) != "__set__"):
            result = call_with(func, args, kwargs, given)
        return written[0] if result is targets[id(written[0])] else result

    def _backward(self, func: Any, args: Any, kwargs: Any) -> None:
        """A later backward pass goes through every earlier segment, so the graph is retained."""
        if "inputs" in kwargs and any(
            id(x) in self.host.weights for x in operands([kwargs["inputs"]])
        ):
            raise ShoalError(
                "The step passes weights as the inputs of a backward pass.\nFreeze the others for "
                "that pass instead, with self.toggle_optimizer or requires_grad_(False)."
            )
        given = self._real(list(map(self.lazily, operands(args, kwargs))))
        retains = {} if self.host.is_immediate else {"retain_graph": True}
        call_with(func, args, kwargs | retains, given)

    def _hook(self, func: Any, tensor: Tensor, *hooks: Any) -> Any:
        """A hook gets the whole batch's gradient. autograd passes None for an unused output."""
        if id(tensor) in self.host.weights:
            raise ShoalError(
                f"The step calls {self.cause()} on a weight.\nDo that in on_train_start."
            )
        if type(tensor) is Lazy and tensor.value.is_bypassed:
            raise ShoalError(
                f"The step calls {self.cause()} after it has read a value that follows from that "
                "tensor.\nMove the call to just after the line that makes the tensor."
            )
        given = [lambda grad, hook=hook: None if grad is None else hook(grad) for hook in hooks]
        return func(*self._real([self.lazily(tensor)]), *given)

    def _set(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Sets an attribute of a tensor. One that needs a gradient from now on is a real leaf."""
        tensor, attribute = args[0], getattr(getattr(func, "__self__", None), "__name__", "")
        if attribute == "data":
            [values] = self._real([self.lazily(args[1])])
            if id(tensor) in self.host.weights:
                return self.writes.store(self.host.weights[id(tensor)], values)
            return self._write_now(func, (tensor, values), {}, [tensor])
        if attribute == "grad":
            self.host.use_gradient(tensor, is_replaced=True)
        if type(tensor) is Lazy and tensor.requires_grad:
            self.lazily(tensor)
        if type(tensor) is not Lazy:
            given = [self.lazily(x) if type(x) is Lazy else x for x in operands(args, kwargs)]
            return call_with(func, args, kwargs, self._real(given))
        if [*args[1:], *kwargs.values(), True][0] is not tensor.value.requires_grad:
            [real] = self.force([tensor.value])
            func(real := real.detach(), *args[1:], **kwargs)
            tensor.bind(self.graph.source(real))
        return tensor if func is Tensor.requires_grad_ else None


def _whole(tensor: Tensor) -> Tensor:
    """Gathers a hook's copy of a sharded weight, or a node would get only this rank's rows."""
    whole: Tensor = tensor.full_tensor() if isinstance(tensor, Sharded) else tensor
    return whole


def _operands_for(given: list[Value], needed: Sequence[Value]) -> list[Value]:
    """The operands of a function that lead to the values that one of its operators needs."""
    nodes = nodes_for(needed, lambda value: value in given or value.real is not None)
    reached = {*needed, *(value for node in nodes for value in node.inputs)}
    return [value for value in given if value in reached and value.real is None]
