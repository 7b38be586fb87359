"""Builds the components that a config names: in the preflight check, and again on each rank."""

import inspect
import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.hooks import RemovableHandle

from shoal.strategies.errors import ShoalError
from shoal.strategies.model.deferred_init import record_constructor, use_pretrained_weights
from shoal.trainer.checkpoints import assets
from shoal.trainer.checkpoints.weights import initialise
from shoal.trainer.config.components import (
    factory,
    locate,
    optional_method,
    parameters_of,
    wrap_build_errors,
)
from shoal.trainer.config.schema import Config, Node
from shoal.trainer.protocol.checkpoint import Checkpoint

MAX_PARAMETER_TENSORS = 100_000


def _limiting_parameters(node: Node) -> RemovableHandle:
    """Ends a constructor that would go on for hours, as one of a million layers does."""
    count = itertools.count(1)

    def check(*_: Any) -> None:
        if next(count) > MAX_PARAMETER_TENSORS:
            raise ShoalError(
                f"{node['_target_']} makes more than {MAX_PARAMETER_TENSORS:,} parameter tensors, "
                "which is Shoal's limit.\nCheck the model.* settings, such as its number of layers."
            )

    return nn.modules.module.register_module_parameter_registration_hook(check)


def build_deferred_model(node: Node, seed: int, saved: Checkpoint | None = None) -> nn.Module:
    """Builds the model with deferred initialisation: its weights take no memory until needed.

    If its class has `from_assets`, it is built from the asset files of the checkpoint `saved`.
    """
    from_assets = optional_method(locate(node["_target_"], "model"), "from_assets")
    folder = assets.folder_of(saved)
    build = factory(node, "model", partial(from_assets, folder) if from_assets and folder else None)
    with wrap_build_errors("model", node), _limiting_parameters(node):
        model = record_constructor(build, seed)
    if not isinstance(model, nn.Module):
        raise ShoalError(
            f"model._target_={node['_target_']} gave a {type(model).__name__}.\n"
            "Make it return a torch.nn.Module."
        )
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ShoalError(
                f"{name} belongs to a lazy layer, whose size is not known yet.\n"
                "Give the layer its sizes, or call the model once before returning it."
            )
    return model


def build_model(config: Config, classes: list[str] | None, saved: Checkpoint | None) -> nn.Module:
    """Builds the model. A new one starts from `init_from`, or else from its pretrained weights."""
    model = build_deferred_model(config.model, config.seed, saved)
    if saved is None and config.init_from is not None:
        initialise(model, config.init_from, classes)
    elif saved is None:
        with wrap_build_errors("model", config.model):
            use_pretrained_weights(model)
    return model


class _BareLoss(nn.Module):
    """A task made from a loss function or a loss module."""

    def __init__(self, loss: Callable[[Any, Any], Any]) -> None:
        super().__init__()
        self.loss = loss


def mark_loss_function(node: Node) -> Node:
    """Adds `_partial_` to a task whose target is the loss function itself, and not a factory."""
    target = locate(node.get("_target_"), "task")
    if not inspect.isfunction(target):
        return node
    leading = list(parameters_of(target).values())[:2]
    unfilled = [p for p in leading if p.default is p.empty and p.name not in node]
    return node | {"_partial_": True} if len(unfilled) == 2 else node


def build_task(node: Node) -> Any:
    """Builds the task. A target that gives a bare loss is wrapped in one."""
    with wrap_build_errors("task", node):
        task = factory(node, "task")()
    if callable(getattr(task, "loss", None)):
        return task
    if (reduction := node.get("reduction", getattr(task, "reduction", None))) in ("sum", "none"):
        raise ShoalError(
            f"A loss with reduction={reduction} would depend on how the batch is split.\n"
            "Try task.reduction=mean, or a task whose loss returns (sum, count of targets)."
        )
    if callable(task):
        return _BareLoss(task)
    raise ShoalError(
        f"The task {node['_target_']} has no loss.\n"
        "Give it a method loss(output, target) that returns (sum, count of targets)."
    )


def build_optimizer(config: Config, parameters: Iterable[nn.Parameter]) -> Optimizer:
    with wrap_build_errors("optimizer", config.optimizer):
        optimizer: Optimizer = factory(config.optimizer, "optimizer")(list(parameters))
    return optimizer


def needs_total_steps(config: Config) -> bool:
    """Whether the scheduler takes a `total_steps` that the config does not give."""
    target = locate(config.scheduler["_target_"], "scheduler")
    return "total_steps" in parameters_of(target) and "total_steps" not in config.scheduler


def build_scheduler(config: Config, optimizer: Optimizer, total_steps: int | None) -> Any:
    extra = {"total_steps": total_steps} if needs_total_steps(config) else {}
    with wrap_build_errors("scheduler", config.scheduler):
        scheduler = factory(config.scheduler, "scheduler")(optimizer, **extra)
    if isinstance(scheduler, ReduceLROnPlateau):
        raise ShoalError(
            "The scheduler is stepped after every optimizer step, with no metric, which "
            "ReduceLROnPlateau cannot work with.\nTry scheduler=cosine."
        )
    return scheduler


def build_each(group: str, nodes: dict[str, Node]) -> list[Any]:
    built = []
    for name, node in nodes.items():
        with wrap_build_errors(f"{group}.{name}", node):
            built.append(factory(node, f"{group}.{name}")())
    return built


def build_callbacks(config: Config) -> list[Any]:
    return build_each("callbacks", config.callbacks)
