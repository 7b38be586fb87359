"""The entry point of one rank: builds the job from its `RunSpec`, and runs it."""

import os
import signal
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.utilities import rank_zero_only

from shoal.strategies import packages
from shoal.strategies.seeds import reseed
from shoal.trainer.checkpoints import assets
from shoal.trainer.data.loaders import Data, open_data
from shoal.trainer.parallelism import registry, replicas
from shoal.trainer.protocol.events import Notice, Send, TrainingStarted
from shoal.trainer.protocol.run_spec import RendezvousInfo, RunSpec
from shoal.trainer.system import cpu_tuning, cuda_tuning, signals
from shoal.trainer.system.network import loopback_interface
from shoal.trainer.worker import log_capture, reference, teacher
from shoal.trainer.worker.callbacks.flops import Flops
from shoal.trainer.worker.callbacks.meters import Meters
from shoal.trainer.worker.callbacks.monitor import Monitor
from shoal.trainer.worker.callbacks.planner import Planner, PlanningDone
from shoal.trainer.worker.callbacks.restorer import Restorer
from shoal.trainer.worker.callbacks.saver import Saver, Stopped
from shoal.trainer.worker.callbacks.timeline import Timeline
from shoal.trainer.worker.callbacks.trackers import Trackers
from shoal.trainer.worker.lightning_module import build_module
from shoal.trainer.worker.lightning_trainer import build_strategy, build_trainer


def _init_process_group(spec: RunSpec, index: int, rendezvous: RendezvousInfo) -> None:
    """Joins the default process group.

    With a single launcher, the ranks rendezvous through a file and communicate over loopback, so
    they open no port to the network.
    """
    placement, timeout = spec.placement, timedelta(seconds=spec.config.strategy.timeout_s)
    rank = placement.first_rank + index
    os.environ.update(LOCAL_RANK=str(placement.first_local_rank + index))
    rank_zero_only.rank = rank  # type: ignore[attr-defined]
    store: dist.Store
    if isinstance(rendezvous.store, str):
        store, interface = dist.FileStore(rendezvous.store, placement.ranks), loopback_interface()
    else:
        host, port, prefix = rendezvous.store
        store = dist.PrefixStore(prefix, dist.TCPStore(host, port, timeout=timeout))
        interface = rendezvous.interface
    if interface is not None:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    backend = "nccl" if placement.accelerator == "cuda" else "gloo"
    dist.init_process_group(backend, None, timeout, placement.ranks, rank, store)


def fit(spec: RunSpec, trainer: Trainer, module: LightningModule, data: Data) -> None:
    torch.manual_seed(spec.config.seed)
    reseed(spec.config.seed, torch.device("cpu"))
    if spec.trains and data.module is None:
        trainer.fit(module, data.train, data.val)
    elif spec.trains:
        trainer.fit(module, datamodule=data.module)


def _run(
    spec: RunSpec, trainer: Trainer, module: LightningModule, data: Data, meters: Meters
) -> None:
    fit(spec, trainer, module, data)
    validates = data.val is not None and spec.config.trainer.limit_val_batches != 0
    if validates and meters.validated_at != trainer.global_step:
        trainer.validate(module, data.module or data.val, verbose=False)


def set_up_process(spec: RunSpec, index: int, rendezvous: RendezvousInfo, send: Send) -> None:
    """Captures the output, takes the device and its threads, and joins the other ranks."""
    config, placement = spec.config, spec.placement
    rank = placement.first_rank + index
    log_capture.forward_warnings(send, keep_others=True)
    if not config.in_process:
        log_capture.redirect_output(Path(rendezvous.folder, "logs", f"rank{rank}.log"))
    torch.set_num_threads(placement.threads)
    packages.may_import_old = (
        config.in_process
    )  # the caller's script may go on with its own Trainer
    cuda_tuning.set_float32_precision(config.matmul_precision)
    if placement.accelerator == "cuda":
        torch.cuda.set_device(placement.devices[index])
    elif not config.in_process:  # these last as long as the process
        if not (spec.plan_only and config.plan.device):  # whose tensors must stay untouched
            cpu_tuning.keep_freed_memory()
        if (
            spec.layout is not None
            or spec.plan_only
            or config.strategy.shard == "all"
            or config.strategy.axes()
        ):
            cpu_tuning.use_batch_scheduling()
    if registry.find(config.strategy).distributed:
        _init_process_group(spec, index, rendezvous)


def end_servers(spec: RunSpec) -> None:
    """Lets the dedicated servers end, if there are any. All ranks must call it."""
    if spec.servers is not None:
        replicas.dedicated_servers(spec.servers).close()


def train_rank(spec: RunSpec, index: int, rendezvous: RendezvousInfo, send: Send) -> int | None:
    """Trains, evaluates or plans on one rank. Returns the signal, if one stopped the run.

    `index` is the rank's position among those that this launcher started.
    """
    set_up_process(spec, index, rendezvous, send)
    config, rank = spec.config, spec.placement.first_rank + index
    on_cuda = spec.placement.accelerator == "cuda"
    saved_files = assets.data_arguments(config.data.node, spec.checkpoint)
    data = open_data(config, pinned=on_cuda, replaced=saved_files)
    folder = Path(rendezvous.folder)
    send_on_rank0: Send = send if rank == 0 else lambda event: None
    try:
        files = reference.add_scores(spec, index, folder, data, send_on_rank0)
    except Stopped:
        end_servers(spec)
        return signals.stop_request.signal or signal.SIGTERM
    module, model = build_module(spec)
    if rank == 0 and spec.trains:
        files |= assets.collect(model, data.source)
        files |= (
            teacher.assets_of(module.get_submodule("task"))
            if getattr(module, "runs_other_networks", False)
            else {}
        )
    callbacks: list[Callback] = [
        trackers := Trackers(spec, send),
        flops := Flops(config),
        meters := Meters(spec, flops, send_on_rank0, data.val_names),
        monitor := Monitor(spec, meters),
        *([Restorer(spec)] if spec.start else []),
    ]
    if spec.space is not None:  # first, so that the other callbacks see its choice
        callbacks.insert(0, Planner(spec, send_on_rank0))
    last: list[Callback] = []
    if spec.trains:
        callbacks.append(saver := Saver(spec, folder, files, meters, monitor, send_on_rank0))
        last.append(LambdaCallback(on_train_end=saver.finish))
        callbacks += [Timeline(spec, meters, send_on_rank0)] if config.timeline else []
        callbacks.append(LambdaCallback(on_train_start=lambda *_: send(TrainingStarted())))
    stopped_by = None
    with trackers:
        (strategy := build_strategy(spec, index)).inform = lambda text: send(Notice(text))
        trainer = build_trainer(spec, index, folder, strategy, callbacks, last)
        # Not earlier: the preflight check has shown what building the job prints.
        if rank == 0 and not config.in_process:
            log_capture.forward_prints(send)
        try:
            _run(spec, trainer, module, data, meters)
        except PlanningDone:
            return None
        except Stopped:
            stopped_by = signals.stop_request.signal or signal.SIGTERM
        meters.report(trainer)
        end_servers(spec)
        trackers.finish("KILLED" if stopped_by else "FINISHED")
    return stopped_by
