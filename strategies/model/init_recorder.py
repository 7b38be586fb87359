"""Records what a constructor does to its tensors, which are on the meta device, for replaying."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shoal.strategies import compat
from shoal.strategies.attributes import replaced_attributes
from shoal.strategies.compat import TorchDispatchMode, tree_leaves, tree_map
from shoal.strategies.seeds import derive_seed

_CPU, _META = torch.device("cpu"), torch.device("meta")
_MAX_CONSTANTS = 1 << 24  # elements, in all; more are likely pretrained weights
LOADS_WEIGHTS = "loads weights, where a method pretrained_weights() could read each on demand"
_COPIES = ("_to_copy", "clone", "cat", "stack", "copy_", "empty", "empty_like", "empty_strided")
_EMPTY_LIKE, _EMPTY_STRIDED = (
    torch.ops.aten.empty_like.default,
    torch.ops.aten.empty_strided.default,
)
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)


class CannotReplay(Exception):
    """The constructor did something that cannot be recorded, so the model must be built eagerly.

    Its text says what, as a phrase that follows "its constructor".
    """


@dataclass(frozen=True)
class _View:
    """Describes a meta tensor by its storage and layout, which is all that links it to its views.

    That includes `.data`, whose use is not otherwise recorded.
    """

    storage: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    def open(self, storages: dict[int, torch.UntypedStorage]) -> Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=_CPU)
        return tensor.set_(storages[self.storage], self.offset, self.shape, self.stride)


@dataclass
class _RecordedOp:
    """One ATen operation of the constructor, with the ids of the storages it reads and writes."""

    op: Any
    arguments: tuple[Any, Any]
    made: dict[int, tuple[_View, int]]  # by index among the results: view, bytes of its storage
    inputs: set[int]
    outputs: set[int]
    seed: int | None = None

    def replay(self, storages: dict[int, torch.UntypedStorage]) -> None:
        def restore(item: Any) -> Any:
            if isinstance(item, _View):
                return item.open(storages)
            return _CPU if isinstance(item, torch.device) else item

        args, kwargs = tree_map(restore, self.arguments)
        if self.seed is not None:
            torch.default_generator.manual_seed(self.seed)
        results = tree_leaves(self.op(*args, **kwargs))
        for position, (view, nbytes) in self.made.items():
            result = results[position]
            if (result.stride(), result.storage_offset()) == (view.stride, view.offset):
                storages[view.storage] = result.untyped_storage()
            else:  # the CPU kernel chose another layout than the meta kernel
                storages[view.storage] = torch.UntypedStorage(nbytes)
                view.open(storages).copy_(result)


@dataclass
class _FromFile:
    read: Callable[[], Tensor]
    dtype: torch.dtype

    def __call__(self) -> Tensor:
        return self.read()


def dtype_in_files(steps: list[_RecordedOp]) -> torch.dtype | None:
    """The one type that the steps read from files, if they only copy what they read."""
    ops = [step.op for step in steps]
    dtypes = {op.dtype for op in ops if isinstance(op, _FromFile)}
    names = (getattr(op, "__name__", "") for op in ops if not isinstance(op, _FromFile))
    is_copy = all(name.partition(".")[0] in _COPIES for name in names)
    return dtypes.pop() if is_copy and len(dtypes) == 1 else None


def replay(steps: list[_RecordedOp], view: _View) -> Tensor:
    storages: dict[int, torch.UntypedStorage] = {}
    with torch.random.fork_rng(devices=[]):
        for step in steps:
            step.replay(storages)
    return view.open(storages)


class _OtherThread(TorchDispatchMode):
    """Modes are per thread. This one tells the recorder of a write that it has not seen."""

    def __init__(self, recorder: "OpRecorder") -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(self._recorder.has_made, tree_leaves((args, kwargs)))):
            self._recorder.give_up("uses its tensors on another thread")
        return op(*args, **kwargs or {})


class OpRecorder(TorchDispatchMode):
    """Records every operation that creates or changes a meta tensor.

    One that needs values, as `item` does, gets them from a replay of what has been recorded.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.steps: list[_RecordedOp] = []
        self.storages: dict[int, torch.UntypedStorage] = {}  # held, so that no id is reused
        self.failure: str | None = None  # in case the constructor swallows the exception
        self.hider = HideMetaDevice(self)
        self._seed, self._rng_state = seed, torch.get_rng_state()
        self._constants = 0
        self._writers: dict[int, list[int]] = defaultdict(list)  # the steps, by storage

    @contextmanager
    def recording(self) -> Iterator[None]:
        with self, torch.device("meta"), self.hider:
            yield

    def watching_threads(self) -> AbstractContextManager[Any]:
        start = threading.Thread.start

        def run_watched(run: Callable[[], None]) -> None:
            with _OtherThread(self):
                run()

        def start_watched(thread: threading.Thread) -> None:
            if not thread.daemon:  # which a library keeps for its logs or progress bars
                vars(thread)["run"] = partial(run_watched, thread.run)
            start(thread)

        return mock.patch.object(threading.Thread, "start", start_watched)

    def has_made(self, item: Any) -> bool:
        is_meta = isinstance(item, Tensor) and _is_meta(item) and not nn.parameter.is_lazy(item)
        return is_meta and id(item.untyped_storage()) in self.storages

    def check_generator(self) -> None:
        """A replay seeds each draw itself, so the constructor must leave the generator alone."""
        if not torch.equal(self._rng_state, torch.get_rng_state()):
            raise self.give_up("seeds torch, or draws into a tensor that it has made from data")

    def from_file(self, read: Callable[[], Tensor], like: Tensor) -> Tensor:
        """Returns a meta tensor for what `read` will give. Call it with the modes suspended."""
        tensor = torch.empty(like.shape, dtype=like.dtype, device="meta")
        self._record(_FromFile(read, like.dtype), ((), {}), tensor, [])
        return tensor

    def give_up(self, reason: str) -> CannotReplay:
        self.failure = self.failure or reason
        return CannotReplay(reason)

    def describe(self, item: Any) -> Any:
        if isinstance(item, Tensor) and _is_meta(item):
            storage = id(item.untyped_storage())
            if storage not in self.storages:
                raise self.give_up("uses a tensor that is already on the meta device")
            offset = int(item.storage_offset())
            return _View(storage, item.dtype, tuple(item.shape), item.stride(), offset)
        if isinstance(item, torch.Generator):
            raise self.give_up("draws from a generator of its own")
        if isinstance(item, Tensor):
            self._constants += item.numel()
            if self._constants > _MAX_CONSTANTS:
                raise self.give_up(LOADS_WEIGHTS)
            return item.clone()
        return item

    def recipe(self, tensor: Tensor, name: str) -> "partial[Tensor]":
        """Returns a function that computes the tensor. Its random draws are seeded from `name`."""
        steps = self.steps_for(view := self.describe(tensor))
        if [step.op for step in steps if view.storage in step.outputs] == [_EMPTY_LIKE]:
            raise self.give_up(f"leaves {name} empty, as if it did not see it on a CPU")
        for number, step in enumerate(steps):
            if step.seed is None:
                step.seed = derive_seed(self._seed, name, number)
        return partial(replay, steps, view)

    def value_of(self, item: Any) -> Any:
        """The values that a meta tensor has by now. Anything else is returned as it is."""
        if not _is_meta(item):
            return item
        with compat.without_modes():
            is_device = isinstance(item, torch.device)
            return _CPU if is_device else self.recipe(item, f"read at {len(self.steps)}")()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not any(map(_is_meta, tree_leaves((args, kwargs)))):
            return op(*args, **kwargs)
        if op.overloadpacket in (torch.ops.aten.set_, torch.ops.aten.resize_):
            raise self.give_up("resizes a tensor in place")
        if torch.Tag.nondeterministic_seeded in op.tags:
            self.check_generator()
        tensors = [item for item in tree_leaves((args, kwargs)) if isinstance(item, Tensor)]
        if any(map(_is_meta, tensors)) and not any(map(self.has_made, tensors)):
            # Its values are unknown, and so are the result's, unless only its layout is used.
            if not op.overloadpacket.__name__.endswith("_like"):
                return op(*args, **kwargs)
            layout = (args[0].shape, args[0].stride()), {"dtype": args[0].dtype, "device": _META}
            args = (self.__torch_dispatch__(_EMPTY_STRIDED, types, *layout), *args[1:])
        written = compat.written_arguments(op, args, kwargs)
        try:
            if not all(map(_is_meta, written)):
                raise RuntimeError("The result has to be real.")
            on_meta, options = tree_map(_as_meta, (args, kwargs))
            arguments = tree_map(self.describe, (args, kwargs))
            result = op(*on_meta, **options)
        except (RuntimeError, NotImplementedError) as error:
            if any(map(_is_meta, written)):
                raise self.give_up(f"calls {op.overloadpacket}, which needs values") from error
            args, kwargs = tree_map(self.value_of, (args, kwargs))
            return op(*args, **kwargs)
        self._record(op, arguments, result, written)
        return result

    def _record(self, op: Any, arguments: Any, result: Any, written: list[Tensor]) -> None:
        made = {}
        for position, item in enumerate(tree_leaves(result)):
            if _is_meta(item) and id(storage := item.untyped_storage()) not in self.storages:
                self.storages[id(storage)] = storage
                made[position] = (self.describe(item), storage.nbytes())
        inputs = {item.storage for item in tree_leaves(arguments) if isinstance(item, _View)}
        outputs = {view.storage for view, _ in made.values()}
        outputs |= {id(item.untyped_storage()) for item in written}
        for storage_id in outputs:
            self._writers[storage_id].append(len(self.steps))
        if outputs:
            self.steps.append(_RecordedOp(op, arguments, made, inputs, outputs))

    def with_truncated_normals(self) -> AbstractContextManager[None]:
        """Records `trunc_normal_` as one operation. It loops until the values are in range."""
        owner, name = compat.TRUNCATED_NORMAL
        fill = getattr(owner, name)

        def record(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            with compat.without_modes():
                if _is_meta(tensor):
                    arguments = tree_map(self.describe, ((tensor, *args), kwargs))
                    self._record(fill, arguments, None, [tensor])
                return fill(tensor, *args, **kwargs)

        return replaced_attributes([(owner, name, record)])

    def steps_for(self, view: _View) -> list[_RecordedOp]:
        """The recorded operations that `view`'s values depend on, in order."""
        needed: set[int] = set()
        pending = [(view.storage, len(self.steps))]  # each storage as it was before that step
        while pending:
            storage, before = pending.pop()
            for number in self._writers[storage]:
                if number < before and number not in needed:
                    needed.add(number)
                    pending += [(each, number) for each in self.steps[number].inputs]
        return [self.steps[number] for number in sorted(needed)]


class HideMetaDevice(TorchFunctionMode):
    """Shows the constructor a CPU, and tracks the meta tensors that it is given."""

    def __init__(self, recorder: OpRecorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._seen: list[weakref.ref[Tensor]] = []

    def survivors(self) -> list[Tensor]:
        """The meta tensors that are still alive."""
        return list({id(t): t for ref in self._seen if (t := ref()) is not None}.values())

    def forget(self) -> None:
        self._seen = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if getattr(func, "__self__", None) is Tensor.is_meta:
            return False  # some of `nn.init` does nothing to a meta tensor
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__) and _is_meta(args[0]):
            values = func(self._recorder.value_of(args[0]), *args[1:], **kwargs)
            if func is not Tensor.tolist:  # a write to this copy would be lost
                values.flags.writeable = False
            return values
        data = args[1:] if func is Tensor.new_tensor else args
        if func in _FROM_DATA and not any(map(_is_meta, data)):
            # On the meta device the given values would be lost.
            args = (*args[: len(args) - len(data)], *tree_map(self._recorder.value_of, data))
            kwargs["device"] = kwargs.get("device") or _CPU
        elif func is Tensor.to and _is_meta(args[0]):
            args, kwargs = _cpu_as_meta(args), _cpu_as_meta(kwargs)
        elif func is not Tensor.to and "device" in kwargs:
            kwargs = _cpu_as_meta(kwargs)
        result = func(*args, **kwargs)
        if isinstance(result, torch.device) and _is_meta(result) and func is not torch.device:
            return _CPU
        self._seen += [weakref.ref(t) for t in tree_leaves(result) if self._recorder.has_made(t)]
        return result


def _cpu_as_meta(arguments: Any) -> Any:
    def swap(item: Any) -> Any:
        is_cpu = isinstance(item, str | torch.device) and str(item) == "cpu"
        return "meta" if is_cpu else item

    return tree_map(swap, arguments)


def _as_meta(item: Any) -> Any:
    return item.to("meta") if isinstance(item, Tensor) and item.dim() else item


def _is_meta(item: Any) -> bool:
    return isinstance(item, Tensor | torch.device) and getattr(item, "device", item).type == "meta"
