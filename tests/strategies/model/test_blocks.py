import lightning as L
import pytest
import torch
from any_models import MODULES, Stack, vector_batches
from cases import make_trainer
from torch import nn
from torch.utils.data import DataLoader

from shoal.strategies import ShoalError
from shoal.strategies.model.blocks import find_blocks
from shoal.strategies.profiling.memory_tracker import MemoryTracker

GPT_BLOCKS = [
    f"model.transformer.{name}" for name in ("wte", "wpe", *(f"h.{i}" for i in range(6)), "ln_f")
]


def test_blocks_are_the_members_of_lists_and_the_modules_beside_them():
    assert find_blocks(MODULES["nanogpt"]()).names == (*GPT_BLOCKS, "model.lm_head")
    residuals = [f"layer{n}.{i}" for n in (1, 2) for i in range(3)]
    assert find_blocks(MODULES["resnet"]()).names == ("conv1", "bn1", *residuals, "fc")
    assert not any("experts" in name for name in find_blocks(MODULES["moe"]()).names)


@pytest.mark.parametrize("pattern", ["Block", "h", "h.*", "model.transformer.h.?", ["h.*", "mlp"]])
def test_blocks_can_be_named(pattern):
    assert list(find_blocks(MODULES["nanogpt"](), pattern).names) == GPT_BLOCKS[2:-1]


def test_a_pattern_that_matches_nothing_is_refused_with_one_that_does():
    with pytest.raises(ShoalError, match=r"Try strategy\.blocks='\[model\.transformer\.h\.\*\]'"):
        find_blocks(MODULES["nanogpt"](), "zzz.*")


class LayersAndLoss(L.LightningModule):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def loss(self, output, target):
        return nn.functional.cross_entropy(output, target)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(module, batches=None, callbacks=(), **strategy):
    trainer = make_trainer(strategy, callbacks, limit_val_batches=0)
    trainer.fit(module, DataLoader(batches or list(vector_batches(0))[:2], batch_size=None))
    return trainer.callback_metrics["train_loss"].item()


class Layer(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh().sin().cos()


def test_a_sequentials_own_hooks_run():
    layers = nn.Sequential(Layer(8, 8), Layer(8, 3))
    layers.register_forward_hook(lambda module, args, output: 0 * output)
    assert fit(LayersAndLoss(layers), chunks=2) == pytest.approx(torch.tensor(3).log().item())


@pytest.mark.parametrize("wraps", [False, True])
@pytest.mark.parametrize(("mode", "layers_in_a_graph"), [("never", 2), ("always", 1)])
def test_a_compiled_model_stays_compiled(wraps, mode, layers_in_a_graph):
    graphs = []

    def backend(graph, _):
        graphs.append(graph.code.count(".tanh()"))
        return graph

    class Model(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x))

    torch.compiler.reset()
    model = Model(Layer(8, 8), Layer(8, 8))
    model = (
        torch.compile(model, backend=backend) if wraps else model.compile(backend=backend) or model
    )
    fit(LayersAndLoss(model), checkpoint=mode)
    assert set(graphs) == {layers_in_a_graph}


class PeakOfSecondStep(L.Callback):
    def on_train_batch_start(self, *_):
        self.tracker = MemoryTracker().__enter__()

    def on_before_backward(self, *_):
        self.tracker.__exit__(None, None, None)


def test_recomputation_saves_as_much_on_a_model_with_its_own_forward_as_on_its_twin():
    class Own(Stack):
        def loss_of(self, batch):
            x = batch[0]
            for block in self.blocks:
                x = block(x)
            return nn.functional.cross_entropy(x, batch[1])

    batches = [(torch.randn(4096, 8).double(), torch.zeros(4096).long())] * 2

    def peak(module, mode):
        fit(module, batches, [watch := PeakOfSecondStep()], checkpoint=mode)
        return watch.tracker.peak

    twin = {
        m: peak(LayersAndLoss(nn.Sequential(*Own(Layer).blocks)), m) for m in ("never", "always")
    }
    assert peak(Own(Layer), "always") == pytest.approx(twin["always"], rel=0.01)
    assert twin["always"] < 0.6 * twin["never"]
