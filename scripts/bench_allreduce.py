"""Herring beside the backend's all-reduce and a hierarchical ring: time, and bytes on the wire.

Run by itself, as root, it makes test hosts on this machine. Started by torchrun, it measures the
machines that it is on. The methods take turns, and a speed is the median over the rounds of the
ratio to the backend's all-reduce in the same round.
"""

import argparse
import os
import sys

from testbed import Testbed, TestbedError


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    bed = parser.add_argument_group("test hosts")
    bed.add_argument("--machines", type=positive, default=2)
    bed.add_argument("--ranks-per-machine", type=positive, default=2)
    bed.add_argument("--rate", default="200mbit", help="of each link, or none")
    parser.add_argument("--buckets", type=positive, default=4)
    parser.add_argument("--bucket-mib", type=float, default=4)
    parser.add_argument("--rounds", type=positive, default=7)
    parser.add_argument("--cpu", action="store_true", help="even if there are GPUs")
    arguments = parser.parse_args()
    if "RANK" in os.environ:
        from bench.allreduce import measure

        return measure(arguments)

    torchrun = "torchrun --nnodes {hosts} --node-rank {index} --master-addr host0 --nproc-per-node"
    command = [*torchrun.split(), arguments.ranks_per_machine, __file__, *sys.argv[1:], "--cpu"]
    rate = None if arguments.rate == "none" else arguments.rate
    print(f"Test hosts on links of {rate or 'no limit'}", flush=True)
    try:
        with Testbed(arguments.machines, rate) as hosts:
            quiet = {"OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}
            processes = [hosts.start(index, command, env=quiet) for index in range(hosts.hosts)]
            sys.exit(any(process.wait() for process in processes))
    except TestbedError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
