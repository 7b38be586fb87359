"""The launchers' client for the rendezvous store, with a deadline on every call.

torch's client can wait for many minutes on a link that has been cut, whatever its timeout.
"""

import functools
import json
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from shoal.strategies.errors import ShoalError

Address = tuple[str, int]

_RETRY_S = 0.25
_CONNECT_TIMEOUT_S = 5.0


class StoreUnreachable(Exception):
    """A call to the store failed, or missed its deadline."""


@functools.cache  # one server for all the jobs of a sweep
def serve(port: int) -> dist.TCPStore:
    """Starts the store's server in this process."""
    try:
        return dist.TCPStore("localhost", port, is_master=True, wait_for_workers=False)
    except RuntimeError as error:
        raise ShoalError(
            f"Cannot listen on port {port}: {str(error).rpartition('message: ')[2]}.\n"
            f"Try MASTER_PORT={port + 1} on every machine."
        ) from error


def wait_for_store(address: Address, seconds: float, on_wait: Callable[[], None]) -> str:
    """Waits until the store accepts connections, and returns this machine's address towards it."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            timeout_s = max(_RETRY_S, min(_CONNECT_TIMEOUT_S, deadline - time.monotonic()))
            with socket.create_connection(address, timeout_s) as connection:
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


class StoreClient:
    """A `TCPStore` client for JSON values.

    After one failed or late call, every call raises `StoreUnreachable`.
    """

    def __init__(self, address: Address, timeout_s: float) -> None:
        self.prefix = ""
        self._timeout_s = timeout_s
        self._failure: str | None = None
        timeout = timedelta(seconds=timeout_s)
        self._store = self._call(lambda: dist.TCPStore(*address, timeout=timeout))

    def _call(self, function: Callable[[], Any]) -> Any:
        """Runs `function` in a thread, which is abandoned if it misses the deadline."""
        results: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def run() -> None:
            try:
                results.put(function())
            except Exception as error:
                results.put(error)

        if self._failure is None:
            threading.Thread(target=run, daemon=True).start()
            try:
                if not isinstance(result := results.get(timeout=self._timeout_s), Exception):
                    return result
                self._failure = self._failure or "it closed the connection"
            except queue.Empty:
                self._failure = f"it has not answered for {self._timeout_s:g} s"
        raise StoreUnreachable(self._failure)

    def put(self, key: str, value: Any) -> None:
        self._call(lambda: self._store.set(self.prefix + key, json.dumps(value)))

    def put_if_absent(self, key: str, value: Any) -> Any:
        """Sets the key unless it is set already, and returns the value that it then has."""
        text = json.dumps(value)
        return json.loads(self._call(lambda: self._store.compare_set(self.prefix + key, "", text)))

    def get_all(self, keys: Iterable[str]) -> list[Any] | None:
        """Returns the keys' values, or None if any is not set yet. It does not wait for them."""
        names = [self.prefix + key for key in keys]
        texts = self._call(lambda: self._store.check(names) and self._store.multi_get(names))
        return None if texts is False else [json.loads(text) for text in texts]

    def get(self, key: str) -> Any:
        return (self.get_all([key]) or [None])[0]

    def count(self, key: str, increment: int = 0) -> int:
        """Adds `increment` to a counter, and returns its value."""
        return int(self._call(lambda: self._store.add(self.prefix + key, increment)))
