"""Records what a short run computes, and finds where two such records first differ."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from shoal.strategies import compat
from shoal.strategies.containers import tensors_in
from shoal.strategies.lightning.base import strategy_of
from shoal.strategies.lightning.metric_sums import MetricSums
from shoal.strategies.lightning.module_contract import has_own_step
from shoal.strategies.parallel.sharding.dtensors import whole
from shoal.strategies.parallel.stages.absent import Absent

# In the order in which one causes another.
KINDS = ("batch", "loss", "logged value", "gradient", "weight", "buffer", "validation metric")
_SKETCH = 256
# What is this much smaller than the largest of its kind may be rounding alone, as the gradient of
# a bias before a norm is.
_FLOOR = 1e-3


class Key(NamedTuple):
    step: int
    kind: str
    name: str = ""


class Probe(NamedTuple):
    """The output of a block's first call."""

    name: str
    type_name: str
    batch_norm: str  # the first such layer in the block that is training, if there is one


@dataclass
class Trace:
    """One rank's sketches. `outputs` has those of the blocks in the first step."""

    values: dict[Key, Tensor] = field(default_factory=dict)
    outputs: dict[Probe, Tensor] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    samples: int = 0  # in the largest batch


class Difference(NamedTuple):
    key: Key
    size: float  # relative, in the L2 norm
    values: tuple[float, float] | None  # of a single number: found, and expected


@torch.no_grad()
def sketch(value: Any) -> Tensor:
    """At most 256 random projections, which keep L2 distances to about a tenth.

    Every element counts, and the record of any model fits one process.
    """
    tensor = torch.as_tensor(value, dtype=None if isinstance(value, Tensor) else torch.float64)
    tensor = whole(tensor).detach().to_dense()
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).flatten()
    if len(flat) <= _SKETCH:
        return flat.to("cpu", torch.float64, copy=True)
    generator = torch.Generator().manual_seed(0)
    total = torch.zeros(_SKETCH, dtype=torch.float64)
    for part in flat.split(_SKETCH << 12):
        rows = F.pad(part.to("cpu", torch.float64), (0, -len(part) % _SKETCH)).view(-1, _SKETCH)
        total += (rows * torch.randn(rows.shape, generator=generator, dtype=torch.float32)).sum(0)
    return total


def _norm(tensor: Tensor) -> float:
    return float(tensor.nan_to_num(0, 0, 0).norm())


def distance(found: Tensor, expected: Tensor, floor: float = 0.0) -> float:
    if found.shape != expected.shape:
        return math.inf
    same = (found == expected) | (found.isnan() & expected.isnan())
    gap = float((found - expected).masked_fill(same, 0).nan_to_num(math.inf, math.inf).norm())
    return gap and gap / (max(_norm(found), _norm(expected), floor) or gap)


def _merged(traces: Iterable[Trace]) -> dict[Key, list[Tensor]]:
    merged: dict[Key, list[Tensor]] = {}
    for trace in traces:
        for key, value in trace.values.items():
            merged.setdefault(key, []).append(value)
    return merged


def differences(found: Iterable[Trace], expected: Iterable[Trace]) -> Iterator[Difference]:
    """Compares every rank's copy of each value, in the order in which they were computed."""
    ours, theirs = _merged(found), _merged(expected)
    largest: dict[tuple[int, str], float] = {}
    for key, (value, *_) in theirs.items():
        if key.kind in ("gradient", "weight", "buffer"):
            largest[key[:2]] = max(largest.get(key[:2], 0.0), _norm(value))
    for key in sorted(theirs | ours, key=lambda key: (key.step, KINDS.index(key.kind))):
        if key not in ours or key not in theirs:
            yield Difference(key, math.inf, None)
            continue
        wanted, floor = theirs[key][0], _FLOOR * largest.get(key[:2], 0.0)
        size, worst = max((distance(own, wanted, floor), i) for i, own in enumerate(ours[key]))
        own = ours[key][worst]
        if key.kind == "batch":  # a checksum
            yield Difference(key, math.inf if size else 0.0, None)
        else:
            is_number = own.numel() == wanted.numel() == 1
            yield Difference(key, size, (float(own), float(wanted)) if is_number else None)


