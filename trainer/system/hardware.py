"""Describes the machine and the versions that a run is on, for its summary."""

import contextlib
import os
import platform
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

import shoal


def usable_cores() -> int:
    """Counts the physical cores, capped by the process's affinity and its container's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if sys.platform == "linux":
        limits.append(len(os.sched_getaffinity(0)))
        try:
            quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
            limits.append(max(1, round(int(quota) / int(period))))
        except (OSError, ValueError):  # no quota
            pass
    return min(limits)


def usable_memory() -> int:
    """The bytes of memory and swap."""
    return int(psutil.virtual_memory().total + psutil.swap_memory().total)


def free_memory() -> int:
    """The bytes that are still to be had, within the limits of a container or a SLURM job."""
    free, root = [int(psutil.virtual_memory().available)], Path("/sys/fs/cgroup")
    with contextlib.suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip())
        for group in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # it has no limit
                limit = int((root / group / "memory.max").read_text())
                lines = (root / group / "memory.stat").read_text().splitlines()
                used = dict(line.split() for line in lines)
                free.append(limit - int(used["anon"]) - int(used["shmem"]))
    return min(free)


def cpu_name() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def describe_machine() -> dict[str, Any]:
    return {
        "cpu": cpu_name(),
        "cores": usable_cores(),
        "memory_bytes": psutil.virtual_memory().total,
        "platform": platform.platform(),
    }


def versions() -> dict[str, str]:
    libraries = {name: metadata.version(name) for name in ("lightning", "hydra-core")}
    own = {"shoal": shoal.__version__, "python": platform.python_version()}
    return own | {"torch": str(torch.__version__)} | libraries
