"""Watches a constructor load pretrained weights, and defers transformers' `from_pretrained`.

That method runs as it is, and so do its renaming, converting, tying and initialising. Only the
tensors of its files are replaced, by meta tensors whose recorded operation is to read them.
"""

import copy
import functools
import os
import re
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import ModuleType
from typing import Any
from unittest import mock

import safetensors
import torch
from torch import Tensor, nn

from shoal.strategies import compat
from shoal.strategies.errors import ShoalError, ShoalWarning
from shoal.strategies.model.imports import once_imported
from shoal.strategies.model.init_recorder import OpRecorder

_LOADED, _FLOAT32 = "_shoal_pretrained", "_shoal_float32"  # a module's sets of its tensors' names
# Parts of a base model that published checkpoints often lack, and that their tasks do not use.
_OPTIONAL = re.compile(r"\b(pooler|masked_spec_embed|mask_token|num_batches_tracked)\b")


def _mark(model: nn.Module, keys: Iterable[str], mark: str) -> None:
    """Marks tensors on the modules that own them, so that a part or a copy keeps its marks."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for path, _, name in (key.rpartition(".") for key in keys):
        if path in modules:
            vars(modules[path]).setdefault(mark, set()).add(name)


def _marked(model: nn.Module, mark: str) -> list[tuple[nn.Module, str, Any]]:
    places = ((part, name) for part in model.modules() for name in vars(part).get(mark, ()))
    return [(part, name, getattr(part, name, None)) for part, name in places]


def mark_pretrained(model: nn.Module, keys: Iterable[str]) -> None:
    _mark(model, keys, _LOADED)


def pretrained_parameters(model: nn.Module) -> set[nn.Parameter]:
    return {item for _, _, item in _marked(model, _LOADED) if isinstance(item, nn.Parameter)}


def mark_float32(model: nn.Module) -> None:
    """Marks the tensors that transformers leaves in float32 when it loads a model in bfloat16."""
    for part in transformers_models(model).values():
        # A user's subclass may take arguments of its own.
        own = next(c for c in type(part).__mro__ if c.__module__.startswith("transformers"))
        with torch.device("meta"):
            build = compat.private(own, "_from_config")
            half = build(copy.deepcopy(part.config), dtype=torch.bfloat16)
        strict = compat.private(part, "_keep_in_fp32_modules_strict") or ()
        tensors = (*half.named_parameters(), *half.named_buffers(remove_duplicate=False))
        kept = [
            key
            for key, tensor in tensors
            if tensor.dtype == torch.float32 or any(re.search(each, key) for each in strict)
        ]
        _mark(part, kept, _FLOAT32)


def float32_tensors(model: nn.Module) -> list[tuple[nn.Module, str, Tensor]]:
    """Those that `mark_float32` found, each with its module and its name there."""
    return _marked(model, _FLOAT32)


def transformers_models(model: nn.Module, path: str = "") -> dict[str, Any]:
    """The outermost of transformers' models in `model`, by their names."""
    if any(cls.__name__ == "PreTrainedModel" for cls in type(model).__mro__):
        return {path: model}
    parts = (transformers_models(m, f"{path}.{n}".strip(".")) for n, m in model.named_children())
    return {name: found for part in parts for name, found in part.items()}


@functools.lru_cache(maxsize=1)
def _unpickled(path: str) -> Any:
    from transformers.modeling_utils import load_state_dict

    return load_state_dict(path)  # mapped, and with weights_only


def read_tensor(path: str, key: str) -> Tensor:
    if path.endswith(".bin"):
        return _unpickled(path)[key].clone(memory_format=torch.contiguous_format)
    with safetensors.safe_open(path, "pt") as file:
        return file.get_tensor(key).clone()  # or it would change with the file


def _is_quantised(values: Any) -> bool:
    items = values.items() if isinstance(values, dict) else ()
    return any((key == "quantization_config" and v) or _is_quantised(v) for key, v in items)


def _check_missing(model: Any, missing: set[str]) -> None:
    """Refuses missing weights, but for a new head: a whole child, beside the base model."""
    name, keys = model.name_or_path, model.state_dict().keys()
    loaded = {key.partition(".")[0] for key in keys - missing}
    if model.base_model is model and type(model).__module__.startswith("transformers."):
        loaded = {key.partition(".")[0] for key in keys}
    lacking = sorted(key for key in missing if not _OPTIONAL.search(key))
    if getattr(model.config, "add_cross_attention", False):  # an encoder that is made a decoder
        lacking = [key for key in lacking if not re.search("cross_?att", key)]
    if holes := [key for key in lacking if key.partition(".")[0] in loaded]:
        more = f" and {len(holes) - 1:,} more" if holes[1:] else ""
        raise ShoalError(
            f"{name} has no weight {holes[0]}{more}, which {type(model).__name__} needs.\n"
            "Fetch it again, or check the class and the config. If they are to start untrained, "
            "pass output_loading_info=True to from_pretrained."
        )
    if heads := ", ".join(dict.fromkeys(key.partition(".")[0] for key in lacking)):
        warnings.warn(f"{name} has no {heads}, which starts untrained.", ShoalWarning, stacklevel=1)


