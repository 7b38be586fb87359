"""Hugging Face's GPT-2 and Llama families, as a sequence of their own modules.

Runs that version 0.1.0 stored name this class, and users subclass it. `model=hf_causal_lm` gives
transformers' own classes instead (`auto.py`), and either loads the other's weights.

The layers are `embed`, `block0`, ... and `head`, and pass on only the hidden states (B, T, D). With
no mask, transformers' attention is causal, so padding at the end of a sample is harmless.
"""

import itertools
import json
import math
import re
from collections import OrderedDict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from shoal.models.huggingface import files
from shoal.models.sequence import NamedSequence

_DROPOUTS = ("embd_pdrop", "attn_pdrop", "resid_pdrop", "attention_dropout")
# Prefixes of parameter names: from Shoal's to transformers'.
_NAMES = {
    "gpt2": {
        "embed.tokens.": "transformer.wte.",
        "embed.positions.": "transformer.wpe.",
        "block": "transformer.h.",
        "head.norm.": "transformer.ln_f.",
        "head.out.": "lm_head.",
    },
    "llama": {
        "embed.tokens.": "model.embed_tokens.",
        "block": "model.layers.",
        "head.norm.": "model.norm.",
        "head.out.": "lm_head.",
    },
}


def sequential_names(model_type: str, keys: Iterable[str]) -> dict[str, str]:
    """The name here of each of transformers' `keys`. Other families have none."""
    names = {}
    for key, (ours, theirs) in itertools.product(keys, _NAMES.get(model_type, {}).items()):
        if key.startswith(theirs):
            rest = key.removeprefix(theirs)
            names[key] = ours + (rest.replace(".", ".inner.", 1) if ours == "block" else rest)
    return names


def check_dropout(dropout: float | None) -> None:
    if dropout is not None and not 0 <= dropout < 1:
        raise ValueError(f"model.dropout={dropout} is not from 0 up to 1. Try model.dropout=0.")


def check_sizes(name: str | None, config: Any, vocab_size: int | None, max_len: int | None) -> None:
    """Refuses data with more kinds of token, or longer samples, than the model takes."""
    if (vocab_size or 0) > getattr(config, "vocab_size", math.inf):
        raise ValueError(
            f"The data has {vocab_size:,} tokens, and {name} only {config.vocab_size:,}. "
            "Try the model's own tokenizer."
        )
    if 0 < (longest := getattr(config, "max_position_embeddings", None) or 0) < (max_len or 0):
        raise ValueError(
            f"{name} takes up to {longest:,} tokens at once. Try data.seq_len={longest}."
        )


def _positions(x: Tensor) -> Tensor:
    return torch.arange(x.shape[1], device=x.device)[None]  # 1, T


class Embedding(nn.Module):
    """Token embeddings and, for GPT-2, learned position embeddings and dropout."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        learned, dim = config.model_type == "gpt2", config.hidden_size
        self.tokens = nn.Embedding(config.vocab_size, dim, None if learned else config.pad_token_id)
        self.positions = nn.Embedding(config.n_positions, dim) if learned else None
        self.dropout = nn.Dropout(config.embd_pdrop if learned else 0.0)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens)
        return self.dropout(x if self.positions is None else x + self.positions(_positions(x)))


class _Rotary:
    """Computes Llama's rotary position embeddings.

    It is not an `nn.Module`, so that bf16-true does not round its frequencies.
    """

    def __init__(self, config: Any) -> None:
        self._config = config
        self._modules: dict[torch.device, nn.Module] = {}

    def __call__(self, x: Tensor) -> Any:
        from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

        if x.device not in self._modules:
            self._modules[x.device] = LlamaRotaryEmbedding(self._config).to(x.device)
        return self._modules[x.device](x, _positions(x))


class Block(nn.Module):
    """Wraps one of transformers' decoder layers, to take and return only the hidden states."""

    def __init__(self, inner: nn.Module, rotary: _Rotary | None = None) -> None:
        super().__init__()
        self.inner = inner
        self.rotary = rotary

    def forward(self, x: Tensor) -> Tensor:
        output = self.inner(x, **({"position_embeddings": self.rotary(x)} if self.rotary else {}))
        return output[0] if isinstance(output, tuple) else output


def _blocks_and_norm(config: Any) -> tuple[list[Block], nn.Module]:
    numbers, dim = range(config.num_hidden_layers), config.hidden_size
    if config.model_type == "gpt2":
        from transformers.models.gpt2.modeling_gpt2 import GPT2Block

        blocks = [Block(GPT2Block(config, i)) for i in numbers]
        return blocks, nn.LayerNorm(dim, config.layer_norm_epsilon)
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRMSNorm

    rotary = _Rotary(config)
    blocks = [Block(LlamaDecoderLayer(config, i), rotary) for i in numbers]
    return blocks, LlamaRMSNorm(dim, config.rms_norm_eps)


def _read_config(name: str | None) -> dict[str, Any]:
    if name is None:
        raise ValueError("model=hf_causal_lm needs a name. Try model.name=distilbert/distilgpt2.")
    values = files.read_config(name)
    if (kind := values.get("model_type")) not in _NAMES:
        named = ", ".join(values.get("architectures") or [f"a {kind} model"])
        raise ValueError(
            f"model.name={name} is {named} ({kind}), and HFCausalLM has only the GPT-2 and Llama "
            "families. Try model._target_=shoal.models.AutoCausalLM."
        )
    return values


