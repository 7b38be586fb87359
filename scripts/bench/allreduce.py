"""Times ways of summing the same buckets, on the ranks of a job that torchrun has started."""

import os
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from bench.runs import print_table, with_interval
from shoal.strategies import Herring, HerringServers
from shoal.trainer.launcher.cluster.store_client import wait_for_store
from shoal.trainer.system.network import interface_towards, is_loopback, loopback_interface

Method = Callable[[Sequence[Tensor]], None]


def flat(buckets: Sequence[Tensor]) -> None:
    for work in [dist.all_reduce(bucket, async_op=True) for bucket in buckets]:
        work.wait()


def hierarchical(machines: list[list[int]]) -> Method:
    """The backend's ring among the machines' first ranks. The buckets' phases overlap."""
    inside = dist.new_subgroups_by_enumeration(machines)[0]
    firsts = dist.new_group([machine[0] for machine in machines])
    [first] = [machine[0] for machine in machines if dist.get_rank() in machine]

    def reduce(buckets: Sequence[Tensor]) -> None:
        works = [dist.reduce(bucket, first, group=inside, async_op=True) for bucket in buckets]
        for index, bucket in enumerate(buckets):
            works[index].wait()
            if dist.get_rank() == first:
                works[index] = dist.all_reduce(bucket, group=firsts, async_op=True)
        for index, bucket in enumerate(buckets):
            works[index].wait()
            works[index] = dist.broadcast(bucket, first, inside, async_op=True)
        for work in works:
            work.wait()

    return reduce


def with_herring(herring: Herring) -> Method:
    def reduce(buckets: Sequence[Tensor]) -> None:
        for future in [herring.all_reduce(each, last=each is buckets[-1]) for each in buckets]:
            future.wait()

    return reduce


def _bytes_sent() -> int:
    """By this host's kernel. RDMA goes round these counters."""
    counters = psutil.net_io_counters(pernic=True)
    return sum(each.bytes_sent for name, each in counters.items() if name != loopback_interface())


def _find_store() -> tuple[str, int]:
    """Returns the job's store, and has gloo use the interface that leads to it."""
    address = os.environ["MASTER_ADDR"], int(os.environ.get("MASTER_PORT", 29500))
    if "GLOO_SOCKET_IFNAME" not in os.environ:
        own = wait_for_store(address, 120, lambda: None)
        if not is_loopback(own) and (interface := interface_towards([own])):
            os.environ["GLOO_SOCKET_IFNAME"] = interface
    return address


def serve(arguments: Any) -> None:
    HerringServers(*_find_store(), arguments.servers).serve(arguments.serve)


def _join(cpu: bool) -> torch.device:
    if cpu or not torch.cuda.is_available():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl", device_id=device)
    return device


def measure(arguments: Any) -> None:
    address, device = _find_store(), _join(arguments.cpu)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    kinds: dict[str, Any] = {kind: kind for kind in ("per_machine", "per_device")}
    if arguments.servers:
        kinds = {
            "per_device": "per_device",
            "dedicated": HerringServers(*address, arguments.servers),
        }
    herrings = {f"Herring, {kind}": Herring(servers=servers) for kind, servers in kinds.items()}
    kind, servers = kinds.popitem()
    herrings[f"Herring, {kind}, bf16"] = Herring(servers=servers, wire_dtype=torch.bfloat16)
    for herring in herrings.values():
        herring.connect()
    machines = herring.machines
    methods = {f"{dist.get_backend()}'s all-reduce": flat}
    methods["hierarchical ring"] = hierarchical(machines)
    methods |= {name: with_herring(herring) for name, herring in herrings.items()}
    size = max(1, round(arguments.bucket_mib * 2**18))
    buckets = list(torch.empty(arguments.buckets, size, device=device))

    def settle() -> None:
        dist.barrier()
        if device.type == "cuda":
            torch.cuda.synchronize()

    def run(method: Method) -> tuple[float, int]:
        for bucket in buckets:
            bucket.fill_(rank % 2)
        settle()
        sent = _bytes_sent()
        settle()
        start = time.perf_counter()
        method(buckets)
        settle()
        seconds, sent = time.perf_counter() - start, _bytes_sent() - sent
        assert all((bucket == ranks // 2).all() for bucket in buckets)
        return seconds, sent

    results: dict[str, list[tuple[float, int]]] = {name: [] for name in methods}
    for number in range(-1, arguments.rounds):
        for name in list(methods)[:: -1 if number % 2 else 1]:
            result = run(methods[name])
            results[name] += [result] if number >= 0 else []
    everyones: list[Any] = [None] * ranks
    dist.all_gather_object(everyones, results)
    if rank == 0:
        _report(everyones, machines, f"{arguments.buckets} x {arguments.bucket_mib:g} MiB")
    if arguments.servers:
        servers.close()
    dist.destroy_process_group()


def _report(everyones: list[Any], machines: list[list[int]], load: str) -> None:
    times = {name: [seconds for seconds, _ in rounds] for name, rounds in everyones[0].items()}
    rings = list(times.values())[:2]
    rows, baselines = [], (rings[0], min(rings, key=statistics.median))
    for name, own in times.items():
        speeds = ([a / b for a, b in zip(base, own, strict=True)] for base in baselines)
        sent = (statistics.median(n for _, n in everyones[first][name]) for first, *_ in machines)
        rows.append(
            [
                name,
                f"{1000 * statistics.median(own):,.1f}",
                *map(with_interval, speeds),
                ", ".join(f"{count / 2**20:.1f}" for count in sent),
            ]
        )
    shape = " + ".join(str(len(machine)) for machine in machines)
    print(f"{shape} ranks, {load} of float32, {len(own)} rounds; torch {torch.__version__}.\n")
    speeds_over = ["speed over the backend's", "over the best ring"]
    print_table(["method", "ms", *speeds_over, "MiB sent by each host"], rows)
