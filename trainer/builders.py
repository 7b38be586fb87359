"""Builds the parts that a checked config names: once to try them, and once to train."""

from collections.abc import Iterable
from typing import Any

from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from shoal.models.hf_causal_lm import HFCausalLM, import_layers
from shoal.strategies.deferred import build_deferred, start_from
from shoal.strategies.errors import ShoalError
from shoal.trainer.commands.saved_model import HF_MODEL, TEXT_DATA, TOKENIZER
from shoal.trainer.components import blaming, factory, locate, parameters_of
from shoal.trainer.data.tokenizer import load_tokenizer
from shoal.trainer.schema import Config, Node
from shoal.trainer.weights import initialise


def import_for(node: Node) -> None:
    """Or transformers would be imported on the meta device. This also checks the model's name."""
    if node["_target_"] == HF_MODEL:
        with blaming("model", node):
            import_layers(None if (name := node.get("name")) is None else str(name))


def build_bare(node: Node, seed: int) -> nn.Module:
    """The model, with weights that take no memory until a strategy asks for them."""
    build = factory(node, "model")
    import_for(node)
    with blaming("model", node):
        model = build_deferred(build, seed)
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


def build_model(config: Config, classes: list[str] | None = None, is_new: bool = True) -> nn.Module:
    """One that `is_new` starts from `init_from`, or else from its pretrained weights."""
    model = build_bare(config.model, config.seed)
    if is_new and config.init_from is not None:
        initialise(model, config.init_from, classes)
    elif is_new and isinstance(model, HFCausalLM):
        with blaming("model", config.model):
            start_from(model, model.pretrained_weights())
    return model


def assets_for(config: Config, model: nn.Module) -> dict[str, str]:
    """The files, by name, that a checkpoint needs besides its tensors to be of use."""
    files = model.assets() if isinstance(model, HFCausalLM) else {}
    node = config.data.node
    if node["_target_"] == TEXT_DATA:
        text = load_tokenizer(node.get("tokenizer")).definition
        if files and files.get(TOKENIZER) != text:  # the other files describe the model's own
            files = {"config.json": files["config.json"]}
        files |= {TOKENIZER: text} if text else {}
    return files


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


def build_loggers(config: Config, first_step: int = 0) -> list[Any]:
    """A logger with no `save_dir` of its own writes to the run's folder.

    TensorBoard is told to forget what an earlier attempt logged from `first_step` on.
    """
    nodes = {}
    for name, node in config.logger.items():
        target = locate(node["_target_"], f"logger.{name}")
        extra: Node = {"save_dir": config.run_dir} if "save_dir" in parameters_of(target) else {}
        if isinstance(target, type) and issubclass(target, TensorBoardLogger):
            extra["purge_step"] = first_step
        nodes[name] = extra | node
    return _build_each("logger", nodes)
