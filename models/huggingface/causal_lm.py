"""`HFCausalLM`: the model of `AutoCausalLM`, as a class to subclass.

`AutoCausalLM` is a factory, whose result has a class that depends on the model's files. This module
takes that model's children as its own, so that the weights keep transformers' names.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn

from shoal.models.huggingface import former_names
from shoal.models.huggingface.auto import AutoCausalLM


def _rename_on_loading(model: "HFCausalLM", state: dict[str, Any], prefix: str, *_: Any) -> None:
    own = model.state_dict()
    for key in own:
        if (former := model.former_name(key)) not in own and prefix + former in state:
            state[prefix + key] = state.pop(prefix + former)


def _check_whole(model: Any, name: str | None) -> None:
    """Refuses a model of which the children and the logits are not all."""
    if [*model.parameters(recurse=False), *model.buffers(recurse=False)]:
        cause = "has weights outside its layers"
    elif getattr(model.config, "output_router_logits", False):
        cause = "gives a balancing loss beside its logits"
    else:
        return
    raise ValueError(
        f"model.name={name} {cause}, which HFCausalLM would drop. "
        "Try model._target_=shoal.models.AutoCausalLM."
    )


class HFCausalLM(nn.Module):
    """Maps tokens (B, T) to logits (B, T, V). The arguments are those of `AutoCausalLM`."""

    modality = "tokens"
    saved_files: Path | None = None  # set by `from_assets`
    _adapted: Any  # transformers' model, which is no child, as its children are this module's

    def __init__(
        self,
        name: str | None = None,
        dropout: float | None = None,
        pretrained: bool = True,
        vocab_size: int | None = None,
        max_len: int | None = None,
        revision: str | None = None,
        attention: str | None = None,
    ) -> None:
        super().__init__()
        arguments, folder = (
            (name, dropout, pretrained, vocab_size, max_len, revision, attention),
            self.saved_files,
        )
        model = AutoCausalLM.from_assets(folder, *arguments) if folder else AutoCausalLM(*arguments)
        _check_whole(model, name)
        vars(self)["_adapted"] = model
        self._layer_names = {key for key, _ in model.named_children()}
        self._weight_names = set(model.state_dict())
        for key, child in model.named_children():
            self.add_module(key, child)
        self.name, self.pretrained = str(name), pretrained
        self.config, self.max_len = model.config, model.max_len
        self.register_load_state_dict_pre_hook(_rename_on_loading)

    @classmethod
    def from_assets(cls, folder: Path, *args: Any, **kwargs: Any) -> Self:
        """Builds the model from a checkpoint's copy of `assets()`, for the caller to give weights.

        The other arguments are the constructor's, so this also serves any subclass.
        """
        model = cls.__new__(cls)
        model.saved_files = folder
        cls.__init__(model, *args, **kwargs)
        return model

    def __setattr__(self, name: str, value: Any) -> None:
        """A layer that is replaced here, such as `lm_head`, is replaced for `forward` too."""
        super().__setattr__(name, value)
        if "_adapted" in vars(self) and name in {"training", *vars(self).get("_layer_names", ())}:
            setattr(self._adapted, name, value)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
    ) -> Tensor:
        if type(self).forward is HFCausalLM.forward:
            for name in (
                name for name, _ in self.named_children() if name not in self._layer_names
            ):
                raise ValueError(
                    f"{type(self).__name__} never calls its layer {name}, as HFCausalLM is not an "
                    "nn.Sequential. Try a forward method that calls super().forward and that layer."
                )
        inputs = {"attention_mask": attention_mask, "position_ids": position_ids}
        given = {key: tensor for key, tensor in inputs.items() if tensor is not None}
        logits: Tensor = self._adapted(input_ids, use_cache=False, **given).logits
        return logits

    def get_input_embeddings(self) -> nn.Module | None:
        layer: nn.Module | None = self._adapted.get_input_embeddings()
        return layer

    def get_output_embeddings(self) -> nn.Module | None:
        layer: nn.Module | None = self._adapted.get_output_embeddings()
        return layer

    def config_defaults(self) -> dict[str, Any]:
        return dict(self._adapted.config_defaults())

    def assets(self) -> dict[str, str]:
        return dict(self._adapted.assets())

    def former_name(self, name: str) -> str:
        """The name that a weight or a layer has in runs that were stored with a Sequential."""
        return former_names.former_name(self.config.model_type, name)

    def export_folder(self, folder: Path, read: Callable[[str], Tensor]) -> None:
        for key in (key for key in self.state_dict() if key not in self._weight_names):
            raise ValueError(
                f"transformers' {self.config.model_type} has no place for {key}. "
                "Try exporting to a .safetensors file."
            )
        self._adapted.export_folder(folder, read)
