"""LoRA through peft, on a model whose own weights may still be deferred."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from shoal.strategies.attributes import replaced_attributes
from shoal.strategies.errors import ShoalError, ShoalWarning, plural
from shoal.strategies.model.deferred_init import materialized_copy
from shoal.strategies.parallel.batchnorm.patching import batch_norms_in
from shoal.strategies.seeds import derive_seed, preserve_rng_state, reseed
from shoal.trainer.config.components import optional_method
from shoal.trainer.config.schema import LoraConfig
from shoal.trainer.tuning.former_names import former_name_in
from shoal.trainer.tuning.freezing import freeze
from shoal.trainer.tuning.lora_base import base_names, set_base
from shoal.trainer.tuning.patterns import matching, parameters_matching

_ADAPTER, _CPU = "default", torch.device("cpu")
_WRAPPERS = re.compile(r"\.base_layer(?=\.|$)")
_TASK_TYPES = {  # peft's, by the end of the model's class
    ("CausalLM", "LMHeadModel"): "CAUSAL_LM",
    ("ForSequenceClassification",): "SEQ_CLS",
}


def _peft() -> Any:
    try:
        import peft
    except ImportError:
        raise ShoalError("lora.rank needs the peft package.\nRun pip install peft.") from None
    return peft


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"  # as in GPT-2


def _adaptable(model: nn.Module) -> dict[str, nn.Parameter]:
    """The weight of each layer that peft can adapt, and each stack of experts, by their names."""
    uncalled = {m.out_proj for m in model.modules() if isinstance(m, nn.MultiheadAttention)}
    found: dict[str, Any] = {}
    for name, module in model.named_modules():
        if (_is_linear(module) or isinstance(module, nn.Conv2d)) and module not in uncalled:
            found |= {name: module.weight} if name else {}
        elif "expert" in f"{name} {type(module).__name__}".lower():
            own = module.named_parameters(name, recurse=False)
            found |= {
                key: p for key, p in own if p.dim() == 3 and not hasattr(module, "kernel_size")
            }
    return found


def _targets(model: nn.Module, settings: LoraConfig, whole: set[nn.Parameter]) -> list[str]:
    """By default, the linear layers and experts, but for a language model's head.

    Layers that the constructor froze stay as they are, unless a pattern matches no others.
    """
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    possible = {  # merging would change a tied weight for its other use too
        name: weight
        for name, weight in _adaptable(model).items()
        if uses[weight] == 1 and weight not in whole
    }
    if settings.targets and possible:
        patterns = [settings.targets] if isinstance(settings.targets, str) else settings.targets
        groups = [
            sorted(matching(model, possible, pattern, "lora.targets")) for pattern in patterns
        ]
        chosen = {n for g in groups for n in [n for n in g if possible[n].requires_grad] or g}
        return sorted(chosen)
    head: Any = getattr((optional_method(model, "get_output_embeddings") or list)(), "weight", None)
    found = [name for name, weight in possible.items() if weight.dim() < 4 and weight is not head]
    if any(parameter.requires_grad for parameter in model.parameters()):
        if frozen := [name for name in found if not possible[name].requires_grad]:
            text = f"LoRA leaves {plural(len(frozen), 'frozen layer')} alone, such as {frozen[0]}."
            warnings.warn(f"{text} To adapt one, name it in lora.targets.", ShoalWarning, 1)
        found = [name for name in found if possible[name].requires_grad]
    if found:
        return found
    fix = (
        f"Try lora.targets={next(iter(possible)).partition('.')[0]}"
        if possible
        else "Try lora.rank=null"
    )
    raise ShoalError(f"{type(model).__name__} has no unfrozen linear layer for LoRA.\n{fix}.")


def _as_saved(
    model: nn.Module, settings: LoraConfig, saved: Collection[str]
) -> tuple[list[str], set[nn.Parameter]]:
    """The targets, and what is trained in full, of the run that has `saved` these keys."""
    former_name = former_name_in(model)
    own = {former_name(name): name for name in (*model.state_dict(), *_adaptable(model))}
    stored = set(map(without_wrappers, saved))
    names = {own.get(name, name) for name in stored}
    adapted = {name.partition(".lora_")[0] for name in stored if ".lora_" in name}
    layers = {own.get(name, name) for name in adapted}
    whole = {p for name, p in model.named_parameters(remove_duplicate=False) if name in names}
    possible = [name for name, weight in _adaptable(model).items() if weight not in whole]
    # The keys of an adapter for experts name only their module, which has several stacks.
    named = matching(model, possible, settings.targets or "*", "lora.targets")
    layers |= {name for name in named if name.rpartition(".")[0] in layers}
    return [name for name in possible if name in layers], whole


def _adapted(model: nn.Module) -> dict[str, Any]:
    layer = _peft().tuners.lora.LoraLayer
    return {name: module for name, module in model.named_modules() if isinstance(module, layer)}


def _call_experts(layer: Any, *args: Any, **kwargs: Any) -> Any:
    """peft's own forward registers a parametrization, which writes to the sharded weight."""
    weight = layer.get_param() + layer.get_delta_weight(_ADAPTER)
    with replaced_attributes([(layer.get_base_layer(), layer.parameter_name, weight)]):
        return layer.base_layer(*args, **kwargs)


