"""Counts the bytes that a job sends in one step, and the peak of its tensors, between its turns.

On a CPU the peak comes from torch's profiler, which sees compiled code and kernels' scratch space.
It is of the step alone: the weights' and the optimizer's shards are there before.
"""

import json
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from lightning.pytorch import Callback

from bench.step_turns import wait_for_turn
from shoal.trainer.worker.callbacks.meters import WARMUP_STEPS


def _sent() -> int:
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


class Probe(Callback):
    """Takes turns, as `Turns` does, and probes the last of the steps that are not timed."""

    reads_only_totals = True

    def __init__(self, address: str) -> None:
        self._address, self._steps = address, 0

    def on_train_batch_end(self, *_: Any) -> None:
        self._steps += 1
        if self._steps == WARMUP_STEPS + 1:
            dist.barrier()
            figures = {"sent": _sent() - self._before, "peak": self._peak()}
            Path(f"{self._address}.probe{dist.get_rank()}").write_text(json.dumps(figures))
        if self._steps == WARMUP_STEPS:
            self._profile = torch.profiler.profile(profile_memory=True)
        wait_for_turn(self._address)
        if self._steps == WARMUP_STEPS:
            self._before = _sent()
            dist.barrier()
            on_gpu = torch.cuda.is_initialized()
            torch.cuda.reset_peak_memory_stats() if on_gpu else self._profile.start()

    def _peak(self) -> int:
        if torch.cuda.is_initialized():
            return torch.cuda.max_memory_allocated()
        self._profile.stop()
        self._profile.export_chrome_trace(file := f"{self._address}.trace{dist.get_rank()}")
        events = json.loads(Path(file).read_text())["traceEvents"]
        return max(each["args"]["Total Allocated"] for each in events if each["name"] == "[memory]")


def figures_of(address: str) -> dict[str, int]:
    """The bytes that all the ranks have sent over loopback, and the largest rank's peak."""
    files = Path(address).parent.glob(f"{Path(address).name}.probe*")
    ranks = [json.loads(file.read_text()) for file in files]
    return {key: max(rank[key] for rank in ranks) for key in ("sent", "peak")}
