"""Every private name of torch and Lightning that the strategies use.

Neither library promises to keep these. Each is reached through `private`, so a version that has
dropped one is refused by name. Look here first when a new version breaks the tests.
"""

import inspect
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from importlib import metadata
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.torch_version import TorchVersion

from shoal.strategies.errors import ShoalError


def _missing(name: str) -> ShoalError:
    versions = " and ".join(f"{each} {metadata.version(each)}" for each in ("torch", "lightning"))
    return ShoalError(
        f"Shoal needs {name}, which {versions} do not have.\n"
        "Upgrade Shoal, or install the versions in its constraints.txt."
    )


if TorchVersion(torch.__version__.partition("+")[0]) < "2.11.0.dev":
    raise ShoalError(
        f"Shoal needs torch 2.11 or newer, and this is {torch.__version__}.\n"
        'Try pip install "torch>=2.11".'
    )


def private(owner: Any, name: str) -> Any:
    """Returns the attribute, or raises an error that blames the library's version."""
    try:
        return getattr(owner, name)
    except AttributeError:
        raise _missing(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}") from None


def set_private(owner: Any, name: str, value: Any) -> None:
    """Replaces an attribute that must exist. A plain assignment would hide that it has gone."""
    private(owner, name)
    setattr(owner, name, value)


def import_private(path: str) -> Any:
    """Imports "module:name", with the same error as `private`."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise _missing(path.replace(":", ".")) from error


# torch: dispatch and autograd

if TYPE_CHECKING:
    from torch.nn.modules.batchnorm import _BatchNorm as BatchNormBase
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    BatchNormBase = import_private("torch.nn.modules.batchnorm:_BatchNorm")
    TorchDispatchMode = import_private("torch.utils._python_dispatch:TorchDispatchMode")

tree_leaves = import_private("torch.utils._pytree:tree_leaves")
tree_flatten = import_private("torch.utils._pytree:tree_flatten")
tree_unflatten = import_private("torch.utils._pytree:tree_unflatten")
tree_map = import_private("torch.utils._pytree:tree_map")
foreach_div_ = import_private("torch:_foreach_div_")
foreach_lerp_ = import_private("torch:_foreach_lerp_")
foreach_add_ = import_private("torch:_foreach_add_")
preserving_version = import_private("torch.autograd.grad_mode:_unsafe_preserve_version_counter")
_set_versions = import_private("torch._C._autograd:_unsafe_set_version_counter")
disable_dynamo = import_private("torch:_disable_dynamo")
in_functorch_transform = import_private("torch._C:_are_functorch_transforms_active")
# False in a backward pass that asks for only some gradients, as `torch.autograd.grad` does.
is_whole_backward = import_private("torch.autograd:_is_checkpoint_valid")
_count_modes = import_private("torch._C:_len_torch_function_stack")
_pop_mode = import_private("torch._C:_pop_torch_function_stack")
_push_mode = import_private("torch._C:_push_on_torch_function_stack")
_without_dispatch_modes = import_private("torch.utils._python_dispatch:_disable_current_modes")
_data_address = import_private("torch._C:_data_address")
LAZY_CLONE = private(torch.ops.aten, "_lazy_clone").default
NO_TORCH_FUNCTION = import_private("torch._C:_disabled_torch_function_impl")
TRUNCATED_NORMAL = (nn.init, "_no_grad_trunc_normal_")
private(*TRUNCATED_NORMAL)
no_torch_function = import_private("torch._C:DisableTorchFunction")
with_torch_function = import_private("torch._C:_EnableTorchFunction")
has_function_modes = import_private("torch._C:_is_torch_function_mode_enabled")
_graph_task_id = import_private("torch._C:_current_graph_task_id")
private(torch.ops.aten.add.Tensor, "_schema")  # checked here: `build_deferred` would hide the error


def take_function_modes() -> list[Any]:
    """Empties the stack of torch function modes, and returns them, the outermost first."""
    return [_pop_mode() for _ in range(_count_modes())][::-1]


def push_function_modes(modes: Iterable[Any]) -> None:
    for mode in modes:
        _push_mode(mode)


@contextmanager
def without_modes() -> Iterator[None]:
    """Suspends every function mode and dispatch mode, a default device included."""
    modes = take_function_modes()
    try:
        with _without_dispatch_modes():
            yield
    finally:
        push_function_modes(modes)


@contextmanager
def with_python_dispatch() -> Iterator[None]:
    """Lets tensor subclasses work again. `torch.tensor` turns that off while it reads a list."""
    guard, keys = (
        import_private(f"torch._C:{n}") for n in ("_SetExcludeDispatchKeyGuard", "DispatchKey")
    )
    with guard(keys.Python, False), guard(keys.PythonTLSSnapshot, False):
        yield


def in_backward_pass() -> bool:
    return bool(_graph_task_id() != -1)


def after_backward_pass(callback: Callable[[], None]) -> None:
    """Queues `callback` to run at the end of the current backward pass."""
    private(torch.autograd.Variable, "_execution_engine").queue_callback(callback)


def written_arguments(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """The tensors that a call of an ATen operator changes in place."""
    declared = private(op, "_schema").arguments
    named = dict(zip((item.name for item in declared), args, strict=False)) | kwargs
    written = tree_leaves([named.get(item.name) for item in declared if item.is_write])
    return [item for item in written if item is not None]


def wrapper_like(cls: type, like: Tensor, device: Any) -> Any:
    """An instance of a tensor subclass, with the layout of `like` and no memory."""
    make = private(Tensor, "_make_wrapper_subclass")
    return make(cls, like.shape, strides=like.stride(), dtype=like.dtype, device=device)


def wrapper_of(cls: type, shape: Any, dtype: torch.dtype, device: Any) -> Any:
    """A contiguous instance of a tensor subclass, with no memory."""
    return private(Tensor, "_make_wrapper_subclass")(cls, shape, dtype=dtype, device=device)


def allow_foreach(cls: type) -> None:
    """Lets torch's clipping use one kernel for a list of tensors of that subclass."""
    import_private("torch.utils._foreach_utils:_foreach_supported_types").append(cls)


