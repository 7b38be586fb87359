"""What would be slow or would fail only on a GPU, as far as a CPU can show it."""

import gc
import weakref
from collections import Counter
from unittest import mock

import lightning as L
import pytest
import torch
from fused_kernels import as_on_cuda
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset

from shoal.strategies import PipelineStrategy, SingleStrategy
from shoal.strategies.errors import ShoalError
from shoal.strategies.options import check_accelerator
from shoal.strategies.parallel.batchnorm.exchange import Exchange
from shoal.strategies.parallel.batchnorm.patching import local_kernel, patch_batch_norms
from shoal.strategies.parallel.batchnorm.pooling import PendingUpdates
from shoal.strategies.parallel.batchnorm.sync_kernel import SyncKernel
from shoal.strategies.runtime.clipping import clip_gradients, squared_norm


class Operations(TorchDispatchMode):
    """Records the operators that would launch a kernel, with their arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        is_free = any(word in op.__name__ for word in ("empty", "promote", "squeeze"))
        if not op.is_view and not is_free:
            self.calls.append((op.overloadpacket.__name__, args))
        return op(*args, **kwargs or {})


def test_clipping_multiplies_by_a_factor_of_the_gradients_type():
    weights = [nn.Parameter(torch.ones(3, dtype=d)) for d in [torch.float32, torch.bfloat16] * 4]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    grads = [weight.grad for weight in weights]
    norm = squared_norm(grads, torch.device("cpu")).sqrt()
    with Operations() as operations:
        clip_gradients(weights, lambda: norm, 1.0)
    products = [args for name, args in operations.calls if name == "_foreach_mul_"]
    assert [(len(grads), factor.dtype) for grads, factor in products] == [
        (4, torch.float32),
        (4, torch.bfloat16),
    ]
    assert squared_norm(grads, torch.device("cpu")).item() == pytest.approx(1, rel=0.02)


def operations_of(layers, kernel, chunks):
    """As in a strategy, the updates of a single micro-batch are not pooled."""
    model, pool = nn.Sequential(*(nn.BatchNorm2d(3) for _ in range(layers))), PendingUpdates()
    x = torch.randn(4, 3, 2, 2, requires_grad=True)
    with Operations() as operations:
        with patch_batch_norms(list(model), kernel, pool if chunks > 1 else None):
            for _ in range(chunks):
                pool.begin_call(0)
                torch.autograd.grad(model(x).sum(), [x, *model.parameters()])
        pool.finish()
    return Counter(name for name, _ in operations.calls)


def test_a_pooled_batch_norm_costs_a_few_operations_for_each_micro_batch():
    per_layer = operations_of(3, local_kernel, 2) - operations_of(2, local_kernel, 2)
    assert per_layer.total() <= 2 * 4, per_layer


@pytest.mark.parametrize(
    ("on_cuda", "chunks", "count"), [(True, 1, 10), (True, 2, 10), (False, 1, 22), (False, 2, 18)]
)
def test_a_synchronised_batch_norm_keeps_to_its_count_of_operations(on_cuda, chunks, count):
    exchange = object.__new__(Exchange)
    exchange.size = 1
    # As on a device, without a CPU's check of accuracy and its way to sum over ranks.
    with mock.patch.object(torch.Tensor, "is_cpu", False), as_on_cuda(on_cuda):
        three, two = (operations_of(layers, SyncKernel(exchange), chunks) for layers in (3, 2))
    assert (three - two).total() == count * chunks, three - two
    assert (three - two)["batch_norm_elemt"] == on_cuda * chunks


def test_a_pipelines_process_group_is_not_bound_to_a_device():
    strategy = PipelineStrategy(
        parallel_devices=[torch.device("cuda", 0)], cluster_environment=LightningEnvironment()
    )
    with (
        mock.patch.dict("os.environ"),
        mock.patch("torch.distributed.init_process_group", side_effect=InterruptedError) as init,
        pytest.raises(InterruptedError),
    ):
        strategy.setup_distributed()
    assert init.call_args.args == ("nccl",)
    assert init.call_args.kwargs.get("device_id") is None


def test_apples_gpus_are_refused():
    with pytest.raises(ShoalError, match="float64"):
        check_accelerator(L.pytorch.accelerators.MPSAccelerator.__name__)


@pytest.mark.parametrize("style", ["own step", "layers and loss"])
def test_a_batch_is_freed_without_the_garbage_collector(style):
    batches, held = [], []

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

        def on_train_batch_start(self, batch, _):
            held.append(sum(earlier() is not None for earlier in batches))
            batches.append(weakref.ref(batch[0].untyped_storage()))

    if style == "own step":
        Module.training_step = lambda self, batch, _: (self.layers(batch[0]) - batch[1]).mean()
    else:
        Module.loss = lambda self, output, target: ((output - target).sum(), len(target))
    loader = DataLoader(TensorDataset(torch.ones(24, 2), torch.ones(24, 2)), batch_size=4)
    strategy = SingleStrategy(chunks=2, checkpoint="always")
    trainer = L.Trainer(strategy=strategy, accelerator="cpu", max_epochs=1, barebones=True)
    gc.disable()
    try:
        trainer.fit(Module(), loader)
    finally:
        gc.enable()
    assert held[-1] == 0, held
