"""What an optimizer is found to need, and how its parameters are shared out."""

from functools import partial

import pytest
import torch
from torch import nn, optim

from shoal.strategies import DataParallelStrategy, PipelineStrategy
from shoal.strategies.errors import ShoalError, ShoalWarning
from shoal.strategies.parallel.sharding.optimizer_scope import (
    builder_like,
    check_optimizer,
    obstacles,
)
from shoal.strategies.parallel.sharding.optimizer_state import assign_owners

CPU = torch.device("cpu")
BY_VALUE = ("SGD", "Adam", "AdamW", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam", "RMSprop")


class Flat(optim.SGD):
    def step(self, closure):
        super().step(closure)
        for p in self.param_groups[0]["params"]:
            self.state[p]["seen"] = p.grad.flatten()


class ScheduleFree(optim.SGD):
    def eval(self):
        pass


class Clips(optim.SGD):
    def __init__(self, parameters, limit=None):
        super().__init__(parameters)
        self._limit = limit

    def step(self, closure):
        closure()
        if self._limit:
            nn.utils.clip_grad_norm_(self.param_groups[0]["params"], self._limit)
        super().step()


RULED_OUT = {getattr(optim, name): "" for name in BY_VALUE} | {
    **dict.fromkeys((optim.Adafactor, optim.Muon, Flat), "all"),
    **dict.fromkeys((optim.LBFGS, partial(Clips, limit=0.1)), "all optimizer"),
    ScheduleFree: "optimizer",
    Clips: "",
}


@pytest.mark.parametrize(("kind", "modes"), RULED_OUT.items())
def test_what_it_rules_out_is_found_even_while_the_rate_is_zero(kind, modes):
    optimizer = kind([nn.Parameter(torch.ones(2, 2))])
    optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.0)
    assert (
        sorted(obstacles(builder_like(optimizer, optimizer.param_groups[0]), CPU)) == modes.split()
    )


def test_an_optimizer_that_cannot_be_tried_is_named():
    class Wraps(optim.SGD):
        def __init__(self, model):
            super().__init__(model.parameters())

    with pytest.warns(ShoalWarning, match="cannot try Wraps by itself"):
        check_optimizer(Wraps(nn.Linear(2, 2)), "all", CPU)


def test_the_largest_parameters_are_shared_out_first():
    assert assign_owners([1, 5, 2, 3, 1], 2) == [0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("kind", "arguments", "words"),
    [
        (DataParallelStrategy, {"shard": "optimiser"}, "Try shard=optimizer"),
        (DataParallelStrategy, {"shard": "all", "reduce": "herring"}, "or reduce=allreduce"),
        (DataParallelStrategy, {"shard": "all", "bucket_cap_mb": 5}, "not take bucket_cap_mb"),
        (PipelineStrategy, {"shard": "all"}, "Try shard=optimizer, or more stages"),
    ],
)
def test_settings_that_are_at_odds_are_refused(kind, arguments, words):
    with pytest.raises(ShoalError, match=words):
        kind(**arguments)
