"""The entry point of a dedicated Herring server, which has no model, data or device."""

import os

import torch

from shoal.trainer.parallelism.replicas import dedicated_servers
from shoal.trainer.protocol.events import Send
from shoal.trainer.protocol.run_spec import ServerInfo
from shoal.trainer.system import cpu_tuning


def serve(info: ServerInfo, index: int, interface: str | None, send: Send) -> None:
    """Sums gradients until the ranks have finished."""
    if interface is not None:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    torch.set_num_threads(1)  # each slice in flight has a thread already
    cpu_tuning.keep_freed_memory()
    cpu_tuning.use_batch_scheduling()
    dedicated_servers(info).serve(index)
