"""A device that is not the CPU, for torch's PrivateUse1 key. Call `install` in a fresh process.

Its tensors are plain ones, over memory that a CPU storage owns, and each operator runs the CPU's
kernel there. As on a GPU, an operator refuses a mix of devices, the backward pass has a thread of
its own, and a non-blocking copy to the host has no values until the host has waited.
"""

import traceback
import warnings
from contextlib import nullcontext
from functools import partial

import torch
from lightning.pytorch.accelerators import Accelerator
from torch import Tensor
from torch.distributed.fsdp._fully_shard import _fsdp_param
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

from shoal.strategies import compat

NAME = "sim"
aten = torch.ops.aten
waits = []  # where the host has waited for the device

_KEY = "PrivateUse1"
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_ONLY_METADATA = ("as_strided", "view", "_reshape_alias", "unfold", "is_set_to")
_ONLY_METADATA += ("view_as_real", "view_as_complex")
_TAKE_HOST_INDICES = ("index", "_index_put_impl_")
_SHAPE_FROM_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_unfinished, _libraries = [], []


def _wait():
    places = (f"{frame.f_code.co_filename}:{line}" for frame, line in traceback.walk_stack(None))
    ours = (each for each in places if "site-packages/torch" not in each and __file__ not in each)
    waits.append(next(ours, "the backward pass"))
    while _unfinished:
        target, values = _unfinished.pop()
        target.data.copy_(values)


def _is_here(item):
    return isinstance(item, Tensor) and item.device.type == NAME


def _point(tensor, storage, like):
    layout = like.storage_offset(), like.shape, like.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, tensor, storage, *layout)


def _over(host, tensor=None):
    """A tensor of the device, over the memory of `host`."""
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        torch._C._data_address(host), torch.device(NAME, 0), memory.nbytes()
    )
    storage.on_host = memory
    if tensor is None:
        tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    return _point(tensor, storage, host)


def _on_host(item):
    if isinstance(item, torch.device) and item.type == NAME:
        return torch.device("cpu")
    if not _is_here(item):
        return item
    return _point(
        torch.empty(0, dtype=item.dtype, device="cpu"), item.untyped_storage().on_host, item
    )


def _check_devices(op, args, kwargs):
    name, tensors = op._opname, [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
    strays = [t for t in tensors if not _is_here(t) and t.dim()]
    if op._schema.is_mutable and args and isinstance(args[0], Tensor) and not _is_here(args[0]):
        strays.append(args[0])
    if strays and not (name in _TAKE_HOST_INDICES and _is_here(args[0])):
        raise RuntimeError(f"{op} expected all tensors to be on the same device")
    if name in _TAKE_HOST_INDICES:
        if strays or any(index is not None and index.dtype == torch.bool for index in args[1]):
            _wait()
    elif _SHAPE_FROM_VALUES & set(op.tags):
        _wait()


def _run(op, *args, **kwargs):
    _check_devices(op, args, kwargs)
    originals = {}

    def unwrap(item):
        host = _on_host(item)
        if isinstance(item, Tensor):
            originals[id(host)] = item, host
        return host

    def wrap(item):
        if not isinstance(item, Tensor):
            return item
        if id(item) not in originals:
            return _over(item)
        tensor = originals[id(item)][0]
        return tensor if tensor.shape == item.shape else _over(item, tensor)

    with torch._C._AutoDispatchBelowADInplaceOrView():
        host_args, host_kwargs = tree_map(unwrap, (args, kwargs))
        return tree_map(wrap, op(*host_args, **host_kwargs))


def _copy(target, source, non_blocking=False):
    if source.is_meta or target.is_meta:
        return target
    if source.is_cpu and _is_here(target) and _on_host(target).is_set_to(source):
        return target  # a collective's future gives its result as gloo has it
    with torch._C._AutoDispatchBelowADInplaceOrView():
        if _is_here(source) != _is_here(target) and not non_blocking:
            _wait()
        if non_blocking and not _is_here(target):
            _unfinished.append((target, _on_host(source).clone()))
            return target.fill_(torch.nan if target.is_floating_point() else 77)
        _on_host(target).copy_(_on_host(source))
    return target


def _to_copy(source, non_blocking=False, memory_format=None, pin_memory=None, **options):
    """As torch's, which would pin the memory."""
    form = memory_format or torch.preserve_format
    return _copy(torch.empty_like(source, memory_format=form, **options), source, non_blocking)


def _histogram(values, *args):
    """CUDA's takes integers."""
    return _run(aten.histc.default, values.float(), *args).to(values.dtype)


def _copy_on_write(operators):
    """As CUDA has it, and memory that torch's allocators did not give has not."""
    operators.impl("_lazy_clone", partial(_run, aten._lazy_clone.default), _KEY)
    compat._data_address = lambda tensor: torch._C._data_address(_on_host(tensor))


def _pretend_to_pin(operators):
    """torch's DDP asks for pinned memory, which a backend in Python cannot give."""
    allocate = torch.library.get_kernel("aten::empty_strided", "CPU")

    def unpinned(*args, pin_memory=None, **options):
        return allocate.call_boxed(_CPU_KERNEL, *args, **options)

    operators.impl("empty_strided", unpinned, "CPU")
    operators.impl("is_pinned", lambda *_: True, "CPU")


def _collective(op, *args, **kwargs):
    """Runs over gloo. The result's tensors are the arguments."""
    host_args = tree_map(_on_host, args)
    if any(isinstance(item, Tensor) and not _is_here(item) for item in tree_leaves(args)):
        raise RuntimeError(f"{op} expected all tensors to be on the same device")
    result = op(*host_args, **kwargs)
    return (args[0], result[1]) if isinstance(result, tuple) else result


def _overload(name):
    space, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, space), packet), overload or "default")


