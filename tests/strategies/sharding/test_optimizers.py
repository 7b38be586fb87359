"""What an optimizer is found to need, and how its parameters are shared out."""

import pytest
import torch
from torch import nn, optim

from shoal.strategies import DataParallelStrategy, PipelineStrategy
from shoal.strategies.errors import ShoalError, ShoalWarning
from shoal.strategies.sharding.optimizer_scope import builder_like, check_scope, scope_of
from shoal.strategies.sharding.optimizer_state import assign_owners

CPU = torch.device("cpu")
BY_VALUE = ("SGD", "Adam", "AdamW", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam", "RMSprop")
SCOPES = dict.fromkeys(BY_VALUE, "value") | {"Adafactor": "tensor", "Muon": "tensor"}


@pytest.mark.parametrize(("name", "scope"), (SCOPES | {"LBFGS": "model"}).items())
def test_the_scope_is_found_even_while_the_rate_is_zero(name, scope):
    optimizer = getattr(optim, name)([nn.Parameter(torch.ones(2, 2))])
    optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.0)
    assert scope_of(builder_like(optimizer, optimizer.param_groups[0]), CPU) == scope


def test_an_optimizer_that_cannot_be_tried_is_named():
    class Wraps(optim.SGD):
        def __init__(self, model):
            super().__init__(model.parameters())

    with pytest.warns(ShoalWarning, match="cannot try Wraps by itself"):
        check_scope(Wraps(nn.Linear(2, 2)), "all", CPU)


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