def has_values(tensor: Tensor) -> bool:
    """Whether it is an ordinary dense tensor, with some elements in memory."""
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_plain and tensor.layout == torch.strided and not tensor.is_meta and tensor.numel() > 0


def lazy_clone(tensor: Tensor) -> Tensor:
    """A copy that takes no memory until one of the two is written to."""
    try:
        return LAZY_CLONE(tensor.detach())
    except RuntimeError:  # its memory is NumPy's, or a file's
        return tensor.detach().clone()


def is_unwritten(tensor: Tensor, clone: Tensor) -> bool:
    """Whether a tensor still shares its memory with its `lazy_clone`."""
    return bool(_data_address(tensor) == _data_address(clone))


def version_counter(tensor: Tensor) -> int:
    """The tensor's version, which every in-place operation increments. Or 0 if it has none."""
    return 0 if tensor.is_inference() else int(private(tensor, "_version"))


def set_version_counter(tensor: Tensor, version: int) -> None:
    if not tensor.is_inference():
        _set_versions((tensor,), (version,))


def version_probe(tensor: Tensor) -> Tensor:
    """A tensor that has the version counter of `tensor`, and none of its memory."""
    probe = tensor.detach()
    if probe.layout == torch.strided and not probe.is_nested and not probe.is_inference():
        probe.data = probe.new_empty(0)
    return probe


def base_of(view: Tensor) -> Tensor | None:
    base: Tensor | None = private(view, "_base")
    return base


def grad_hooks(weight: Tensor) -> tuple[list[Any], list[Any]]:
    """The hooks that are called with a new gradient, and those that follow its accumulation."""
    before, after = (
        private(weight, name) or {} for name in ("_backward_hooks", "_post_accumulate_grad_hooks")
    )
    return list(before.values()), list(after.values())


def has_grad_hooks(weight: Tensor) -> bool:
    return bool(
        private(weight, "_backward_hooks") or private(weight, "_post_accumulate_grad_hooks")
    )


def after_unscaling(scaler: Any, callback: Callable[[Any], Any]) -> list[tuple[Any, str, Any]]:
    """The attribute with which `callback` may replace a `GradScaler`'s flags of overflow."""
    unscale = private(scaler, "_unscale_grads_")
    return [(scaler, "_unscale_grads_", lambda *args: callback(unscale(*args)))]


