"""The scout: runs a step once, before the model is cut, to find its `Outline`.

It never holds the whole model. Each weight is made when an operation first needs it, and freed
when the next block is called. The module is left as it was.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from shoal.strategies import compat
from shoal.strategies import operands as glue
from shoal.strategies.attributes import Snapshot, replaced_attributes
from shoal.strategies.data.batches import Microbatch
from shoal.strategies.errors import ShoalError
from shoal.strategies.model.blocks import Blocks
from shoal.strategies.model.deferred_init import named_tensors
from shoal.strategies.model.tape import Tape
from shoal.strategies.parallel.batchnorm.patching import batch_norms_in, patch_batch_norms
from shoal.strategies.parallel.stages.layers import Outline
from shoal.strategies.pipeline import transcript
from shoal.strategies.pipeline.transcript import Ref, Transcriber
from shoal.strategies.pipeline.trials import Trial, signature_of
from shoal.strategies.profiling.meta_weights import Drafts
from shoal.strategies.runtime.block_runner import BlockRunner
from shoal.strategies.step.objective import Objective

_LONG_WAIT_S = 0.002


class _Scout(Transcriber):
    """Writes a transcript, and notes the layer in which each derived tensor is born and used."""

    def __init__(self, blocks: Blocks, drafts: Drafts, device: torch.device) -> None:
        super().__init__(blocks, drafts.buffers)
        self.calls: list[int] = []
        self.trials: list[Trial] = []
        self.in_block = False
        self._drafts, self._device = drafts, device
        self._born_in: dict[Ref, tuple[int, int]] = {}  # the layer, and the tensor's bytes
        self._last_use: dict[Ref, int] = {}
        self._made_in: glue.TensorMap[int] = glue.TensorMap()  # the layer, of tensors within blocks
        self._bars: list[tuple[int, int | None, str]] = []  # first cut, last layer, reason
        self._aliases: list[tuple[int, list[Ref]]] = []  # that a layer changed together
        self._users: dict[Tensor, set[int]] = defaultdict(set)
        self._saved: list[list[Tensor]] = []
        self._slots: list[dict[Ref, int]] = []  # on each layer's tape
        self._signatures: list[Hashable] = []
        self._distinct: dict[Hashable, Trial] = {}
        self._probes: dict[int, tuple[Tensor, int]] = {}
        self._is_plain: dict[Hashable, bool] = {}
        self._python_s: dict[int, float] = defaultdict(float)
        self._left_at = 0.0  # when the step last had control back

    @property
    def layer(self) -> int:
        return max(0, len(self.calls) - 1)

    def _name(self, layer: int) -> str:
        return self.blocks.names[self.calls[layer]]

    def new_ref(self, tensor: Tensor) -> Ref:
        ref = super().new_ref(tensor)
        self._born_in[ref] = self.layer, tensor.numel() * tensor.element_size()
        self._last_use[ref] = self.layer
        return ref

    def cannot_cross(self, reason: str) -> None:
        self._bars.append((self.layer, None, reason))

    def _use(self, tensor: Tensor) -> None:
        if (ref := self.refs.get(tensor)) is not None:
            self._last_use[ref] = self.layer
        elif (origin := self._made_in.get(tensor)) is not None and not (
            self.in_block and origin == self.layer
        ):
            user = self._name(self.layer) if self.in_block else "the step"
            reason = (
                f"{self._name(origin)} hands a tensor to {user} in a way that Shoal cannot follow, "
                "such as through a global. It follows results, a module's attributes, lists and "
                "dicts among the arguments, and forward hooks"
            )
            self._bars.append((origin, self.layer if self.in_block else None, reason))

    def on_any_op(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        """Runs an operation of the glue or of a block, on drafts of the weights."""
        read = self.read_by(name, args, kwargs)
        if str(getattr(func, "__module__", "")).startswith("torch.distributed"):
            raise ShoalError(
                f"The step calls torch.distributed.{name}, which only some of a pipeline's ranks "
                "would reach.\nRemove it, as Shoal merges the ranks' results, or try strategy=ddp."
            )
        for tensor in read:
            self._use(tensor)
            if tensor in self._drafts:
                self._users[tensor].add(self.layer)
        for tensor in glue.written_by(name, args, kwargs):
            self._note_aliases(tensor)
        result = self._drafts.run(name, func, args, kwargs)
        if self.in_block and any(
            self.is_derived(t) or self._made_in.get(t) is not None for t in read
        ):
            for tensor in glue.operands([result]):
                if tensor not in self._drafts and all(tensor is not each for each in read):
                    self._made_in[tensor] = self.layer
        return result

    def _note_aliases(self, written: Tensor) -> None:
        def memory(tensor: Tensor) -> Any:
            return tensor.untyped_storage() if tensor.layout == torch.strided else tensor

        own = memory(written)
        if (refs := [ref for tensor, ref in self.refs.items() if memory(tensor) is own])[1:]:
            self._aliases.append((self.layer, refs))

    def on_op(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        # A tape has only tensor operations, so the time of other work, such as SciPy's, is noted.
        if (
            self.calls
            and not self.in_block
            and (wait := time.perf_counter() - self._left_at) > _LONG_WAIT_S
        ):
            self._python_s[self.layer] += wait
        result = super().on_op(name, func, args, kwargs)
        tape = self.trials[-1].tape if self.trials and not self.in_block else None
        if tape is not None and tape.continues_with(name, args, kwargs):
            tape.add_op(name, func, args, kwargs, result)
            self._note_slots(glue.operands([result]))
        self._left_at = time.perf_counter()
        return result

    def _note_slots(self, tensors: Any) -> None:
        for tensor in tensors:
            ref, slot = self.refs.get(tensor), self.trials[-1].tape.slots.get(tensor)
            if ref is not None and slot is not None:
                self._slots[-1][ref] = slot

    def on_block(self, block: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        tensors = [x for x in transcript.arguments_of(args, kwargs) if isinstance(x, Tensor)]
        with glue.outside_glue(TorchFunctionMode):
            self.end_layer()
            signature = signature_of(block, tensors)
            self._start_layer(block, signature).tape.begin(block, args, kwargs)
            for tensor in tensors:
                self._use(tensor)
        if self._is_plain.get(signature):  # a repeat need not be built to know what it gives
            run = lambda *_, **__: tensors[0].clone()  # noqa: E731
        self.in_block, events = True, len(self.events)
        output = super().on_block(block, run, args, kwargs)
        self.in_block = False
        with glue.outside_glue(TorchFunctionMode):
            self.trials[-1].tape.end(output)
            self._note_slots(tensor for tensor, _ in self.trials[-1].tape.slots.items())
            if signature not in self._is_plain:
                self._is_plain[signature] = (
                    isinstance(output, Tensor)
                    and signature_of(block, [output, *tensors[1:]]) == signature
                    and [(e.written, e.changes) for e in self.events[events:]] == [((), ())]
                    and not self._drafts.written()
                    and self._weights_used() <= {tensor for _, tensor in named_tensors(block)}
                    and not any(self._made_in.get(t) == self.layer for t in self._leaks(output))
                )
        self._left_at = time.perf_counter()
        return output

    def _leaks(self, output: Tensor) -> list[Tensor]:
        """The tensors from within blocks that something still holds, other than the graph."""
        self._drop_saved()
        base = compat.base_of(output)
        return [t for t, _ in self._made_in.items() if t is not output and t is not base]

    def _weights_used(self) -> set[Tensor]:
        return {tensor for tensor, layers in self._users.items() if self.layer in layers}

    def _start_layer(self, block: nn.Module, signature: Hashable) -> Trial:
        in_sequence = self.blocks.in_sequence and len(self.calls) < len(self.blocks)
        self.calls.append(len(self.calls) if in_sequence else self.blocks.index[block])
        trial, inputs, probes = Trial(block), {}, self._probes

        def keep(slot: int, tensor: Tensor) -> None:
            if tensor in self._drafts:
                inputs[slot] = tensor
            else:
                inputs[slot] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
                probes[slot] = compat.version_probe(tensor), compat.version_counter(tensor)

        trial.inputs, trial.tape = inputs, Tape(self._device, keep)
        self.trials.append(trial)
        self._slots.append({})
        self._signatures.append(signature)
        return trial

    def end_layer(self, loss: Tensor | None = None) -> None:
        """Frees the layer's weights, and keeps its trial unless it repeats an earlier one."""
        if not self.trials:
            return
        self._drop_saved()
        trial = self.trials[-1]
        trial.weights = self._weights_used() | {tensor for _, tensor in named_tensors(trial.block)}
        trial.overwritten = {
            s for s, (t, v) in self._probes.items() if compat.version_counter(t) != v
        }
        if loss is not None and (slot := trial.tape.slots.get(loss)) is not None:
            trial.outputs = [slot]
        trial.tape.close()
        self._probes = {}
        key = self._signatures[-1], tuple(glue.op_name(c.function) for c in trial.tape.calls[1:])
        self.trials[-1] = trial if trial.outputs else self._distinct.setdefault(key, trial)
        self._drafts.free()

    def _drop_saved(self) -> None:
        while self._saved:
            self._saved.pop().clear()

    def saving(self) -> Any:
        """Keeps what autograd saves only until the layer ends."""

        def pack(tensor: Tensor) -> list[Tensor]:
            with glue.outside_glue(TorchFunctionMode):
                self._saved.append([tensor.detach()])
            return self._saved[-1]

        def unpack(box: list[Tensor]) -> Tensor:
            if not box:
                raise ShoalError(
                    "The step takes a gradient through the model's blocks, which a pipeline holds "
                    "on different ranks.\nTry strategy=ddp (DataParallelStrategy)."
                )
            return box[0]

        return saved_tensors_hooks(pack, unpack)

    def _crosses(self, ref: Ref, cut: int) -> bool:
        return self._born_in[ref][0] <= cut < self._last_use[ref]

    def _barred_cuts(self) -> Iterator[tuple[int, str]]:
        for first, last, reason in self._bars:
            yield from ((cut, reason) for cut in range(first, self.layer if last is None else last))
        for layer, refs in self._aliases:
            reason = (
                f"a tensor is changed in place at {self._name(layer)}, with a view of it in use"
            )
            yield from (
                (c, reason) for c in range(layer) if sum(self._crosses(r, c) for r in refs) > 1
            )
        for name in self._drafts.updated:
            layers = self._users[self._drafts.by_name[name]]
            reason = f"{name} is updated by the step, and used on both sides"
            yield from ((cut, reason) for cut in range(min(layers), max(layers)))

    def outline(self, training: bool) -> Outline:
        for layer, (trial, slots) in enumerate(zip(self.trials, self._slots, strict=True)):
            used = [slot for ref, slot in slots.items() if self._last_use[ref] > layer]
            trial.outputs = trial.outputs or used
        sizes = [
            [size for ref, (_, size) in self._born_in.items() if self._crosses(ref, cut)]
            for cut in range(len(self.calls))
        ]
        return Outline(
            self.calls,
            dict(self._barred_cuts()),
            {name: self._users[tensor] for name, tensor in self._drafts.by_name.items()},
            [event.name for event in self.events] if training else [],
            self._last_use,
            [(sum(own), len(own)) for own in sizes],
            [self._python_s[layer] for layer in range(len(self.calls))],
        )


