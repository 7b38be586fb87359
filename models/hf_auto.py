"""Whatever transformers' Auto classes open, as transformers' own unchanged classes.

Like those, the classes here are factories. Each gives its model Shoal's optional methods, as
attributes of that one instance.
"""

import json
import re
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from shoal.models import hf_files, hf_weights
from shoal.models.hf_sequential import FINE_TUNING_LR, check_dropout, check_sizes, sequential_names

_DROPOUT = re.compile(r"dropout|pdrop")
_DROPPED_LAYERS = re.compile(r"drop_path|layerdrop|drop_connect")
_OPTIONAL_METHODS = (
    *("pretrained_weights", "config_defaults", "assets", "export_folder"),
    *("weight_aliases", "notices"),
)


def _without_kernels(values: Any) -> Any:
    """Drops the `*_implementation` keys, which could name a kernel to download and run."""
    if not isinstance(values, dict):
        return values
    return {k: _without_kernels(v) for k, v in values.items() if "_implementation" not in k}


def _set_dropout(config: Any, rate: float) -> None:
    for key, value in list(vars(config).items()):
        if hasattr(value, "to_dict"):
            _set_dropout(value, rate)
        elif type(value) is float and (
            _DROPOUT.search(key) or (not rate and _DROPPED_LAYERS.search(key))
        ):
            setattr(config, key, rate)


class _AutoModel:
    """Builds one model, and remembers where it came from."""

    auto_class: ClassVar[str]
    option: ClassVar[str]
    example: ClassVar[str]
    files: ClassVar[tuple[str, ...]]  # that checkpoints keep, beside config.json
    saved_files: Path | None = None  # set by `from_assets`

    @classmethod
    def from_assets(cls, folder: Path, *args: Any, **kwargs: Any) -> Any:
        """Builds the model from a checkpoint's copy of `assets()`, without any weights."""
        return type(cls.__name__, (cls,), {"saved_files": folder})(*args, **kwargs)

    def __deepcopy__(self, memo: Any) -> Any:
        """A copy of the model, as weight averaging makes, has the same origin."""
        return self

    def _build(self, name: str | None, dropout: float | None, pretrained: bool) -> Any:
        if name is None:
            raise ValueError(f"model={self.option} needs a name. Try model.name={self.example}.")
        check_dropout(dropout)
        self.name, self.pretrained = name, pretrained
        self.source = str(self.saved_files or name)
        self._readers: dict[str, Callable[[], Tensor]] = {}
        self._notices: list[str] = []
        # On another thread: this one may be recording for deferred initialisation, which must not
        # apply to imports or to reading files.
        with ThreadPoolExecutor(1) as pool:
            config = pool.submit(self._prepare).result()
        if dropout is not None:
            _set_dropout(config, dropout)
        self.model = model = self._from_config(config).train()
        vars(model).update({method: getattr(self, method) for method in _OPTIONAL_METHODS})
        with torch.no_grad():
            for key, tensor in model.state_dict().items():
                if key in self._readers and (tensor.is_cpu or tensor.is_cuda):  # so not deferred
                    tensor.copy_(self._readers[key]())
        return model

    def _from_config(self, config: Any) -> Any:
        return self._auto.from_config(config, dtype=torch.float32, trust_remote_code=False)

    def _skeleton(self, config: Any) -> Any:
        with torch.device("meta"):
            return self._from_config(config)

    def _load_config(self) -> Any:
        values = _without_kernels(hf_files.read_config(self.source))
        try:
            import transformers
        except ImportError:
            raise ValueError(
                f"model={self.option} needs transformers. Try pip install 'transformers>=5'."
            ) from None
        self._auto, kind = getattr(transformers, self.auto_class), values.get("model_type")
        named = ", ".join(values.get("architectures") or [f"a {kind} model"])
        if kind not in transformers.CONFIG_MAPPING:
            raise ValueError(
                f"model.name={self.name} is {named} ({kind}), which transformers "
                f"{transformers.__version__} does not have, and Shoal runs no code from a model's "
                "files. Try a newer transformers, or a function that loads it, as model._target_."
            )
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(values))
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config.name_or_path = self.name
        if type(config) not in hf_weights.configs_of(self._auto):
            raise ValueError(
                f"model.name={self.name} is {named} ({kind}), which {self.auto_class} does not "
                "open. Try a function that loads it, as model._target_."
            )
        return config

    def _adapt(self, config: Any) -> bool:
        """Checks the config against the data, or changes it. Returns whether the head is new."""
        return False

    def _prepare(self) -> Any:
        """Returns the config, and finds each weight's place in the files."""
        config = self._load_config()
        has_new_head = self._adapt(config)
        skeleton = self._skeleton(config)
        if self.pretrained and self.saved_files is None:
            files = hf_files.locate_weights(self.name)
            if hf_weights.is_stored_untied(skeleton, files):
                config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
                skeleton = self._skeleton(config)
            head = set(_head_of(skeleton)) if has_new_head else set()
            readers = hf_weights.readers_for(skeleton, files)
            self._readers = {key: read for key, read in readers.items() if key not in head}
            self._check_missing(skeleton, head)
        skeleton.config.architectures = [type(skeleton).__name__]
        self._config_text = skeleton.config.to_json_string()
        return config

    def _check_missing(self, skeleton: nn.Module, head: set[str]) -> None:
        state = skeleton.state_dict(keep_vars=True)
        covered = {state[key] for key in (*self._readers, *head)}
        missing = [key for key, tensor in skeleton.named_parameters() if tensor not in covered]
        if 2 * len(missing) > len(covered):
            raise ValueError(f"{self.name} has no weight {missing[0]}. Try fetching it again.")
        if missing:
            more = f" and {len(missing) - 1} more" if missing[1:] else ""
            self._notices.append(f"{self.name} lacks {missing[0]}{more}, which start untrained.")

    def pretrained_weights(self) -> dict[str, Callable[[], Tensor]]:
        """Returns a reader for each weight, so that a rank can read only its own."""
        return self._readers

    def notices(self) -> list[str]:
        return self._notices

    def config_defaults(self) -> dict[str, Any]:
        """The settings that suit this model better than Shoal's defaults do."""
        return {"optimizer.lr": FINE_TUNING_LR} if self.pretrained else {}

    def weight_aliases(self) -> dict[str, str]:
        """Other names that saved weights may have, and the model's own for each."""
        return {}

    def assets(self) -> dict[str, str]:
        """Returns the text of the config and the other small files, to save with the weights."""
        return hf_files.read_texts(self.source, self.files) | {"config.json": self._config_text}

    def export_folder(self, folder: Path, read: Callable[[str], Tensor]) -> None:
        """Writes a folder that `from_pretrained` opens. `read` gives a trained weight by name."""
        hf_weights.save(self.model, read, folder)
        hf_files.write_texts(folder, self.assets(), self.model.dtype)


