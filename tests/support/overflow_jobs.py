"""Training in float16, with a gradient that overflows in one layer, on one rank, in one step."""

import cases
import lightning as L
import torch
from lightning.pytorch.plugins import MixedPrecision
from ranks import hardware

from shoal.strategies.compat import has_values
from shoal.strategies.parallel.sharding.dtensors import local

CASE = cases.Case(batches=((8, 6),) * 4, padding=True)
OVERFLOWING_STEP = 1


class Overflow(L.Callback):
    """Also records which steps changed this rank's weights, and the scale after each."""

    def __init__(self, layer):
        self.layer, self.stepped, self.scales = layer, [], []

    def on_train_start(self, trainer, module):
        def spoil(grad):
            is_due = trainer.global_step == OVERFLOWING_STEP
            return grad * torch.inf if is_due else grad

        # A weight's gradient reaches no other stage.
        weight = next(list(module.layers)[self.layer].parameters())
        weight.register_hook(spoil) if has_values(local(weight)) else None

    def on_train_batch_start(self, trainer, *_):
        self.before = cases.held_weights(trainer)

    def on_train_batch_end(self, trainer, *_):
        now = cases.held_weights(trainer)
        self.stepped.append(not all(torch.equal(now[name], self.before[name]) for name in now))
        self.scales.append(trainer.precision_plugin.scaler.get_scale())


def train(strategy, layer=0, fused=False, stock=False, **options):
    module, overflow = cases.Module(CASE), Overflow(layer)
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 0.1, fused=fused)
    if stock:
        module.training_step = lambda batch: torch.div(
            *module.loss(module.layers(batch[0]), batch[1])
        )
    device = hardware()["accelerator"]
    plugin = MixedPrecision("16-mixed", device, torch.amp.GradScaler(device, 4096.0))
    options |= {"precision": None, "plugins": plugin, "limit_val_batches": 0}
    trainer = cases.make_trainer(strategy, [overflow], stock, **options)
    trainer.fit(module, cases.loaders(CASE)[0])
    weights = cases.held_weights(trainer)
    return {"weights": weights, "stepped": overflow.stepped, "scales": overflow.scales}


def train_all(jobs):
    return [train(strategy, **options) for strategy, options in jobs]
