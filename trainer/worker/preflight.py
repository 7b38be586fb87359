"""The preflight check: all that needs the data, the model or the devices to be checked.

It runs once, in a process of its own, before the ranks start.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule
from torch import nn

from shoal.strategies.errors import ShoalError
from shoal.strategies.model.blocks import find_blocks
from shoal.strategies.parallel.layout import Layout
from shoal.trainer.checkpoints import assets, catalog, resume_config, weights
from shoal.trainer.config import components
from shoal.trainer.config.schema import Config
from shoal.trainer.config.servers import check_server_nodes, refuse_planning
from shoal.trainer.config.values import as_text
from shoal.trainer.data.fingerprint import Fingerprint
from shoal.trainer.data.loaders import Data
from shoal.trainer.parallelism import advice, registry
from shoal.trainer.parallelism.spec import StrategySpec
from shoal.trainer.placement import place, place_for_planning
from shoal.trainer.planning import auto, search_space
from shoal.trainer.protocol.events import Notice, Send
from shoal.trainer.protocol.planning import AUTO, SearchSpace
from shoal.trainer.protocol.run_spec import JobRequest, Placement, RunSpec
from shoal.trainer.system import hardware
from shoal.trainer.tuning import lora_base
from shoal.trainer.worker import (
    balancing,
    builders,
    capacity,
    fine_tuning,
    log_capture,
    module_checks,
    run_length,
    teacher,
)
from shoal.trainer.worker.compatibility import check_against_checkpoint
from shoal.trainer.worker.data_checks import use_evaluation_data
from shoal.trainer.worker.lightning_module import has_own_steps
from shoal.trainer.worker.model_checks import (
    apply_defaults,
    check_model_and_data,
    check_tokens,
    fit_task,
)
from shoal.trainer.worker.packing_check import check_packing

# Samples in a fingerprint that a checkpoint stores, and in one that launchers compare.
_STORED, _COMPARED = 16, 256


def _check_optimization(
    config: Config, model: nn.Module, task: Any, steps: int | None, validates: bool
) -> None:
    parameters = [*model.parameters(), *(task.parameters() if isinstance(task, nn.Module) else ())]
    if not any(parameter.requires_grad for parameter in parameters):
        raise ShoalError(
            f"{config.model['_target_']} has no parameter to train.\nAdd or unfreeze some."
        )
    if module_checks.has_own_optimizer(model):
        return
    if steps is None and builders.needs_total_steps(config):
        raise ShoalError(
            "The scheduler needs the run's length in steps, which is not known in advance.\n"
            "Set trainer.max_steps, or try scheduler=constant."
        )
    stepping = builders.build_optimization(config, model, parameters, steps)["lr_scheduler"]
    if "monitor" in stepping and not validates:
        raise ShoalError(
            f"The scheduler watches {config.monitor}, but this run is not validated.\n"
            "Try scheduler=cosine, or give it validation data."
        )


def _check_callbacks_and_loggers(config: Config, overridden: Collection[str]) -> list[Any]:
    for group, nodes in (("callbacks", config.callbacks), ("logger", config.logger)):
        for name, node in nodes.items():
            nodes[name] = components.check(
                f"{group}.{name}", node, overridden, supplied=["save_dir"]
            )
    return builders.build_callbacks(config)


def _check_monitors(callbacks: list[Any], validates: bool) -> None:
    for callback in callbacks:
        if not validates and str(monitor := getattr(callback, "monitor", "")).startswith("val_"):
            raise ShoalError(
                f"{type(callback).__name__} watches {monitor}, but this run is not validated.\n"
                "Try callbacks=none, or give it validation data and trainer.limit_val_batches=null."
            )


def _optimization_notices(config: Config, steps: int | None) -> Iterator[str]:
    """Yields a notice for each clipping or warm-up setting that will not work as meant."""
    if config.trainer.gradient_clip_algorithm != "norm" and not config.trainer.gradient_clip_val:
        yield "trainer.gradient_clip_algorithm has no effect without trainer.gradient_clip_val."
    if not config.lora.rank and config.lora != type(config.lora)():
        yield "The lora.* settings have no effect without lora.rank."
    if steps and isinstance(warmup := config.scheduler.get("warmup_steps"), int) and warmup > steps:
        yield f"scheduler.warmup_steps={warmup} outlasts the run, so optimizer.lr is never reached."


def _notices_of_start(config: Config) -> Iterator[str]:
    """Only weights carry over from `init_from`, so a setting of that run's model may be lacking."""
    if config.init_from and Path(config.init_from).is_dir():
        theirs = catalog.read(Path(config.init_from)).metadata.config["model"]
        for name in (name for name, value in config.model.items() if value is None):
            if theirs.get(name) is not None:
                yield f"Unlike this run, init_from had model.{name}={as_text(theirs[name])}."


