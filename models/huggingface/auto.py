"""Whatever transformers' Auto classes open, as transformers' own unchanged classes.

Like those, the classes here are factories. Each gives its model Shoal's optional methods, as
attributes of that one instance.
"""

import copy
import json
import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from shoal.models.huggingface import export, files
from shoal.models.huggingface.former_names import former_name

_DROPOUT = re.compile(r"dropout|pdrop")
_DROPPED_LAYERS = re.compile(r"drop_path|layerdrop|drop_connect")
_ATTENTION = ("sdpa", "eager", "flex_attention", *(f"flash_attention_{n}" for n in "234"))


def _set_dropout(config: Any, rate: float) -> None:
    for key, value in list(vars(config).items()):
        if hasattr(value, "to_dict"):
            _set_dropout(value, rate)
        elif type(value) is float and (
            _DROPOUT.search(key) or (not rate and _DROPPED_LAYERS.search(key))
        ):
            setattr(config, key, rate)


@dataclass
class Extras:
    """A model's optional methods. They go by the model as it is when they are called."""

    model: Any
    texts: dict[str, str]  # the small files beside config.json
    defaults: dict[str, Any]
    remarks: list[str]
    methods: ClassVar[tuple[str, ...]] = (
        "config_defaults",
        "assets",
        "export_folder",
        "weight_aliases",
        "notices",
    )

    def notices(self) -> list[str]:
        return self.remarks

    def config_defaults(self) -> dict[str, Any]:
        """The settings that suit this model better than Shoal's defaults do."""
        return self.defaults

    def weight_aliases(self) -> dict[str, str]:
        """The names under which stored runs of `HFCausalLM` have the same weights."""
        kind = self.model.config.model_type
        return {former_name(kind, key): key for key in self.model.state_dict()}

    def assets(self) -> dict[str, str]:
        """Returns the text of the config and the other small files, to save with the weights."""
        return self.texts | {"config.json": self.model.config.to_json_string()}

    def export_folder(self, folder: Path, read: Callable[[str], Tensor]) -> None:
        """Writes a folder that `from_pretrained` opens. `read` gives a trained weight by name."""
        export.save(self.model, read, folder)
        files.write_texts(folder, self.assets(), self.model.dtype)


