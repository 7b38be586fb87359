"""Herring (Thangakrishnan et al., SC20) as an all-reduce, and as DDP's communication hook.

A flat ring sends nearly twice the gradients out of every machine, however few machines there are.
Herring first adds up inside each machine, so with n of them it sends 2(n-1)/n times, in two hops.
With dedicated servers it sends them once.

DDP reads the hook's annotations, so they must not be turned into strings here.
"""

import functools
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any, get_args

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from shoal.strategies.errors import ShoalError, not_a_choice
from shoal.strategies.messages.objects import all_gather_object
from shoal.strategies.options import Reduce, Servers, check_servers
from shoal.strategies.parallel.herring import topology
from shoal.strategies.parallel.herring.dedicated import HerringServers, Session
from shoal.strategies.parallel.herring.drivers import (
    LockstepDriver,
    Slice,
    StagedDriver,
    ThreadedDriver,
)
from shoal.strategies.parallel.herring.routes import CACHED_ROUTES, Phase, Route, slice_spans
from shoal.strategies.parallel.herring.topology import RanksPerMachine

_SLICE_BYTES = {"cpu": 1 << 20, "cuda": 8 << 20}
# From a CPU to each dedicated server. Results come back later the more is in flight, and with much
# less, TCP's BBR takes the link for slower than it is.
_MESSAGE_BYTES = 96 << 10
_LANES = 4

# Lanes in use, by group. Each Herring takes new ones, so that their message tags differ.
_lanes_taken: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def _countdown(future: Future[Tensor], result: Tensor, slices: int) -> Callable[[Any], None]:
    """Returns a callback that completes `future` after `slices` calls, or on the first failure."""
    lock = threading.Lock()

    def end(failure: Exception | None) -> None:
        nonlocal slices
        with lock:
            slices -= 1
            if not future.done() and failure is not None:
                future.set_exception(failure)  # type: ignore[arg-type]
            elif not future.done() and not slices:
                future.set_result(result)

    return end