def _load_config(name: str | None) -> Any:
    values, transformers = _read_config(name), files.library()
    family = transformers.GPT2Config if values["model_type"] == "gpt2" else transformers.LlamaConfig
    return family.from_dict(values, attn_implementation="sdpa")


def _load(name: str) -> Any:
    """transformers' own model, from which the weights are taken."""
    where, revision = files.split_revision(name)
    options = {"config": _load_config(name), "revision": revision, "output_loading_info": True}
    with files.loading(name):
        model, info = files.library().AutoModelForCausalLM.from_pretrained(
            where, use_kernels=False, **options
        )
    for key in sorted(info["missing_keys"]):
        raise ValueError(f"{name} has no weight {key}. Try fetching it again.")
    return model


def _rename_on_loading(model: "HFCausalLM", state: dict[str, Any], prefix: str, *_: Any) -> None:
    for theirs, ours in model.weight_aliases().items():
        if prefix + theirs in state:
            state[prefix + ours] = state.pop(prefix + theirs)


class HFCausalLM(NamedSequence):
    """Maps tokens (B, T) to logits (B, T, V), in float32.

    `name` is a hub name or a folder. `dropout` replaces all of the model's own rates. `vocab_size`
    and `max_len` are what the data needs, and are only checked.
    """

    modality = "tokens"
    saved_files: Path | None = None  # set by `from_assets`

    def __init__(
        self,
        name: str | None = None,
        dropout: float | None = None,
        pretrained: bool = True,
        vocab_size: int | None = None,
        max_len: int | None = None,
    ) -> None:
        source = str(self.saved_files) if self.saved_files else name
        config = _load_config(source)
        theirs = _load(str(name)) if pretrained and not self.saved_files else None
        if theirs is not None:  # a stored head is kept, even if the config ties it
            embedding = theirs.get_input_embeddings()
            config.tie_word_embeddings = theirs.lm_head.weight is embedding.weight
        check_dropout(dropout)
        for key in (key for key in _DROPOUTS if dropout is not None and hasattr(config, key)):
            setattr(config, key, dropout)
        check_sizes(name, config, vocab_size, max_len)
        embed, (blocks, norm) = Embedding(config), _blocks_and_norm(config)
        out = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        if config.tie_word_embeddings:
            out.weight = embed.tokens.weight
        layers: OrderedDict[str, nn.Module] = OrderedDict(embed=embed)
        layers.update((f"block{i}", block) for i, block in enumerate(blocks))
        layers["head"] = nn.Sequential(OrderedDict(norm=norm, out=out))
        super().__init__(layers)
        self.name, self.pretrained = str(name), pretrained
        self.config, self.max_len = config, config.max_position_embeddings
        self.register_load_state_dict_pre_hook(_rename_on_loading)
        with torch.no_grad():
            for parameter in (p for p in self.parameters() if p.dim() > 1 and not pretrained):
                parameter.normal_(std=config.initializer_range)
        if theirs is not None:
            names = self.weight_aliases()
            self.load_state_dict({names[key]: w for key, w in theirs.state_dict().items()})
        self._texts = files.read_texts(str(source), ("config.json", *files.TOKENIZER_FILES))

    @classmethod
    def from_assets(cls, folder: Path, *args: Any, **kwargs: Any) -> Self:
        """Builds the model from a checkpoint's copy of `assets()`, for the caller to give weights.

        The other arguments are the constructor's, so this also serves any subclass.
        """
        model = cls.__new__(cls)
        model.saved_files = folder
        cls.__init__(model, *args, **kwargs)
        return model

    def get_output_embeddings(self) -> nn.Module | None:
        """The layer that gives the logits."""
        return getattr(getattr(self, "head", None), "out", None)

    def config_defaults(self) -> dict[str, Any]:
        """The settings that suit this model better than Shoal's defaults do."""
        return {"data.tokenizer": self.name}

    def _their_name(self, key: str) -> str | None:
        for ours, theirs in _NAMES[self.config.model_type].items():
            if key.startswith(ours) and (ours != "block" or re.match(r"block\d+\.inner\.", key)):
                return theirs + key.removeprefix(ours).replace(".inner.", ".", 1)
        return None

    def their_name(self, key: str) -> str:
        """Returns transformers' name for the parameter `key`."""
        if (name := self._their_name(key)) is None:
            raise ValueError(
                f"transformers' {self.config.model_type} has no place for {key}. "
                "Try exporting to a .safetensors file."
            )
        return name

    def weight_aliases(self) -> dict[str, str]:
        """transformers' names for the weights, and the name here of each."""
        keys = (key for key, _ in self.named_parameters(remove_duplicate=False))
        return {name: key for key in keys if (name := self._their_name(key))}

    def assets(self) -> dict[str, str]:
        """Returns the text of the config and tokenizer files, by name, to save with the weights."""
        texts = dict(self._texts)
        values, is_tied = json.loads(texts["config.json"]), self.config.tie_word_embeddings
        if values.get("tie_word_embeddings", self.config.model_type == "gpt2") != is_tied:
            texts["config.json"] = json.dumps(values | {"tie_word_embeddings": is_tied}, indent=2)
        return texts

    def export_folder(self, folder: Path, read: Callable[[str], Tensor]) -> None:
        """Writes a folder that `from_pretrained` opens. `read` gives a trained weight by name."""
        tensors = {self.their_name(key): read(key) for key, _ in self.named_parameters()}
        save_file(tensors, folder / files.WEIGHTS_FILE, {"format": "pt"})
        files.write_texts(folder, self.assets(), next(iter(tensors.values())).dtype)
