"""Predicts each rank's peak of live tensor bytes, by following its order of work."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shoal.strategies.options import CheckpointMode, recomputed_chunks
from shoal.strategies.pipeline.schedules import Action, first_backward
from shoal.trainer.planning.footprints import Footprint
from shoal.trainer.planning.messages import DELIVERED, GRADIENT, INPUT


class Layer(NamedTuple):
    footprint: Footprint
    sent: float
    gradients: float = 0.0  # that its backward pass is the first on its rank to make
    waiting: float = 0.0  # parts of shared weights' gradients, which autograd has yet to add up


class _Needs(NamedTuple):
    """Of one chunk in one stage, beyond its input and the gradient of its output."""

    held: float  # from its forward pass to its backward pass
    forward_peak: float
    backward_peak: float
    first_backward_peak: float  # which also makes the parameters' gradients
    queued: float  # from there to its weight gradients
    weights_peak: float


def _needs(layers: Sequence[Layer], taken: float, peak_name: str, recompute: bool) -> _Needs:
    prints = [layer.footprint for layer in layers]
    wanted = [*(each.holds_input for each in prints[1:]), prints[-1].made]
    inners = [own.plain_inner if peak_name == "plain_peak" else own.inner for own in prints]
    kept = [
        own.made if recompute else inner + min(own.made, own.holds_output + later)
        for own, inner, later in zip(prints, inners, wanted, strict=True)
    ]
    levels = list(itertools.accumulate(kept, initial=0.0))
    forward_peak = max(level + own.forward_peak for level, own in zip(levels, prints, strict=False))
    peak = first_peak = queued = gradients = 0.0
    output = older = layers[-1].sent  # it outlasts the pass; `level` has only its older part
    for level, (own, sent, own_gradients, waiting) in zip(
        levels[-2::-1], layers[::-1], strict=True
    ):
        need = max(getattr(own, peak_name), own.forward_peak + own.made if recompute else 0)
        passed_on = max(0.0, sent - own.made)
        older = min(older, passed_on)
        need += level + queued + waiting + (output - older) + (passed_on - older)
        peak, first_peak = max(peak, need), max(first_peak, need + gradients)
        gradients += own_gradients
        queued += own.queued if peak_name == "split_peak" else 0
    at_end = taken + queued + output - older
    peaks = (forward_peak, max(peak, at_end), max(first_peak, at_end + gradients))
    return _Needs(levels[-1], *peaks, queued, max(own.weights_peak for own in prints))


def peak_of_passes(
    events: tuple[Action, ...],
    stages: Mapping[int, tuple[Sequence[Layer], float]],
    checkpoint: CheckpointMode,
    in_pipeline: bool,
    has_gradients: bool,
) -> float:
    """Activations and gradients. `stages` are this rank's, each with the bytes that it takes."""
    name = "split_peak" if any(event.kind == "W" for event in events) else "full_peak"
    name = name if in_pipeline else "plain_peak"
    chunks = 1 + max(event.chunk for event in events)
    needs, recomputed, missing = {}, {}, {}
    level = 0.0
    for stage, (layers, taken) in stages.items():
        needs[stage] = [_needs(layers, taken, name, recompute) for recompute in (False, True)]
        exempt = first_backward((events,), stage) if in_pipeline else chunks - 1
        recomputed[stage] = recomputed_chunks(checkpoint, chunks, exempt)
        missing[stage] = sum(layer.gradients for layer in layers)
        level += missing.pop(stage) if has_gradients else 0
    peak = level
    for stage, kind, chunk in events:
        own, (layers, taken) = needs[stage][chunk in recomputed[stage]], stages[stage]
        if kind == "F":
            peak, level = max(peak, level + own.forward_peak), level + own.held
        elif kind == "W":
            peak, level = max(peak, level + own.weights_peak), level - own.queued
        elif kind == INPUT:
            level += taken
        elif kind == GRADIENT:
            level += layers[-1].sent
        elif kind == DELIVERED:
            level -= taken
        else:
            level -= own.held
            need = own.first_backward_peak if stage in missing else own.backward_peak
            peak, level = max(peak, level + need), level + missing.pop(stage, 0) + own.queued
            # The input's gradient takes the input's place, unless that is a stage's output here.
            level += taken * (stage - 1 in stages) - layers[-1].sent
        peak = max(peak, level)
    return peak
