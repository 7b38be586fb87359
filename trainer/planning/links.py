"""The links that a plan counts on: measured, given in the config, or assumed."""

from typing import Any

from shoal.strategies.measuring.link import Link, measure_link
from shoal.trainer.config import units
from shoal.trainer.protocol.planning import SearchSpace
from shoal.trainer.protocol.run_spec import RunSpec

_ASSUMED = {"cuda": "100Gbit/s", "cpu": "10Gbit/s"}
_ASSUMED_LATENCY_S = 50e-6


def _settled(
    measured: Link | None, rate: str | None, latency_s: float | None, accelerator: str
) -> tuple[Link, str]:
    link = measured or Link(_ASSUMED_LATENCY_S)
    if rate or measured is None:
        each = 1 / units.bytes_per_s(rate or _ASSUMED[accelerator])
        link = link._replace(send=each, sum=each)
    if latency_s is not None:
        link = link._replace(latency=latency_s)
    speed = units.rate(1 / link.send) if link.send else "no limit"
    how = "as given" if rate else "measured" if measured else "assumed; set plan.link"
    return link, f"{speed}, {units.duration(link.latency)} a message ({how})."


def find_links(strategy: Any, spec: RunSpec, space: SearchSpace) -> tuple[Link, Link, list[str]]:
    """Within a machine and between machines, with a line on each that counts. All ranks call it."""
    placement, kind = spec.placement, spec.placement.accelerator
    given, nothing = (spec.config.plan.link, spec.config.plan.latency_s), (None, None)

    def to(rank: int, exists: bool) -> Link | None:
        is_there = exists and placement.ranks > 1
        return (
            measure_link(0, rank, strategy.root_device, strategy.host_group) if is_there else None
        )

    near = to(1, strategy.gather_objects(placement.local_ranks)[0] > 1)
    far = to(placement.ranks - 1, placement.machines > 1)
    spans = space.ranks > space.per_machine
    inside, on_inside = _settled(near, *(nothing if spans else given), kind)
    between, on_between = _settled(far, *(given if spans else nothing), kind)
    lines = {
        f"Between ranks{' of a machine' * spans}: {on_inside}": space.per_machine > 1,
        f"Between machines: {on_between}": spans,
    }
    return inside, between, [line for line, counts in lines.items() if counts]