def _recorded(function: Callable[..., Any], recorder: OpRecorder) -> Any:
    """Records the function once, whether or not its caller is being recorded."""
    return compat.without_modes()(recorder.recording()(function))


@contextmanager
def _watching_transformers(recorder: OpRecorder | None, library: ModuleType) -> Iterator[None]:
    base = library.PreTrainedModel
    from_pretrained, find_quantizer = base.from_pretrained.__func__, library.get_hf_quantizer
    load = compat.private(base, "_load_pretrained_model")

    def checked(cls: type, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        # The empty model must really be on the meta device: transformers goes by that.
        with compat.without_modes() if recorder else nullcontext():
            model, info = from_pretrained(cls, *args, output_loading_info=True, **kwargs)
            new = {*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])}
            mark_pretrained(model, model.state_dict().keys() - new)
            if not output_loading_info:
                _check_missing(model, set(info["missing_keys"]))
        return (model, info) if output_loading_info else model

    def unquantised(config: Any, asked: Any, *args: Any, **kwargs: Any) -> Any:
        if asked is not None or _is_quantised(config.to_dict()):
            raise ShoalError(
                f"{config.name_or_path or config.model_type} is quantised, which Shoal does not "
                "support.\nTry the model that it was made from, without a quantization_config."
            )
        return find_quantizer(config, asked, *args, **kwargs)

    @compat.without_modes()  # `load_adapter` calls it while it is recorded
    def load_later(
        model: Any, state_dict: Any, checkpoint_files: Any, *args: Any, **kwargs: Any
    ) -> Any:
        assert recorder is not None
        if state_dict is None:
            state_dict = {
                key: recorder.from_file(partial(read_tensor, os.path.abspath(file), key), like)
                for file in checkpoint_files
                for key, like in library.load_state_dict(file, "meta").items()
            }
        with recorder.recording(), mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"):
            result = load(model, state_dict, checkpoint_files, *args, **kwargs)
            for weight in model.parameters():  # a conversion may cut several from one tensor
                if weight.nbytes < weight.untyped_storage().nbytes():
                    weight.data = weight.data.clone()
        return result

    changes: dict[str, Any] = {"from_pretrained": classmethod(checked)}
    if recorder:
        changes["_load_pretrained_model"] = staticmethod(load_later)
        finish = compat.private(base, "_finalize_model_loading")
        changes["_finalize_model_loading"] = staticmethod(_recorded(finish, recorder))
        for name in ("set_use_kernels", "load_adapter"):
            changes[name] = _recorded(getattr(base, name), recorder)
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(base, **changes))
        stack.enter_context(mock.patch.object(library, "get_hf_quantizer", unquantised))
        if library.logging.is_progress_bar_enabled():  # it would count weights that are not read
            library.logging.disable_progress_bar()
            stack.callback(library.logging.enable_progress_bar)
        yield


@contextmanager
def watching_loads(recorder: OpRecorder | None) -> Iterator[None]:
    """Marks the weights that are loaded, and refuses quantised or missing ones.

    With a `recorder`, those of `from_pretrained` are deferred too.
    """
    load_state_dict: Callable[..., Any] = nn.Module.load_state_dict

    made: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # a copy of their weights does not count

    def load_and_mark(module: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        drawn = {
            weight.untyped_storage()
            for part in made
            for weight in set(part.parameters(recurse=False)) - pretrained_parameters(part)
            if not nn.parameter.is_lazy(weight)
        }
        tensors = ((key, item) for key, item in state_dict.items() if isinstance(item, Tensor))
        mark_pretrained(module, [k for k, t in tensors if t.untyped_storage() not in drawn])
        return load_state_dict(module, state_dict, *args, **kwargs)

    with (
        nn.modules.module.register_module_parameter_registration_hook(lambda m, *_: made.add(m)),
        mock.patch.object(nn.Module, "load_state_dict", load_and_mark),
        once_imported("transformers.modeling_utils", partial(_watching_transformers, recorder)),
    ):
        yield
