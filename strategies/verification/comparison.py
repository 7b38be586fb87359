"""Compares a job with a reference, and adds one part of its split at a time to find a cause."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal

import psutil
import torch

from shoal.strategies.errors import ShoalError, plural
from shoal.strategies.lightning.base import MicrobatchStrategy
from shoal.strategies.lightning.data_parallel import DataParallelStrategy
from shoal.strategies.lightning.pipeline import PipelineStrategy
from shoal.strategies.lightning.single import SingleStrategy
from shoal.strategies.parallel.layout import as_override
from shoal.strategies.verification.plain import PlainStrategy
from shoal.strategies.verification.runs import Job, Runs
from shoal.strategies.verification.trace import KINDS, Difference, Trace, differences
from shoal.strategies.verification.verdict import Cause, Verdict, explain

Against = Literal["auto", "process", "split"]
Traces = list[Trace]  # by rank

# float64 leaves room for the parts that models compute in float32 regardless, such as a softmax.
_AXES = ("tensor_parallel", "context_parallel")
_TOLERANCES = {"64-true": 1e-6, "32-true": 1e-3}
_COPIES = 4  # of each weight: itself, its gradient and two moments


def _shifted(balance: Sequence[int]) -> Iterator[list[int]]:
    """Yields balances with other cuts, those that move the most cuts first, and then this one."""
    pairs = [(a, b) for a in range(len(balance)) for b in range(len(balance)) if a != b]
    for giver, taker in sorted(pairs, key=lambda pair: -abs(pair[0] - pair[1]))[:4]:
        if balance[giver] > 1:
            yield [n - (i == giver) + (i == taker) for i, n in enumerate(balance)]
    yield list(balance)


def _describe(strategy: MicrobatchStrategy, ranks: int) -> str:
    parts = [f"chunks={strategy.chunks}"]
    parts += [f"checkpoint={strategy.checkpoint}"] if strategy.checkpoint != "never" else []
    parts += [f"shard={strategy.shard}"] if strategy.shard != "none" else []
    sizes = {key: getattr(strategy, key) for key in _AXES}
    parts += [f"{key}={size}" for key, size in sizes.items() if size > 1]
    ranks //= math.prod(sizes.values())
    if isinstance(strategy, PipelineStrategy):
        parts.append(f"balance={as_override(strategy.balance)}")  # type: ignore[arg-type]
        ranks = strategy.layout.replicas
    return ", ".join(parts + ([f"{ranks} replicas"] if ranks > 1 else []))


class Comparison:
    """Verifies one job. Every rank must do so, and gets the same verdict."""

    def __init__(self, job: Job, steps: int, tolerance: float | None, float64: bool) -> None:
        self._job, self._runs = job, Runs(job, steps, "64-true" if float64 else "32-true")
        self._given_tolerance = tolerance
        self._notes: list[str] = []

    @property
    def _tolerance(self) -> float:
        return self._given_tolerance or _TOLERANCES[self._runs.precision]

    def _first(self, found: Traces, expected: Traces) -> Difference | None:
        return next((d for d in differences(found, expected) if d.size > self._tolerance), None)

    def _cause(self, part: str, found: Traces, expected: Traces) -> list[Cause]:
        if (first := self._first(found, expected)) is None:
            return []
        return [explain(part, first, found[0], expected[0], self._tolerance, self._job.sync_fix)]

    def _fits(self, limit: int | None) -> bool:
        """Whether the weights, gradients and optimizer state fit one process. An estimate."""
        device = self._runs.group.root_device
        if device.type == "cuda":
            free = torch.cuda.mem_get_info(device)[0]
        else:
            free = psutil.virtual_memory().available
        parameters = self._job.new_module().parameters()
        counts = (p.numel() * (_COPIES if p.requires_grad else 1) for p in parameters)
        return sum(counts) * (8 if self._runs.precision == "64-true" else 4) <= (limit or free)

    def _alone(self, strategy: MicrobatchStrategy) -> Traces:
        if isinstance(traces := self._runs.alone(strategy), Exception):
            raise traces
        return traces

    def _plain_run(self) -> Traces | None:
        """Returns None if it runs out of memory."""
        traces = self._runs.alone(PlainStrategy(builds_plainly=True))
        if isinstance(traces, RuntimeError):
            self._notes.append(f"It does not run in float64: {traces}")
            self._runs.precision = "32-true"
            traces = self._runs.alone(PlainStrategy(builds_plainly=True))
        return None if isinstance(traces, Exception) else traces

    def verdict(self, against: Against, memory_limit: int | None = None) -> Verdict:
        runs, plain = self._runs, None
        if against == "auto" and runs.group.splits_weights:
            fits = runs.group.on_rank(0, lambda: self._fits(memory_limit))
        else:
            fits = against != "split"
        if fits and (plain := self._plain_run()) is None and against == "process":
            raise ShoalError("The job does not fit one process.\nCompare it against=split.")
        found = runs.together(strategy := self._job.new_strategy())
        if plain is not None:
            expected, other = plain, "one plain process"
            causes = self._causes(strategy, found, plain) if self._first(found, plain) else []
        else:
            self._notes += ["It is too large for one process."] if against == "auto" else []
            self._notes.append("What both splits get wrong alike does not show.")
            expected, other, causes = self._against_split(strategy, found)
        every = list(differences(found, expected))
        if not every:
            raise ShoalError("The job made no optimizer step.\nCheck its data and its limits.")
        losses = {
            key.step: value for key, value in expected[0].values.items() if key.kind == "loss"
        }
        if step := next((step for step, loss in losses.items() if not loss.isfinite().all()), None):
            raise ShoalError(
                f"The loss is not finite in step {step} of {other}, so there is nothing to compare."
                "\nTry a lower learning rate, and check the data."
            )
        counts = Counter(kind for kind, _ in {each.key[1:] for each in every})
        listed = ["the loss", *(plural(counts[kind], kind) for kind in KINDS[2:] if counts[kind])]
        bits, steps = runs.precision[:2], plural(every[-1].key.step, "step")
        return Verdict(
            f"the job ({_describe(strategy, runs.world_size)}) with {other}, for {steps} in "
            f"float{bits} without dropout",
            self._tolerance,
            self._first(found, expected) or max(every, key=lambda each: each.size),
            ", ".join(listed),
            causes,
            self._notes,
        )

    def _causes(self, strategy: MicrobatchStrategy, found: Traces, plain: Traces) -> list[Cause]:
        """Adds the parts of the split to the plain run in turn. Each that changes it is a cause."""
        before = self._alone(PlainStrategy())
        causes = self._cause("randomness", self._alone(PlainStrategy(salt=1)), before)
        if causes and causes[0].part == "data":
            return causes
        if not causes and (built := self._cause("initialisation", before, plain)):
            return built
        chunks, mode, blocks = strategy.chunks, strategy.checkpoint, strategy.blocks
        if causes or chunks != 1 or self._runs.world_size == 1:
            before = self._alone(SingleStrategy(chunks, blocks=blocks))
            causes = causes or self._cause("chunks", before, plain)
        if mode != "never":
            recomputed = self._alone(SingleStrategy(chunks, mode, blocks=blocks))
            causes, before = causes + self._cause("checkpoint", recomputed, before), recomputed
        if strategy.shard != "none":
            vars(unsharded := self._job.new_strategy()).update(shard="none", shard_group_size=None)
            sharded, found = found, self._runs.together(unsharded)
            causes += self._cause("sharding", sharded, found)
        if axes := [key for key in _AXES if getattr(strategy, key) > 1]:
            last = self._cause(" or ".join(axes), found, before)
        elif not isinstance(strategy, PipelineStrategy):
            last = self._cause("replicas", found, before)
        elif strategy.layout.replicas == 1:
            last = self._cause("stages", found, before)
        else:
            last = self._cause("replicas", self._runs.together(self._replicated(strategy)), before)
            last = last or self._cause("stages", found, before)
        if causes and not last and self._runs.world_size > 1 and causes[-1].part != "sharding":
            self._notes.append(
                "The ranks add no difference: one process with these chunks gives the same."
            )
        is_drawn = causes and causes[0].part == "randomness"
        return causes + [each for each in last if not (is_drawn and each.part == "replicas")]

    def _replicated(self, pipeline: PipelineStrategy) -> DataParallelStrategy:
        """A strategy with the pipeline's way of replicating, and no stages."""
        unused = self._job.new_strategy()
        assert isinstance(unused, PipelineStrategy)
        return DataParallelStrategy(
            pipeline.chunks,
            pipeline.checkpoint,
            pipeline.sync_bn and pipeline.sync_bn_group_size in (None, pipeline.layout.replicas),
            blocks=pipeline.blocks,
            reduce=unused.herring or "allreduce",
            cluster_environment=unused.cluster_environment,
            parallel_devices=unused.parallel_devices,
        )

    def _resplit(
        self, like: MicrobatchStrategy, chunks: int, balance: Sequence[int]
    ) -> MicrobatchStrategy:
        strategy = self._job.new_strategy()
        strategy.chunks = chunks
        if isinstance(strategy, PipelineStrategy) and isinstance(like, PipelineStrategy):
            strategy.settle(like.layout.schedule, balance, ())  # type: ignore[arg-type]
        return strategy

    def _against_split(
        self, strategy: MicrobatchStrategy, found: Traces
    ) -> tuple[Traces, str, list[Cause]]:
        """Runs the job with other micro-batches and other cuts."""
        runs, chunks = self._runs, strategy.chunks or 1
        # More micro-batches need no more memory, but each replica must get a sample of each.
        more = min(
            2 * chunks,
            found[0].samples
            * strategy.tensor_parallel
            * strategy.context_parallel
            // runs.world_size,
        )
        other_chunks = more if more > chunks else max(1, chunks // 2)
        for balance in (candidates := list(_shifted(getattr(strategy, "balance", [1])))):
            try:
                expected = runs.together(other := self._resplit(strategy, other_chunks, balance))
                break
            except ShoalError:  # a cut that cannot be made
                if balance is candidates[-1]:
                    raise
        causes = []
        if self._first(found, expected):
            between = found
            if balance is not candidates[-1]:
                between = runs.together(self._resplit(strategy, chunks, balance))
            causes = self._cause("chunks", between, expected)
            causes += self._cause("stages", found, between)
        return expected, f"another split ({_describe(other, runs.world_size)})", causes
