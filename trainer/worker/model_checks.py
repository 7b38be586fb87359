"""The preflight checks of the model, which takes sizes from the data and may set defaults."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from shoal.models.huggingface import files
from shoal.strategies.errors import ShoalError
from shoal.strategies.model.pretrained import pretrained_parameters, transformers_models
from shoal.trainer.config import built_in, components
from shoal.trainer.config.schema import KEYS, Config, Node
from shoal.trainer.config.values import as_overrides
from shoal.trainer.data.loaders import MODEL_ARGUMENTS, Data
from shoal.trainer.protocol.checkpoint import Checkpoint
from shoal.trainer.system import hub
from shoal.trainer.worker import builders, former_balance
from shoal.trainer.worker.data_checks import check_data

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
_MODEL_FOR = {"tokens": "transformer", "images": "efficientnet"}  # by modality
_TASK_FOR = {  # by the kind of data
    "text": "task=language_model, or other data",
    "labelled_text": "model=hf_text_classifier",
    "text_pairs": "model=hf_seq2seq, or model=hf_embedding",
    "preferences": "task=dpo, or for a reward model model=hf_text_classifier",
}


def _check_modality(target: Any, name: str, data: Data) -> None:
    """Refuses a model of tokens on images, or the reverse, unless it takes that data's sizes."""
    ours, theirs = (str(getattr(each, "modality", None)) for each in (target, data.source))
    adapts = data.model_arguments.keys() & components.parameters_of(target).keys()
    if {ours, theirs} == _MODEL_FOR.keys() and not adapts:
        raise ShoalError(
            f"The data is {theirs}, which {name} does not take.\nTry model={_MODEL_FOR[theirs]}."
        )


def _check_sizes(model: Mapping[str, Any], needs: Mapping[str, int], is_saved: bool) -> None:
    for name, needed in needs.items():
        if isinstance(given := model.get(name), int) and given < needed:
            fix = f"Try model.{name}=null, which takes it from the data."
            if is_saved:
                fix = "The saved model cannot grow. Keep to the run's own data.* settings."
            raise ShoalError(
                f"model.{name}={given} is less than the {needed:,} that the data needs.\n{fix}"
            )


def check_tokens(model: nn.Module, data: Data, name: str) -> None:
    """Refuses a token that has no embedding. One that is only in the vocabulary does no harm."""
    try:
        layer: Any = (components.optional_method(model, "get_input_embeddings") or list)()
    except NotImplementedError:  # transformers' answer for a model that has none, such as ResNet
        return
    needed = data.model_arguments.get("vocab_size", 0)
    if needed > (rows := getattr(layer, "num_embeddings", needed)):
        methods = [components.optional_method(each, "largest_token") for each in data.datasets()]
        if (largest := max(m() if m else needed - 1 for m in methods)) >= rows:
            raise ShoalError(
                f"The data has the token {largest:,}, and {name} has only {rows:,} tokens.\n"
                "Try the model's own tokenizer, or resize its embeddings in a model._target_."
            )


def _tokenizer_within(model: nn.Module, config: Config) -> dict[str, str]:
    """The tokenizer of the pretrained model that a user's module holds, in place of bytes."""
    parts = transformers_models(model).values() if _takes_bytes(config) else ()
    names = {part.name_or_path for part in parts if pretrained_parameters(part)} - {""}
    with hub.pinned(config.revisions):
        found = [name for name in names if any(files.find(name, f) for f in _TOKENIZER_FILES)]
    return {"data.tokenizer": found[0]} if len(found) == 1 else {}


def _takes_bytes(config: Config) -> bool:
    node = config.data.node
    return str(node.get("_target_")).startswith("shoal.") and node.get("tokenizer") == "bytes"


