"""The result of a verification, and its words."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shoal.strategies.verification.trace import Difference, Probe, Trace, distance

_MISSED = (
    "Name the modules within it in strategy.blocks, so that its own code sees the whole batch."
)
_BY_KIND = {
    "gradient": "The loss is the same, so the backward pass of some block mixes the samples, which "
    f"its trial has not shown. {_MISSED}",
    "weight": "The gradients are the same, so the optimizer or a hook depends on the split.",
}
_BY_PART = {
    "randomness": "The step draws random numbers that Shoal could not turn off, or its kernels "
    "are not deterministic. Such draws follow the micro-batches, so those cannot be checked.",
    "initialisation": "Deferred initialisation gives other weights or buffers than the constructor "
    "does by itself, or the constructor gives others each time. If it does not, report this.",
    "checkpoint": "A block does something else when it is recomputed, as with a global counter.",
    "sharding": "The optimizer reads more than a rank has under that `shard`, or a hook reads or "
    "changes the optimizer's state. Try another value of it.",
    "stages": "An optimizer or a hook reads across parameters, of which a rank has only some.",
}
_SPLIT_BLOCKS = (
    "A block may use a tensor's memory in a kernel of its own, or the optimizer may read across a "
    "weight. Run this again without that setting: if it then agrees, report this."
)
_DATA = "The loader gives other batches in each run. Seed it, and let it start afresh each time."
_WIRE = " A communication hook, or Herring's wire_dtype, may also round the gradients."


class Cause(NamedTuple):
    part: str  # such as chunks, checkpoint, sharding, stages, replicas, data or randomness
    difference: Difference
    reason: str


@dataclass(frozen=True)
class Verdict:
    """What `verify` found. It is true if the runs agree, and prints as a report."""

    compared: str  # the two runs, in words
    tolerance: float
    largest: Difference  # of all, if they agree; else the first that is past the tolerance
    counts: str  # of what was compared, in words
    causes: Sequence[Cause] = ()
    notes: Sequence[str] = ()

    @property
    def agrees(self) -> bool:
        return self.largest.size <= self.tolerance

    def __bool__(self) -> bool:
        return self.agrees

    def __str__(self) -> str:
        lines = [f"Compared {self.compared}: {self.counts}.", *self.notes]
        if self.agrees:
            worst = f"The largest difference: {_describe(self.largest)}" * bool(self.largest.size)
            return "\n".join([*lines, f"They agree, within {self.tolerance:g}. {worst}".rstrip()])
        lines.append(
            f"They DIFFER, by more than {self.tolerance:g}. First: {_describe(self.largest)}"
        )
        for part, difference, reason in self.causes:
            where = "" if difference.key == self.largest.key else f" First: {_describe(difference)}"
            lines += [f"Cause: {part}.{where}", f"  Likely reason: {reason}"]
        return "\n".join(lines)


def _describe(difference: Difference) -> str:
    (step, kind, name), size, values = difference
    what = f"the {kind} {'of ' * (kind == 'gradient')}{name}".rstrip()
    when = f"{'after' if kind in ('weight', 'buffer', 'validation metric') else 'in'} step {step}"
    amount = "" if math.isinf(size) else f", by {size:.2g} of its size"
    return f"{what} {when}{amount}" + (
        " ({:.9g} against {:.9g}).".format(*values) if values else "."
    )


def _first_mixing(found: Trace, expected: Trace, tolerance: float) -> Probe | None:
    """The first block whose output differs."""
    pairs = ((probe, found.outputs.get(probe, own), own) for probe, own in expected.outputs.items())
    return next((probe for probe, own, wanted in pairs if distance(own, wanted) > tolerance), None)


def _mixing_reason(probe: Probe, part: str, sync_fix: str) -> str:
    share = "a replica's share of the batch" if part == "replicas" else "one micro-batch"
    if not probe.batch_norm:
        return (
            f"{probe.name} ({probe.type_name}) mixes the samples, which its trial on two of them "
            f"has not shown, and sees only {share}. {_MISSED}"
        )
    fix = sync_fix if part == "replicas" else "chunks=1, or a norm of each sample such as GroupNorm"
    return f"BatchNorm takes its statistics from {share}, first in {probe.batch_norm}. Try {fix}."


def explain(
    part: str, first: Difference, found: Trace, expected: Trace, tolerance: float, sync_fix: str
) -> Cause:
    """Finds the likely reason why two runs differ, whose splits differ only in `part`."""
    kind = first.key.kind
    if kind == "batch":
        return Cause("data", first, _DATA)
    if part.endswith("_parallel"):
        probe = _first_mixing(found, expected, tolerance)
        reason = f"{probe.name} ({probe.type_name}) is the first block to differ. " if probe else ""
        reason += _SPLIT_BLOCKS
    elif part in _BY_PART:
        reason = _BY_PART[part]
    elif probe := _first_mixing(found, expected, tolerance):
        return Cause(part, first, _mixing_reason(probe, part, sync_fix))
    else:
        unknown = f"Some block mixes the samples, as BatchNorm does. If it is another: {_MISSED}"
        reason = _BY_KIND.get(kind, unknown) + _WIRE * (kind == "gradient" and part == "replicas")
    new = dict.fromkeys(text for text in found.warnings if text not in expected.warnings)
    return Cause(part, first, reason + "".join(f"\n  Shoal warned: {text}" for text in new))
