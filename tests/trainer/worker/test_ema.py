"""The average warms up, but not in a run that began without that."""

import lightning as L
import pytest
import torch
from configs import checked
from lightning.pytorch import callbacks

from shoal.trainer.worker.builders import build_callbacks


def average_of(callback, values):
    """Returns the average of a weight that takes these values, one in each step."""
    module = L.LightningModule()
    module.weight = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))
    trainer = type("Trainer", (), {})()
    callback.setup(trainer, module, "fit")
    for trainer.global_step, value in enumerate(values, 1):
        module.weight.data.fill_(value)
        callback.on_train_batch_end(trainer, module, None, None, 0)
    callback.on_train_end(trainer, module)
    return module.weight.item()


def ema(line=""):
    return build_callbacks(checked(f"callbacks=ema {line}"))[0]


def test_the_decay_rises_to_its_setting():
    assert average_of(ema(), [1, 0, 0]) == pytest.approx(2 / 11 * 3 / 12)
    assert average_of(ema("callbacks.ema.decay=0.2"), [1, 0, 0]) == pytest.approx(2 / 11 * 0.2)
    assert average_of(ema("callbacks.ema.warmup=false"), [1, 0, 0]) == pytest.approx(0.999**2)


def test_the_warm_up_goes_on_after_resuming():
    average_of(first := ema(), [1] * 5)
    (resumed := ema()).load_state_dict(first.state_dict() | {"latest_update_step": 0})
    assert average_of(resumed, [1, 0]) == pytest.approx(7 / 16)


def test_the_state_of_lightnings_callback_goes_on_without_a_warm_up():
    old, new = callbacks.EMAWeightAveraging(), ema()
    new.load_state_dict(old.state_dict())
    assert new.state_key == old.state_key
    assert average_of(new, [3, 1, 2]) == average_of(old, [3, 1, 2])
