"""One rank of a run: builds the job from its plan, and trains."""

import os
import signal
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_only

from shoal.strategies.seeds import reseed
from shoal.trainer import builders, machine, noise, signals
from shoal.trainer.checkpoints.catalog import Position
from shoal.trainer.checkpoints.restoring import Restorer
from shoal.trainer.checkpoints.saving import Saver, Stopped
from shoal.trainer.cluster.line import loopback_interface
from shoal.trainer.commands.saved_model import own_files
from shoal.trainer.data.epochs import take_over_loaders
from shoal.trainer.data.sources import Data, open_data
from shoal.trainer.duration import StopWhenDry
from shoal.trainer.events import Send, Training
from shoal.trainer.meters import Meters
from shoal.trainer.module import ConfiguredModule
from shoal.trainer.parallelism import build_strategy
from shoal.trainer.plan import Plan, Post
from shoal.trainer.planning.callback import Planned, Planner
from shoal.trainer.profiling import build_profiler
from shoal.trainer.timeline.callback import Timeline


def _join(plan: Plan, index: int, post: Post) -> None:
    """A lone launcher's ranks meet in a file and talk over loopback, so they open no other port."""
    placement, timeout = plan.placement, timedelta(seconds=plan.config.strategy.timeout_s)
    rank = placement.first_rank + index
    os.environ.update(LOCAL_RANK=str(placement.first_local_rank + index))
    rank_zero_only.rank = rank  # type: ignore[attr-defined]
    store: dist.Store
    if isinstance(post.store, str):
        store, interface = dist.FileStore(post.store, placement.ranks), loopback_interface()
    else:
        host, port, prefix = post.store
        store = dist.PrefixStore(prefix, dist.TCPStore(host, port, timeout=timeout))
        interface = post.interface
    if interface is not None:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    backend = "nccl" if placement.accelerator == "cuda" else "gloo"
    dist.init_process_group(backend, None, timeout, placement.ranks, rank, store)


def _build_trainer(plan: Plan, index: int, folder: Path, own: list[Callback]) -> Trainer:
    config, placement = plan.config, plan.placement
    callbacks = [*own, StopWhenDry(), *builders.build_callbacks(config)]
    position = plan.start.position if plan.start else Position()
    settings: dict[str, Any] = config.trainer.model_dump() | {
        "accelerator": placement.accelerator,
        "devices": placement.devices if placement.accelerator == "cuda" else len(placement.devices),
        "num_nodes": placement.machines,
        "max_steps": config.trainer.max_steps or -1,
        "max_epochs": config.trainer.max_epochs or -1,
        "enable_progress_bar": False,  # the launcher draws it
        "profiler": build_profiler(config.trainer.profiler, folder, placement.first_rank + index),
    }
    if not config.trainer.gradient_clip_val:
        settings["gradient_clip_algorithm"] = None
    if plan.start is not None:
        settings["num_sanity_val_steps"] = 0
    strategy = build_strategy(plan, index)
    strategy.wants_to_stop = signals.request.is_made
    trainer = Trainer(
        strategy=strategy,
        callbacks=callbacks,
        logger=builders.build_loggers(config, position.step + 1 if plan.start else 0) or False,
        default_root_dir=folder,
        enable_checkpointing=any(isinstance(each, ModelCheckpoint) for each in callbacks),
        enable_model_summary=False,
        **settings,
    )
    take_over_loaders(trainer, config.seed, position)
    # Lightning would answer signals too: unsaved on SIGTERM, and with a pickle on SIGUSR1.
    vars(trainer._signal_connector)["register_signal_handlers"] = lambda: None
    vars(trainer.fit_loop.epoch_loop)["_broadcast_sigterm_tensor"] = lambda: None
    return trainer


def _run(
    plan: Plan, trainer: Trainer, module: ConfiguredModule, data: Data, meters: Meters
) -> None:
    if plan.trains and data.module is None:
        trainer.fit(module, data.train, data.val)
    elif plan.trains:
        trainer.fit(module, datamodule=data.module)
    validates = data.val is not None and plan.config.trainer.limit_val_batches != 0
    if validates and meters.validated_at != trainer.global_step:
        trainer.validate(module, data.module or data.val, verbose=False)


def train_rank(plan: Plan, index: int, post: Post, send: Send) -> int | None:
    """`index` counts among this launcher's ranks. Returns the signal, if one stopped the run."""
    config, placement = plan.config, plan.placement
    rank = placement.first_rank + index
    noise.redirect_output(Path(post.folder, "logs", f"rank{rank}.log"))
    noise.forward_warnings(send, keep_others=True)
    torch.set_num_threads(placement.threads)
    if config.matmul_precision != "highest":
        torch.set_float32_matmul_precision(config.matmul_precision)
    on_cuda = placement.accelerator == "cuda"
    if on_cuda:
        torch.cuda.set_device(placement.devices[index])
    else:
        machine.keep_freed_memory()
        if plan.layout is not None or plan.only_plans:
            machine.yield_on_waking()
    if config.strategy.name != "single":
        _join(plan, index, post)

    with own_files(config, plan.start.checkpoint if plan.start else None):
        data = open_data(config, pinned=on_cuda)
        module, folder = ConfiguredModule(plan), Path(post.folder)
        assets = builders.assets_for(config, module.layers) if rank == 0 and plan.trains else {}
    tell: Send = send if rank == 0 else lambda event: None
    own: list[Callback] = [meters := Meters(plan, tell), *([Restorer(plan)] if plan.start else [])]
    if plan.question is not None:  # first, so that the others see its choice
        own.insert(0, Planner(plan, tell))
    if plan.trains:
        own.append(Saver(plan, folder, assets, meters, tell))
        own += [Timeline(plan, meters, tell)] if config.timeline else []
        own.append(LambdaCallback(on_train_start=lambda *_: send(Training())))
    trainer = _build_trainer(plan, index, folder, own)
    if rank == 0:  # only now, as the checks have shown what building the job prints
        noise.forward_prints(send)

    torch.manual_seed(config.seed)
    reseed(config.seed, torch.device("cpu"))
    stopped_by = None
    try:
        _run(plan, trainer, module, data, meters)
    except Planned:
        return None
    except Stopped:
        stopped_by = signals.request.signal or signal.SIGTERM
    meters.report(trainer)
    return stopped_by