class Tracer(Callback):
    """Records `steps` optimizer steps and the validation after them, and then stops the run."""

    reads_only_totals = True

    def __init__(self, steps: int) -> None:
        self.trace = Trace()
        self._steps, self._done = steps, 0
        self._prefix = ""  # that a wrapper adds to the model's own names
        self._sums = MetricSums()
        self._checksums: list[int] = []
        self._hooks: list[Any] = []
        self._logged_before: dict[str, Any] = {}

    def _record(self, step: int, kind: str, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            self.trace.values[Key(step, kind, name.removeprefix(self._prefix))] = sketch(value)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._prefix = "layers." * getattr(module, "wraps_model", False)
        blocks = strategy_of(trainer).engine.runner.blocks
        for block in (own for own in blocks.index if not isinstance(own, torch.jit.ScriptModule)):
            parts = block.named_modules(prefix=(name := blocks.name_of(block)))
            norms = (
                n for n, part in parts if isinstance(part, compat.BatchNormBase) and part.training
            )
            probe = Probe(name, type(block).__name__, next(norms, ""))
            self._hooks.append(block.register_forward_hook(partial(self._probe, probe)))

    @compat.disable_dynamo
    def _probe(self, probe: Probe, module: nn.Module, _: Any, output: Any) -> None:
        """Projects each row on one direction. That stays lazy, so the step runs as it would."""
        found = [t for t in tensors_in(output) if t.is_floating_point() and t.dim() > 1]
        if found and found[0].numel() and probe not in self.trace.outputs:
            rows = found[0].detach().flatten(1)
            direction = torch.arange(rows.shape[1], device=rows.device).sin().to(rows.dtype)
            self.trace.outputs[probe] = rows @ direction

    def on_before_optimizer_step(self, trainer: Trainer, module: LightningModule, _: Any) -> None:
        held = ((n, p) for n, p in module.named_parameters() if not isinstance(p, Absent))
        for name, p in reversed([*held]):  # as the backward pass reaches them
            if p.requires_grad:
                grad = torch.zeros_like(p) if p.grad is None else p.grad
                self._record(self._done + 1, "gradient", {name: grad})

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self.trace.outputs = {probe: sketch(own) for probe, own in self.trace.outputs.items()}
        strategy = strategy_of(trainer)
        self._sums.add(strategy.tally.scores)
        self.trace.samples = max(self.trace.samples, strategy.samples)
        self._checksums.append(strategy.batch_checksum(batch))
        if trainer.global_step == self._done:  # still accumulating
            return
        step = self._done = trainer.global_step
        logged = dict(trainer.callback_metrics)
        if has_own_step(module, "train"):
            loss = (outputs or {}).get("loss", 0.0)
        else:
            loss = self._sums.loss.mean
            logged.pop("train_loss", None)  # of one batch or of several, by the strategy
        self._record(step, "batch", {"": torch.tensor(self._checksums)})
        self._record(step, "loss", {"": loss})
        self._record(step, "logged value", logged)
        self._sums, self._checksums = MetricSums(), []
        weights = dict(module.named_parameters(remove_duplicate=False))
        for name, value in strategy.local_state_dict().items():
            if isinstance(value, Tensor):
                self._record(step, "weight" if name in weights else "buffer", {name: value})
        trainer.should_stop |= step >= self._steps or step == trainer.max_steps

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._logged_before = dict(trainer.callback_metrics)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        logged = trainer.callback_metrics.items()
        new = {name: value for name, value in logged if value is not self._logged_before.get(name)}
        self._record(self._done, "validation metric", new)