# torch: modules


# Unlike `named_children`, the table of children lists one that is used twice both times.
_TABLES = ("_parameters", "_buffers", "_modules", "_forward_hooks")
for _name in _TABLES:
    private(nn.Module(), _name)
parameters_table, buffers_table, children_table, forward_hooks_table = map(attrgetter, _TABLES)


def forward_pre_hooks(module: nn.Module) -> list[Any]:
    return list(private(module, "_forward_pre_hooks").values())


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(forward_hooks_table(module))


def has_output_hooks(module: nn.Module) -> bool:
    """Whether a hook sees the module's output, or the gradient of that."""
    names = ("_forward_hooks", "_backward_hooks", "_backward_pre_hooks")
    return any(private(module, name) for name in names)


def forward_hooks(module: nn.Module) -> list[tuple[Any, bool]]:
    """The forward hooks in their order, each with whether it takes the keyword arguments."""
    with_kwargs = private(module, "_forward_hooks_with_kwargs")
    return [(hook, key in with_kwargs) for key, hook in private(module, "_forward_hooks").items()]


def tables_of(module: nn.Module) -> list[dict[str, Any]]:
    """The dicts that hold the module's own parameters, buffers and children."""
    return [parameters_table(module), buffers_table(module), children_table(module)]


def is_saved(module: nn.Module, name: str) -> bool:
    """Whether the module's attribute is a parameter, or a buffer that is in its state dict."""
    parameters, buffers, _ = tables_of(module)
    is_buffer = name in buffers and name not in private(module, "_non_persistent_buffers_set")
    return is_buffer or name in parameters


# The attribute that a module calls in place of its hooks and `forward`, if it is set.
CALL_OVERRIDE = "_compiled_call_impl"
private(nn.Module, CALL_OVERRIDE)
_LIGHTNING_STEPS = ("forward", "training_step", "validation_step", "test_step", "predict_step")


def call_of(module: nn.Module) -> Any:
    """What calling the module does, as a function that `CALL_OVERRIDE` does not affect."""
    return getattr(module, CALL_OVERRIDE) or private(module, "_call_impl")


def compiler_of(module: nn.Module) -> Any:
    """The decorator with which `torch.compile` or `Module.compile` compiled the module, or None."""
    if lightning := vars(module).get("_compiler_ctx"):
        return lightning["dynamo_ctx"]
    if inspect.isfunction(compiled := vars(module).get(CALL_OVERRIDE)):
        return inspect.getclosurevars(compiled).nonlocals.get("self") or torch.compile
    return vars(module).get("dynamo_ctx")


def uncompiled(module: nn.Module) -> list[tuple[Any, str, Any]]:
    """The attributes with which a compiled module runs eagerly, as (owner, name, value)."""
    if lightning := vars(module).get("_compiler_ctx"):
        return [(module, name, lightning[f"original_{name}"]) for name in _LIGHTNING_STEPS]
    if "dynamo_ctx" in vars(module):
        return [(module, "forward", private(module, "_orig_mod"))]
    return [(module, CALL_OVERRIDE, None)]


def compile_error() -> type[Exception]:
    error: type[Exception] = import_private("torch._dynamo.exc:TorchDynamoException")
    return error


@contextmanager
def keeping_graphs(limit: int) -> Iterator[None]:
    """Lets a function have `limit` compiled graphs, and uses the oldest that fits a call.

    torch would use the latest. A checkpoint's recomputation could then get another graph than its
    forward pass, which saves other tensors.
    """
    config = import_private("torch._dynamo:config")
    prefer_latest = import_private("torch._C._dynamo.eval_frame:_set_lru_cache")
    with config.patch(recompile_limit=max(limit, config.recompile_limit)):
        prefer_latest(False)
        try:
            yield
        finally:
            prefer_latest(True)


def check_input_dim(layer: BatchNormBase, input: Tensor) -> None:
    private(layer, "_check_input_dim")(input)


# torch: collectives

