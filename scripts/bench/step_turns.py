"""Has several live jobs take turns step by step, so that the machine's drift favours none.

After each step, every rank of a job reports here and sleeps. A step's time runs from waking the
job's ranks to the last one's report, so it includes loading the batch and logging.
"""

import functools
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback

from bench.runs import SCRIPTS, with_interval
from shoal.trainer.worker.callbacks.meters import WARMUP_STEPS

_TIMEOUT_S = 300
UNTIMED_STEPS = 1 + WARMUP_STEPS  # that a job must run beyond the rounds

Contender = Callable[[str], Any]  # runs a job that takes its turns at that address


@functools.cache
def _connection(address: str) -> socket.socket:
    (own := socket.socket(socket.AF_UNIX)).connect(address)
    return own


def wait_for_turn(address: str) -> None:
    """Every rank must call it after each step."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    _connection(address).sendall(b".")
    _connection(address).recv(1)


class Turns(Callback):
    reads_only_totals = True

    def __init__(self, address: str) -> None:
        self.address = address

    def on_train_batch_end(self, *_: Any) -> None:
        wait_for_turn(self.address)


def train_in_turns(
    overrides: Sequence[str],
    address: str,
    callback: str = "bench.step_turns.Turns",
    threads: int | None = None,
) -> dict[str, Any]:
    """Runs a job of Shoal's, as one of the `jobs` of `step_seconds`. Returns its summary."""
    own = [f"run_dir={address}.run", "keep_checkpoints=0", f"+callbacks.turns.address={address}"]
    own.append(f"+callbacks.turns._target_={callback}")
    command = [sys.executable, SCRIPTS.parent / "train.py", *overrides, *own]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    environment |= {"OMP_NUM_THREADS": str(threads)} if threads else {}
    subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
    return json.loads(Path(f"{address}.run", "summary.json").read_text())


def _await_reports(ranks: Sequence[socket.socket]) -> None:
    if not all(rank.recv(1) for rank in ranks):
        sys.exit("A job has ended before its last turn.")


def _stop_waiting(server: socket.socket, _: object) -> None:
    """Makes `accept` raise, if a job has ended before its first turn."""
    with suppress(OSError):
        server.shutdown(socket.SHUT_RDWR)


def step_seconds(
    jobs: Mapping[str, Contender],
    ranks: int | Mapping[str, int],
    rounds: int,
    results: dict[str, Any] | None = None,
) -> dict[str, list[float]]:
    """`ranks` is one count, or one for each job. `results` gets what the jobs return.

    Every other round is in reverse.
    """
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    with (
        tempfile.TemporaryDirectory() as folder,
        ThreadPoolExecutor(len(jobs)) as threads,
        ExitStack() as sockets,
    ):
        running, ranks_of = [], {}
        for number, (name, job) in enumerate(jobs.items()):
            address = f"{folder}/{number}"
            server = sockets.enter_context(socket.create_server(address, family=socket.AF_UNIX))
            server.settimeout(_TIMEOUT_S)
            running.append(threads.submit(job, address))
            running[-1].add_done_callback(functools.partial(_stop_waiting, server))
            count = ranks if isinstance(ranks, int) else ranks[name]
            ranks_of[name] = [sockets.enter_context(server.accept()[0]) for _ in range(count)]
            _await_reports(ranks_of[name])
        for number in range(-WARMUP_STEPS, rounds):
            for name in list(jobs)[:: -1 if number % 2 else 1]:
                start = time.perf_counter()
                for rank in ranks_of[name]:
                    rank.sendall(b".")
                _await_reports(ranks_of[name])
                seconds[name] += [time.perf_counter() - start] * (number >= 0)
        sockets.close()
        returned = {name: each.result() for name, each in zip(jobs, running, strict=True)}
    if results is not None:
        results.update(returned)
    return seconds


def speed_ratio(own: Sequence[float], other: Sequence[float]) -> str:
    """One job's speed over another's, from their `step_seconds`."""
    return with_interval([theirs / ours for ours, theirs in zip(own, other, strict=True)])
