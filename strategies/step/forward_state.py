"""State that a forward pass changes, such as a moving average, with the result of the whole batch.

Every micro-batch starts from the state that the batch started from. What each makes of it is then
merged by its formula, on every rank that holds it. Where that cannot be exact, the micro-batches
follow one another instead, the replicas take the first one's state, and a warning names it.
BatchNorm has its own way.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shoal.strategies import compat
from shoal.strategies.attributes import Contents
from shoal.strategies.data.batches import Microbatch
from shoal.strategies.step import formulas, merging
from shoal.strategies.step.formula_tracker import FormulaTracker
from shoal.strategies.step.merging import Reduced
from shoal.strategies.step.torchmetrics_calls import METRIC_TYPES


class Change(NamedTuple):
    """What one micro-batch did to one tensor."""

    name: str
    rows: list[int]
    stage: int
    way: str  # "formula"; "same", for a change that no sample was seen in; or "in turn"
    value: Any  # a `Reduced`, the changed elements' mask and values, or the tensor
    is_fed_back: bool = False  # whether the samples' results depend on their own update


@dataclass(eq=False)
class _Entry:
    name: str
    module: nn.Module
    key: str
    tensor: Tensor
    version: int = 0
    start: Tensor | None = None  # a copy-on-write copy, from the start of the batch
    memory: Tensor | None = None  # the tensor's own, once that has changed
    is_in_turn: bool = False
    is_replaced: bool = False  # by another tensor, and not in place

    @property
    def current(self) -> Any:
        return getattr(self.module, self.key)


_Place = tuple[str, nn.Module, str, Tensor]  # the first fields of an `_Entry`


def _state_of(module: nn.Module) -> list[_Place]:
    """The parameters and buffers, and the plain tensors that `module` itself has."""
    metrics = {p for m in module.modules() if isinstance(m, METRIC_TYPES) for p in m.modules()}
    found: dict[int, _Place] = {}
    for prefix, part in module.named_modules():
        parameters, buffers, _ = compat.tables_of(part)
        own = parameters if isinstance(part, compat.BatchNormBase) else parameters | buffers
        for key, item in (own | (vars(part) if part is module else {})).items():
            if isinstance(item, Tensor) and part not in metrics:
                found.setdefault(id(item), (f"{prefix}.{key}".lstrip("."), part, key, item))
    return [place for place in found.values() if compat.has_values(place[3])]


def _outside_inference() -> AbstractContextManager[Any]:
    return torch.inference_mode(False)


class KnownState:
    """What earlier batches have found out about a module's state."""

    def __init__(self) -> None:
        self.changing: set[nn.Module] = set()  # the modules whose forward pass changes theirs
        self._tables: Contents | None = None
        self._plain: list[int] = []
        self._places: list[_Place] = []

    def entries(self, module: nn.Module) -> list[_Entry]:
        plain = [id(item) for item in vars(module).values() if isinstance(item, Tensor)]
        if self._tables is None or plain != self._plain or not self._tables.are_unchanged():
            self._tables = Contents(t for part in module.modules() for t in compat.tables_of(part))
            self._plain, self._places = plain, _state_of(module)
        return [_Entry(*place) for place in self._places]