def add(
    model: nn.Module,
    settings: LoraConfig,
    untrained: set[nn.Parameter],
    seed: int,
    saved: Collection[str] = (),
) -> None:
    """Adds the adapter, and freezes all else but `lora.also_train` and what is `untrained`.

    `saved` are the keys of a checkpoint. They decide, as a release may choose layers differently.
    """
    peft, own = _peft(), set(model.parameters())
    if saved:
        targets, whole = _as_saved(model, settings, saved)
    else:
        whole = parameters_matching(model, settings.also_train, "lora.also_train") | untrained
        targets = _targets(model, settings, whole)
    modules = dict(model.named_modules())
    layers, experts = ([t for t in targets if (t in modules) == wanted] for wanted in (True, False))
    if experts and settings.dropout:
        raise ShoalError(
            f"peft has no dropout for experts such as {experts[0]}.\n"
            "Try lora.dropout=0, or name only other layers as lora.targets."
        )
    config = peft.LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * (settings.rank or 0),
        lora_dropout=settings.dropout,
        target_modules=layers,
        target_parameters=experts or None,
        fan_in_fan_out=any(type(modules[name]).__name__ == "Conv1D" for name in layers),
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
            if hasattr(layer, "parameter_name"):
                vars(layer)["forward"] = partial(_call_experts, layer)
    for parameter in whole:
        parameter.requires_grad_()
    freeze(model, own - whole)
    for norm in batch_norms_in(model):  # an adapter has no place for their statistics
        norm.train(norm.training and norm.affine)
    set_base(model, own - whole)


def without_wrappers(key: str) -> str:
    """The key that a weight of the base has in the model without LoRA."""
    return _WRAPPERS.sub("", key)


def _merged(tensor: Tensor, layer: Any = None) -> Tensor:
    values = materialized_copy(tensor).detach()
    if layer is None:
        return values
    wrapped, name = layer.get_base_layer(), getattr(layer, "parameter_name", "weight")
    with replaced_attributes([(wrapped, name, values)]):  # peft goes by the weight's device
        return values + layer.get_delta_weight(_ADAPTER).detach().to(values)


def merged_readers(model: nn.Module) -> dict[str, tuple[Tensor, Callable[[], Tensor]]]:
    """For each key of the model without LoRA: a tensor of its shape, and a reader of its values."""
    layers = {
        getattr(layer.get_base_layer(), getattr(layer, "parameter_name", "weight")): layer
        for layer in _adapted(model).values()
    }
    return {
        without_wrappers(name): (tensor, partial(_merged, tensor, layers.get(tensor)))
        for name, tensor in model.state_dict(keep_vars=True).items()
        if isinstance(tensor, Tensor) and ".lora_" not in name
    }


def export_adapter(model: Any, base: tuple[str | None, str | None], folder: Path) -> None:
    """Writes a folder that `PeftModel.from_pretrained` opens. `base` is a name and a revision."""
    state, frozen = model.state_dict(keep_vars=True), base_names(model)
    named = model.named_parameters(remove_duplicate=False)
    trained = [name for name, _ in named if name not in frozen and ".lora_" not in name]
    biases = [name for name in trained if name.endswith(".base_layer.bias")]
    owners = sorted({name.rpartition(".")[0] for name in trained if name not in biases})
    if "" in owners or any(
        _WRAPPERS.search(owner) or list(model.get_submodule(owner).children()) for owner in owners
    ):
        raise ShoalError(
            "The run trains weights in full that are in no layer of their own, which peft's "
            "format cannot hold.\nLeave out adapter=true, to export the merged model."
        )
    kept = [name for name in state if ".lora_" in name or name.rpartition(".")[0] in owners]
    tensors = {
        f"base_model.model.{name.replace(f'.{_ADAPTER}.', '.')}": _merged(state[name])
        for name in (*kept, *biases)
    }
    config = model.peft_config[_ADAPTER]
    config.base_model_name_or_path, config.revision = base
    config.modules_to_save, config.bias = owners or None, "lora_only" if biases else "none"
    kinds = (kind for end, kind in _TASK_TYPES.items() if type(model).__name__.endswith(end))
    config.task_type = next(kinds, None)
    if (
        config.task_type is None
        and getattr(model, "can_generate", bool)()
        and model.config.is_encoder_decoder
    ):
        config.task_type = "SEQ_2_SEQ_LM"
    config.inference_mode = True
    config.save_pretrained(str(folder))
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
