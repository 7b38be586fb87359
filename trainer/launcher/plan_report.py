"""Formats the result of `shoal plan`, for the terminal and as JSON. Imports no torch."""

import json
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.table import Table
from rich.text import Text

from shoal.strategies.errors import ShoalError, plural
from shoal.strategies.options import MIN_BATCH_NORM_SAMPLES
from shoal.trainer.config import units
from shoal.trainer.protocol.planning import (
    CHOSEN_KEYS,
    Choice,
    PlanResult,
    Prediction,
    nothing_fits_message,
)
from shoal.trainer.protocol.run_spec import RunSpec
from shoal.trainer.system import own_files

FORMAT_VERSION = 1


def _family(choice: Choice) -> tuple[Any, ...]:
    is_split = choice.ranks > choice.stages
    return (
        (choice.tensor_parallel, choice.context_parallel, "")
        if is_split
        else (choice.stages, choice.shard)
    )


def _shown(result: PlanResult, count: int) -> list[Prediction]:
    """Returns the best `count` choices that fit, plus the best of each other kind."""
    fitting = [prediction for prediction in result.predictions if prediction.fits]
    best = {_family(p.choice): p for p in reversed(fitting)}.values()
    return [p for i, p in enumerate(fitting) if i < count or p in best]


def _mib(count: int) -> str:
    return f"{count / 2**20:,.{(count < 1e7) + (count < 1e6)}f}"


def _table(result: PlanResult, count: int) -> Table:
    table, ranks = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0)), result.space.ranks
    rate = "samples/s" if result.tokens is None else "tokens/s"
    settings = ("strategy", "shard", "schedule", "chunks", "checkpoint")
    for name in (*settings, rate, "step", "MiB sent", "MiB by rank"):
        is_numeric = name in ("chunks", rate, "step", "MiB sent")
        table.add_column(name, justify="right" if is_numeric else "left", overflow="fold")
    for each in _shown(result, count):
        choice, memory = each.choice, [_mib(count) for count in each.memory]
        shape = f" {choice.stages}x{ranks // choice.ranks}" if choice.balance else ""
        sizes = {"tp": choice.tensor_parallel, "cp": choice.context_parallel}
        shape += "".join(f" {name}{size}" for name, size in sizes.items() if size > 1)
        per_rank = len(choice.balance or ()) // choice.stages
        if memory[2:]:
            ends = (each.memory.index(extreme(each.memory)) for extreme in (min, max))
            memory = [" to ".join(memory[i] for i in ends)]
        cells = (
            choice.strategy + shape,
            choice.shard.removeprefix("none"),
            (choice.schedule or "") + (f"/{per_rank}" if per_rank > 1 else ""),
            str(choice.chunks),
            choice.checkpoint,
            units.speed((result.tokens or result.samples) / each.step_s),
            units.duration(each.step_s) if each.step_s < 100 else f"{each.step_s:,.0f} s",
            _mib(each.traffic),
            " ".join(memory),
        )
        table.add_row(*map(Text, cells))
    return table


def command_for(prediction: Prediction, args: Sequence[str]) -> str:
    """Returns the `shoal train` command for a prediction. `args` are those of `shoal plan`."""
    keys = (arg.partition("=")[0].lstrip("+") for arg in args)
    kept = [
        arg
        for arg, key in zip(args, keys, strict=True)
        if key not in ("strategy", *CHOSEN_KEYS) and not key.startswith("plan.")
    ]
    return shlex.join(["shoal", "train", *kept, *prediction.choice.overrides()])


def describe(result: PlanResult, spec: RunSpec, args: Sequence[str]) -> Iterator[Any]:
    """Yields the report's lines and its table. Raises ShoalError if no choice fits."""
    space, placement, best = result.space, spec.placement, result.predictions[0]
    paper = spec.config.plan.device
    on_cpu = placement.accelerator == "cpu" and not paper
    where = plural(space.ranks, paper or ("CPU rank" if on_cpu else "GPU"))
    if on_cpu:
        where += f" of {plural(placement.threads, 'thread')}"
    if space.ranks > space.per_machine:
        where += f" in {space.ranks // space.per_machine} machines"
    yield Text(f"{spec.model_name}, {plural(spec.parameters, 'parameter')}, on {where}", "bold")
    if paper:
        yield "On paper: times are estimated from operations and bytes, and nothing is measured."
    elif space.ranks > spec.hardware["devices"]:
        yield "That is more than there are here. The prediction takes each to be like one of these."
    yield from result.notes
    fitting = sum(prediction.fits for prediction in result.predictions)
    yield (
        f"{'Counted' if paper else 'Measured'} in {units.duration(result.measuring_s)}. Simulated "
        f"{plural(len(result.predictions), 'choice')} in {units.duration(result.searching_s)}; "
        f"{fitting:,} fit in {units.size(space.limit or 0)} a rank."
    )
    if not best.fits:
        raise ShoalError(nothing_fits_message(result))
    yield Text("\nPredictions, not measurements", "bold")
    yield _table(result, spec.config.plan.top)
    if any(each.choice.balance for each in _shown(result, spec.config.plan.top)):
        yield "\npipe SxR is R pipelines of strategy.stages=S ranks. /2 is two stages a rank."
    if any(each.choice.ranks > each.choice.stages for each in _shown(result, spec.config.plan.top)):
        yield "tpN is strategy.tensor_parallel=N, and cpN is strategy.context_parallel=N."
    yield "MiB sent is the most that a rank sends in a step. Memory counts tensors only" + (
        ". A CPU rank's resident size is at least 500 MiB more."
        if on_cpu
        else ", without CUDA's context and the allocator's spare blocks."
    )
    seen = result.samples * best.choice.ranks // (space.ranks * best.choice.chunks)
    seen //= spec.config.trainer.accumulate_grad_batches
    if result.has_batch_norm and seen < MIN_BATCH_NORM_SAMPLES and not spec.config.strategy.sync_bn:
        yield f"BatchNorm would see only {plural(seen, 'sample')} at once, which can cost accuracy."
    if result.has_batch_norm and not space.chunks:
        yield "Choices that leave BatchNorm only a few samples come last, however fast."
    how = ", with torchrun or srun on each machine" * (space.ranks > space.per_machine)
    yield Text(f"\nTo run the first{how}", "bold")
    if not spec.config.strategy.sync_bn and not any("sync" in arg for arg in args):
        args = [*args, "strategy.sync_bn=false"]  # from an experiment, whose strategy is replaced
    yield f"  {command_for(best, args)}"


def check_file(path: Path) -> None:
    if own_files.is_foreign(path, "plan.json"):
        raise own_files.in_the_way(path, "plan.file")


def save(result: PlanResult, path: Path) -> list[str]:
    """Returns any notice."""
    choices = [
        asdict(each.choice)
        | {"overrides": each.choice.overrides(), "fits": each.fits, "step_s": each.step_s}
        | {"samples_per_s": result.samples / each.step_s, "peak_tensor_bytes": each.memory}
        | {"sent_bytes": each.traffic}
        for each in result.predictions
    ]
    metadata = {"ranks": result.space.ranks, "memory_limit": result.space.limit}
    metadata |= {"measuring_s": result.measuring_s, "searching_s": result.searching_s}  # type: ignore[dict-item]
    content = {"format_version": FORMAT_VERSION, **metadata, "predictions": choices}
    try:
        written = own_files.publish(path, json.dumps(content, indent=1) + "\n", "plan.json")
    except OSError as error:
        raise ShoalError(
            f"Cannot write {path}: {error.strerror}.\nTry another plan.file."
        ) from None
    return own_files.detour_notices(path, written)
