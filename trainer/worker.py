"""One rank of a run: builds the job from its plan, and trains."""

import os
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_only

from shoal.strategies.seeds import reseed
from shoal.trainer import builders, machine, noise
from shoal.trainer.checkpoints import SaveAtEnd
from shoal.trainer.cluster.line import loopback_interface
from shoal.trainer.data.sources import open_data
from shoal.trainer.duration import StopWhenDry
from shoal.trainer.events import Send
from shoal.trainer.meters import Meters
from shoal.trainer.module import ConfiguredModule
from shoal.trainer.parallelism import build_strategy
from shoal.trainer.plan import Plan, Post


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


def _build_trainer(plan: Plan, index: int, folder: Path, meters: Meters) -> Trainer:
    config, placement = plan.config, plan.placement
    callbacks = [meters, StopWhenDry(), SaveAtEnd(Path(config.run_dir), folder)]
    callbacks += builders.build_callbacks(config)
    settings: dict[str, Any] = config.trainer.model_dump() | {
        "accelerator": placement.accelerator,
        "devices": placement.devices if placement.accelerator == "cuda" else len(placement.devices),
        "num_nodes": placement.machines,
        "max_steps": config.trainer.max_steps or -1,
        "max_epochs": config.trainer.max_epochs or -1,
        "enable_progress_bar": False,  # the launcher draws it
    }
    if not config.trainer.gradient_clip_val:
        settings["gradient_clip_algorithm"] = None
    return Trainer(
        strategy=build_strategy(plan, index),
        callbacks=callbacks,
        logger=builders.build_loggers(config) or False,
        default_root_dir=folder,
        enable_checkpointing=any(isinstance(each, ModelCheckpoint) for each in callbacks),
        enable_model_summary=False,
        **settings,
    )


def train_rank(plan: Plan, index: int, post: Post, send: Send) -> None:
    """`index` counts among this launcher's ranks."""
    config, placement = plan.config, plan.placement
    rank = placement.first_rank + index
    noise.redirect_output(Path(post.folder, "logs", f"rank{rank}.log"))
    noise.forward_warnings(send, keep_others=True)
    torch.set_num_threads(placement.threads)
    on_cuda = placement.accelerator == "cuda"
    if on_cuda:
        torch.cuda.set_device(placement.devices[index])
    else:
        machine.keep_freed_memory()
    if config.strategy.name != "single":
        _join(plan, index, post)

    data = open_data(config, pinned=on_cuda)
    module = ConfiguredModule(config, plan.total_steps)
    meters = Meters(plan, send if rank == 0 else lambda event: None)
    trainer = _build_trainer(plan, index, Path(post.folder), meters)
    if rank == 0:  # only now, as the checks have shown what building the job prints
        noise.forward_prints(send)

    torch.manual_seed(config.seed)
    reseed(config.seed, torch.device("cpu"))
    if data.module is None:
        trainer.fit(module, data.train, data.val)
    else:
        trainer.fit(module, datamodule=data.module)
    validates = data.val is not None and config.trainer.limit_val_batches != 0
    if validates and meters.validated_at != trainer.global_step:
        trainer.validate(module, data.module or data.val, verbose=False)
    meters.report(trainer)
