"""What would be slow or would fail only on a GPU, as far as a CPU can show it."""

from collections import Counter
from unittest import mock

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from shoal.strategies import PipelineStrategy
from shoal.strategies.batchnorm.patching import local_kernel, patch_batch_norms
from shoal.strategies.batchnorm.pooling import PendingUpdates
from shoal.strategies.errors import ShoalError
from shoal.strategies.options import check_accelerator
from shoal.strategies.step.clipping import clip_gradients, squared_norm


class Operations(TorchDispatchMode):
    """Records the operators that would launch a kernel, with their arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and not any(word in op.__name__ for word in ("empty", "promote")):
            self.calls.append((op.overloadpacket.__name__, args))
        return op(*args, **kwargs or {})


def test_clipping_multiplies_by_a_factor_of_the_gradients_type():
    weights = [nn.Parameter(torch.ones(3, dtype=d)) for d in [torch.float32, torch.bfloat16] * 4]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    norm = squared_norm(weights, torch.device("cpu")).sqrt()
    with Operations() as operations:
        clip_gradients(lambda: weights, lambda: norm, None, 1.0)
    products = [args for name, args in operations.calls if name == "_foreach_mul_"]
    assert [(len(grads), factor.dtype) for grads, factor in products] == [
        (4, torch.float32),
        (4, torch.bfloat16),
    ]
    assert squared_norm(weights, torch.device("cpu")).item() == pytest.approx(1, rel=0.02)


def pooled_operations(layers):
    model, pool = nn.Sequential(*(nn.BatchNorm2d(3) for _ in range(layers))), PendingUpdates()
    with Operations() as operations:
        with patch_batch_norms(list(model), local_kernel, pool):
            for _ in range(2):
                pool.begin_pass(0)
                model(torch.ones(4, 3, 2, 2))
        pool.finish()
    return Counter(name for name, _ in operations.calls)


def test_a_pooled_batch_norm_costs_a_few_operations_for_each_micro_batch():
    per_layer = pooled_operations(3) - pooled_operations(2)
    assert per_layer.total() <= 2 * 4, per_layer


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
