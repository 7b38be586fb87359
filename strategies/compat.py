"""Every private name of torch and Lightning that the strategies use.

Neither library promises to keep these. Each is reached through `private`, so a version that has
dropped one is refused by name. Look here first when a new version breaks the tests.
"""

import inspect
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from importlib import metadata
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.utils.checkpoint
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
tree_map = import_private("torch.utils._pytree:tree_map")
foreach_mul_ = import_private("torch:_foreach_mul_")
foreach_div_ = import_private("torch:_foreach_div_")
foreach_lerp_ = import_private("torch:_foreach_lerp_")
foreach_add_ = import_private("torch:_foreach_add_")
disable_dynamo = import_private("torch:_disable_dynamo")
in_functorch_transform = import_private("torch._C:_are_functorch_transforms_active")
# False in a backward pass that asks for only some gradients, as `torch.autograd.grad` does.
is_whole_backward = import_private("torch.autograd:_is_checkpoint_valid")
_count_modes = import_private("torch._C:_len_torch_function_stack")
_pop_mode = import_private("torch._C:_pop_torch_function_stack")
_push_mode = import_private("torch._C:_push_on_torch_function_stack")
_without_dispatch_modes = import_private("torch.utils._python_dispatch:_disable_current_modes")
_data_address = import_private("torch._C:_data_address")
cast = private(torch.ops.aten, "_to_copy").default
LAZY_CLONE = private(torch.ops.aten, "_lazy_clone").default
NO_TORCH_FUNCTION = import_private("torch._C:_disabled_torch_function_impl")
TRUNCATED_NORMAL = (nn.init, "_no_grad_trunc_normal_")
private(*TRUNCATED_NORMAL)
no_torch_function = import_private("torch._C:DisableTorchFunction")
StridedShard = import_private("torch.distributed.tensor.placement_types:_StridedShard")
swap_contents = import_private("torch._C:_swap_tensor_impl")
_make_wrapper = private(Tensor, "_make_wrapper_subclass")
_storage_id, _has_storage = (
    import_private(f"torch._C:{n}") for n in ("_storage_id", "_has_storage")
)
_excluding = import_private("torch._C:_SetExcludeDispatchKeyGuard")
_VIEW_TRACKING = import_private("torch._C:DispatchKey.ADInplaceOrView")
_next_number = import_private("torch._C._autograd:_get_sequence_nr")
_GRAD_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_grad_hook_tables = attrgetter(*_GRAD_HOOKS)
_grad_hook_tables(torch.empty(0))
# `Function.apply` calls this class's, so a replacement here is reached by every reference to it.
FUNCTION_BASE = import_private("torch.autograd.function:_SingleLevelFunction")
CHECKPOINT_GENERATOR = (torch.utils.checkpoint, "_checkpoint_without_reentrant_generator")
private(*CHECKPOINT_GENERATOR)
_graph_task_id = import_private("torch._C:_current_graph_task_id")
private(torch.ops.aten.add.Tensor, "_schema")  # checked here: `build_deferred` would hide the error


dispatch_modes = import_private("torch.utils._python_dispatch:_get_current_dispatch_mode_stack")
function_modes = import_private("torch.overrides:_get_current_function_mode_stack")


def _take_function_modes() -> list[Any]:
    """Empties the stack of torch function modes, and returns them, the outermost first."""
    return [_pop_mode() for _ in range(_count_modes())][::-1]


def _push_function_modes(modes: Iterable[Any]) -> None:
    for mode in modes:
        _push_mode(mode)


@contextmanager
def without_mode(mode: Any) -> Iterator[None]:
    """Takes one torch function mode off the stack, wherever it is there."""
    modes = _take_function_modes()
    _push_function_modes(each for each in modes if each is not mode)
    try:
        yield
    finally:
        _take_function_modes()
        _push_function_modes(modes)


@contextmanager
def without_modes() -> Iterator[None]:
    """Suspends every function mode and dispatch mode, a default device included."""
    modes = _take_function_modes()
    try:
        with _without_dispatch_modes():
            yield
    finally:
        _push_function_modes(modes)


