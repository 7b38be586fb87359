"""Finds the network interface that a job's ranks should use."""

import contextlib
import ipaddress
import socket
from collections.abc import Iterable

import psutil


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


def loopback_interface() -> str | None:
    return next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)


def interface_towards(peers: Iterable[str]) -> str | None:
    """Returns the network interface that routes to the first routable address in `peers`.

    gloo would go by the host's name, which on many systems resolves to a loopback address.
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
