"""Dedicated servers: processes outside the job's process group, which only sum its gradients.

A server knows nothing of the model. Each `Herring` announces a session in a store, and its ranks
then form a gloo group with the servers, which come last in it. Before each bucket the first rank
sends them a header, from which they work out the same slices and routes as the ranks.
"""

import functools
import itertools
import json
import queue
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.strategies.errors import ShoalError
from shoal.strategies.messages.objects import broadcast_object
from shoal.strategies.parallel.herring.drivers import Slice, ThreadedDriver
from shoal.strategies.parallel.herring.routes import CACHED_ROUTES, Phase, Route, slice_spans

_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_LAST_HEADER = (0, 0, 0, 0)  # the others have the values, the slices, the dtype and the wire's
_HEADER_TAG = 0
_POSTED_HEADERS = 16  # gloo sends nothing before it has heard that a receive is posted
_IDLE = timedelta(days=3650)  # the ranks may validate or save for as long as they like
_POLL_S = 0.05
_CPU = torch.device("cpu")

End = Callable[[Exception | None], None]


class Session:
    """A rank's side of one `Herring`'s connection to the servers."""

    def __init__(self, group: Any, ranks: int, lanes: int) -> None:
        self.servers = range(ranks, group.size())
        self.driver = ThreadedDriver(group, lanes, first_lane=0)
        self._group = group
        self._told = self.servers if group.rank() == 0 else ()
        self._unconfirmed: deque[Any] = deque()

    def _send(self, header: tuple[int, ...], unconfirmed: int) -> None:
        tensor = torch.tensor(header, dtype=torch.int64, device=_CPU)
        self._unconfirmed += (self._group.send([tensor], peer, _HEADER_TAG) for peer in self._told)
        while len(self._unconfirmed) > unconfirmed * len(self._told):
            self._unconfirmed.popleft().wait()

    def announce(self, flat: Tensor, slices: int, wire_dtype: torch.dtype | None) -> None:
        """Tells the servers of the next bucket."""
        dtypes = (_DTYPES.index(dtype) for dtype in (flat.dtype, wire_dtype or flat.dtype))
        self._send((len(flat), slices, *dtypes), _POSTED_HEADERS)

    def close(self) -> None:
        self._send(_LAST_HEADER, 0)


def _serve_session(group: Any, machines: list[list[int]], lanes: int, end: End) -> None:
    """Sums the buckets of one session, until its last header. `end` gets any failure."""
    servers = range(sum(map(len, machines)), group.size())
    route = functools.lru_cache(CACHED_ROUTES)(
        functools.partial(Route, machines, True, group.rank(), dedicated=servers)
    )
    driver = ThreadedDriver(group, lanes, first_lane=0)

    def phases(size: int, dtype: int, wire_dtype: int) -> list[Phase]:
        nothing = torch.empty(0, dtype=_DTYPES[dtype])
        return route(size).phases(nothing, 1.0, _DTYPES[wire_dtype])

    posted: deque[tuple[Tensor, Any]] = deque()
    try:
        while True:
            while len(posted) < _POSTED_HEADERS:
                header = torch.empty(len(_LAST_HEADER), dtype=torch.int64)
                posted.append((header, group.recv([header], 0, _HEADER_TAG)))
            header, work = posted.popleft()
            work.wait(_IDLE)
            size, slices, *dtypes = header.tolist()
            if not slices:
                return
            starts = (functools.partial(phases, len(s), *dtypes) for s in slice_spans(size, slices))
            driver.submit([Slice(start, end) for start in starts], _CPU, last=False)
    except Exception as error:
        end(error)


# Held until `close`: a gloo group that is freed drops what its peers have yet to receive.
_sessions: defaultdict["HerringServers", list[Session]] = defaultdict(list)


@dataclass(frozen=True)
class HerringServers:
    """Where a job's dedicated servers are found. The ranks and the servers each make an equal one.

    Args:
        host: The machine of a running `TCPStore`, such as the one at `MASTER_ADDR`.
        port: Its port.
        count: How many servers there are.
        prefix: Of their keys in the store. Each job on one store needs its own.
        timeout: How long a rank or a server waits for another, once a bucket has begun.
    """

    host: str
    port: int
    count: int
    prefix: str = "herring"
    timeout: timedelta = timedelta(minutes=30)

    def __post_init__(self) -> None:
        if self.count < 1:
            raise ShoalError(f"count={self.count} is no number of servers.\nTry count=1.")

    def _store(self) -> dist.Store:
        client = dist.TCPStore(self.host, self.port, timeout=self.timeout)
        return dist.PrefixStore(self.prefix, client)

    def _join(self, number: int, rank: int, ranks: int) -> Any:
        store = dist.PrefixStore(f"group/{number}", self._store())
        return dist.ProcessGroupGloo(store, rank, ranks + self.count, self.timeout)

    def _post(self, session: dict[str, Any] | None) -> int:
        """Announces a session to the servers, or with None the job's end. Returns its number."""
        number = (store := self._store()).add("sessions", 1)
        store.set(f"session/{number}", json.dumps(session))
        return number

    def open(self, group: Any, machines: list[list[int]], lanes: int) -> Session:
        """Connects a `Herring`'s ranks to the servers. All the group's ranks must call it."""
        rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        number = self._post({"machines": machines, "lanes": lanes}) if rank == 0 else 0
        number = broadcast_object(number, dist.get_global_rank(group, 0), group)
        _sessions[self].append(session := Session(self._join(number, rank, ranks), ranks, lanes))
        return session

    def close(self) -> None:
        """Ends the servers. Every rank of the job must call it, after its last all-reduce."""
        dist.barrier()
        for session in (sessions := _sessions.pop(self, [])):
            session.close()
        if dist.get_rank() == 0:
            self._post(None)
        self._store().wait([f"ended/{index}" for index in range(self.count)])
        dist.barrier()  # the first rank may hold the store
        sessions.clear()

    def serve(self, index: int) -> None:
        """Runs server `index` until the ranks call `close`. Raises if it loses one of them."""
        if not 0 <= index < self.count:
            raise ShoalError(
                f"There is no server {index}.\nNumber them from 0 to {self.count - 1}."
            )
        store, threads = self._store(), []
        failures: queue.SimpleQueue[Exception] = queue.SimpleQueue()

        def end(failure: Exception | None) -> None:
            if failure is not None:
                failures.put(failure)

        def wait_until(is_ready: Callable[[], bool]) -> None:
            while not is_ready():
                try:
                    failure = failures.get(timeout=_POLL_S)
                except queue.Empty:
                    continue
                raise failure

        for number in itertools.count(1):
            wait_until(functools.partial(store.check, [key := f"session/{number}"]))
            if (session := json.loads(store.get(key))) is None:
                break
            ranks = sum(map(len, session["machines"]))
            group = self._join(number, ranks + index, ranks)
            arguments = (group, session["machines"], session["lanes"], end)
            threads.append(threading.Thread(target=_serve_session, args=arguments, daemon=True))
            threads[-1].start()
        wait_until(lambda: not any(thread.is_alive() for thread in threads))
        store.set(f"ended/{index}", "")