class AutoModel:
    """Builds one model."""

    auto_class: ClassVar[str]
    option: ClassVar[str]
    example: ClassVar[str]
    kept_files: ClassVar[tuple[str, ...]]  # by checkpoints, beside config.json
    extras: ClassVar[type[Extras]] = Extras
    saved_files: Path | None = None  # set by `from_assets`
    attention: str | None = None

    @classmethod
    def from_assets(cls, folder: Path, *args: Any, **kwargs: Any) -> Any:
        """Builds the model from a checkpoint's copy of `assets()`, without any weights."""
        return type(cls.__name__, (cls,), {"saved_files": folder})(*args, **kwargs)

    def config_defaults(self) -> dict[str, Any]:
        return {}

    def _adapt(self, config: Any) -> bool:
        """Checks the config against the data, or changes it. Returns whether the head is new."""
        return False

    def _may_lack(self, model: Any, key: str) -> bool:
        """Whether the files need not have that weight, which then starts untrained."""
        return key.endswith("num_batches_tracked")

    def _build(
        self, name: str | None, dropout: float | None, pretrained: bool, revision: str | None
    ) -> Any:
        if name is None:
            raise ValueError(f"model={self.option} needs a name. Try model.name={self.example}.")
        if dropout is not None and not 0 <= dropout < 1:
            raise ValueError(f"model.dropout={dropout} is not from 0 up to 1. Try model.dropout=0.")
        if self.attention not in (None, *_ATTENTION):
            raise ValueError(
                f"model.attention={self.attention} is not one of {', '.join(_ATTENTION)}. "
                "Try model.attention=sdpa, or leave it out."
            )
        self.name = f"{name}@{revision}" if revision else name
        self.source = str(self.saved_files or self.name)
        config, remarks = self._load_config(name), []
        if dropout is not None:
            _set_dropout(config, dropout)
        own, has_new_head = copy.deepcopy(config), self._adapt(config)
        if pretrained and self.saved_files is None:
            self.model = model = self._load(config, has_new_head)
            if has_new_head and (rows := _places_of_classes(config, own)):
                _copy_head(self._load(own, False), rows, model)
            elif has_new_head:
                remarks.append(f"The classes differ from those of {name}, so its head is new.")
        else:
            self.model = model = self._from_config(config)
        model.config.architectures = [type(model).__name__]
        texts = files.read_texts(self.source, self.kept_files)
        extras = self.extras(model, texts, self.config_defaults(), remarks)
        vars(model).update({method: getattr(extras, method) for method in extras.methods})
        return model.train()

    def _from_config(self, config: Any) -> Any:
        return self._auto.from_config(config, **self._options())

    def _options(self) -> dict[str, Any]:
        chosen = {"attn_implementation": self.attention} if self.attention else {}
        return {"dtype": torch.float32, "trust_remote_code": False, **chosen}

    def _load_config(self, name: str) -> Any:
        transformers, values = files.library(), files.read_config(self.source)
        self._auto, kind = getattr(transformers, self.auto_class), values.get("model_type")
        named = ", ".join(values.get("architectures") or [f"a {kind} model"])
        if kind not in transformers.CONFIG_MAPPING:
            raise ValueError(
                f"model.name={name} is {named} ({kind}), which transformers "
                f"{transformers.__version__} does not have, and Shoal runs no code from a model's "
                "files. Try a newer transformers, or a function that loads it, as model._target_."
            )
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(values))
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config.name_or_path = name
        if type(config) not in self._auto._model_mapping:  # noqa: SLF001
            raise ValueError(
                f"model.name={name} is {named} ({kind}), which {self.auto_class} does not "
                "open. Try a function that loads it, as model._target_."
            )
        return config

    def _load(self, config: Any, has_new_head: bool) -> Any:
        name, revision = files.split_revision(self.name)
        with files.loading(self.name):
            model, info = self._auto.from_pretrained(
                os.path.expanduser(name),
                config=config,
                revision=revision,
                **self._options(),
                use_kernels=False,  # they are code from the hub
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        head = _head_of(model) if has_new_head else []
        lacking = {*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])}
        lacking = {key for key in lacking if not self._may_lack(model, key)}
        if holes := sorted(key for key in lacking if key.rpartition(".")[0] not in head):
            more = f" and {len(holes) - 1:,} more" if holes[1:] else ""
            raise ValueError(
                f"{name} lacks the weight {holes[0]}{more}, or has it in another shape than its "
                "config.json says. Try fetching it again."
            )
        fresh: Any = self._from_config(config) if head else None
        for layer in head:  # one of the same size has been loaded
            model.set_submodule(layer, fresh.get_submodule(layer))
        tied = model.get_expanded_tied_weights_keys(all_submodels=True)
        if tied and all(
            model.get_parameter(a) is not model.get_parameter(b) for a, b in tied.items()
        ):
            # Their stored values differ, which a model that is built from this config must know.
            model.config.tie_word_embeddings = False
            model.config.get_text_config().tie_word_embeddings = False
        return model


def _head_of(model: Any) -> list[str]:
    """The names of the layers whose shapes the number of classes decides."""
    inside = set(model.base_model.modules()) if model.base_model is not model else set()
    return [
        name
        for name, part in model.named_modules()
        if model.config.num_labels
        in (vars(part).get("out_features"), vars(part).get("out_channels"))
        if part not in inside
    ]


def _places_of_classes(config: Any, own: Any) -> list[int]:
    """Where each of the config's classes is among the model's own. Empty unless all are there."""
    wanted, known = ([c.id2label[i].lower() for i in range(c.num_labels)] for c in (config, own))
    are_known = all(known.count(name) == 1 and not name.startswith("label_") for name in wanted)
    return list(map(known.index, wanted)) if are_known else []