class _EveryOp(TorchFunctionMode):
    def __init__(self, scout: _Scout) -> None:
        super().__init__()
        self._scout = scout

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._scout.on_any_op(glue.op_name(func), func, args, kwargs or {})


@contextmanager
def without_traces(module: nn.Module, drafts: Drafts) -> Iterator[None]:
    """Makes the module say that it is on the drafts' device. Restores its attributes afterwards."""
    tables = Snapshot(table for part in module.modules() for table in compat.tables_of(part))
    with (
        Snapshot.of_modules(module.modules()).restored(),
        tables.restored(),
        replaced_attributes(compat.as_if_moved(module, drafts.device, drafts.dtype)),
    ):
        yield


def scout(
    runner: BlockRunner, objective: Objective, microbatch: Microbatch, drafts: Drafts
) -> tuple[Outline, list[Trial]]:
    """Runs the objective on one micro-batch. Returns the outline, and each layer's trial."""
    watcher = _Scout(runner.blocks, drafts, runner.device)
    with ExitStack() as stack:
        for context in (
            without_traces(objective.module, drafts),
            torch.inference_mode(False),
            torch.set_grad_enabled(objective.training),
            torch.compiler.set_stance("force_eager"),
            patch_batch_norms(batch_norms_in(objective.module)),
            runner.intercepting(),
            watcher.saving(),
        ):
            stack.enter_context(context)
        with _EveryOp(watcher):
            loss = runner.forward(objective, microbatch, observer=watcher)
        watcher.end_layer(loss)
    drafts.free()
    return watcher.outline(objective.training), watcher.trials
