"""The launchers' connection to the store at the meeting point, with a deadline on every call.

torch's client can wait for many minutes on a link that has been cut, whatever its time-out.
"""

import contextlib
import functools
import ipaddress
import json
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import psutil
import torch.distributed as dist

from shoal.strategies.errors import ShoalError

Address = tuple[str, int]

_RETRY_S = 0.25
_KNOCK_S = 5.0


class LineDown(Exception):
    pass


@functools.cache  # it serves all the jobs of a sweep
def serve(port: int) -> dist.TCPStore:
    try:
        return dist.TCPStore("localhost", port, is_master=True, wait_for_workers=False)
    except RuntimeError as error:
        raise ShoalError(
            f"Cannot listen on port {port}: {str(error).rpartition('message: ')[2]}.\n"
            f"Try MASTER_PORT={port + 1} on every machine."
        ) from error


def knock(address: Address, seconds: float, on_wait: Callable[[], None]) -> str:
    """Waits for the meeting point to answer, and returns this machine's address towards it."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            patience = max(_RETRY_S, min(_KNOCK_S, deadline - time.monotonic()))
            with socket.create_connection(address, patience) as connection:
                return str(connection.getsockname()[0])
        except OSError as error:
            if time.monotonic() >= deadline:
                raise ShoalError(
                    f"Nobody answered at {address[0]}:{address[1]} within {seconds:g} s: "
                    f"{error.strerror or error}.\nStart the job on that machine too, and check "
                    "MASTER_ADDR, MASTER_PORT and the firewall; or raise strategy.timeout_s."
                ) from None
        on_wait()
        time.sleep(_RETRY_S)


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


def loopback_interface() -> str | None:
    return next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)


def interface_towards(peers: Iterable[str]) -> str | None:
    """The network interface that leads to the first of these addresses that it can.

    gloo would go by the host's name, which on many systems stands for a loopback address.
    """
    for peer in peers:
        family = socket.AF_INET6 if ":" in peer else socket.AF_INET
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((peer, 9))  # this sends nothing, and only looks up the route
            own = probe.getsockname()[0]
            for name, addresses in psutil.net_if_addrs().items():
                if any(each.address.partition("%")[0] == own for each in addresses):
                    return name
    return None


class Line:
    """Holds JSON values. Once a call has failed or overrun, every call raises `LineDown`."""

    def __init__(self, address: Address, patience: float) -> None:
        self.prefix = ""
        self._patience = patience
        self._down: str | None = None
        timeout = timedelta(seconds=patience)
        self._store = self._call(lambda: dist.TCPStore(*address, timeout=timeout))

    def _call(self, function: Callable[[], Any]) -> Any:
        answers: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def ask() -> None:
            try:
                answers.put(function())
            except Exception as error:
                answers.put(error)

        if self._down is None:
            threading.Thread(target=ask, daemon=True).start()
            try:
                if not isinstance(answer := answers.get(timeout=self._patience), Exception):
                    return answer
                self._down = self._down or "it closed the connection"
            except queue.Empty:
                self._down = f"it has not answered for {self._patience:g} s"
        raise LineDown(self._down)

    def put(self, key: str, value: Any) -> None:
        self._call(lambda: self._store.set(self.prefix + key, json.dumps(value)))

    def put_first(self, key: str, value: Any) -> Any:
        """The value of whoever got there first."""
        text = json.dumps(value)
        return json.loads(self._call(lambda: self._store.compare_set(self.prefix + key, "", text)))

    def get_all(self, keys: Iterable[str]) -> list[Any] | None:
        """None until every one of them is there."""
        names = [self.prefix + key for key in keys]
        texts = self._call(lambda: self._store.check(names) and self._store.multi_get(names))
        return None if texts is False else [json.loads(text) for text in texts]

    def get(self, key: str) -> Any:
        return (self.get_all([key]) or [None])[0]

    def count(self, key: str, more: int = 0) -> int:
        return int(self._call(lambda: self._store.add(self.prefix + key, more)))
