"""LoRA through peft, on a model whose own weights may still be deferred.

The frozen weights are the *base*. A checkpoint leaves them out, and has their checksum instead.
"""

import zlib
from collections import Counter
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from shoal.strategies.batchnorm.patching import batch_norms_in
from shoal.strategies.errors import ShoalError
from shoal.strategies.model.deferred_init import materialized_copy
from shoal.strategies.step.seeds import derive_seed, preserve_rng_state, reseed
from shoal.trainer.config.components import optional_method
from shoal.trainer.config.schema import LoraConfig
from shoal.trainer.tuning.freezing import freeze
from shoal.trainer.tuning.patterns import matching, parameters_matching

LEARNING_RATE = 2e-4
_ADAPTER, _BASE = "default", "_shoal_base_weights"
_CPU = torch.device("cpu")


def _peft() -> Any:
    try:
        import peft
    except ImportError:
        raise ShoalError("lora.rank needs the peft package.\nRun pip install peft.") from None
    return peft


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"  # as in GPT-2


def _targets(model: nn.Module, settings: LoraConfig, whole: set[nn.Parameter]) -> list[str]:
    """By default, the linear layers but for a language model's head."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    uncalled = {m.out_proj for m in model.modules() if isinstance(m, nn.MultiheadAttention)}
    possible = {
        name: module
        for name, module in model.named_modules()
        if (_is_linear(module) or isinstance(module, nn.Conv2d)) and name and module not in uncalled
        if all(uses[p] == 1 and p not in whole for p in module.parameters())  # merging changes it
    }
    if settings.targets and possible:
        return sorted(matching(possible, settings.targets, "lora.targets"))
    head: Any = (optional_method(model, "get_output_embeddings") or list)()
    if found := [name for name, m in possible.items() if _is_linear(m) and m is not head]:
        return found
    fix = "Try lora.targets='*', for its convolutions." if possible else "Try lora.rank=null."
    raise ShoalError(f"{type(model).__name__} has no linear layer for LoRA to adapt.\n{fix}")


def _adapted(model: nn.Module) -> dict[str, Any]:
    layer = _peft().tuners.lora.LoraLayer
    return {name: module for name, module in model.named_modules() if isinstance(module, layer)}


def add(model: nn.Module, settings: LoraConfig, untrained: Collection[str], seed: int) -> None:
    """Adds the adapter, and freezes all else but `lora.also_train` and the `untrained` names."""
    peft, own = _peft(), dict(model.named_parameters(remove_duplicate=False))
    whole = parameters_matching(model, settings.also_train, "lora.also_train")
    whole |= {own[name] for name in untrained}
    targets = _targets(model, settings, whole)
    config = peft.LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * (settings.rank or 0),
        lora_dropout=settings.dropout,
        target_modules=targets,
        fan_in_fan_out=any(type(model.get_submodule(t)).__name__ == "Conv1D" for t in targets),
    )
    with preserve_rng_state(_CPU):
        try:
            peft.inject_adapter_in_model(config, model, _ADAPTER, low_cpu_mem_usage=True)
        except ValueError as error:
            kinds = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in targets))
            raise ShoalError(
                f"peft cannot adapt these layers: {str(error).splitlines()[0]}\n"
                f"Name the others among {kinds} as lora.targets."
            ) from error
        for name, layer in _adapted(model).items():
            reseed(derive_seed(seed, "lora", name), _CPU)
            for factor in (layer.lora_A, layer.lora_B):
                factor.to_empty(device=_CPU).requires_grad_()
            layer.reset_lora_parameters(_ADAPTER, True)
    for parameter in whole:
        parameter.requires_grad_()
    freeze(model, base := set(own.values()) - whole)
    for norm in batch_norms_in(model):  # an adapter has no place for their statistics
        norm.train(norm.training and norm.affine)
    named = model.named_parameters(remove_duplicate=False)
    vars(model)[_BASE] = frozenset(name for name, parameter in named if parameter in base)


def base_names(model: nn.Module) -> frozenset[str]:
    """The state-dict keys of the base. There are none without LoRA."""
    names: frozenset[str] = vars(model).get(_BASE, frozenset())
    return names


def base_checksum(model: nn.Module) -> int | None:
    """A CRC-32 of the base's values, which are read one tensor at a time."""
    if not (names := base_names(model)):
        return None
    checksum = 0
    for _, parameter in sorted(item for item in model.named_parameters() if item[0] in names):
        values = materialized_copy(parameter).detach().cpu().contiguous().view(-1)
        checksum = zlib.crc32(values.view(torch.uint8).numpy().data, checksum)
    return checksum


def _merged(tensor: Tensor, layer: Any) -> Tensor:
    values = materialized_copy(tensor).detach()
    return (
        values if layer is None else values + layer.get_delta_weight(_ADAPTER).detach().to(values)
    )


def merged_readers(model: nn.Module) -> dict[str, tuple[Tensor, Callable[[], Tensor]]]:
    """For each key of the model without LoRA: a tensor of its shape, and a reader of its values."""
    layers = {f"{name}.base_layer.weight": layer for name, layer in _adapted(model).items()}
    return {
        name.replace(".base_layer.", "."): (tensor, partial(_merged, tensor, layers.get(name)))
        for name, tensor in model.state_dict(keep_vars=True).items()
        if isinstance(tensor, Tensor) and ".lora_" not in name
    }


def export_adapter(model: Any, base_name: str | None, folder: Path) -> None:
    """Writes a folder that `PeftModel.from_pretrained` opens."""
    state, base = model.state_dict(keep_vars=True), base_names(model)
    trained = [n for n, _ in model.named_parameters(remove_duplicate=False) if n not in base]
    owners = sorted({name.rpartition(".")[0] for name in trained if ".lora_" not in name})
    if "" in owners or any(list(model.get_submodule(owner).children()) for owner in owners):
        raise ShoalError(
            "The run trains weights in full that are in no layer of their own, which peft's "
            "format cannot hold.\nLeave out adapter=true, to export the merged model."
        )
    kept = [name for name in state if ".lora_" in name or name.rpartition(".")[0] in owners]
    tensors = {
        f"base_model.model.{name.replace(f'.{_ADAPTER}.', '.')}": _merged(state[name], None)
        for name in kept
    }
    config = model.peft_config[_ADAPTER]
    config.base_model_name_or_path, config.modules_to_save = base_name, owners or None
    config.task_type = (
        "CAUSAL_LM" if type(model).__name__.endswith(("CausalLM", "LMHeadModel")) else None
    )
    config.inference_mode = True
    config.save_pretrained(str(folder))
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
