"""The bandwidth and latency that the planner uses: measured, given in the config, or assumed."""

from typing import Any

from shoal.strategies.profiling.link import Link, measure_link
from shoal.trainer.config import units
from shoal.trainer.planning.devices import DEVICES
from shoal.trainer.protocol.planning import SearchSpace
from shoal.trainer.protocol.run_spec import RunSpec

_ASSUMED = {"cuda": "100Gbit/s", "cpu": "10Gbit/s"}
_ASSUMED_LATENCY_S, _NVLINK_LATENCY_S = 50e-6, 3e-6


def _resolve_link(
    measured: Link | None, rate: str | None, latency_s: float | None, accelerator: str
) -> tuple[Link, str]:
    """Returns a link and its description. Given values win over measured, then assumed ones."""
    link = measured or Link(_ASSUMED_LATENCY_S)
    if rate or measured is None:
        each = 1 / units.bytes_per_s(rate or _ASSUMED[accelerator])
        link = link._replace(send=each, sum=each)
    if latency_s is not None:
        link = link._replace(latency=latency_s)
    speed = units.rate(1 / link.send) if link.send else "no limit"
    how = "as given" if rate else "measured" if measured else "assumed; set plan.link"
    latency = units.duration(link.latency) if link.latency >= 1e-5 else "under 0.01 ms"
    return link, f"{speed}, {latency} a message ({how})."


def find_links(strategy: Any, spec: RunSpec, space: SearchSpace) -> tuple[Link, Link, list[str]]:
    """Returns the links within and between machines, and a note on each one that is used.

    Every rank must call it.
    """
    placement, kind = spec.placement, spec.placement.accelerator
    given, nothing = (spec.config.plan.link, spec.config.plan.latency_s), (None, None)

    device = DEVICES[name] if spec.plan_only and (name := spec.config.plan.device) else None
    kind = "cuda" if device else kind

    def measure_to(rank: int, exists: bool) -> Link | None:
        is_there = exists and placement.ranks > 1
        is_there &= device is None
        return (
            measure_link(0, rank, strategy.root_device, strategy.host_group) if is_there else None
        )

    near = measure_to(1, strategy.gather_objects(placement.local_ranks)[0] > 1)
    far = measure_to(placement.ranks - 1, placement.machines > 1)
    multi_machine = space.ranks > space.per_machine
    inside, inside_note = _resolve_link(near, *(nothing if multi_machine else given), kind)
    if device and (multi_machine or not given[0]):
        inside, inside_note = _resolve_link(None, device.link, _NVLINK_LATENCY_S, kind)
        inside_note = inside_note.replace("as given", "assumed for NVLink")
    between, between_note = _resolve_link(far, *(given if multi_machine else nothing), kind)
    lines = {
        f"Between ranks{' of a machine' * multi_machine}: {inside_note}": space.per_machine > 1,
        f"Between machines: {between_note}": multi_machine,
    }
    return inside, between, [line for line, is_used in lines.items() if is_used]
