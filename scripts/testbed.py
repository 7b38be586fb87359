"""Makes hosts as network namespaces on a bridge, runs a command on each, and cleans up.

    sudo .venv/bin/python scripts/testbed.py --hosts 2 --rate 200mbit -- torchrun \\
        --nnodes {hosts} --node-rank {index} --master-addr host0 --nproc-per-node 2 train.py

The hosts are called host0, host1, ... They share this machine's cores and files, and can reach each
other and nothing else. Each has NODE_RANK and MASTER_ADDR set. It needs Linux, iproute2 and root.
"""

import argparse
import contextlib
import ctypes
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_NAME = re.compile(r"shoal-(\d+)-\w+-\w+")
_PATH = os.pathsep.join(
    [str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin", "/sbin"]
)
_CLONE_NEWNET = 0x40000000
_BECOME = 'hostname "$1" && mount --bind "$2" /etc/hosts && shift 2 && exec "$@"'


class TestbedError(Exception):
    __test__ = False


def _run(line: str) -> str:
    try:
        done = subprocess.run(line.split(), capture_output=True, text=True, env={"PATH": _PATH})
    except FileNotFoundError as error:
        raise TestbedError(f"{error.filename} is missing.\nInstall iproute2.") from None
    if done.returncode:
        fix = "Run it as root." if os.geteuid() else "Check the arguments, and the rights."
        raise TestbedError(f"`{line}` failed: {done.stderr.strip().splitlines()[0]}\n{fix}")
    return done.stdout


def _kill_all_in(namespace: str) -> None:
    while pids := _run(f"ip netns pids {namespace}").split():
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)


def _remove(namespace: str) -> None:
    _kill_all_in(namespace)
    _run(f"ip netns delete {namespace}")


def _remove_abandoned() -> None:
    """What a test bed that was killed has left."""
    for name in _run("ip netns list").split():
        if (match := _NAME.fullmatch(name)) and not Path("/proc", match[1]).exists():
            with contextlib.suppress(TestbedError):
                _remove(name)


def is_possible() -> bool:
    try:
        with Testbed(1, "1gbit") as bed:
            return bed.start(0, ["true"]).wait() == 0
    except (TestbedError, OSError):
        return False


class Testbed:
    """A context manager. `rate`, as tc writes it, limits each host's link in both directions."""

    __test__ = False

    def __init__(self, hosts: int, rate: str | None = None) -> None:
        if not 1 <= hosts <= 250:
            raise TestbedError(f"{hosts} is not from 1 to 250.\nTry --hosts 2.")
        self.hosts, self.rate = hosts, rate
        self.addresses = [f"10.77.0.{index + 1}" for index in range(hosts)]
        prefix = f"shoal-{os.getpid()}-{secrets.token_hex(2)}"
        self._switch = f"{prefix}-switch"  # so that the machine's own network is never touched
        self._spaces = [f"{prefix}-{index}" for index in range(hosts)]
        self._made = contextlib.ExitStack()

    def _add_host(self, index: int) -> None:
        space, port = self._spaces[index], f"port{index}"
        _run(f"ip -n {self._switch} link add {port} type veth peer name eth0 netns {space}")
        _run(f"ip -n {self._switch} link set {port} master bridge0 up")
        _run(f"ip -n {space} address add {self.addresses[index]}/24 dev eth0")
        _run(f"ip -n {space} link set eth0 up")
        _run(f"ip -n {space} link set lo up")
        for where, link in ((space, "eth0"), (self._switch, port)) if self.rate else ():
            shape = f"tbf rate {self.rate} burst 256kb latency 100ms"
            _run(f"tc -n {where} qdisc add dev {link} root {shape}")

    def __enter__(self) -> "Testbed":
        with contextlib.ExitStack() as made:
            _remove_abandoned()
            for space in (self._switch, *self._spaces):
                _run(f"ip netns add {space}")
                made.callback(_remove, space)
            _run(f"ip -n {self._switch} link add bridge0 up type bridge")
            for index in range(self.hosts):
                self._add_host(index)
            folder = tempfile.mkdtemp(prefix="shoal-testbed-")
            made.callback(shutil.rmtree, folder)
            self._names = Path(folder, "hosts")
            lines = [f"{a} host{i}\n::ffff:{a} host{i}.v6" for i, a in enumerate(self.addresses)]
            self._names.write_text("\n".join(["127.0.0.1 localhost", "::1 localhost", *lines, ""]))
            self._made = made.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._made.close()

    def start(self, index: int, command: Sequence[Any], **options: Any) -> subprocess.Popen[Any]:
        """`{index}` and `{hosts}` in the command stand for those numbers. Options are Popen's."""
        words = [
            str(word).replace("{index}", str(index)).replace("{hosts}", str(self.hosts))
            for word in command
        ]
        own = {"PATH": _PATH, "NODE_RANK": str(index), "MASTER_ADDR": "host0"}
        enter = ["ip", "netns", "exec", self._spaces[index], "unshare", "--uts"]
        become = ["sh", "-c", _BECOME, "sh", f"host{index}", str(self._names)]
        environment = os.environ | own | options.pop("env", {})
        return subprocess.Popen([*enter, *become, *words], env=environment, **options)

    def enter(self, index: int) -> None:
        """Moves the calling process, such as a fork, onto a host's network. It gets no names."""
        with open(f"/var/run/netns/{self._spaces[index]}") as space:
            if ctypes.CDLL(None, use_errno=True).setns(space.fileno(), _CLONE_NEWNET):
                raise TestbedError(f"setns failed: {os.strerror(ctypes.get_errno())}.")

    def cut(self, index: int) -> None:
        """Drops all of a host's packets, with no word to either side."""
        _run(f"ip -n {self._switch} link set port{index} nomaster")

    def kill(self, index: int) -> None:
        """As a power cut does: no process has the time to close a connection."""
        self.cut(index)
        _kill_all_in(self._spaces[index])


def _relay(index: int, process: subprocess.Popen[bytes]) -> None:
    for line in process.stdout or ():
        sys.stdout.buffer.write(b"host%d | %s" % (index, line))
        sys.stdout.buffer.flush()


def run_everywhere(bed: Testbed, command: Sequence[str]) -> int:
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    processes = [bed.start(index, command, **pipes) for index in range(bed.hosts)]
    relays = [threading.Thread(target=_relay, args=p, daemon=True) for p in enumerate(processes)]
    for relay in relays:
        relay.start()
    codes = [process.wait() for process in processes]
    for relay in relays:
        relay.join(1)
    return next((code if code > 0 else 128 - code for code in codes if code), 0)


def main() -> None:
    style = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=style)
    parser.add_argument("--hosts", type=int, default=2)
    parser.add_argument("--rate", help="of each link, such as 200mbit; by default unlimited")
    parser.add_argument("command", nargs="+")
    arguments = parser.parse_args()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        with Testbed(arguments.hosts, arguments.rate) as bed:
            sys.exit(run_everywhere(bed, arguments.command))
    except TestbedError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