def _copy_head(source: Any, rows: list[int], model: Any) -> None:
    for name in set(_head_of(source)) & set(_head_of(model)):
        for key, weight in source.get_submodule(name).named_parameters(recurse=False):
            setattr(model.get_submodule(name), key, nn.Parameter(weight.detach()[rows]))


def positions_of(config: Any) -> int | None:
    """The most tokens that the model takes at once, if it has a limit."""
    return getattr(config.get_text_config(), "max_position_embeddings", None) or None


def check_length(longest: int | None, name: str, length: int | None) -> None:
    if longest and longest < (length or 0):
        raise ValueError(
            f"{name} takes up to {longest:,} tokens at once. Try data.seq_len={longest}."
        )


def set_classes(config: Any, count: int | None, names: list[str] | None) -> bool:
    """Gives the config these classes. Returns whether they are not its own."""
    own = [config.id2label[i] for i in range(config.num_labels)]
    if (names or own) == own and (count or len(own)) == len(own):
        return False
    names = list(names or ())
    names += [f"LABEL_{i}" for i in range(len(names), count or 0)]
    config.id2label = dict(enumerate(names))
    config.label2id = {label: i for i, label in enumerate(names)}
    return True


class AutoCausalLM(AutoModel):
    """Gives the language model that `AutoModelForCausalLM` would, in float32 and in train mode.

    `name` is a hub name or a folder. `dropout` replaces all of the model's own rates. `max_len` is
    what the data needs, and is only checked. `vocab_size` is not used: a tokenizer may have more
    tokens than the model, so `shoal train` checks those that are in the data. `attention`
    is transformers' `attn_implementation`.
    """

    auto_class, option, example = "AutoModelForCausalLM", "hf_causal_lm", "distilbert/distilgpt2"
    kept_files = files.TOKENIZER_FILES
    modality = "tokens"
    _max_len: int | None

    def __new__(
        cls,
        name: str | None = None,
        dropout: float | None = None,
        pretrained: bool = True,
        vocab_size: int | None = None,
        max_len: int | None = None,
        revision: str | None = None,
        attention: str | None = None,
    ) -> Any:
        self = super().__new__(cls)
        self.attention = attention
        self._max_len = max_len
        model = self._build(name, dropout, pretrained, revision)
        model.max_len = positions_of(model.config)
        return model

    def _adapt(self, config: Any) -> bool:
        check_length(positions_of(config), self.name, self._max_len)
        return False

    def config_defaults(self) -> dict[str, Any]:
        return {"data.tokenizer": self.name}


class AutoImageClassifier(AutoModel):
    """Gives the model that `AutoModelForImageClassification` would, in float32 and in train mode.

    Its head is new unless `class_names` are among its own, or only its own number is given.
    """

    auto_class, option = "AutoModelForImageClassification", "hf_image_classifier"
    example = "microsoft/resnet-50"
    kept_files = (files.PROCESSOR_FILE,)
    modality = "images"
    _classes: tuple[int | None, list[str] | None]

    def __new__(
        cls,
        name: str | None = None,
        dropout: float | None = None,
        pretrained: bool = True,
        num_classes: int | None = None,
        class_names: list[str] | None = None,
        revision: str | None = None,
        attention: str | None = None,
    ) -> Any:
        self = super().__new__(cls)
        self.attention = attention
        self._classes = num_classes, class_names
        return self._build(name, dropout, pretrained, revision)

    def _adapt(self, config: Any) -> bool:
        return set_classes(config, *self._classes)

    def config_defaults(self) -> dict[str, Any]:
        size, data = getattr(self.model.config, "image_size", None), {}
        if files.find(self.source, files.PROCESSOR_FILE):
            data["data.processor"] = self.name
            size = files.ImageProcessor(self.source).size
        return data | ({"data.image_size": size} if isinstance(size, int) else {})
