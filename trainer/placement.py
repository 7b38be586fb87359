"""Decides how many ranks a launcher starts, on which devices, and with how many threads."""

import os
from typing import Any

import torch

from shoal.strategies.errors import ShoalError, plural
from shoal.trainer.config.schema import DEFAULT_CPU_RANKS, Config
from shoal.trainer.config.values import as_text
from shoal.trainer.protocol.run_spec import Placement
from shoal.trainer.system.hardware import usable_cores

_MAX_RANKS_PER_CORE = 32


def _gpus(wanted: Any) -> list[int]:
    """Returns the indices of the GPUs that `wanted` asks for: a list, a count, or None for all."""
    present = torch.cuda.device_count()
    if not present:
        raise ShoalError("torch sees no CUDA GPU here.\nTry trainer.accelerator=cpu.")
    devices = wanted if isinstance(wanted, list) else list(range(wanted or present))
    if max(devices) >= present or len(set(devices)) < len(devices):
        raise ShoalError(
            f"trainer.devices={as_text(wanted)} needs a GPU for each rank, and this machine has "
            f"{plural(present, 'GPU')}.\nTry trainer.devices={present}, or trainer.accelerator=cpu."
        )
    return devices


def _cpu_ranks(wanted: int | None, usual: int | None) -> list[int]:
    ranks, cores = wanted or usual or DEFAULT_CPU_RANKS, usable_cores()
    if ranks > _MAX_RANKS_PER_CORE * cores:
        key = "trainer.devices" if wanted else "strategy.stages"
        raise ShoalError(
            f"{key}={ranks} would start {ranks:,} processes on {plural(cores, 'core')}, where the "
            f"limit is {_MAX_RANKS_PER_CORE} for each.\nTry {key}={cores}, since more ranks than "
            "cores are no faster. shoal plan predicts such a job for other machines."
        )
    return list(range(ranks))


def _on_cuda(config: Config) -> bool:
    accelerator = config.trainer.accelerator
    if accelerator == "cpu" or not torch.cuda.device_count():
        return accelerator not in ("cpu", "auto")
    if not torch.cuda.is_available():  # the count is NVML's, which does not start CUDA
        raise ShoalError(
            f"This machine has a GPU, but torch cannot start CUDA {torch.version.cuda} on it, as "
            "when the driver is too old.\nInstall a torch that is built for the CUDA version that "
            "nvidia-smi shows, or try trainer.accelerator=cpu."
        )
    return True


def _requested_devices(config: Config, on_cuda: bool) -> Any:
    """Returns `trainer.devices` as a count or a list of GPUs, or None if it is automatic."""
    wanted = None if config.trainer.devices in ("auto", -1) else config.trainer.devices
    if isinstance(wanted, list) and not on_cuda:
        raise ShoalError(
            f"trainer.devices={as_text(wanted)} lists GPUs, but this job runs on the CPU.\n"
            f"Try trainer.devices={len(wanted)}."
        )
    return wanted


def _threads(ranks: int) -> int:
    """Returns each rank's threads: OMP_NUM_THREADS, or an equal share of the cores."""
    fixed = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(fixed) if fixed.isdigit() else usable_cores() // ranks)


def place(
    config: Config, distributed: bool, cpu_ranks: int | None = None, launchers: int = 1
) -> Placement:
    """Places `trainer.devices` ranks, or one if the strategy is not `distributed`.

    `cpu_ranks` is the default count without a GPU. `launchers` is the number of launchers that
    share the machine's cores.
    """
    wanted = _requested_devices(config, on_cuda := _on_cuda(config))
    if not distributed:
        wanted = wanted[:1] if isinstance(wanted, list) else 1
    devices = _gpus(wanted) if on_cuda else _cpu_ranks(wanted, cpu_ranks)
    threads = _threads(len(devices) * launchers)
    return Placement("cuda" if on_cuda else "cpu", devices, threads, len(devices), len(devices))


def place_for_planning(config: Config) -> tuple[Placement, int, int]:
    """Places the ranks, at most two, that measure for `shoal plan`.

    Also returns how many ranks the config wants on a machine, and how many GPUs or cores this one
    has. The config may want more than that.
    """
    wanted = _requested_devices(config, on_cuda := _on_cuda(config))
    present = len(_gpus(None)) if on_cuda else usable_cores()
    usual = present if on_cuda else config.strategy.stages or DEFAULT_CPU_RANKS
    count = len(wanted) if isinstance(wanted, list) else wanted or usual
    devices = _gpus(wanted) if isinstance(wanted, list) else list(range(min(count, present)))
    devices = devices[: min(1 if config.plan.device else 2, config.data.batch_size)]
    kind, ranks = "cuda" if on_cuda else "cpu", len(devices)
    return Placement(kind, devices, _threads(count), ranks, ranks), count, present


def place_one(
    config: Config, distributed: bool, index: int, started: int, launchers: int, started_by: str
) -> Placement:
    """Places the single rank of a launcher that torchrun or srun has started.

    `index` is its local rank, and `started` the local world size. `launchers` is the number of
    launchers that share the machine's cores.
    """
    wanted = _requested_devices(config, on_cuda := _on_cuda(config))
    count = len(wanted) if isinstance(wanted, list) else wanted
    if count not in (None, started) and distributed:
        raise ShoalError(
            f"trainer.devices={as_text(wanted)}, but {started_by} has started "
            f"{plural(started, 'rank')} on this machine.\nTry trainer.devices=auto."
        )
    # SLURM can give each task a GPU, or cores, that no other task sees.
    device = index
    if on_cuda and started_by == "srun" and torch.cuda.device_count() == 1:
        device = 0
    elif on_cuda:
        device = _gpus(wanted if count == started else started)[index]
    has_own_cores = started_by == "srun" and "SLURM_CPUS_PER_TASK" in os.environ
    threads = _threads(1 if has_own_cores else launchers)
    if has_own_cores:
        threads = min(threads, int(os.environ["SLURM_CPUS_PER_TASK"]))
    return Placement("cuda" if on_cuda else "cpu", [device], threads, 1, started, 0, index)
