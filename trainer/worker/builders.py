"""Builds the components that a config names: in the preflight check, and again on each rank."""

import inspect
import itertools
import sys
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.hooks import RemovableHandle

from shoal.strategies.errors import ShoalError, not_a_choice
from shoal.strategies.model.deferred_init import record_constructor, use_pretrained_weights
from shoal.strategies.model.pretrained import mark_float32, pretrained_parameters
from shoal.strategies.packages import adopted
from shoal.trainer.checkpoints import assets, catalog
from shoal.trainer.checkpoints.weights import initialise, of_checkpoint
from shoal.trainer.config.components import (
    check,
    factory,
    locate,
    optional_method,
    parameters_of,
    wrap_build_errors,
)
from shoal.trainer.config.monitor import mode_of
from shoal.trainer.config.schema import Config, Node
from shoal.trainer.protocol.checkpoint import Checkpoint
from shoal.trainer.system import hub
from shoal.trainer.tuning import lora, param_groups
from shoal.trainer.tuning.freezing import freeze
from shoal.trainer.tuning.patterns import parameters_matching

Construct = Callable[[Callable[[], nn.Module], int], nn.Module]  # from a factory and a seed

MAX_PARAMETER_TENSORS = 100_000
NOT_BY_LIGHTNING = sys.maxsize  # as the `frequency` of a scheduler that `Monitor` steps


def _limiting_parameters(node: Node) -> RemovableHandle:
    """Ends a constructor that would go on for hours, as one of a million layers does."""
    count = itertools.count(1)

    def count_one(*_: Any) -> None:
        if next(count) > MAX_PARAMETER_TENSORS:
            raise ShoalError(
                f"{node['_target_']} makes more than {MAX_PARAMETER_TENSORS:,} parameter tensors, "
                "which is Shoal's limit.\nCheck the model.* settings, such as its number of layers."
            )

    return nn.modules.module.register_module_parameter_registration_hook(count_one)


def build_deferred_model(
    node: Node,
    seed: int,
    revisions: list[str],
    saved: Checkpoint | None = None,
    construct: Construct = record_constructor,
) -> nn.Module:
    """Builds the model with deferred initialisation: its weights take no memory until needed.

    If its class has `from_assets`, it is built from the asset files of the checkpoint `saved`.
    """
    from_assets = optional_method(locate(node["_target_"], "model"), "from_assets")
    folder = assets.folder_of(saved)
    build = factory(node, "model", partial(from_assets, folder) if from_assets and folder else None)
    with wrap_build_errors("model", node), _limiting_parameters(node), hub.pinned(revisions):
        model = adopted(construct(build, seed))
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


def _start_from_given_weights(
    model: nn.Module, config: Config, classes: list[str] | None
) -> set[nn.Parameter]:
    """Takes `init_from`, or else the pretrained weights. Returns the parameters that those lack."""
    if config.init_from is not None:
        return set(map(model.get_parameter, initialise(model, config.init_from, classes)))
    with wrap_build_errors("model", config.model):
        use_pretrained_weights(model)
    pretrained = pretrained_parameters(model)
    new = {parameter for parameter in model.parameters() if parameter.requires_grad} - pretrained
    # Beside frozen weights alone, what is new may be a whole student, and not a head.
    is_head = 2 * sum(p.numel() for p in new) < sum(p.numel() for p in pretrained)
    return new if is_head or any(p.requires_grad for p in pretrained) else set()


def build_model(
    config: Config,
    classes: list[str] | None,
    saved: Checkpoint | None,
    construct: Construct = record_constructor,
) -> nn.Module:
    """Builds the model. A checkpoint has all of its weights, unless it is one of LoRA."""
    whole = None if config.lora.rank else saved
    model = build_deferred_model(config.model, config.seed, config.revisions, whole, construct)
    untrained = set() if whole else _start_from_given_weights(model, config, classes)
    if config.trainer.precision == "bf16-true":
        mark_float32(model)
    if config.lora.rank:
        keys = of_checkpoint(saved).shapes if saved and catalog.is_here(saved) else ()
        lora.add(model, config.lora, untrained, config.seed, keys)
    freeze(model, parameters_matching(model, config.freeze, "freeze"))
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


def build_optimizer(config: Config, parameters: Iterable[Any]) -> Optimizer:
    with wrap_build_errors("optimizer", config.optimizer):
        optimizer: Optimizer = factory(config.optimizer, "optimizer")(list(parameters))
    return optimizer


def needs_total_steps(config: Config) -> bool:
    """Whether the scheduler takes a `total_steps` that the config does not give."""
    target = locate(config.scheduler["_target_"], "scheduler")
    return "total_steps" in parameters_of(target) and "total_steps" not in config.scheduler


def scheduler_interval(node: Node) -> tuple[Node, str | None]:
    """Takes Shoal's key `interval` off the node, unless the scheduler has such an argument."""
    if "interval" not in node or "interval" in parameters_of(
        locate(node.get("_target_"), "scheduler")
    ):
        return node, None
    if node["interval"] not in ("step", "epoch"):
        raise not_a_choice("scheduler.interval", node["interval"], ["step", "epoch"])
    return {name: value for name, value in node.items() if name != "interval"}, node["interval"]


def check_scheduler(node: Node, overridden: Collection[str]) -> Node:
    node, interval = scheduler_interval(node)
    supplied = ["optimizer", "total_steps", "max_lr"]
    checked = check("scheduler", node, overridden, supplied=supplied)
    return checked | ({"interval": interval} if interval else {})


def build_optimization(
    config: Config, model: nn.Module, parameters: Iterable[nn.Parameter], total_steps: int | None
) -> dict[str, Any]:
    """Returns the optimizer and its scheduler, as `configure_optimizers` does."""
    optimizer = build_optimizer(config, param_groups.grouped(config, model, parameters))
    param_groups.check_settings(config, optimizer)
    node, interval = scheduler_interval(config.scheduler)
    target = locate(node["_target_"], "scheduler")
    extra: Node = {"total_steps": total_steps} if needs_total_steps(config) else {}
    if extra and interval == "epoch":
        raise ShoalError(
            f"{node['_target_']} is given the run's length in steps, so it cannot go by epochs.\n"
            "Try scheduler.interval=step."
        )
    if "max_lr" in parameters_of(target) and "max_lr" not in node:
        extra["max_lr"] = [group["lr"] for group in optimizer.param_groups]
    if isinstance(target, type) and issubclass(target, ReduceLROnPlateau) and "mode" not in node:
        extra["mode"] = mode_of(config.monitor, config.monitor_mode)
    with wrap_build_errors("scheduler", node):
        scheduler = factory(node, "scheduler")(optimizer, **extra)
    stepping = {"scheduler": scheduler, "interval": interval or "step"}
    if isinstance(scheduler, ReduceLROnPlateau):
        stepping |= {"interval": "epoch", "frequency": NOT_BY_LIGHTNING, "monitor": config.monitor}
    return {"optimizer": optimizer, "lr_scheduler": stepping}


def build_each(group: str, nodes: dict[str, Node]) -> list[Any]:
    built = []
    for name, node in nodes.items():
        with wrap_build_errors(f"{group}.{name}", node):
            built.append(adopted(factory(node, f"{group}.{name}")()))
    return built


def build_callbacks(config: Config) -> list[Any]:
    return build_each("callbacks", config.callbacks)
