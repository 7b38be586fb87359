"""Builds the parts that a checked config names: once to try them, and once to train."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from shoal.strategies.deferred import build_deferred
from shoal.strategies.errors import ShoalError
from shoal.trainer.components import blaming, factory, locate, parameters_of
from shoal.trainer.schema import Config, Node


def build_model(config: Config) -> nn.Module:
    """The model, with weights that take no memory until a strategy asks for them."""
    build = factory(config.model, "model")
    with blaming("model", config.model):
        model = build_deferred(build, config.seed)
    if not isinstance(model, nn.Module):
        raise ShoalError(
            f"model._target_={config.model['_target_']} gave a {type(model).__name__}.\n"
            "Make it return a torch.nn.Module."
        )
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ShoalError(
                f"{name} belongs to a lazy layer, whose size is not known yet.\n"
                "Give the layer its sizes, or call the model once before returning it."
            )
    return model


def build_optimizer(config: Config, parameters: Iterable[nn.Parameter]) -> Optimizer:
    with blaming("optimizer", config.optimizer):
        optimizer: Optimizer = factory(config.optimizer, "optimizer")(list(parameters))
    return optimizer


def needs_total_steps(config: Config) -> bool:
    target = locate(config.scheduler["_target_"], "scheduler")
    return "total_steps" in parameters_of(target) and "total_steps" not in config.scheduler


def build_scheduler(config: Config, optimizer: Optimizer, total_steps: int | None) -> Any:
    extra = {"total_steps": total_steps} if needs_total_steps(config) else {}
    with blaming("scheduler", config.scheduler):
        scheduler = factory(config.scheduler, "scheduler")(optimizer, **extra)
    if isinstance(scheduler, ReduceLROnPlateau):
        raise ShoalError(
            "The scheduler is stepped after every optimizer step, with no metric, which "
            "ReduceLROnPlateau cannot work with.\nTry scheduler=cosine."
        )
    return scheduler


def _build_each(group: str, nodes: dict[str, Node]) -> list[Any]:
    built = []
    for name, node in nodes.items():
        with blaming(f"{group}.{name}", node):
            built.append(factory(node, f"{group}.{name}")())
    return built


def build_callbacks(config: Config) -> list[Any]:
    return _build_each("callbacks", config.callbacks)


def build_loggers(config: Config) -> list[Any]:
    """A logger with no `save_dir` of its own writes to the run's folder."""
    nodes = {}
    for name, node in config.logger.items():
        takes_folder = "save_dir" in parameters_of(locate(node["_target_"], f"logger.{name}"))
        nodes[name] = {"save_dir": config.run_dir} | node if takes_folder else node
    return _build_each("logger", nodes)
