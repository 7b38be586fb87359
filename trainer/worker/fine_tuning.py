"""The defaults of a run that starts from pretrained weights. Shoal's own suit a new model."""

import inspect
from collections.abc import Collection, Sized
from typing import Any

from torch import nn

from shoal.strategies.model.pretrained import pretrained_parameters
from shoal.trainer.config import built_in, components
from shoal.trainer.config.monitor import mode_of
from shoal.trainer.config.schema import Config
from shoal.trainer.config.values import as_overrides
from shoal.trainer.data.loaders import Data
from shoal.trainer.system.tracebacks import is_user_code
from shoal.trainer.worker.lightning_module import has_own_steps
from shoal.trainer.worker.module_checks import has_own_optimizer, is_manual

_RATE, _LORA_FACTOR, _SGD_FACTOR = 5e-5, 4, 20
_LARGEST_ADAPTIVE_RATE = 0.01  # an optimizer whose default is larger does not take Adam's rates


def _rate(config: Config, has_adapter: bool, usual_rate: float) -> float | None:
    """The learning rate for this optimizer, unless the user's own class states one."""
    target = components.locate(config.optimizer["_target_"], "optimizer")
    if (parameter := components.parameters_of(target).get("lr")) is None:
        return None
    usual = [option["lr"] for option in built_in.options("optimizer").values()]
    if config.optimizer.get("lr", usual[0]) not in usual:  # an experiment has set it
        return None
    rate = usual_rate * (_LORA_FACTOR if has_adapter else 1)
    if config.optimizer["_target_"] == built_in.options("optimizer")["sgd"]["_target_"]:
        return rate * _SGD_FACTOR
    if not isinstance(parameter.default, float):
        return rate
    is_own = is_user_code(getattr(inspect.getmodule(target), "__file__", None) or "")
    return None if is_own or parameter.default > _LARGEST_ADAPTIVE_RATE else rate


def _is_on_users_data(config: Config) -> bool:
    node, options = config.data.node, built_in.options("data").values()
    return bool(node.get("path")) or all(node["_target_"] != o["_target_"] for o in options)


def _set_monitor(config: Config, name: str, stated: Collection[str]) -> None:
    """Callbacks that have taken the default from `monitor` follow it."""
    for key, node in config.callbacks.items():
        if node.get("monitor") == config.monitor and f"callbacks.{key}.monitor" not in stated:
            node |= {"monitor": name, "mode": mode_of(name, config.monitor_mode)}
    config.monitor = name


def apply(
    config: Config, model: nn.Module, task: Any, data: Data, stated: Collection[str]
) -> str | None:
    """Changes the settings of a new run that are not among the `stated` keys. Returns a notice."""
    if not (pretrained := pretrained_parameters(model)):
        return None
    values: dict[str, Any] = {}
    own = None if has_own_steps(model) else components.optional_method(task, "fine_tuning_defaults")
    usual: dict[str, Any] = {"optimizer.lr": _RATE, "trainer.max_epochs": 1} | (
        own(model, data.source) if own else {}
    )
    trainer, has_recipe = config.trainer, has_own_optimizer(model)
    has_adapter = any(".lora_" in name for name, _ in model.named_parameters())  # or the user's
    adapts = has_adapter or any(parameter.requires_grad for parameter in pretrained)
    if (
        adapts
        and not has_recipe
        and "optimizer.lr" not in stated
        and (rate := _rate(config, has_adapter, usual["optimizer.lr"]))
    ):
        values["optimizer.lr"] = config.optimizer["lr"] = rate
    if _is_on_users_data(config):
        limits = (trainer.max_steps, trainer.max_epochs, trainer.max_time, trainer.min_steps)
        has_end = isinstance(getattr(data.train, "dataset", data.train), Sized)
        if limits == (None,) * 4 and has_end:
            values["trainer.max_epochs"] = trainer.max_epochs = max(
                trainer.min_epochs or 0, usual["trainer.max_epochs"]
            )
        is_open = trainer.gradient_clip_val is None and "trainer.gradient_clip_val" not in stated
        if is_open and not (has_recipe or is_manual(model)):
            values["trainer.gradient_clip_val"] = trainer.gradient_clip_val = 1.0
    is_default = (config.monitor, config.monitor_mode) == (
        "val_loss",
        "auto",
    ) and "monitor" not in stated
    if (
        "monitor" in usual
        and is_default
        and data.val is not None
        and trainer.limit_val_batches != 0
    ):
        _set_monitor(config, values.setdefault("monitor", usual["monitor"]), stated)
    return f"Fine-tuning takes {as_overrides(values)}, unless you set others." if values else None
