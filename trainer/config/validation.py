"""Checks a composed config against the schema, and words each mistake with a fix."""

from collections.abc import Sequence
from typing import Any, get_args

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from shoal.strategies.errors import ShoalError, closest, not_a_choice
from shoal.strategies.options import check_chunks, check_precision
from shoal.strategies.parallel.layout import Schedule, check_settings
from shoal.trainer.config import units
from shoal.trainer.config.keys import Section
from shoal.trainer.config.monitor import mode_of
from shoal.trainer.config.schema import Config, StrategyConfig
from shoal.trainer.config.values import as_text

_PRECISION_NAMES = {"32": "32-true", "64": "64-true", "bf16": "bf16-mixed", "16": "16-mixed"}
_DTYPE_NAMES = {"bf16": "bfloat16", "fp32": "float32"}
_NOT_PASSED_ON = {
    "strategy": "strategy=ddp",
    "sync_batchnorm": "strategy=ddp_syncbn",
    "default_root_dir": "run_dir=FOLDER",
    "logger": "logger=none",
    "overfit_batches": "trainer.limit_train_batches=1 data.shuffle=false",
    **dict.fromkeys(("plugins", "barebones", "use_distributed_sampler"), ""),
    **dict.fromkeys(("enable_checkpointing", "enable_model_summary"), ""),
    "reload_dataloaders_every_n_epochs": "",
}
_KINDS = {
    "int_type": "a whole number",
    "float_type": "a number",
    "finite_number": "a finite number",
    "bool_type": "true or false",
    "string_type": "text",
    "list_type": "a list",
    "tuple_type": "a list",
    "dict_type": "a group of keys",
    "model_type": "a group of keys",
}
_BOUNDS = {"ge": "{} or more", "gt": "more than {}", "le": "{} at most", "lt": "less than {}"}


def wrong_value(key: str, value: Any, errors: Sequence[Any], example: Any = None) -> ShoalError:
    """Words pydantic's complaints about one value, which are one for each type that it may have."""
    wanted, choices = [], []
    for error in errors:
        context = error.get("ctx", {})
        if error["type"] == "literal_error":
            choices += context["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        elif error["type"] == "string_pattern_mismatch":
            wanted.append("DD:HH:MM:SS")
        else:
            bounds = [text.format(f"{context[n]:g}") for n, text in _BOUNDS.items() if n in context]
            wanted += bounds or [_KINDS.get(error["type"], error["msg"].split("should be ")[-1])]
    if choices and not wanted:
        return not_a_choice(key, as_text(value), choices)
    wanted = list(dict.fromkeys([*wanted, *choices]))
    fix = (
        f"Try {key}={as_text(example)}."
        if example is not None
        else f"Change {key}, or leave it out."
    )
    return ShoalError(f"{key}={as_text(value)} must be {', or '.join(wanted)}.\n{fix}")


def unsupported(key: str) -> str | None:
    """A message if the key is an argument of Lightning's Trainer that Shoal does not pass on."""
    if (
        not key.startswith("trainer.")
        or (name := key.removeprefix("trainer.")) not in _NOT_PASSED_ON
    ):
        return None
    fix = f"Try {_NOT_PASSED_ON[name]}." if _NOT_PASSED_ON[name] else "Leave it out."
    return f"{key} is a setting of Lightning's that Shoal does not take.\n{fix}"


def _unknown_key(key: str, value: Any, section: type[Section]) -> ShoalError:
    if message := unsupported(key):
        return ShoalError(message)
    name = key.rpartition(".")[2]
    guess = closest(name, section.model_fields)
    fix = f"{key.removesuffix(name)}{guess}={as_text(value)}" if guess else "without it"
    return ShoalError(f"{key} is not a config key.\nTry {fix}.")


def _explain(failure: ValidationError, values: dict[str, Any]) -> ShoalError:
    first = failure.errors()[0]
    section: Any = Config
    path = [str(first["loc"][0])]
    inner = getattr(Config.model_fields.get(path[0]), "annotation", None)
    if len(first["loc"]) > 1 and isinstance(inner, type) and issubclass(inner, Section):
        section, values, path = inner, values[path[0]], [*path, str(first["loc"][1])]
    key, name = ".".join(path), path[-1]
    if first["type"] == "missing":
        return ShoalError(f"The config has no {key}.\nSet it, or do not remove it.")
    if first["type"] == "extra_forbidden":
        return _unknown_key(key, values[name], section)
    errors = [error for error in failure.errors() if list(error["loc"][: len(path)]) == path]
    field = section.model_fields[name]
    return wrong_value(key, values[name], errors, None if field.is_required() else field.default)


def parse(values: dict[str, Any]) -> Config:
    """Checks everything that can be checked without importing torch."""
    trainer, strategy = values.get("trainer"), values.get("strategy")
    # The strategies have their own words for these.
    chunks = None if values.get("chunks") == "auto" else values.get("chunks")
    check_chunks(chunks)
    if values.get("memory_limit") is not None:
        units.bytes_in(values["memory_limit"])
    if isinstance(plan := values.get("plan"), dict) and plan.get("link") is not None:
        units.bytes_per_s(plan["link"])
    if isinstance(trainer, dict) and "precision" in trainer:
        check_precision(trainer["precision"], "trainer.precision")
        precision = str(trainer["precision"])
        trainer["precision"] = _PRECISION_NAMES.get(precision, precision)
    if isinstance(strategy, dict):
        if str(strategy.get("wire_dtype")) in _DTYPE_NAMES:
            strategy["wire_dtype"] = _DTYPE_NAMES[strategy["wire_dtype"]]
        balance, stages = strategy.get("balance", "auto"), strategy.get("stages")
        check_settings(get_args(Schedule)[0], balance, stages, "strategy.")
    try:
        config = Config.model_validate(values)
    except ValidationError as failure:
        raise _explain(failure, values) from None
    if "_target_" not in config.strategy.node:
        for name, value in config.strategy.node.items():
            raise _unknown_key(f"strategy.{name}", value, StrategyConfig)
    mode_of(config.monitor, config.monitor_mode)
    for rule in config.param_groups or ():
        numbers = (rule.get(name, 0) for name in ("lr", "weight_decay"))
        if not isinstance(rule.get("match"), str | list) or not all(
            isinstance(n, int | float) and n >= 0 for n in numbers
        ):
            raise ShoalError(
                f"Each of param_groups needs a pattern to match, and numbers of 0 or more; {rule} "
                "is not so.\nWrite it as in 'param_groups=[{match:head,lr:1e-3}]'."
            )
    check_chunks(chunks, config.data.batch_size, key="data.batch_size")
    return config


def resolve(config: DictConfig) -> Any:
    """Returns the config as plain values, with its interpolations filled in."""
    try:
        return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0]
        raise ShoalError(
            f"{error.full_key} has no value: {reason}\nSet {error.full_key}."
        ) from None