class ForwardState:
    """Watches the state of `module` through one batch.

    The blocks of the modules that are `known` to change theirs are followed closely. So is every
    block with a buffer, if this batch `is_first`.
    """

    def __init__(self, module: nn.Module, known: KnownState, is_first: bool) -> None:
        self.changes: list[Change] = []
        self._changing = changing = known.changing
        self._module, self._entries, self.is_first = module, known.entries(module), is_first
        self._flags = self._read_flags() if is_first or changing else None
        self._ids = {id(entry.tensor) for entry in self._entries}
        self._trackers: list[FormulaTracker] = []  # of the glue, and of the blocks
        self._followed: set[nn.Module] = set()  # the modules whose blocks had a tracker
        self._written: set[int] = set()  # also through `data`, which leaves the version as it is
        self._watched = []  # after each pass; the other parameters go by their versions
        with _outside_inference(), torch.no_grad():
            for entry in self._entries:
                entry.version = compat.version_counter(entry.tensor)
                is_weight = isinstance(entry.tensor, nn.Parameter)
                if is_first or not is_weight or entry.module in changing:
                    entry.start = compat.lazy_clone(entry.tensor)
                    self._watched.append(entry)
        self.has_buffers = any(not isinstance(e.tensor, nn.Parameter) for e in self._entries)
        self._with_buffers = {e.module for e in self._watched if not e.tensor.requires_grad}

    def _read_flags(self) -> dict[str, list[Any]]:
        """Each module's Python numbers. State cannot go back if one says that it has changed."""
        parts = self._module.named_modules()
        return {n: [v for v in vars(m).values() if isinstance(v, int | float)] for n, m in parts}

    def _has_new_flags(self, entry: _Entry) -> bool:
        names, now = entry.name.split("."), self._read_flags()
        above = (".".join(names[:depth]) for depth in range(len(names)))
        return self._flags is None or any(now.get(n) != self._flags.get(n) for n in above)

    def glue_tracker(self) -> FormulaTracker | None:
        return self._trackers[0] if self._trackers else None

    def following(self, parts: list[nn.Module]) -> FormulaTracker | None:
        """The tracker for a block of these modules, if it may change its state."""
        may_change = self._changing | self._with_buffers if self.is_first else self._changing
        if not (may_change and self._trackers) or may_change.isdisjoint(parts):
            return None
        self._followed.update(parts)
        return self._trackers[1]

    @contextmanager
    def around_pass(
        self, microbatch: Microbatch, stage: int, in_blocks: set[nn.Module]
    ) -> Iterator[None]:
        samples = max(1, microbatch.samples)
        self._trackers = [FormulaTracker(samples, self._ids, guards) for guards in (True, False)]
        reset = [e for e in self._watched if e.memory is not None and not e.is_in_turn]
        latest = [entry.tensor.data for entry in reset]
        for entry in reset:
            self._go_back(entry)
        try:
            with self._same_versions() if self._watched else nullcontext():
                yield
        finally:
            if self._watched:
                with _outside_inference(), torch.no_grad():
                    changed = [entry for entry in self._watched if self._has_changed(entry)]
                    for entry, data in zip(reset, latest, strict=True):
                        entry.tensor.data = entry.tensor.data if entry in changed else data
                    for entry in changed:
                        self._note(entry, microbatch, stage, entry.module not in in_blocks)
            self._written.update(*(tracker.written for tracker in self._trackers))
            self._trackers = []

    @contextmanager
    def _same_versions(self) -> Iterator[None]:
        """Leaves a tensor that each pass writes to at the version that their backwards expect."""
        versions = ((entry, compat.version_counter(entry.tensor)) for entry in self._watched)
        written = [(entry, latest) for entry, latest in versions if latest != entry.version]
        for entry, _ in written:
            compat.set_version_counter(entry.tensor, entry.version)
        try:
            yield
        finally:
            for entry, latest in written:
                if compat.version_counter(entry.tensor) == entry.version:  # by another stage
                    compat.set_version_counter(entry.tensor, latest)

    def _go_back(self, entry: _Entry) -> None:
        assert entry.start is not None
        with _outside_inference():
            entry.tensor.data = compat.lazy_clone(entry.start)
        setattr(entry.module, entry.key, entry.tensor)

    def _has_changed(self, entry: _Entry) -> bool:
        now, start = entry.current, entry.start
        if not isinstance(now, Tensor) or start is None or compat.is_unwritten(now, start):
            return False
        is_traced = any(tracker.known_formula(now) for tracker in self._trackers)
        return (
            is_traced
            or now.shape != start.shape
            or not bool(((now == start) | (now != now) & (start != start)).all())
        )

    def _note(self, entry: _Entry, microbatch: Microbatch, stage: int, in_glue: bool) -> None:
        now, start = entry.current.detach(), entry.start
        assert start is not None
        makers = [each for each in self._trackers if each.has_made(entry.current)]
        known = (tracker.known_formula(entry.current) for tracker in makers or self._trackers)
        formula = next(filter(None, known), None)
        is_saved = compat.is_saved(entry.module, entry.key)
        if formula is None and entry.current is not entry.tensor and not is_saved:
            self._watched.remove(entry)  # a cache, such as a table that grows
            return
        entry.is_replaced |= entry.current is not entry.tensor
        was_followed = in_glue or entry.module in self._followed
        was_followed |= isinstance(entry.tensor, nn.Parameter)
        self._changing.add(entry.module)
        entry.memory = entry.tensor.data if entry.memory is None else entry.memory
        is_repeated = entry.is_in_turn
        entry.is_in_turn = (
            is_repeated
            or not was_followed
            or now.shape != start.shape
            or self._has_new_flags(entry)
            or (formula is not None and formula.has("opaque"))
        )
        if not microbatch.samples:
            return
        if entry.is_in_turn:
            way, value = "in turn", now
            entry.start, entry.memory = compat.lazy_clone(now), None
            if was_followed and formula is None and not is_repeated:
                return  # it has happened once, and by no sample, so alike on every rank
            self.changes = [change for change in self.changes if change.name != entry.name]
        elif formula is not None:
            way, value = "formula", Reduced(now.clone(), formula)
        else:
            way, value = "same", (places := (now != start).flatten().nonzero(), now.take(places))
        is_fed_back = way == "formula" and any(t.reaches_samples(formula) for t in self._trackers)
        self.changes.append(
            Change(entry.name, list(microbatch.rows), stage, way, value, is_fed_back)
        )

    def end_passes(self) -> list[Change]:
        """Returns the changes, with any parameter that has only now begun to change."""
        for entry in self._entries:
            is_same = entry.version == compat.version_counter(entry.tensor)
            if is_same and id(entry.tensor) not in self._written:
                continue
            self._changing.add(entry.module)  # even if the values are the same this time
            if entry.start is None:
                self.changes.append(Change(entry.name, [0], 0, "in turn", entry.tensor.detach()))
        return self.changes

    def finish(self, changes: list[Change], samples: int, warn: Callable[[str], None]) -> None:
        """Takes all the ranks' changes to a batch of `samples`, and sets what this rank holds."""
        by_name = defaultdict(list)
        for change in changes:
            by_name[change.name].append(change)
        entries = {entry.name: entry for entry in self._entries}
        with _outside_inference(), torch.no_grad():
            for entry in self._watched:
                if entry.memory is not None and entry.name not in by_name:  # by a dummy batch
                    self._set(entry, entry.start)
            for name, own in by_name.items():
                value, is_exact = _merged(own, entries[name].start if name in entries else None)
                if name in entries:
                    self._set(entries[name], value)
                if len(own[0].rows) == samples:
                    continue
                if any(change.is_fed_back for change in own):
                    warn(
                        f"updates {name} from the samples and then uses it, so each micro-batch "
                        "sees only its own update. Use the value from before the update."
                    )
                elif not is_exact:
                    warn(
                        f"changes {name} in a way that Shoal cannot merge over micro-batches. So "
                        "it differs from the whole batch's, and replicas take the first one's."
                    )
        for entry in self._entries:
            entry.start = None  # or the optimizer's write to a weight would have to copy it

    def _set(self, entry: _Entry, value: Any) -> None:
        tensor = entry.tensor
        tensor.data = tensor.data if entry.memory is None else entry.memory
        if tensor.shape == value.shape and not entry.is_replaced:
            tensor.copy_(value)
        elif isinstance(tensor, nn.Parameter):
            tensor.data = value.to(tensor.device)
        else:
            tensor = value.to(tensor.device, tensor.dtype, copy=True)
        setattr(entry.module, entry.key, tensor)


def _merged(changes: list[Change], start: Tensor | None) -> tuple[Tensor | None, bool]:
    """Returns the tensor's new value, and whether that is the whole batch's."""
    ways = defaultdict(list)
    first = min(change.stage for change in changes)
    for change in changes:
        if change.way == "same" or change.stage == first:  # later stages replay an assignment
            ways[change.way].append(change)
    if ways["in turn"]:
        return ways["in turn"][0].value, False
    if own := ways["formula"]:
        merger = merging.Merger([change.rows for change in own])
        try:
            return merger.exactly([change.value for change in own]), not ways["same"]
        except formulas.Unlike:
            return own[0].value.value, False
    places, values = (
        torch.cat(part).flatten() for part in zip(*(c.value for c in changes), strict=True)
    )
    distinct, which = places.unique(return_inverse=True)
    agreed = values.new_empty(len(distinct)).scatter_reduce_(
        0, which, values, "amax", include_self=False
    )
    merged = None if start is None else start.to(agreed.device, copy=True).put_(distinct, agreed)
    return merged, torch.allclose(agreed[which], values)