broadcast_coalesced = import_private("torch.distributed:_broadcast_coalesced")
# torch 2.13 has renamed these, and warns of the old names.
all_gather_single, reduce_scatter_single = (
    getattr(torch.distributed, new, None) or private(torch.distributed, old)
    for new, old in (
        ("all_gather_single", "all_gather_into_tensor"),
        ("reduce_scatter_single", "reduce_scatter_tensor"),
    )
)


# torch: pipeline schedules


def add_sends_and_receives(order: list[list[str]], rank_of: Mapping[int, int]) -> list[list[str]]:
    """Takes each rank's passes, such as "0F1", and adds messages, such as "0SEND_F1".

    torch's pipelining is imported on demand, because only a pipeline needs it and that is slow.
    """
    action = import_private("torch.distributed.pipelining.schedules:_Action")
    add = import_private("torch.distributed.pipelining.schedules:_add_send_recv")
    passes = {rank: list(map(action.from_str, own)) for rank, own in enumerate(order)}
    added = add(passes, stage_to_rank=rank_of.__getitem__, num_stages=len(rank_of))
    return [list(map(str, added[rank])) for rank in range(len(order))]


# Lightning


class DDPSettings(NamedTuple):
    """The constructor arguments that Lightning's `DDPStrategy` keeps."""

    timeout: timedelta | None
    start_method: str
    ddp_kwargs: dict[str, Any]
    ddp_comm_hook: Any
    ddp_comm_state: Any
    ddp_comm_wrapper: Any


def ddp_settings(strategy: Any) -> DDPSettings:
    return DDPSettings._make(private(strategy, f"_{name}") for name in DDPSettings._fields)


def connect_lazily(strategy: Any) -> None:
    """Makes a `DDPStrategy`'s process group, as Lightning would but without a `device_id`."""
    connect = import_private("lightning.fabric.utilities.distributed:_init_dist_connection")
    backend = private(strategy, "_get_process_group_backend")()
    connect(strategy.cluster_environment, backend, timeout=ddp_settings(strategy).timeout)


def take_layer_sync(strategy: Any) -> Any:
    """Removes and returns the plug-in that `Trainer(sync_batchnorm=True)` gave the strategy."""
    plugin = private(strategy, "_layer_sync")
    set_private(strategy, "_layer_sync", None)
    return plugin


def disable_distributed_sampler(trainer: Any) -> None:
    set_private(private(trainer, "_accelerator_connector"), "use_distributed_sampler", False)


def share_sigterm_over(trainer: Any, group: Any) -> None:
    """Has rank 0 pass on SIGTERM over `group`. Lightning would wait for the GPU in each step."""
    loop, name = trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor"

    def share() -> None:
        flag = torch.tensor([trainer.received_sigterm], device="cpu")
        torch.distributed.broadcast(flag, 0, group)
        if flag:
            torch.distributed.barrier(group)
            raise import_private("lightning.pytorch.utilities.exceptions:SIGTERMException")()

    if name not in vars(loop):  # or else it is turned off
        set_private(loop, name, share)


def is_accumulating(trainer: Any) -> bool:
    """Whether another batch follows this one before the optimizer's step."""
    return bool(private(trainer.fit_loop, "_should_accumulate")())


def before_update(plugin: Any, callback: Callable[[], object]) -> list[tuple[Any, str, Any]]:
    """The attribute with which `callback` runs after the hooks and clipping, within the step."""
    hooks = private(plugin, "_after_closure")
    return [(plugin, "_after_closure", lambda *args: (hooks(*args), callback()))]


def loader_of(loop: Any) -> Any:
    """The data loader that a loop of the Trainer will use, or None."""
    source = private(loop, "_data_source")
    return source.dataloader() if source.is_defined() else None


def before_batch_transfer(module: Any, batch: Any) -> Any:
    """Calls the `on_before_batch_transfer` hook of the module, or of its data module."""
    return private(module, "_on_before_batch_transfer")(batch)


def as_if_moved(module: nn.Module, device: torch.device, dtype: Any) -> list[tuple[Any, str, Any]]:
    """The attributes that give LightningModules another `device` and `dtype`, but move nothing."""
    parts = [part for part in module.modules() if {"_device", "_dtype"} <= vars(part).keys()]
    changes = {"_device": device} | ({"_dtype": dtype} if dtype else {})
    return [(part, name, value) for part in parts for name, value in changes.items()]
