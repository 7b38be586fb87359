"""The launchers' connection to the store at the meeting point, with a deadline on every call.

torch's client can wait for many minutes on a link that has been cut, whatever its time-out.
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
_KNOCK_S = 5.0


class StoreUnreachable(Exception):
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


def wait_for_store(address: Address, seconds: float, on_wait: Callable[[], None]) -> str:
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


class StoreClient:
    """Stores JSON values. After one failed or late call, every call raises `StoreUnreachable`."""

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
        raise StoreUnreachable(self._down)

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
