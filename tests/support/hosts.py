"""Runs a command on each of several hosts: test hosts if we have the rights, and else loopback."""

import contextlib
import functools
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import testbed
from commands import ROOT, Outcome

has_testbed = functools.cache(testbed.is_possible)

TRAIN = [sys.executable, ROOT / "train.py"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Loopback(contextlib.ExitStack):
    """A test bed whose hosts are all this one. It has no link to cut."""

    def __init__(self, hosts):
        super().__init__()
        self.addresses = ["127.0.0.1"] * hosts
        self.port = str(free_port())
        self.processes = {}

    def start(self, index, command, **options):
        words = [str(word).replace("host0", "127.0.0.1") for word in command]
        if words[0] == "torchrun":
            words[:1] = [sys.executable, "-m", "torch.distributed.run", "--master-port", self.port]
        own = {"NODE_RANK": str(index), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": self.port}
        environment = os.environ | own | options.pop("env", {})
        self.processes[index] = psutil.Popen(words, env=environment, **options)
        self.callback(self.kill, index)
        return self.processes[index]

    def kill(self, index):
        with contextlib.suppress(psutil.Error):
            root = self.processes[index]
            for process in [root, *root.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    process.kill()


def hosts(count):
    return testbed.Testbed(count) if has_testbed() else Loopback(count)


def start_all(bed, commands):
    """Host N works in the folder hostN, and writes its errors to a file, which cannot fill up."""
    processes = []
    for index, command in enumerate(commands):
        (folder := Path(f"host{index}")).mkdir(exist_ok=True)
        with open(f"host{index}.err", "w") as err:
            options = {"stdout": subprocess.PIPE, "stderr": err, "text": True, "cwd": folder}
            processes.append(bed.start(index, command, env={"OMP_NUM_THREADS": "1"}, **options))
    return processes


def outcome_of(processes, index, timeout=240):
    out = processes[index].communicate(timeout=timeout)[0]
    return Outcome(processes[index].returncode, out, Path(f"host{index}.err").read_text())


def run_all(*commands):
    with hosts(len(commands)) as bed:
        processes = start_all(bed, commands)
        return [outcome_of(processes, index) for index in range(len(commands))]
