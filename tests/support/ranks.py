"""Runs a function on real processes that form one job, with a time-out."""

import logging
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

from shoal.trainer.launcher.processes import process_context


class RankFailed(Exception):
    pass


def _take_gpu(rank, world):
    """With too few GPUs the ranks share one, which NCCL allows if each seems to be a machine."""
    if world > torch.cuda.device_count():
        own = {"NCCL_HOSTID": f"rank{rank}", "NODE_RANK": str(rank), "LOCAL_RANK": "0"}
        os.environ.update(own, NCCL_SOCKET_IFNAME="lo")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))


def hardware():
    """A Trainer's arguments for this job's ranks, or for one CPU outside a job."""
    if not dist.is_initialized():
        return {"accelerator": "cpu", "devices": 1}
    nodes = dist.get_world_size() if "NCCL_HOSTID" in os.environ else 1
    accelerator = "cuda" if dist.get_backend() == "nccl" else "cpu"
    return {
        "accelerator": accelerator,
        "devices": dist.get_world_size() // nodes,
        "num_nodes": nodes,
    }


def _main(rank, world, folder, backend, function, args):
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    os.chdir(folder)
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for package in ("lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(package).setLevel(logging.ERROR)
    try:
        if backend == "nccl":
            _take_gpu(rank, world)
        store = f"file://{folder}/store"
        dist.init_process_group(backend, store, timedelta(seconds=60), world, rank)
        Path(f"result{rank}").write_bytes(pickle.dumps(function(*args)))
        dist.barrier() if dist.is_initialized() else None
    except BaseException:
        Path(f"error{time.monotonic_ns():020}").write_text(f"rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    os._exit(0)


def run_on(world, function, *args, backend="gloo", timeout=240):
    """Each rank's result of `function(*args)`. The function must live in this folder."""
    with tempfile.TemporaryDirectory() as folder:
        context = process_context(spawn=backend == "nccl")
        processes = [
            context.Process(target=_main, args=(rank, world, folder, backend, function, args))
            for rank in range(world)
        ]
        deadline = time.monotonic() + timeout
        try:
            for process in processes:
                process.start()
            while alive := [p.sentinel for p in processes if p.is_alive()]:
                if any(p.exitcode for p in processes):
                    break
                if not wait(alive, deadline - time.monotonic()):
                    raise TimeoutError(f"{world} ranks did not finish in {timeout} s")
        finally:
            for process in processes:
                process.kill()
                process.join()
        for error in sorted(Path(folder).glob("error*")):
            raise RankFailed(error.read_text())
        return [pickle.loads(Path(folder, f"result{r}").read_bytes()) for r in range(world)]