@contextmanager
def with_python_dispatch() -> Iterator[None]:
    """Lets tensor subclasses work again. `torch.tensor` turns that off while it reads a list."""
    keys = import_private("torch._C:DispatchKey")
    with _excluding(keys.Python, False), _excluding(keys.PythonTLSSnapshot, False):
        yield


def saved_tensors_hooks() -> Any:
    """The innermost hooks that pack and unpack what autograd saves, or None."""
    return import_private("torch._C._autograd:_top_saved_tensors_default_hooks")(True)


def in_backward_pass() -> bool:
    return bool(_graph_task_id() != -1)


def written_arguments(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """The tensors that a call of an ATen operator changes in place."""
    declared = private(op, "_schema").arguments
    named = dict(zip((item.name for item in declared), args, strict=False)) | kwargs
    written = tree_leaves([named.get(item.name) for item in declared if item.is_write])
    return [item for item in written if item is not None]


def wrapper_of(cls: type, shape: Any, strides: Any, dtype: torch.dtype, device: Any) -> Any:
    """An instance of a tensor subclass, with no memory."""
    return _make_wrapper(cls, shape, strides=strides, dtype=dtype, device=device)


def local_tensor(tensor: Tensor) -> Tensor:
    """This rank's part of a `DTensor`, and not a copy. Any other tensor stays as it is."""
    own: Tensor = getattr(tensor, "_local_tensor", tensor)
    return own


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def without_autocast(device: torch.device) -> Any:
    return torch.autocast(device.type, enabled=False) if autocast_dtype(device) else nullcontext()


def storage_id(tensor: Tensor) -> int:
    """A number that tensors have in common if they share memory."""
    return int(_storage_id(tensor) if _has_storage(tensor) else id(tensor))


class recording_operators:
    """Within it, composite operators are taken apart, and views do not keep their bases alive."""

    def __enter__(self) -> None:
        self._outer = torch.inference_mode(False) if torch.is_inference_mode_enabled() else None
        if self._outer is not None:
            self._outer.__enter__()
            torch.set_grad_enabled(False)
        self._guard = _excluding(_VIEW_TRACKING, True)
        self._guard.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._guard.__exit__(*exception)
        if self._outer is not None:
            self._outer.__exit__(*exception)


def arguments_of(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """The arguments of a call of an ATen operator by name, with the defaults filled in."""
    declared = private(op, "_schema").arguments
    named = {item.name: item.default_value for item in declared if item.has_default_value()}
    return named | dict(zip((item.name for item in declared), args, strict=False)) | kwargs


def is_mutable(op: Any) -> bool:
    return bool(private(op, "_schema").is_mutable)


def argument_names(op: Any) -> list[str]:
    return [item.name for item in private(op, "_schema").arguments]


def in_forward_ad() -> bool:
    return bool(private(torch.autograd.forward_ad, "_current_level") >= 0)


def sequence_number(tensor: Tensor | None = None) -> int:
    """Orders the nodes of autograd: that of the tensor's, or else that of the next to be made."""
    return int(_next_number() if tensor is None else private(tensor.grad_fn, "_sequence_nr")())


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


def grad_hook_tables(weight: Tensor) -> tuple[Any, Any]:
    """The hooks that are called with a new gradient, and those that follow its accumulation."""
    return _grad_hook_tables(weight)


def share_grad_hooks(weight: Tensor, other: Tensor) -> None:
    """Gives `other` the weight's hooks, which their handles then still remove."""
    with no_torch_function():
        for name, table in zip(_GRAD_HOOKS, grad_hook_tables(weight), strict=True):
            if table is not None:
                setattr(other, name, table)


def after_unscaling(scaler: Any, callback: Callable[[Any], Any]) -> list[tuple[Any, str, Any]]:
    """The attribute with which `callback` may replace a `GradScaler`'s flags of overflow."""
    unscale = private(scaler, "_unscale_grads_")
    return [(scaler, "_unscale_grads_", lambda *args: callback(unscale(*args)))]


# torch: modules


# Unlike `named_children`, the table of children lists one that is used twice both times.
_TABLES = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
for _name in (*_TABLES, *_HOOKS):
    private(nn.Module(), _name)
parameters_table, buffers_table, children_table = map(attrgetter, _TABLES)
hook_tables = attrgetter(*_HOOKS)


def has_hooks(module: nn.Module) -> bool:
    """Whether a hook sees the module's input or output, or the gradient of either.

    Shoal's own hooks, for calls outside a step, do not count.
    """
    if not any(tables := hook_tables(module)):
        return False
    hooks = (hook for table in tables for hook in table.values())
    return not all(hasattr(hook, "only_outside_steps") for hook in hooks)


def tables_of(module: nn.Module) -> list[dict[str, Any]]:
    """The dicts that hold the module's own parameters, buffers and children."""
    return [parameters_table(module), buffers_table(module), children_table(module)]


# The attribute that a module calls in place of its hooks and `forward`, if it is set.
CALL_OVERRIDE = "_compiled_call_impl"
private(nn.Module, CALL_OVERRIDE)
_LIGHTNING_STEPS = ("forward", "training_step", "validation_step", "test_step", "predict_step")


def call_with_hooks(module: nn.Module) -> Any:
    """Calls the module's hooks and its `forward`, whatever `CALL_OVERRIDE` is."""
    return private(module, "_call_impl")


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


def recomputing_cheap_operators() -> Any:
    """What is compiled within it saves only the results of attention and matrix products."""
    return import_private("torch._functorch:config").patch(aggressive_recomputation=True)


@contextmanager
def without_checks_of_distributions() -> Iterator[None]:
    before = private(base := torch.distributions.Distribution, "_validate_args")
    base.set_default_validate_args(False)
    try:
        yield
    finally:
        base.set_default_validate_args(before)


def check_input_dim(layer: BatchNormBase, input: Tensor) -> None:
    private(layer, "_check_input_dim")(input)


# torch: collectives

broadcast_coalesced = import_private("torch.distributed:_broadcast_coalesced")


@contextmanager
def replacing_default_group(choose: Callable[[Any], Any]) -> Iterator[None]:
    """Within the block, torch's default process group is `choose(the usual one)`."""
    world = import_private("torch.distributed.distributed_c10d:_World")
    usual = private(world, "default_pg")
    world.default_pg = usual.getter(lambda own: choose(usual.fget(own)))
    try:
        yield
    finally:
        world.default_pg = usual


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


def before_update(plugin: Any, callback: Callable[[Any], object]) -> list[tuple[Any, str, Any]]:
    """The attribute with which `callback` gets the optimizer, after the hooks and clipping."""
    hooks = private(plugin, "_after_closure")
    return [(plugin, "_after_closure", lambda model, own: (hooks(model, own), callback(own)))]


def loader_of(loop: Any) -> Any:
    """The data loader that a loop of the Trainer will use, or None."""
    source = private(loop, "_data_source")
    return source.dataloader() if source.is_defined() else None


def batch_index(trainer: Any) -> int:
    """Of the running batch, for a step that does not take it."""
    loop = private(trainer, "_active_loop")
    return int(getattr(loop, "epoch_loop", loop).batch_progress.current.processed)


def loaders_of_a_batch(trainer: Any) -> list[Any]:
    """The loaders that each give a part of every batch of the running loop."""
    combined = getattr(private(trainer, "_active_loop"), "_combined_loader", None)
    return (
        [] if combined is None or private(combined, "_mode") == "sequential" else combined.flattened
    )


def transfer_batch(module: Any, batch: Any, device: torch.device) -> Any:
    """Calls the hooks that move a batch and that follow, of the module or of its data module."""
    return private(module, "_apply_batch_transfer_handler")(batch, device)


def before_batch_transfer(module: Any, batch: Any) -> Any:
    """Calls the `on_before_batch_transfer` hook of the module, or of its data module."""
    return private(module, "_on_before_batch_transfer")(batch)


def as_if_moved(module: nn.Module, device: torch.device, dtype: Any) -> list[tuple[Any, str, Any]]:
    """The attributes that give LightningModules another `device` and `dtype`, but move nothing."""
    parts = [part for part in module.modules() if {"_device", "_dtype"} <= vars(part).keys()]
    changes = {"_device": device} | ({"_dtype": dtype} if dtype else {})
    return [(part, name, value) for part in parts for name, value in changes.items()]
