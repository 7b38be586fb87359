"""An all-gather through shared memory, for CPU ranks on one Linux machine.

gloo hands each message to other threads, which must wake up on cores that are all busy. Here a rank
writes its row, and sends each peer one byte on a socket. That byte orders the memory on any
processor, lets a waiting rank sleep, and is replaced by an end of file if its sender dies. Neither
the memory nor the sockets have a file, so a killed job leaves nothing behind.
"""

import mmap
import os
import secrets
import select
import socket
import struct
import sys
import time
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.strategies.messages.objects import all_gather_object

_SLOT_BYTES = 1 << 18  # up to 16,383 channels
_SPIN_S = 0.002  # how long to spin before sleeping, as a sleeping core is slow to wake
_CONNECT_S = 10.0

_instances: weakref.WeakSet["SharedMemoryGather"] = weakref.WeakSet()


def _close_in_child() -> None:
    """Closes the sockets after a fork. A loader's worker would otherwise hide its rank's death."""
    for instance in _instances:
        for peer in instance.peers.values():
            peer.close()


os.register_at_fork(after_in_child=_close_in_child)


def _pid_of(peer: socket.socket) -> int:
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    return int(struct.unpack("3i", credentials)[0])


def _connect_sockets(group: Any) -> dict[int, socket.socket] | None:
    """Opens a Unix socket to each other rank. Returns None unless every pair can connect."""
    rank, peers = dist.get_rank(group), {}
    with socket.socket(socket.AF_UNIX) as listener:
        name = f"\0shoal-{secrets.token_hex(16)}"
        listener.bind(name)
        listener.listen(dist.get_world_size(group))
        listener.settimeout(_CONNECT_S)
        names, pids = zip(*all_gather_object((name, os.getpid()), group), strict=True)
        try:
            for other in range(rank):
                peers[other] = socket.socket(socket.AF_UNIX)
                peers[other].connect(names[other])
            reached = all(_pid_of(peer) == pids[other] for other, peer in peers.items())
        except OSError:  # it is on another machine, or in another container
            reached = False
        if not all(all_gather_object(reached, group)):
            for peer in peers.values():
                peer.close()
            return None
        while len(peers) < len(pids) - 1:
            peer = listener.accept()[0]
            if _pid_of(peer) in pids:
                peers[pids.index(_pid_of(peer))] = peer
            else:
                peer.close()
    return peers


class SharedMemoryGather:
    """All-gathers small CPU vectors through memory that the ranks share.

    Each rank has two slots, used in turn. That is enough, as no rank can get two rounds ahead.
    """

    def __init__(self, group: Any, peers: dict[int, socket.socket], timeout: timedelta) -> None:
        self.peers = peers
        self._rank, size = dist.get_rank(group), dist.get_world_size(group)
        self._rank_ids = dist.get_process_group_ranks(group)
        self._timeout = timeout.total_seconds()
        self._polls = {other: select.poll() for other in peers}
        for other, peer in peers.items():
            peer.setblocking(True)
            self._polls[other].register(peer, select.POLLIN)
        if self._rank == 0:
            file = os.memfd_create("shoal-syncbn")
            os.ftruncate(file, 2 * size * _SLOT_BYTES)
            for peer in peers.values():
                socket.send_fds(peer, [b"\0"], [file])
        else:
            self._wait_for(0)
            file = socket.recv_fds(peers[0], 1, 1)[1][0]
        memory = torch.frombuffer(mmap.mmap(file, 0), dtype=torch.uint8)
        os.close(file)
        self._slots = memory.view(2, size, _SLOT_BYTES)
        self._views: dict[tuple[int, torch.dtype, int], tuple[Tensor, Tensor]] = {}
        self._turn = 0
        _instances.add(self)

    @classmethod
    def connect(cls, group: Any, timeout: timedelta) -> "SharedMemoryGather | None":
        """Connects the group's ranks. Returns None on all unless they are on one Linux machine."""
        peers = _connect_sockets(group) if sys.platform == "linux" else None
        return None if peers is None else cls(group, peers, timeout)

    def supports(self, row: Tensor) -> bool:
        return row.is_cpu and row.nbytes <= _SLOT_BYTES

    def _wait_for(self, other: int) -> None:
        poll, spin_until = self._polls[other].poll, time.perf_counter() + _SPIN_S
        while time.perf_counter() < spin_until:
            if poll(0):
                return
            os.sched_yield()
        if not poll(min(self._timeout * 1000, 2**31 - 1)):
            raise TimeoutError(
                f"Rank {self._rank_ids[other]} did not reach a synchronised BatchNorm layer within "
                f"{self._timeout:g} s."
            )

    def gather(self, row: Tensor) -> Tensor:
        self._turn ^= 1
        key = (self._turn, row.dtype, len(row))
        if key not in self._views:
            with torch.inference_mode(False):
                rows = self._slots[self._turn, :, : row.nbytes].view(row.dtype)
                self._views[key] = rows, rows[self._rank]
        rows, own = self._views[key]
        own.copy_(row)
        signal = bytes([row.nbytes % 251])
        try:
            for other in self.peers:
                self.peers[other].send(signal, socket.MSG_NOSIGNAL)
            for other in self.peers:
                self._wait_for(other)
                if not (answer := self.peers[other].recv(1)):
                    raise ConnectionError
                if answer != signal:
                    raise RuntimeError(
                        f"Rank {self._rank_ids[other]} is at another BatchNorm layer. To be "
                        "synchronised, all ranks must run the same layers in the same order."
                    )
        except ConnectionError:
            message = f"Rank {self._rank_ids[other]} has gone, in the middle of a BatchNorm layer."
            raise ConnectionError(message) from None
        return rows.clone()
