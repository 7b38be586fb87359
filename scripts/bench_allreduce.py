"""Herring beside the backend's all-reduce and a hierarchical ring: time, and bytes on the wire.

Run by itself, as root, it makes test hosts on this machine. Started by torchrun, it measures the
machines that it is on. With --servers K there, also run it with --servers K --serve INDEX and
MASTER_ADDR on each server machine, without torchrun.

The methods take turns. A speed is the median, with its 95% interval, of the ratio to a ring in the
same round. The best ring is whichever of the first two methods has the lower median time.
"""

import argparse
import multiprocessing
import os
import sys
from multiprocessing.connection import wait

from testbed import Testbed, TestbedError

from shoal.strategies.errors import plural


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def take_part(arguments: argparse.Namespace) -> None:
    from bench import allreduce

    allreduce.measure(arguments) if arguments.serve is None else allreduce.serve(arguments)


def on_test_hosts(arguments: argparse.Namespace) -> bool:
    """Forks the ranks and the servers, to import torch once. Returns whether any failed."""
    os.environ.update(OMP_NUM_THREADS="1", TORCH_CPP_LOG_LEVEL="ERROR")
    import bench.allreduce  # torch reads those variables when it is imported
    import bench.runs

    each, rate = arguments.ranks_per_machine, None if arguments.rate == "none" else arguments.rate
    ranks = arguments.machines * each
    servers = f" and {plural(arguments.servers, 'server')}" if arguments.servers else ""
    where = f"{plural(arguments.machines, 'test host')}{servers} on links of {rate or 'no limit'}"
    print(f"{bench.runs.describe_cpu()}; {where}.", flush=True)

    def run(number: int) -> None:
        arguments.cpu, arguments.serve = True, number - ranks if number >= ranks else None
        bed.enter(number // each if number < ranks else arguments.machines + number - ranks)
        os.environ.update(MASTER_ADDR=bed.addresses[0], MASTER_PORT="29500")
        os.environ.update(RANK=str(number), WORLD_SIZE=str(ranks), GLOO_SOCKET_IFNAME="eth0")
        take_part(arguments)

    with Testbed(arguments.machines + arguments.servers, rate) as bed:
        fork = multiprocessing.get_context("fork").Process
        running = [fork(target=run, args=[n]) for n in range(ranks + arguments.servers)]
        for process in running:
            process.start()
        while running:
            wait([process.sentinel for process in running])
            running, codes = (
                [p for p in running if p.exitcode is None],
                [p.exitcode for p in running],
            )
            if any(codes):
                return True
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    bed = parser.add_argument_group("test hosts")
    bed.add_argument("--machines", type=positive, default=2)
    bed.add_argument("--ranks-per-machine", type=positive, default=2)
    bed.add_argument("--rate", default="200mbit", help="of each link, or none")
    parser.add_argument("--servers", type=positive, default=0, help="further, dedicated machines")
    parser.add_argument("--serve", type=int, metavar="INDEX", help="be one of those")
    parser.add_argument("--buckets", type=positive, default=4)
    parser.add_argument("--bucket-mib", type=float, default=4)
    parser.add_argument("--rounds", type=positive, default=9)
    parser.add_argument("--cpu", action="store_true", help="even if there are GPUs")
    arguments = parser.parse_args()
    if arguments.serve is not None or "RANK" in os.environ:
        return take_part(arguments)
    try:
        sys.exit(on_test_hosts(arguments))
    except TestbedError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