class Herring:
    """A hierarchical all-reduce, and the state of `herring_hook`.

    It can be made before `torch.distributed` is initialised.

    Args:
        process_group: The ranks to reduce over, as given to DDP. By default, all.
        servers: Which ranks sum the shards: each machine's first rank, or every rank. Or the
            `HerringServers` that do nothing else.
        ranks_per_machine: One count, or one for each machine, of neighbouring ranks in the whole
            job. By default the machines are detected.
        wire_dtype: `torch.bfloat16` halves what crosses between machines, and rounds the result.
        slice_bytes: Buckets are split into equal slices of at most this size.
        lanes: How many slices gloo reduces at once, each on a thread. With 0, the caller's thread
            advances them in lockstep, as it always does on NCCL.
    """

    def __init__(
        self,
        process_group: Any = None,
        servers: Servers | HerringServers = "per_device",
        ranks_per_machine: RanksPerMachine = None,
        wire_dtype: torch.dtype | None = None,
        *,
        slice_bytes: int | None = None,
        lanes: int = _LANES,
    ) -> None:
        if not isinstance(servers, HerringServers):
            check_servers(servers)
        if servers == "dedicated":
            raise ShoalError(
                "Herring cannot find dedicated servers by itself.\n"
                "Try servers=HerringServers(host, port, count)."
            )
        if isinstance(process_group, int | str):
            raise ShoalError(
                f"{process_group!r} is no process group.\nName the argument, as in servers=."
            )
        if wire_dtype not in (None, torch.bfloat16, torch.float32):
            raise ShoalError(f"wire_dtype={wire_dtype!r} is not supported.\nTry torch.bfloat16.")
        self.process_group = process_group
        self.servers = servers
        self.ranks_per_machine = ranks_per_machine
        self.wire_dtype = wire_dtype
        self.slice_bytes = slice_bytes
        self.lanes = lanes
        self.machines: list[list[int]] = []  # each machine's group ranks, set by `connect`
        self._driver: ThreadedDriver | LockstepDriver | StagedDriver | None = None
        self._session: Session | None = None

    def __getstate__(self) -> dict[str, Any]:
        kept = {key: value for key, value in vars(self).items() if not key.startswith("_")}
        return kept | {"process_group": None, "machines": [], "_driver": None, "_session": None}

    def on(self, process_group: Any) -> "Herring":
        """Returns a `Herring` with the same settings, for another process group."""
        other = Herring()
        vars(other).update(self.__getstate__(), process_group=process_group)
        return other

    def connect(self) -> None:
        """Finds which ranks share a machine, and starts the driver.

        All the group's ranks must call it. Otherwise the first `all_reduce` does.
        """
        if self.machines:
            return
        group = self._group = self.process_group or dist.group.WORLD
        servers = self.servers.count if isinstance(self.servers, HerringServers) else self.servers
        settings = (servers, self.ranks_per_machine, self.wire_dtype, self.slice_bytes)
        # This also connects NCCL, whose first operation must involve the whole group.
        gathered = all_gather_object((topology.machine_id(), (*settings, self.lanes)), group)
        labels, choices = zip(*gathered, strict=True)
        if any(choice != choices[0] for choice in choices):
            raise ShoalError("The ranks gave Herring different settings.\nGive all the same.")
        if self.ranks_per_machine is not None:
            machine_of = topology.assign_machines(self.ranks_per_machine, dist.get_world_size())
            labels = tuple(machine_of[rank] for rank in dist.get_process_group_ranks(group))
        machines = topology.ranks_by_machine(labels)
        self._on_gloo = dist.get_backend(group) == "gloo"
        if len(machines) > 1:
            self._start_driver(machines)
        self.machines = machines

    def _start_driver(self, machines: list[list[int]]) -> None:
        group = self._group
        is_threaded = self.lanes and "nccl" not in dist.get_backend_config(group)
        if isinstance(self.servers, HerringServers):
            self._session = self.servers.open(group, machines, self.lanes or _LANES)
            host = self._session.driver
            self._driver = host if is_threaded else StagedDriver(group, host)
        elif is_threaded:
            self._driver = ThreadedDriver(group, self.lanes, taken := _lanes_taken.get(group, 0))
            _lanes_taken[group] = taken + self.lanes
        else:
            self._driver = LockstepDriver(group)
        role = (machines, self.servers != "per_machine", dist.get_rank(group))
        route = functools.partial(
            Route, *role, dedicated=self._session.servers if self._session else ()
        )
        self._route = functools.lru_cache(CACHED_ROUTES)(route)

    def _phases(self, data: Tensor, scale: float, wire_dtype: torch.dtype | None) -> list[Phase]:
        via_host = isinstance(self._driver, StagedDriver)
        return self._route(len(data)).phases(data, scale, wire_dtype, via_host)

    def _count_slices(self, flat: Tensor, wire_dtype: torch.dtype | None) -> int:
        if self.slice_bytes or self._session is None or not flat.is_cpu:
            return math.ceil(flat.nbytes / (self.slice_bytes or _SLICE_BYTES[flat.device.type]))
        messages = max(len(self._session.servers), *map(len, self.machines))
        sent = len(flat) * (wire_dtype or flat.dtype).itemsize
        return math.ceil(sent / (messages * _MESSAGE_BYTES))

    def _reduce_in_backend(self, tensor: Tensor, scale: float) -> Future[Tensor]:
        if self._driver is not None:
            self._driver.submit([], tensor.device, last=True)
        if scale != 1:
            tensor.mul_(scale)
        work = dist.all_reduce(tensor, group=self._group, async_op=True)
        assert work is not None
        summed: Future[Tensor] = work.get_future().then(lambda done: done.value()[0])
        return summed

    def all_reduce(self, tensor: Tensor, mean: bool = False, last: bool = True) -> Future[Tensor]:
        """Starts an in-place sum, or mean, of a contiguous tensor over the ranks.

        All ranks must make the same calls in the same order. With `last=False`, which says that
        another call follows, the future may not complete until a later call.
        """
        if not tensor.is_floating_point() or not (tensor.is_sparse or tensor.is_contiguous()):
            raise ShoalError("Herring sums contiguous floating-point tensors.\nConvert this one.")
        self.connect()
        scale = 1 / dist.get_world_size(self._group) if mean else 1.0
        # One machine has no link to spare, and a sparse tensor cannot be sliced.
        if self._driver is None or tensor.is_sparse:
            return self._reduce_in_backend(tensor, scale)
        if self._on_gloo and not tensor.is_cpu:
            raise ShoalError("gloo cannot send a GPU's tensors to one peer.\nUse the nccl backend.")
        flat = tensor.detach().view(-1)
        is_narrower = self.wire_dtype is not None and self.wire_dtype.itemsize < flat.element_size()
        wire_dtype = self.wire_dtype if is_narrower else None
        spans = slice_spans(len(flat), self._count_slices(flat, wire_dtype))
        if self._session is not None:
            self._session.announce(flat, len(spans), wire_dtype)
        future: Future[Tensor] = Future(devices=None if flat.is_cpu else [flat.device])
        end = _countdown(future, tensor, len(spans))
        starts = (
            functools.partial(self._phases, flat[s.start : s.stop], scale, wire_dtype)
            for s in spans
        )
        self._driver.submit([Slice(start, end) for start in starts], flat.device, last)
        # Re-raises a failure: DDP's C++ side would mistake a `set_exception` for the result.
        return future.then(lambda done: done.value())


def as_herring(reduce: Reduce | Herring) -> Herring | None:
    """Returns the `Herring` for a strategy's `reduce` argument, or None for "allreduce"."""
    if isinstance(reduce, Herring):
        return reduce
    if reduce not in get_args(Reduce):
        raise not_a_choice("reduce", reduce, get_args(Reduce))
    return Herring() if reduce == "herring" else None


def herring_hook(state: Herring, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Averages a DDP bucket. Use it as `model.register_comm_hook(Herring(), herring_hook)`."""
    return state.all_reduce(bucket.buffer(), mean=True, last=bucket.is_last())
