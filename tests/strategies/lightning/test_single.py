import cases
import pytest
import torch
from cases import FEATURES, MODES, Case, assert_same_weights, train, train_plainly
from lightning.pytorch import Callback
from torch import nn
from torch.utils.data import DataLoader

from shoal.strategies.model.deferred_init import materialize

SLOW = pytest.mark.slow


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize(
    ("chunks", "mode"),
    [
        pytest.param(1, "never", marks=SLOW),
        (3, "except_last"),
        pytest.param(4, "always", marks=SLOW),
    ],
)
def test_matches_a_plain_loop(feature, chunks, mode):
    case = FEATURES[feature].under(chunks=chunks, checkpoint=mode)
    assert_same_weights([train(case)["weights"]], train_plainly(case))


def test_the_features_change_the_weights():
    """Or the comparisons above would say nothing about them."""
    untrained = materialize(cases.Module(Case())).state_dict()["layers.head.out.bias"]
    names = ["plain", "padding", "clip_value", "accumulation", "warm_up_and_decay"]
    biases = [untrained, *(train_plainly(FEATURES[n])["layers.head.out.bias"] for n in names)]
    assert torch.pdist(torch.stack(biases)).min() > 1e-3
    clipped, free = (train_plainly(case) for case in (FEATURES["clip_norm"], Case("tied")))
    assert (clipped["layers.head.out.bias"] - free["layers.head.out.bias"]).norm() > 1e-3


@pytest.mark.parametrize(("mode", "calls"), [("always", 8), ("except_last", 7), ("never", 4)])
def test_each_mode_recomputes_what_it_says(mode, calls):
    for step in train(Case().under(chunks=4, checkpoint=mode))["calls"]:
        assert list(step.values()) == [calls] * 10


def test_recomputation_replays_dropout():
    results = [train(Case("dropout").under(chunks=4, checkpoint=mode)) for mode in MODES]
    assert_same_weights([result["weights"] for result in results[:2]], results[2]["weights"])
    assert abs(results[0]["losses"][0] - train(Case())["losses"][0]) > 1e-5


def test_validation_is_the_mean_over_all_targets():
    case = Case(padding=True).under(chunks=3)
    result = train(case)
    module = materialize(cases.Module(case)).double()
    module.load_state_dict(result["weights"])
    batches = cases.validation_batches(case)
    output = torch.cat([module.layers(input).flatten(0, 1) for input, _ in batches])
    target = torch.cat([target.flatten() for _, target in batches])
    hits = (output.argmax(-1) == target).sum() / (target != -100).sum()
    expected = [nn.functional.cross_entropy(output, target).item(), hits.item()]
    assert result["validations"] == [pytest.approx(expected, rel=1e-6)]


def test_the_first_update_copies_no_weight():
    class Addresses(Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            self.before = [torch._C._data_address(p) for p in module.parameters()]

        def on_train_batch_end(self, trainer, module, *_):
            self.after = [torch._C._data_address(p) for p in module.parameters()]

    trainer = cases.make_trainer({"chunks": 2}, [addresses := Addresses()], max_steps=1)
    batches = DataLoader(cases.validation_batches(Case()), batch_size=None)
    trainer.fit(cases.Module(Case()), batches)
    assert addresses.after == addresses.before
