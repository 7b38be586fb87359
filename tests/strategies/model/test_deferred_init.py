import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from shoal.strategies import build_deferred
from shoal.strategies.errors import ShoalWarning
from shoal.strategies.model.deferred_init import materialize


class Custom(nn.Module):
    """Does to its weights what `reset_parameters` would not know of."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 64)
        nn.init.normal_(self.linear.weight, std=5).data.clamp_(-20, 20)
        self.linear.weight.data[0].fill_(7)
        self.linear.bias.data = torch.arange(64.0)
        self.embed = nn.Embedding(5, 3, padding_idx=2)
        self.register_buffer("table", torch.arange(1, 3) * torch.ones(2).cumsum(0))


class ReadsItsValues(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.largest = self.weight.max().item()
        self.rates = torch.linspace(0, 0.5, 3).tolist()


class KeepsAPlainTensor(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.mask = torch.ones(3)


class KeepsAView(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.row = self.weight.data[0]


class OwnGenerator(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        nn.init.normal_(self.weight, generator=torch.Generator().manual_seed(1))


class LoadsWeights(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.weight = nn.Parameter(torch.from_numpy(np.eye(3)))


class WritesThroughNumpy(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.weight.detach().numpy()[:] = 7


class WritesOnAThread(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(self.weight.data.fill_, 7).result()


class HasItsOwnSeed(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        with torch.random.fork_rng():
            torch.manual_seed(1)
            nn.init.normal_(self.weight)


class InitialisesOnce(nn.Module):
    """As libraries do that build on the meta device, and then fill in what they have not loaded."""

    def __init__(self):
        super().__init__()
        with torch.device("meta"):
            layer = nn.Linear(3, 3)
        is_initialised = not layer.weight.is_meta
        self.weight = layer.to_empty(device="cpu").weight
        if not is_initialised:
            nn.init.constant_(self.weight, 7)


@functools.cache
def sevens():
    return torch.full((3, 3), 7.0)


class UsesACache(OwnGenerator):
    def __init__(self):
        table = sevens()
        super().__init__()
        self.weight.data.copy_(table)


def stack():
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))


def test_weights_take_no_memory_until_they_are_made():
    model = build_deferred(lambda: nn.Linear(1 << 20, 1 << 20))
    assert model.weight.is_meta


def test_a_constructors_own_initialisation_is_kept():
    model = build_deferred(Custom)
    assert all(tensor.is_meta for tensor in model.state_dict().values())
    materialize(model)
    assert model.linear.weight[0].tolist() == [7] * 64
    assert model.linear.weight[1:].std().item() == pytest.approx(5, rel=0.1)
    assert model.linear.bias.tolist() == list(range(64))
    assert model.embed.weight.abs().sum(1).bool().tolist() == [True, True, False, True, True]
    assert model.table.tolist() == [1, 4]


def test_a_layer_is_the_same_whatever_else_is_made():
    whole, alone = materialize(build_deferred(stack)), materialize(build_deferred(stack)[2])
    assert torch.equal(whole[2].weight, alone.weight)
    assert not torch.equal(whole[1].weight, whole[2].weight)
    assert not torch.equal(materialize(build_deferred(stack, seed=1))[2].weight, alone.weight)


@pytest.mark.parametrize(
    ("factory", "cause"),
    [
        (KeepsAView, "keeps a view of weight, outside its parameters"),
        (OwnGenerator, "draws from a generator of its own"),
        (LoadsWeights, "loads weights"),
    ],
)
def test_a_model_that_cannot_be_recorded_is_built_whole_from_the_seed_with_a_notice(factory, cause):
    with pytest.warns(
        ShoalWarning, match=f"is built whole on every rank, as its constructor {cause}"
    ):
        first, second = build_deferred(factory), build_deferred(factory)
    assert not first.weight.is_meta
    assert torch.equal(first.weight, second.weight)


@pytest.mark.parametrize(
    "factory", [WritesThroughNumpy, WritesOnAThread, HasItsOwnSeed, InitialisesOnce, UsesACache]
)
def test_what_the_recorder_cannot_see_is_not_lost(factory):
    with pytest.warns(ShoalWarning, match="is built whole"):
        model = materialize(build_deferred(factory))
    assert torch.equal(model.weight, factory().weight)


def test_a_constructor_may_read_values_and_keep_plain_tensors():
    reader, keeper = build_deferred(ReadsItsValues), build_deferred(KeepsAPlainTensor)
    assert reader.weight.is_meta
    assert keeper.weight.is_meta
    assert reader.largest == materialize(reader).weight.max().item()
    assert reader.rates == [0.0, 0.25, 0.5]
    assert keeper.mask.tolist() == [1, 1, 1]


def test_a_truncated_normal_is_deferred():
    def truncated():
        nn.init.trunc_normal_((layer := nn.Linear(64, 64)).weight, std=5, a=-5, b=5)
        return layer

    model = build_deferred(truncated)
    assert model.weight.is_meta
    weight = materialize(model).weight
    assert 4.9 < weight.abs().max() <= 5
    assert weight.std().item() == pytest.approx(0.54 * 5, rel=0.05)


def test_a_buffer_that_is_computed_from_literal_values_is_deferred():
    def with_table():
        layer = nn.Linear(2, 2)
        ones = torch.ones(2, device=layer.weight.device)
        layer.register_buffer("table", torch.tensor([1.0, 2.0]) * ones.cumsum(0))
        return layer

    model = build_deferred(with_table)
    assert model.table.is_meta
    assert materialize(model).table.tolist() == [1, 4]


def test_building_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    materialize(build_deferred(Custom))
    assert torch.equal(before, torch.get_rng_state())