def apply_defaults(
    config: Config, model: Any, overridden: Collection[str], notices: list[str]
) -> set[str]:
    """Sets its `config_defaults()` where the user has set nothing. Returns those keys."""
    method = components.optional_method(model, "config_defaults")
    defaults = method() if method else _tokenizer_within(model, config)
    nodes = {"data": config.data.node, "optimizer": config.optimizer, "scheduler": config.scheduler}
    applied: dict[str, Any] = {}
    for key, value in defaults.items():
        group, _, name = key.partition(".")
        if group not in nodes or key in KEYS:
            raise ShoalError(
                f"{type(model).__name__}.config_defaults() cannot set {key}.\nKeep to the "
                "arguments of the data, the optimizer and the scheduler, and set the rest in YAML."
            )
        node = nodes[group]
        takes = components.parameters_of(components.locate(node.get("_target_"), group))
        if key not in overridden and name in takes and _is_open(group, node, takes[name]):
            applied |= {} if node.get(name) == value else {key: value}
            node[name] = value
    if applied:
        notices.append(
            f"{type(model).__name__} takes {as_overrides(applied)}, unless you set others."
        )
    return set(applied)


def _is_open(group: str, node: Node, parameter: inspect.Parameter) -> bool:
    """Whether the argument is as Shoal's default option has it, or else as its own option does.

    Another default in a user's own signature is that user's choice.
    """
    name, options = parameter.name, built_in.options(group).values()
    own = [option for option in options if option.get("_target_") == node["_target_"]]
    order = [built_in.default_option(group), *own]
    stating = (option for option in (order[::-1] if group == "data" else order) if name in option)
    usual = next((option[name] for option in stating), None)
    is_plain = bool(own) or parameter.default in (usual, None, parameter.empty)
    return is_plain and node.get(name, usual) == usual


def _build_without_data(
    config: Config, overridden: Collection[str], saved: Checkpoint | None
) -> nn.Module | None:
    """Builds a model that may have defaults for the data, if it needs no sizes from the data."""
    target = components.locate(config.model["_target_"], "model")
    parameters = components.parameters_of(target)
    sizes = [parameters[name] for name in MODEL_ARGUMENTS if name in parameters]
    has_defaults = components.optional_method(target, "config_defaults")
    may_have_tokenizer = not sizes and _takes_bytes(config)
    if not (has_defaults or may_have_tokenizer) or any(p.default is p.empty for p in sizes):
        return None
    node = {k: v for k, v in config.model.items() if k not in MODEL_ARGUMENTS or v is not None}
    node = components.check("model", node, overridden)
    return builders.build_deferred_model(node, config.seed, config.revisions, saved)


def fit_task(config: Config, task: Any, model: nn.Module, data: Data) -> None:
    """Refuses a task that is not for this data or model, and stores what it has chosen for them."""
    kind = str(getattr(data.source, "kind", None))
    if kind in _TASK_FOR and kind not in getattr(task, "data_kinds", [kind]):
        raise ShoalError(
            f"{type(task).__name__} is not a task for {kind.replace('_', ' ')}.\n"
            f"Try {_TASK_FOR[kind]}."
        )
    config.task |= (components.optional_method(task, "fit_to") or (lambda *_: None))(
        model, data.source
    ) or {}


def check_model_and_data(
    config: Config,
    overridden: Collection[str],
    typed: Collection[str],
    saved: Checkpoint | None,
    notices: list[str],
) -> tuple[nn.Module, Data]:
    """Builds both, and completes their settings in `config`.

    The model is asked for its defaults first where it can be, since preparing data can take hours.
    Those replace a value that a user's file only repeats, and so yield to the `typed` keys alone.
    """
    if (early := _build_without_data(config, overridden, saved)) is not None:
        apply_defaults(config, early, typed, notices)
        del early
    given = config.model

    def build() -> tuple[nn.Module, Data]:
        data = check_data(config, overridden, saved, notices)
        _check_modality(components.locate(given["_target_"], "model"), given["_target_"], data)
        offered = data.model_arguments | ({"class_names": data.classes} if data.classes else {})
        offered |= (components.optional_method(data.source, "model_arguments") or dict)()
        config.model = components.check("model", given, overridden, offered)
        _check_sizes(config.model, data.model_arguments, is_saved=saved is not None)
        return builders.build_model(config, data.classes, saved), data

    model, data = build()
    if any(key.startswith("data.") for key in apply_defaults(config, model, typed, notices)):
        model, data = build()
    former_balance.convert(config, model, saved)
    check_tokens(model, data, config.model.get("name") or type(model).__name__)
    notices += (components.optional_method(data.source, "notices") or list)()
    return model, data
