"""Which devices a job gets, what they are, and how much memory a rank has used."""

import contextlib
import ctypes
import os
import platform
import resource
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

import shoal
from shoal.strategies.errors import ShoalError, plural
from shoal.trainer.plan import Placement
from shoal.trainer.schema import Config, as_text

_DEFAULT_CPU_RANKS = 2
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def usable_cores() -> int:
    """Physical cores, within the process's affinity and its container's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if sys.platform == "linux":
        limits.append(len(os.sched_getaffinity(0)))
        try:
            quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
            limits.append(max(1, round(int(quota) / int(period))))
        except (OSError, ValueError):  # no quota
            pass
    return min(limits)


def _gpus(wanted: Any) -> list[int]:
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


def _on_cuda(config: Config) -> bool:
    accelerator = config.trainer.accelerator
    return accelerator != "cpu" and (accelerator != "auto" or torch.cuda.device_count() > 0)


def _wanted(config: Config, on_cuda: bool) -> Any:
    wanted = None if config.trainer.devices in ("auto", -1) else config.trainer.devices
    if isinstance(wanted, list) and not on_cuda:
        raise ShoalError(
            f"trainer.devices={as_text(wanted)} lists GPUs, but this job runs on the CPU.\n"
            f"Try trainer.devices={len(wanted)}."
        )
    return wanted


def _threads(ranks: int) -> int:
    fixed = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(fixed) if fixed.isdigit() else usable_cores() // ranks)


def place(config: Config, cpu_ranks: int | None = None, launchers: int = 1) -> Placement:
    """For a launcher that starts `trainer.devices` ranks. `launchers` share the machine's cores."""
    wanted = _wanted(config, on_cuda := _on_cuda(config))
    if config.strategy.name == "single":
        wanted = wanted[:1] if isinstance(wanted, list) else 1
    if on_cuda:
        devices = _gpus(wanted)
    else:
        stages = config.strategy.stages if config.strategy.name == "pipe" else None
        devices = list(range(wanted or cpu_ranks or stages or _DEFAULT_CPU_RANKS))
    threads = _threads(len(devices) * launchers)
    return Placement("cuda" if on_cuda else "cpu", devices, threads, len(devices), len(devices))


def place_survey(config: Config) -> tuple[Placement, int, int]:
    """Two ranks like those of the config, how many it wants on a machine, and how many there are.

    It may want more than there are.
    """
    wanted = _wanted(config, on_cuda := _on_cuda(config))
    present = len(_gpus(None)) if on_cuda else usable_cores()
    usual = present if on_cuda else config.strategy.stages or _DEFAULT_CPU_RANKS
    count = len(wanted) if isinstance(wanted, list) else wanted or usual
    devices = _gpus(wanted) if isinstance(wanted, list) else list(range(min(count, present)))
    devices = devices[: min(2, config.data.batch_size)]
    kind, ranks = "cuda" if on_cuda else "cpu", len(devices)
    return Placement(kind, devices, _threads(count), ranks, ranks), count, present


def place_one(config: Config, index: int, started: int, launchers: int, starter: str) -> Placement:
    """For a launcher with one rank: number `index` of the `started` on its machine."""
    wanted = _wanted(config, on_cuda := _on_cuda(config))
    count = len(wanted) if isinstance(wanted, list) else wanted
    if count not in (None, started) and config.strategy.name != "single":
        raise ShoalError(
            f"trainer.devices={as_text(wanted)}, but {starter} has started "
            f"{plural(started, 'rank')} on this machine.\nTry trainer.devices=auto."
        )
    # SLURM can give each task a GPU, or cores, that no other task sees.
    device = index
    if on_cuda and starter == "srun" and torch.cuda.device_count() == 1:
        device = 0
    elif on_cuda:
        device = _gpus(wanted if count == started else started)[index]
    has_own_cores = starter == "srun" and "SLURM_CPUS_PER_TASK" in os.environ
    threads = _threads(1 if has_own_cores else launchers)
    if has_own_cores:
        threads = min(threads, int(os.environ["SLURM_CPUS_PER_TASK"]))
    return Placement("cuda" if on_cuda else "cpu", [device], threads, 1, started, 0, index)


def cpu_name() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def hardware(placement: Placement) -> dict[str, Any]:
    return {
        "accelerator": placement.accelerator,
        "ranks": placement.ranks,
        "machines": placement.machines,
        "threads_per_rank": placement.threads,
        "cpu": cpu_name(),
        "cores": usable_cores(),
        "memory_bytes": psutil.virtual_memory().total,
        "platform": platform.platform(),
    }


def versions() -> dict[str, str]:
    libraries = {name: metadata.version(name) for name in ("lightning", "hydra-core")}
    own = {"shoal": shoal.__version__, "python": platform.python_version()}
    return own | {"torch": str(torch.__version__)} | libraries


def keep_freed_memory() -> None:
    """Has glibc reuse large blocks. By default it unmaps them, and each step faults them in."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def yield_on_waking() -> None:
    """For this thread, and those that it starts from now on.

    Or gloo's thread wakes on the core of one that is sending, and spins there for that one's lock.
    """
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def forget_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    elif platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")


def peak_memory(device: torch.device) -> int:
    """In bytes: the allocator's peak on CUDA, and the peak resident size on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # There `getrusage` can give the parent's peak, from before this process began.
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024
