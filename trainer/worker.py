"""One rank of a run: builds the job from its plan, and trains."""

import os
import socket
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
from shoal.trainer.data.sources import open_data
from shoal.trainer.duration import StopWhenDry
from shoal.trainer.events import Send
from shoal.trainer.meters import Meters
from shoal.trainer.module import ConfiguredModule
from shoal.trainer.parallelism import build_strategy
from shoal.trainer.plan import Plan


def _join(plan: Plan, rank: int, store: str) -> None:
    """The ranks meet in a file and talk over loopback, so no port is open to other machines."""
    os.environ.update(LOCAL_RANK=str(rank), NODE_RANK="0", GROUP_RANK="0")
    for name in {"lo", "lo0"} & {name for _, name in socket.if_nameindex()}:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    rank_zero_only.rank = rank  # type: ignore[attr-defined]
    dist.init_process_group(
        "nccl" if plan.placement.accelerator == "cuda" else "gloo",
        store=dist.FileStore(store, plan.placement.ranks),
        rank=rank,
        world_size=plan.placement.ranks,
        timeout=timedelta(seconds=plan.config.strategy.timeout_s),
    )


def _build_trainer(plan: Plan, meters: Meters) -> Trainer:
    config, placement = plan.config, plan.placement
    callbacks = [meters, StopWhenDry(), SaveAtEnd(Path(config.run_dir))]
    callbacks += builders.build_callbacks(config)
    settings: dict[str, Any] = config.trainer.model_dump() | {
        "accelerator": placement.accelerator,
        "devices": placement.devices if placement.accelerator == "cuda" else placement.ranks,
        "max_steps": config.trainer.max_steps or -1,
        "max_epochs": config.trainer.max_epochs or -1,
        "enable_progress_bar": False,  # the launcher draws it
    }
    if not config.trainer.gradient_clip_val:
        settings["gradient_clip_algorithm"] = None
    return Trainer(
        strategy=build_strategy(plan),
        callbacks=callbacks,
        logger=builders.build_loggers(config) or False,
        default_root_dir=config.run_dir,
        enable_checkpointing=any(isinstance(each, ModelCheckpoint) for each in callbacks),
        enable_model_summary=False,
        **settings,
    )


def train_rank(plan: Plan, rank: int, store: str, send: Send) -> None:
    config, placement = plan.config, plan.placement
    noise.redirect_output(Path(config.run_dir, "logs", f"rank{rank}.log"))
    noise.forward_warnings(send, keep_others=True)
    torch.set_num_threads(placement.threads)
    on_cuda = placement.accelerator == "cuda"
    if on_cuda:
        torch.cuda.set_device(placement.devices[rank])
    else:
        machine.keep_freed_memory()
    if config.strategy.name != "single":
        _join(plan, rank, store)

    data = open_data(config, pinned=on_cuda)
    module = ConfiguredModule(config, plan.total_steps)
    meters = Meters(plan, send if rank == 0 else lambda event: None)
    trainer = _build_trainer(plan, meters)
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
