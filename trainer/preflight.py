"""The checks that need the data, the model or the devices. They run once, before the ranks."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from shoal.strategies.errors import ShoalError
from shoal.trainer import (
    builders,
    components,
    duration,
    machine,
    noise,
    parallelism,
    tasks,
    weights,
)
from shoal.trainer.checkpoints.fitting import fit_to_checkpoint
from shoal.trainer.commands.saved_model import HF_MODEL, TEXT_DATA, own_files
from shoal.trainer.data.fingerprint import describe
from shoal.trainer.data.sources import Data, open_data
from shoal.trainer.events import Notice, Send
from shoal.trainer.plan import Placement, Plan, Start
from shoal.trainer.planning import questions
from shoal.trainer.schema import Config, DataConfig, as_text

_LOADER_KEYS = [key for key in DataConfig.model_fields if key != "val"]
_USUAL_LR, _FINE_TUNING_LR = 0.003, 5e-5
_MODEL_FOR = {"vocab_size": ("tokens", "transformer"), "num_classes": ("images", "efficientnet")}


def _check_data(config: Config, overridden: Collection[str], notices: list[str]) -> Data:
    settings = config.data
    offered = {key: getattr(settings, key) for key in _LOADER_KEYS} | {"seed": config.seed}
    offered["val_batch_size"] = settings.val_batch_size or settings.batch_size
    node = components.check("data", settings.node, overridden, notices, offered)
    settings.node.clear()
    settings.node.update(node)
    if settings.val is not None:
        settings.val = components.check("data.val", settings.val, overridden, notices, offered)
    data = open_data(config, prepare=True)
    if data.module is not None:
        notices += [
            f"data.{key}={as_text(getattr(settings, key))} has no effect: {node['_target_']} makes "
            "its own loaders, and has no such argument."
            for key in _LOADER_KEYS
            if f"data.{key}" in overridden and key not in node
        ]
    if data.val is None and config.trainer.limit_val_batches != 0:
        notices.append("There is no validation data, so the run is not validated.")
    if (
        isinstance(data.val, list | tuple)
        and len(data.val) > 1
        and isinstance(data.val[0], DataLoader)
    ):
        notices.append(f"The {len(data.val)} validation loaders are scored together, as one.")
    stream = getattr(data.train, "dataset", None)
    if data.module is None and isinstance(stream, IterableDataset) and settings.num_workers > 1:
        notices.append(
            f"Each of the {settings.num_workers} loader workers reads the whole stream, unless "
            f"{type(stream).__name__} splits itself by torch.utils.data.get_worker_info()."
        )
    return data


def _check_pretrained(config: Config, overridden: Collection[str], notices: list[str]) -> None:
    """A Hugging Face model brings its tokenizer, and needs a gentler rate."""
    if config.model["_target_"] != HF_MODEL:
        return
    name, data = config.model.get("name"), config.data.node
    is_default = data.get("tokenizer") == "bytes" and "data.tokenizer" not in overridden
    if data.get("_target_") == TEXT_DATA and is_default:
        data["tokenizer"] = name
    is_usual = config.optimizer.get("lr") == _USUAL_LR and "optimizer.lr" not in overridden
    if is_usual and config.model.get("pretrained"):
        config.optimizer["lr"] = _FINE_TUNING_LR
        notices.append(f"Fine-tuning at optimizer.lr={_FINE_TUNING_LR:g}, as none is set.")


def _check_kind(config: Config, facts: Mapping[str, int]) -> None:
    """A built-in model on the other kind of data."""
    name, source = config.model["_target_"], config.data.node["_target_"]
    if not (name.startswith("shoal.") and source.startswith("shoal.")):
        return
    if name == HF_MODEL:
        config.model.setdefault("vocab_size", None)
    for fact in (facts.keys() & _MODEL_FOR.keys()) - config.model.keys():
        kind, model = _MODEL_FOR[fact]
        raise ShoalError(f"The data is {kind}, which {name} does not take.\nTry model={model}.")


def _check_facts(model: Mapping[str, Any], facts: Mapping[str, int], is_saved: bool) -> None:
    for name, needed in facts.items():
        if isinstance(given := model.get(name), int) and given < needed:
            fix = f"Try model.{name}=null, which takes it from the data."
            if is_saved:
                fix = "The saved model cannot grow. Keep to the run's own data.* settings."
            raise ShoalError(
                f"model.{name}={given} is less than the {needed:,} that the data needs.\n{fix}"
            )


def _check_optimization(config: Config, model: nn.Module, task: Any, steps: int | None) -> None:
    parameters = [*model.parameters(), *(task.parameters() if isinstance(task, nn.Module) else ())]
    if not any(parameter.requires_grad for parameter in parameters):
        raise ShoalError(
            f"{config.model['_target_']} has no parameter to train.\nAdd or unfreeze some."
        )
    if steps is None and builders.needs_total_steps(config):
        raise ShoalError(
            "The scheduler needs the run's length in steps, which is not known in advance.\n"
            "Set trainer.max_steps, or try scheduler=constant."
        )
    builders.build_scheduler(config, builders.build_optimizer(config, parameters), steps)


def _check_add_ons(config: Config, overridden: Collection[str], notices: list[str]) -> list[Any]:
    for group, nodes in (("callbacks", config.callbacks), ("logger", config.logger)):
        for name, node in nodes.items():
            nodes[name] = components.check(
                f"{group}.{name}", node, overridden, notices, supplied=["save_dir"]
            )
    return builders.build_callbacks(config)


def _check_monitors(callbacks: list[Any], validates: bool) -> None:
    for callback in callbacks:
        if not validates and str(monitor := getattr(callback, "monitor", "")).startswith("val_"):
            raise ShoalError(
                f"{type(callback).__name__} watches {monitor}, but this run is not validated.\n"
                "Try callbacks=none, or give it validation data and trainer.limit_val_batches=null."
            )


def _idle_optimization(config: Config, steps: int | None) -> Iterator[str]:
    if config.trainer.gradient_clip_algorithm != "norm" and not config.trainer.gradient_clip_val:
        yield "trainer.gradient_clip_algorithm has no effect without trainer.gradient_clip_val."
    if steps and isinstance(warmup := config.scheduler.get("warmup_steps"), int) and warmup > steps:
        yield f"scheduler.warmup_steps={warmup} outlasts the run, so optimizer.lr is never reached."


def preflight(
    config: Config,
    overridden: Collection[str],
    given: Placement | None,
    start: Start | None,
    send: Send,
) -> Plan:
    """`overridden` are the keys set on the command line. A job of several launchers is `given`."""
    noise.forward_warnings(send, keep_others=False)
    placement = given or machine.place(config)
    notices = list(parallelism.idle_settings(config))
    check = partial(components.check, overridden=overridden, notices=notices)
    duration.fill_limits(config.trainer)

    # What is quick to check goes first, since preparing the data can take hours.
    components.locate(config.model.get("_target_"), "model")
    config.task = check("task", tasks.normal_form(config.task))
    task = tasks.build_task(config.task)
    config.optimizer = check("optimizer", config.optimizer, supplied=["params"])
    config.scheduler = check("scheduler", config.scheduler, supplied=["optimizer", "total_steps"])
    callbacks = _check_add_ons(config, overridden, notices)
    _check_pretrained(config, overridden, notices)
    if start is None and config.init_from is not None:
        config.init_from = weights.pin(config.init_from)

    with own_files(config, start.checkpoint if start else None):
        builders.import_for(config.model)
        data = _check_data(config, overridden, notices)
        _check_kind(config, data.facts)
        config.model = check("model", config.model, offered=data.facts)
        _check_facts(config.model, data.facts, is_saved=start is not None)
        model = builders.build_model(config, data.classes, is_new=start is None)
    batch_size = getattr(data.train, "batch_size", None)
    open_keys, balance = questions.open_keys(config), None
    if start and not start.only_scores:
        facts = start.checkpoint.facts
        is_settled = questions.recall(config, facts, placement.ranks)
        balance = facts.balance if is_settled else None
    else:
        is_settled = start is not None
    layout = parallelism.plan_split(config, placement, model, batch_size, balance)
    notices += parallelism.idle_herring(config, placement, layout)
    steps, own_words = None, None
    if start is None or not start.only_scores:
        duration.check_limits(config.trainer, data.train, data.val)
        _check_monitors(callbacks, data.val is not None and config.trainer.limit_val_batches != 0)
        steps = duration.total_steps(config.trainer, data.train)
        _check_optimization(config, model, task, steps)
        notices += _idle_optimization(config, steps)
        with components.blaming("data", config.data.node):
            own_words = describe(data.train, most=16)
    with components.blaming("data", config.data.node):
        val_words = describe(data.val, most=16) if config.trainer.limit_val_batches != 0 else None
        words = f"{describe(data.train)}, and {describe(data.val)} held out" if given else None

    plan = Plan(
        config,
        placement,
        layout,
        steps,
        sum(parameter.numel() for parameter in model.parameters()),
        getattr(task, "counts_tokens", False),
        data.classes,
        machine.versions(),
        machine.hardware(placement),
        words,
        own_words,
        val_words,
        start,
        open_keys=open_keys,
        question=None if is_settled else questions.of_a_run(config, open_keys, placement, layout),
    )
    if start is not None:
        plan = fit_to_checkpoint(plan, model, data, notices)
    for text in notices:
        send(Notice(text))
    return plan


def preflight_survey(
    asked: Config,
    config: Config,
    overridden: Collection[str],
    given: Placement | None,
    start: None,
    send: Send,
) -> Plan:
    """For `shoal plan`: `config` is the job that measures, and `asked` the one to plan for."""
    if given is None:
        given, per_machine, present = machine.place_survey(asked)
        ranks, config.trainer.num_nodes = per_machine * asked.trainer.num_nodes, 1
        config.trainer.devices = given.devices if given.accelerator == "cuda" else given.ranks
    else:
        ranks, per_machine, present = given.ranks, given.local_ranks, given.ranks
    plan = preflight(config, overridden, given, start, send)
    question = questions.of_a_survey(asked, overridden, ranks, per_machine)
    hardware = plan.hardware | {"devices": present}
    return replace(plan, question=question, only_plans=True, hardware=hardware)