class _Module(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def is_available(self):
        return False  # or torch would take it for the machine's accelerator, and pin memory

    def device(self, device):
        return nullcontext()

    # For `fully_shard`. Like the CPU, the device has one queue.
    Stream, Event = torch.cpu.Stream, torch.cpu.Event
    stream, current_stream = staticmethod(torch.cpu.stream), staticmethod(torch.cpu.current_stream)


def install():
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
    everything, operators, collectives = (
        torch.library.Library(space, "IMPL") for space in ("_", "aten", "c10d")
    )
    _libraries.extend([everything, operators, collectives])
    everything.fallback(_run, _KEY)
    everything.fallback(torch.library.fallthrough_kernel, f"Autocast{_KEY}")
    operators.impl("copy_", _copy, _KEY)
    operators.impl("_to_copy", _to_copy, _KEY)
    for key in (_KEY, f"Autograd{_KEY}"):  # so that a module keeps its parameters as it moves
        operators.impl("_has_compatible_shallow_copy_type", lambda *_: True, key)
    with warnings.catch_warnings(action="ignore"):
        _pretend_to_pin(operators)
        _copy_on_write(operators)
    _fsdp_param.alloc_storage = _fsdp_param.free_storage = lambda _: None  # it cannot be resized
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::") and has_kernel(name, _KEY):
            with warnings.catch_warnings(action="ignore"):
                collectives.impl(name, partial(_collective, _overload(name)), _KEY)
        elif name.startswith("aten::") and (
            has_kernel(name, "CPU") or name in ("aten::convolution", "aten::convolution_backward")
        ):
            op = _overload(name)
            is_view = op._opname in _ONLY_METADATA or name.startswith("aten::set_.source")
            kernel = partial(op.redispatch, _CPU_KERNEL) if is_view else partial(_run, op)
            operators.impl(name, _histogram if name == "aten::histc" else kernel, _KEY)


class SimulatedAccelerator(Accelerator):
    def setup_device(self, device):
        pass

    def teardown(self):
        pass

    @staticmethod
    def parse_devices(devices):
        return devices

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device(NAME, 0)] * devices

    @staticmethod
    def auto_device_count():
        return 1

    @staticmethod
    def is_available():
        return True

    @staticmethod
    def name():
        return NAME