def _head_of(model: Any) -> Iterator[str]:
    """The names of the parameters whose shapes the number of classes decides."""
    inside = set(model.base_model.modules()) if model.base_model is not model else set()
    for name, part in model.named_modules():
        outputs = getattr(part, "out_features", None) or getattr(part, "out_channels", None)
        if outputs == model.config.num_labels and part not in inside:
            yield from (key for key, _ in part.named_parameters(name))


class AutoCausalLM(_AutoModel):
    """Gives the language model that `AutoModelForCausalLM` would, in float32 and in train mode.

    `name` is a hub name or a folder. `dropout` replaces all of the model's own rates. `vocab_size`
    and `max_len` are what the data needs, and are only checked.
    """

    auto_class, option, example = "AutoModelForCausalLM", "hf_causal_lm", "distilbert/distilgpt2"
    files = hf_files.TOKENIZER_FILES
    modality = "tokens"
    _sizes: tuple[int | None, int | None]

    def __new__(
        cls,
        name: str | None = None,
        dropout: float | None = None,
        pretrained: bool = True,
        vocab_size: int | None = None,
        max_len: int | None = None,
    ) -> Any:
        self = super().__new__(cls)
        self._sizes = vocab_size, max_len
        model = self._build(name, dropout, pretrained)
        model.max_len = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        return model

    def _adapt(self, config: Any) -> bool:
        check_sizes(self.name, config.get_text_config(), *self._sizes)
        return False

    def config_defaults(self) -> dict[str, Any]:
        return {"data.tokenizer": self.name} | super().config_defaults()

    def weight_aliases(self) -> dict[str, str]:
        """The names that `HFCausalLM` gives to the same weights."""
        names = sequential_names(self.model.config.model_type, self.model.state_dict())
        return {former: own for own, former in names.items()}


class AutoImageClassifier(_AutoModel):
    """Gives the model that `AutoModelForImageClassification` would, in float32 and in train mode.

    Its head is new unless `num_classes` and `class_names`, where given, are the model's own.
    """

    auto_class, option = "AutoModelForImageClassification", "hf_image_classifier"
    example = "microsoft/resnet-50"
    files = (hf_files.PROCESSOR_FILE,)
    modality = "images"
    _classes: tuple[int | None, list[str] | None]

    def __new__(
        cls,
        name: str | None = None,
        dropout: float | None = None,
        pretrained: bool = True,
        num_classes: int | None = None,
        class_names: list[str] | None = None,
    ) -> Any:
        self = super().__new__(cls)
        self._classes = num_classes, class_names
        return self._build(name, dropout, pretrained)

    def _adapt(self, config: Any) -> bool:
        count, names = self._classes
        own = [config.id2label[i] for i in range(config.num_labels)]
        if (names or own) == own and (count or len(own)) == len(own):
            return False
        names = list(names or ())
        names += [f"LABEL_{i}" for i in range(len(names), count or 0)]
        config.id2label = dict(enumerate(names))
        config.label2id = {label: i for i, label in enumerate(names)}
        if self.pretrained and self.saved_files is None:
            self._notices.append(
                f"The classes differ from those of {self.name}, so its head is new."
            )
        return True

    def config_defaults(self) -> dict[str, Any]:
        size, data = getattr(self.model.config, "image_size", None), {}
        if hf_files.find_optional(self.source, hf_files.PROCESSOR_FILE):
            data["data.processor"] = self.name
            size = hf_files.ImageProcessor(self.source).size
        sizes = {"data.image_size": size} if isinstance(size, int) else {}
        return data | sizes | super().config_defaults()
