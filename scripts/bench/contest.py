"""One pipeline job, as Shoal and its rivals run it."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from bench.peers import Job, equal_balance
from bench.step_turns import Contender, train_in_turns
from shoal.strategies.parallel.layout import as_override

_JOB = "experiment=bench_lm strategy=pipe chunks=8 trainer.devices=2"
TORCHS_LOSS = "task=classification"


class Contest:
    """Makes the contenders of `step_seconds`. `tuned` gives all rivals Shoal's CPU settings."""

    def __init__(self, steps: int, overrides: Iterable[str], tuned: bool = False) -> None:
        self.overrides = [*_JOB.split(), f"trainer.max_steps={steps}", *overrides]
        self.job = replace(Job.of(self.overrides), tune_allocator=tuned)
        spec, config = self.job.spec, self.job.spec.config
        self.ranks = spec.placement.ranks
        self.machine = self.job.machine
        self.tokens = config.data.node["seq_len"] * config.data.batch_size  # in a step
        equal = equal_balance(2 * config.model["layers"] + 2, self.ranks)
        self.like_1f1b = ("schedule=1f1b", f"strategy.balance={as_override(equal)}")

    def of_length(self, steps: int) -> "Contest":
        other = copy.copy(self)
        other.overrides = [*self.overrides, f"trainer.max_steps={steps}"]
        other.job = replace(self.job, spec=replace(self.job.spec, total_steps=steps))
        return other

    def shoal(self, *more: str) -> Contender:
        return partial(train_in_turns, [*self.overrides, *more])

    def rival(self, *settings: Any, tuned: bool = False) -> Contender:
        job = replace(self.job, tune_allocator=True) if tuned else self.job
        return job.contender(*settings)