def _fingerprints(config: Config, data: Data, trains: bool, is_shared: bool) -> dict[str, Any]:
    """Returns the data's fingerprints, as fields of `RunSpec`.

    Checkpoints store two. If several launchers share the job, they compare a third, which covers
    more samples.
    """
    train, val = Fingerprint(data.train), Fingerprint(data.val)
    validates = config.trainer.limit_val_batches != 0
    with components.wrap_build_errors("data", config.data.node):
        both = is_shared and f"{train.describe(_COMPARED)}, and {val.describe(_COMPARED)} held out"
        return {
            "data_fingerprint": both or None,
            "train_fingerprint": train.describe(_STORED) if trains else None,
            "val_fingerprint": val.describe(_STORED) if validates else None,
        }


def _check_split(
    request: JobRequest,
    strategy: StrategySpec,
    placement: Placement,
    auto_keys: tuple[str, ...],
    model: nn.Module,
    data: Data,
) -> tuple[Layout | None, SearchSpace | None]:
    """Checks the split. Returns a pipeline's layout, and what is left to the planner."""
    config, start = request.config, request.start
    needs_planner, balance = not (request.choice or (start and start.eval_only)), None
    if start is not None and needs_planner:
        saved = start.checkpoint.metadata
        if search_space.restore_choice(config, auto_keys, saved, placement.ranks):
            needs_planner, balance = False, saved.balance
    # Until the planner has chosen, these have their defaults.
    config.chunks = None if config.chunks == "auto" else config.chunks
    config.checkpoint = "never" if config.checkpoint == "auto" else config.checkpoint
    batch_size = getattr(data.train, "batch_size", None)
    layout = strategy.split_work(config, placement, model, batch_size, balance)
    if not needs_planner:
        return layout, None
    leaner = registry.leaner_than(strategy, model)
    return layout, search_space.for_run(config, auto_keys, placement, layout, leaner)


def _check_job(request: JobRequest, notices: list[str]) -> tuple[RunSpec, nn.Module]:
    """Checks a training or evaluation job. Returns its spec and its deferred model."""
    config, start = request.config, request.start
    saved, trains = start.checkpoint if start else None, start is None or not start.eval_only
    typed = set(request.overridden)
    if saved is not None:  # the checkpoint's values count as set, so no default replaces them
        typed |= resume_config.kept_keys(saved, config)
    overridden = typed | request.stated
    strategy = registry.find(config.strategy)
    if request.placement is None:  # the launchers of several machines have checked it
        check_server_nodes(config.strategy, nodes=1)
    cpu_ranks = strategy.default_cpu_ranks(config.strategy)
    placement = request.placement or place(config, strategy.distributed, cpu_ranks)
    notices += advice.unused_settings(strategy, config)
    check = partial(components.check, overridden=overridden)

    # What is quick to check goes first, since preparing the data can take hours.
    components.locate(config.model.get("_target_"), "model")
    config.task = check("task", builders.mark_loss_function(config.task))
    task = builders.build_task(config.task)
    config.optimizer = check("optimizer", config.optimizer, supplied=["params"])
    config.scheduler = builders.check_scheduler(config.scheduler, overridden)
    callbacks = _check_callbacks_and_loggers(config, overridden)
    if (saved is None or config.lora.rank) and config.init_from is not None:
        config.init_from = weights.resolve_init_from(config.init_from, bool(config.lora.rank))
    if saved is not None and not trains:
        use_evaluation_data(config, request.overridden, saved.metadata)
    if components.optional_method(task, "config_defaults"):
        apply_defaults(config, task, typed, [])
    model, data = check_model_and_data(config, overridden, typed, saved, notices)
    if isinstance(model, LightningModule) and has_own_steps(model):
        notices += module_checks.check_own_steps(config, model, request.overridden, saved is None)
    else:
        fit_task(config, task, model, data)
    networks = model  # all that the ranks will hold
    if teacher.has_teacher(task) and not has_own_steps(model):
        teacher.add(task, config)
        teacher.check(task, config, data.source, saved)
        check_tokens(task.teacher, data, task.teacher_name)
        networks = nn.ModuleDict({"layers": model, "task": task})
    overridden |= (components.optional_method(model, "config_defaults") or dict)().keys()
    if saved is None and (text := fine_tuning.apply(config, model, task, data, overridden)):
        notices.append(text)
    run_length.fill_limits(config.trainer)
    find_blocks(networks, config.strategy.blocks)
    if getattr(data.source, "is_packed", False):
        check_packing(model)

    auto_keys = search_space.auto_keys(config, strategy.pipelined)
    layout, space = _check_split(request, strategy, placement, auto_keys, networks, data)
    notices += strategy.notices(config, placement, layout)
    if space is not None and placement.server_nodes and config.strategy.reduce == "herring":
        notices.append("The planner's estimate of a step leaves out the dedicated servers.")

    steps = None
    if trains:
        run_length.check_limits(config.trainer, data.train, data.val)
        validates = data.val is not None and config.trainer.limit_val_batches != 0
        _check_monitors(callbacks, validates)
        steps = run_length.total_steps(config.trainer, data.train, module_checks.is_manual(model))
        _check_optimization(config, model, task, steps, validates)
        notices += [
            *_optimization_notices(config, steps),
            *(_notices_of_start(config) if saved is None else ()),
            *module_checks.model_notices(model, config.trainer.precision),
        ]
        with components.wrap_build_errors("model", config.model):
            assets.collect(model, data.source)
    target_argument = module_checks.target_argument(model, task, data, notices)
    spec = RunSpec(
        config=config,
        placement=placement,
        layout=layout,
        total_steps=steps,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        trainable_parameters=sum(p.numel() for p in model.parameters() if p.requires_grad),
        counts_tokens=getattr(task, "counts_tokens", False) and not has_own_steps(model),
        target_argument=target_argument,
        has_perplexity=getattr(task, "has_perplexity", True),
        masks_padding=hasattr(data.source, "largest_token")
        and not hasattr(data.source, "gives_mask")
        and balancing.has_balancing_loss(model),
        classes=data.classes,
        versions=hardware.versions(),
        hardware=placement.describe() | hardware.describe_machine(),
        start=start,
        auto_keys=auto_keys,
        space=space,
        **_fingerprints(config, data, trains, is_shared=request.placement is not None),
    )
    hints = advice.memory_hints(strategy, config, placement, layout, model)
    spec = replace(spec, memory_hints=capacity.with_figures(hints, spec, model))
    if request.plan_only:  # which may be about another machine
        return spec, model
    capacity.check_memory(spec, networks)
    spec = replace(spec, base_checksum=lora_base.base_checksum(model))
    return check_against_checkpoint(spec, model, data, notices) if start else spec, model


