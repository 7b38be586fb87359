"""One pipeline job, as Shoal and its rivals run it."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from bench.peers import Job, equal_balance
from bench.runs import run_shoal
from shoal.strategies.pipeline.layout import as_override

_JOB = "experiment=bench_lm strategy=pipe chunks=8 trainer.devices=2"
TORCHS_LOSS = "task=classification"


class Contest:
    """Speeds are in tokens a second."""

    def __init__(self, steps: int, overrides: Iterable[str], tune_allocator: bool = False) -> None:
        self.overrides = [*_JOB.split(), f"trainer.max_steps={steps}", *overrides]
        self.job = replace(Job.of(self.overrides), tune_allocator=tune_allocator)
        self.summaries: list[dict[str, Any]] = []  # of Shoal's runs
        config = self.job.spec.config
        self._tokens = config.data.node["seq_len"]
        equal = equal_balance(2 * config.model["layers"] + 2, self.job.spec.placement.ranks)
        self.like_1f1b = ("schedule=1f1b", f"strategy.balance={as_override(equal)}")

    def shoal(self, *more: str) -> float:
        self.summaries.append(run_shoal([*self.overrides, *more]))
        return self._tokens * self.summaries[-1]["samples_per_s"]

    def rival(self, *settings: Any, tuned: bool = False) -> float:
        """If `tuned`, with Shoal's malloc settings."""
        job = replace(self.job, tune_allocator=True) if tuned else self.job
        return self._tokens * job.speed(*settings)
