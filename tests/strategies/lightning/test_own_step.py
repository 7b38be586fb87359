"""A LightningModule's own steps on one device, against stock Lightning."""

import functools

import pytest
import torch
import torch.nn.functional as F
from any_model_jobs import run
from any_models import MODULES, Stack
from cases import assert_same_weights, held_weights, make_trainer
from torch.utils.data import DataLoader

stock = functools.cache(run)
EXACT = ["nanogpt", "unet", "busy_glue", "branching", "side_doors", "siamese", "reporting"]


@pytest.mark.parametrize(
    "name", [*EXACT, "through_a_global", "gradient_penalty", "moe_without_aux"]
)
@pytest.mark.parametrize(("chunks", "mode"), [(1, "always"), (3, "except_last")])
def test_gives_what_stock_lightning_does(name, chunks, mode):
    ours, theirs = run(name, {"chunks": chunks, "checkpoint": mode}), stock(name)
    assert_same_weights([ours["weights"]], theirs["weights"])
    for key in (
        "outputs",
        "logged",
        "bar",
        *(("tested", "predicted") if name == "reporting" else ()),
    ):
        torch.testing.assert_close(ours[key], theirs[key], rtol=1e-6, atol=1e-7)


def test_batch_norm_and_class_weights_match_with_the_batch_whole():
    assert_same_weights(
        [run("resnet", {"checkpoint": "always"})["weights"]], stock("resnet")["weights"]
    )


def test_accumulated_batches_weigh_as_in_stock_lightning():
    options = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.5}
    ours, theirs = run("nanogpt", {"chunks": 3}, **options), stock("nanogpt", **options)
    assert_same_weights([ours["weights"]], theirs["weights"])


def test_a_models_own_checkpoints_draw_the_same_masks_again():
    ours, plain = (run(name, {"chunks": 2}) for name in ("own_checkpoints", "no_checkpoints"))
    assert_same_weights([ours["weights"]], plain["weights"], tolerance=0)


def per_sample(out, y):
    return F.cross_entropy(out, y, reduction="none")


WEIGHTS = torch.tensor([1.0, 4.0, 0.5, 1, 1, 1, 1, 1], dtype=torch.float64)
LOSSES = {
    "class_weights": lambda m, out, y: F.cross_entropy(out, y, WEIGHTS),
    "nll": lambda m, out, y: F.nll_loss(out.log_softmax(1), y, WEIGHTS, ignore_index=0),
    "soft_targets": lambda m, out, y: F.cross_entropy(out, F.one_hot(y, 8).double(), WEIGHTS),
    "selection": lambda m, out, y: per_sample(out, y)[y > 0].mean(),
    "masked_sum": lambda m, out, y: (per_sample(out, y) * (y > 0)).sum() / ((y > 0).sum() + 1e-3),
    "item_count": lambda m, out, y: (per_sample(out, y) * (y + 1)).sum() / (y + 1).sum().item(),
    "sum": lambda m, out, y: F.cross_entropy(out, y, reduction="sum") + 0.5 * out.square().sum(),
    "sum_over_a_constant": lambda m, out, y: out.square().sum() / 100,
    "sum_over_the_length": lambda m, out, y: out.square().sum() / len(out),
    "half_a_sum_of_two": lambda m, out, y: out.view(len(y), -1).square().sum() / 2,
    "mean_times_the_length": lambda m, out, y: F.cross_entropy(out, y) * out.size(0),
    "scaled": lambda m, out, y: 2 * F.cross_entropy(out, y, ignore_index=0) / 3,
    "stacked": lambda m, out, y: torch.stack(
        [F.cross_entropy(s * out, y, WEIGHTS) for s in (1, 2)]
    ).mean(),
    "weight_penalty": lambda m, out, y: (
        F.cross_entropy(out, y, WEIGHTS) + sum(p.square().sum() for p in m.parameters())
    ),
    "batchmean": lambda m, out, y: F.kl_div(
        out.log_softmax(1), torch.full_like(out, 1 / 8), reduction="batchmean"
    ),
}


class WithLoss(Stack):
    def __init__(self, loss):
        torch.manual_seed(0)
        super().__init__()
        self.function = loss

    def training_step(self, batch, batch_idx):
        return self.function(self, self(batch[0]), batch[1])


def weights_with(loss, strategy):
    module = WithLoss(loss)
    trainer = make_trainer(strategy, stock=strategy is None)
    trainer.fit(module, DataLoader(list(module.batches(0))[:3], batch_size=None))
    return held_weights(trainer)


@pytest.mark.filterwarnings("error::shoal.strategies.errors.ShoalWarning")
@pytest.mark.parametrize("name", LOSSES)
def test_any_mean_is_that_of_the_whole_batch(name):
    assert_same_weights(
        [weights_with(LOSSES[name], {"chunks": 4})], weights_with(LOSSES[name], None)
    )


def test_a_step_can_state_its_count():
    def loss(module, out, y):
        weights = (y + 1).double()
        return {"loss": per_sample(out, y) @ (weights / weights.sum()), "loss_count": weights.sum()}

    assert_same_weights([weights_with(loss, {"chunks": 4})], weights_with(loss, None))


def test_an_average_that_the_step_keeps_through_data_moves_once_for_each_batch():
    def loss(module, out, y):
        first, *_, last = module.parameters()
        last.data = 0.5 * last.data + (
            0.1 * first.data.mean() if module.global_step else 0.5 * last.data
        )
        return F.cross_entropy(out.detach() + first.mean() * out.detach(), y)

    assert_same_weights([weights_with(loss, {"chunks": 3})], weights_with(loss, None))


def test_texts_in_a_batch_stay_with_its_tensors():
    class Names(MODULES["one_block"]):
        def predict_step(self, batch, batch_idx):
            return [
                f"{name}{n}" for name, n in zip(batch["name"], batch["n"].tolist(), strict=True)
            ]

    loader = DataLoader([{"name": name, "n": n} for n, name in enumerate("abcde")], 5)
    assert make_trainer({"chunks": 2}).predict(Names(), loader) == [["a0", "b1", "c2", "d3", "e4"]]