def _check_planning(request: JobRequest, notices: list[str], fixed: Collection[str]) -> RunSpec:
    """Checks a job whose ranks only profile: they are replicas that write nothing."""
    requested = request.config
    strategy = registry.find(requested.strategy)
    changes = {"chunks": 1, "checkpoint": "never", "schedule": "auto", "timeline": False}
    changes |= {"callbacks": {}, "logger": {}, "init_from": None}
    config = requested.model_copy(update=changes, deep=True)
    config.strategy, config.trainer.profiler = registry.for_measuring(requested.strategy), None
    if (placement := request.placement) is None:
        placement, per_machine, present = place_for_planning(requested)
        ranks, config.trainer.num_nodes = per_machine * requested.trainer.num_nodes, 1
        on_cuda = placement.accelerator == "cuda"
        config.trainer.devices = placement.devices if on_cuda else placement.ranks
    else:
        ranks, per_machine, present = placement.ranks, placement.local_ranks, placement.ranks
    spec, model = _check_job(replace(request, config=config, placement=placement), notices)
    leaner = registry.leaner_than(strategy, model)
    space = search_space.for_plan_command(requested, fixed, ranks, per_machine, leaner)
    return replace(spec, space=space, plan_only=True, hardware=spec.hardware | {"devices": present})


def _check_auto(request: JobRequest, notices: list[str]) -> RunSpec:
    """Returns the spec of the chosen split or, with no choice yet, of a job that makes it."""
    asked, start = request.config, request.start
    if start is not None and start.eval_only:
        raise ShoalError("strategy=auto plans for training.\nTry strategy=fsdp, or leave it out.")
    saved = start.checkpoint.metadata if start else None
    fixed, ranks = (
        auto.fixed_keys(request.overridden, saved),
        (request.placement or place(asked, True)).ranks,
    )
    if (choice := request.choice or auto.saved_choice(asked, fixed, saved, ranks)) is None:
        return _check_planning(replace(request, plan_only=True), [], fixed)
    spec, _ = _check_job(
        replace(request, config=auto.with_choice(asked, choice), choice=choice), notices
    )
    return replace(spec, asked=asked, fixed_keys=tuple(fixed), auto_keys=())


def preflight(request: JobRequest, send: Send) -> RunSpec:
    """Checks the job, fills in the settings that depend on others, and sends its notices."""
    log_capture.forward_warnings(send, keep_others=False)
    notices: list[str] = []
    if request.plan_only:
        refuse_planning(request.config.strategy, "shoal plan")
        spec = _check_planning(request, notices, request.overridden)
    elif request.config.strategy.name == AUTO:
        refuse_planning(request.config.strategy, f"strategy={AUTO}")
        spec = _check_auto(request, notices)
    else:
        spec, _ = _check_job(request, notices)
    for text in notices:
        send(Notice(text))
    return spec


def is_distributed(config: Config, send: Send) -> bool:
    """Returns whether the strategy is distributed, for a launcher, which imports no user code."""
    return registry.find(config.strategy).distributed
