import pytest
import torch
from cases import assert_same_weights
from commands import finish

from shoal.models import UNet
from shoal.trainer.checkpoints import load_weights
from shoal.trainer.tasks import Segmentation


@pytest.mark.parametrize("size", [(16, 16), (13, 22), (1, 1)])
def test_every_pixel_of_any_image_gets_its_logits(size):
    assert UNet(5, width=8)(torch.randn(2, 3, *size)).shape == (2, 5, *size)


def test_a_skip_carries_the_first_features_to_the_last_level():
    model = UNet(2, width=4, depth=2, convs=1)
    [first] = state = model.down0_0(torch.randn(1, 3, 8, 8))
    for name, length in (("down1_0", 2), ("down2_0", 3), ("up1_0", 2)):
        state = model.get_submodule(name)(state)
        assert (len(state), state[1] is first) == (length, True)
    assert len(model.up0_0(state)) == 1


def test_segmentation_scores_only_the_pixels_that_count():
    found, true = torch.tensor([[[0, 0, 1, 1, 2]]]), torch.tensor([[[0, 1, 1, 1, -100]]])
    logits = torch.nn.functional.one_hot(found, 3).movedim(-1, 1).float()
    scores = {
        name: total / count for name, (total, count) in Segmentation().metrics(logits, true).items()
    }
    assert scores == pytest.approx({"accuracy": 3 / 4, "iou": (1 / 2 + 2 / 3) / 2})


@pytest.mark.slow
@pytest.mark.usefixtures("scratch")
def test_it_trains_alike_with_its_skips_across_any_cut():
    line = (
        "model=unet model.width=4 model.depth=2 data.image_size=13 data.batch_size=7 "
        "data.val_samples=9 trainer.max_steps=3 trainer.precision=64-true"
    )
    expected = finish(line, "single")
    ways = [
        "strategy=pipe schedule=1f1b trainer.devices=3 strategy.balance=[3,3,5] checkpoint=always",
        "strategy=pipe schedule=zbv chunks=3 strategy.balance=[2,3,1,5]",
    ]
    for number, way in enumerate(ways):
        summary = finish(f"{line} {way}", f"run{number}")
        assert_same_weights([load_weights(f"run{number}")], load_weights("single"))
        for key in ("val_loss", "val_accuracy", "val_iou"):
            assert summary[key] == pytest.approx(expected[key], abs=1e-9)
