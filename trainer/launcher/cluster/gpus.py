"""Checks that the launchers on a machine have GPUs that NCCL can join."""

import os
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

from shoal.strategies.errors import ShoalError

_FIX = "Under SLURM, ask for --gpus-per-node=N with --ntasks-per-node=N, and not --gpus-per-task."


class GpuUse(NamedTuple):
    """One launcher's GPUs."""

    host: str  # as NCCL tells machines apart
    taken: list[str]  # their UUIDs
    visible: list[str]


def own_use(machine: str, devices: Sequence[int]) -> GpuUse:
    count = torch.cuda.device_count()
    visible = [str(torch.cuda.get_device_properties(index).uuid) for index in range(count)]
    return GpuUse(os.environ.get("NCCL_HOSTID", machine), [visible[i] for i in devices], visible)


def check(uses: Sequence[GpuUse]) -> list[str]:
    """Refuses ranks that share a GPU. Returns a notice if one cannot see its neighbour's."""
    taken = Counter((use.host, gpu) for use in uses for gpu in use.taken)
    if shared := [(gpu, ranks) for (_, gpu), ranks in taken.items() if ranks > 1]:
        raise ShoalError(
            f"{shared[0][1]} ranks would share the GPU {shared[0][0]}, which NCCL refuses.\n"
            f"Start one rank for each GPU. {_FIX}"
        )
    if any(gpu not in use.visible for use in uses for host, gpu in taken if host == use.host):
        return [
            "The ranks on a machine cannot see each other's GPUs, so NCCL may fail with 'invalid "
            f"device ordinal', or take a slower way. {_FIX}"
        ]
    return []
