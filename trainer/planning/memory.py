"""Predicts a rank's peak of live tensor bytes, by stepping through its schedule."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shoal.strategies.options import CheckpointMode, checkpointed_microbatches
from shoal.strategies.runtime.schedules import Action, first_backward
from shoal.trainer.planning.footprints import Footprint
from shoal.trainer.planning.messages import GRAD_FREED, GRADIENT, INPUT


class Layer(NamedTuple):
    """One layer's memory for one micro-batch, in bytes."""

    footprint: Footprint
    sent: float  # passed to the next layer, skip connections included
    gradients: float = 0.0  # parameter gradients that its backward pass is the first to allocate
    waiting: float = 0.0  # contributions to tied weights' gradients that autograd has yet to sum
    early: float = 0.0  # of `gradients`, those that exist already at the peak of that pass
    linears: float = 0.0  # the size of its linear layers' trained weights


class _StageMemory(NamedTuple):
    """One stage's bytes for one micro-batch, beyond its input and its output's gradient."""

    held: float  # from its forward pass to its backward pass
    forward_peak: float
    backward_peak: float
    first_backward_peak: float  # of the one that also allocates the parameters' gradients
    queued: float  # from its backward pass to its deferred weight gradients
    weights_peak: float
    first_weights_peak: float  # of the ones that also allocate their gradients
    early_gradients: float  # allocated by the first backward pass
    late_gradients: float  # and by the first deferred weight gradients


def _pinned(layers: Sequence[Layer]) -> list[float]:
    """For each layer, the bytes that later layers' gradients still pin in its backward pass.

    The gradient of a concatenation's part keeps the whole alive. If that part is a skip connection,
    it lasts through all the layers that pass it on.
    """
    skips = [max(0.0, layer.sent - layer.footprint.new_output) for layer in layers]
    pinned = [0.0] * len(layers)
    for last, layer in enumerate(layers[1:]):
        first = last
        while first and skips[first - 1] >= skips[last] > skips[last + 1]:
            first -= 1
        for i in range(first, last + 1):
            pinned[i] += layer.footprint.pinned
    return pinned


def _stage_memory(
    layers: Sequence[Layer], input_bytes: float, peak_name: str, mode: str
) -> _StageMemory:
    """Combines the footprints of a stage's layers.

    `input_bytes` is the size of its input, and `peak_name` the field of `Footprint` that holds the
    peak of its kind of backward pass.
    """
    footprints = [layer.footprint for layer in layers]
    wanted = [*(each.saved_input for each in footprints[1:]), footprints[-1].new_output]
    if peak_name == "unpipelined_peak":
        footprints = [own._replace(inner=own.unpipelined_inner) for own in footprints]
    recompute, is_selective = mode != "never", mode == "selective"
    kept = [
        own.new_output + own.selected * is_selective
        if recompute
        else own.inner + min(own.new_output, own.saved_output + later)
        for own, later in zip(footprints, wanted, strict=True)
    ]
    levels = list(itertools.accumulate(kept, initial=0.0))
    forward_peak = max(
        level + own.forward_peak for level, own in zip(levels, footprints, strict=False)
    )
    peak = first_peak = queued = gradients = late = first_weights_peak = 0.0
    output = older = layers[-1].sent  # outlives the pass; `level` counts only its older part
    for level, (own, sent, own_gradients, waiting, early, linears), pinned in zip(
        levels[-2::-1], layers[::-1], _pinned(layers)[::-1], strict=True
    ):
        need = max(getattr(own, peak_name), own.forward_peak + own.new_output if recompute else 0)
        passed_on = max(0.0, sent - own.new_output)
        older = min(older, passed_on)
        need += level + queued + waiting + pinned + (output - older) + (passed_on - older)
        peak, first_peak = max(peak, need), max(first_peak, need + gradients + early)
        gradients += own_gradients
        if peak_name == "split_peak" and own.queued:
            deferred = min(own_gradients, linears)
            gradients, late = gradients - deferred, late + deferred
            first_weights_peak = max(first_weights_peak, late - queued + own.weights_peak)
            queued += own.queued
    at_end = input_bytes + queued + output - older
    peaks = (forward_peak, max(peak, at_end), max(first_peak, at_end + gradients))
    weights_peaks = max(own.weights_peak for own in footprints), first_weights_peak
    return _StageMemory(levels[-1], *peaks, queued, *weights_peaks, gradients, late)


def peak_of_passes(
    events: tuple[Action, ...],
    stages: Mapping[int, tuple[Sequence[Layer], float]],
    checkpoint: CheckpointMode,
    in_pipeline: bool,
    has_gradients: bool,
) -> float:
    """Returns the peak bytes of activations and gradients over one rank's `events`.

    `stages` gives the layers and the input bytes of each of its stages. `has_gradients` says that
    the parameters' gradients already exist, as they do with gradient accumulation.
    """
    name = "split_peak" if any(event.kind == "W" for event in events) else "full_peak"
    name = name if in_pipeline else "unpipelined_peak"
    chunks = 1 + max(event.chunk for event in events)
    needs, recomputed = {}, {}
    done: set[tuple[int, str]] = set()  # the kinds of pass that each stage has had
    level = 0.0
    for stage, (layers, input_bytes) in stages.items():
        needs[stage] = [
            _stage_memory(layers, input_bytes, name, mode) for mode in ("never", checkpoint)
        ]
        exempt = first_backward((events,), stage) if in_pipeline else chunks - 1
        recomputed[stage] = checkpointed_microbatches(checkpoint, chunks, exempt)
        level += sum(layer.gradients for layer in layers) * has_gradients
    peak = level
    for stage, kind, chunk in events:
        own, (layers, input_bytes) = needs[stage][chunk in recomputed[stage]], stages[stage]
        allocates = not has_gradients and (stage, kind) not in done
        done.add((stage, kind))
        if kind == "F":
            peak, level = max(peak, level + own.forward_peak), level + own.held
        elif kind == "W":
            peak = max(peak, level + max(own.weights_peak, own.first_weights_peak * allocates))
            level += own.late_gradients * allocates - own.queued
        elif kind == INPUT:
            level += input_bytes
        elif kind == GRADIENT:
            level += layers[-1].sent
        elif kind == GRAD_FREED:
            level -= input_bytes
        else:
            level -= own.held
            peak = max(peak, level + (own.first_backward_peak if allocates else own.backward_peak))
            level += own.early_gradients * allocates + own.queued
            # The input's gradient takes the input's place, unless that is a stage's output here.
            level += input_bytes * (stage - 1 in stages) - layers[-1].sent
        peak = max(peak, level)
    return peak
