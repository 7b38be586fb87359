"""How the trainer chooses and sets up GPUs, and what it says of their peak."""

import os
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from commands import TINY, finish, scalars, train
from configs import parsed, run_spec

from shoal.strategies.errors import ShoalError
from shoal.trainer.launcher import processes
from shoal.trainer.launcher.cluster import gpus
from shoal.trainer.placement import place
from shoal.trainer.system import cuda_tuning
from shoal.trainer.tasks import Segmentation
from shoal.trainer.worker.callbacks.flops import peak_flops
from shoal.trainer.worker.callbacks.meters import Meters

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def test_convolutions_follow_matmul_precision(request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    for precision, allowed in [("highest", False), ("high", True)]:
        cuda_tuning.set_float32_precision(precision)
        assert torch.backends.cudnn.allow_tf32 is allowed


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        ({}, "expandable_segments:True"),
        ({"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64"}, "max_split_size_mb:64"),
        ({"PYTORCH_ALLOC_CONF": "expandable_segments:False"}, None),
    ],
)
def test_a_rank_starts_with_expandable_segments_unless_the_user_has_chosen(chosen, expected):
    with mock.patch.dict(os.environ, chosen, clear=True), processes._start_up_environment():
        assert os.environ.get("PYTORCH_CUDA_ALLOC_CONF") == expected


@pytest.mark.parametrize("device", DEVICES)
def test_segmentation_runs_in_deterministic_mode(device, request):
    logits, labels = torch.randn(2, 3, 4, 4, device=device), torch.ones(2, 4, 4, device=device)
    expected = F.cross_entropy(logits, labels.long(), reduction="sum")
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    with mock.patch.object(F, "cross_entropy", wraps=F.cross_entropy) as loss:
        torch.testing.assert_close(Segmentation().loss(logits, labels.long())[0], expected)
    assert loss.call_args.kwargs["reduction"] == "none"


@pytest.mark.usefixtures("scratch")
def test_a_gpu_that_passes_the_memory_limit_is_named_once():
    spec, sent = run_spec("memory_limit=1GiB"), []
    on_gpu = replace(spec, placement=replace(spec.placement, accelerator="cuda"))
    for meters in (Meters(each, None, sent.append) for each in (spec, on_gpu)):
        for peaks in ([1 << 30, 0], [0, 2 << 30], [3 << 30, 0]):
            meters._check_limit(peaks)
    [notice] = sent
    assert notice.text.startswith("Rank 1 has taken 2.00 GiB, more than memory_limit=1GiB.")


def test_a_gpu_that_the_driver_cannot_run_is_named():
    with mock.patch.multiple(torch.cuda, device_count=lambda: 2, is_available=lambda: False):
        with pytest.raises(ShoalError, match="driver is too old"):
            place(parsed(), distributed=True)
        assert place(parsed("trainer.accelerator=cpu"), distributed=True).accelerator == "cpu"


def test_tasks_that_share_a_gpu_are_refused_and_those_that_see_only_their_own_are_told():
    def uses(*each):
        return [gpus.GpuUse(host, [taken], list(visible)) for host, taken, visible in each]

    assert gpus.check(uses(("a", "0", "01"), ("a", "1", "01"), ("b", "0", "0"))) == []
    assert "not --gpus-per-task" in gpus.check(uses(("a", "0", "0"), ("a", "1", "1")))[0]
    with pytest.raises(ShoalError, match="2 ranks would share the GPU 0"):
        gpus.check(uses(("a", "0", "0"), ("a", "0", "0")))


@pytest.mark.parametrize(
    ("gpu", "line", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", "trainer.precision=bf16-mixed", 989),
        ("NVIDIA A100-SXM4-80GB", "", 19.5),
        ("NVIDIA A100-SXM4-80GB", "matmul_precision=high", 156),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", "", None),
        ("NVIDIA A100-SXM4-80GB", "trainer.precision=64-true", None),
        ("Tesla T4", "trainer.precision=bf16-mixed", None),
        ("A new one", "peak_flops=5e12", 5),
        (None, "", None),
    ],
)
def test_a_peak_is_given_only_where_it_is_known(gpu, line, teraflops):
    assert peak_flops(gpu, parsed(line)) == (teraflops and teraflops * 1e12)


@pytest.mark.slow
@pytest.mark.usefixtures("scratch")
@pytest.mark.parametrize(
    ("job", "multiplications"),
    [
        # Three products for each weight; the first layer's input needs no gradient.
        ("model._target_=users.net data._target_=users.points task=regression", 2 * 12 + 3 * 4),
        (
            "model._target_=users.depthwise data=synthetic_images data.image_size=4 "
            "data.num_classes=2 task=classification",
            2 * 16 * 3 * 6 + 3 * 4 * 6 * 9 + 3 * 24 * 2,
        ),
        # Attention's backward pass makes the scores again: seven products in all.
        (
            f"{TINY} data=synthetic_tokens data.vocab_size=10",
            16 * (3 * (2 * 12 * 16 * 16 + 16 * 10) + 2 * 7 * 16 * 16),
        ),
    ],
)
def test_the_share_of_the_peak_counts_the_models_products_once(job, multiplications):
    line = "peak_flops=1e9 data.batch_size=8 trainer.max_steps=4 strategy=ddp checkpoint=always"
    summary = finish(f"{job} {line}")
    assert summary["mfu"] == pytest.approx(summary["samples_per_s"] * 2 * multiplications / 2e9)
    assert scalars("run")["perf/mfu"]


HALF = "task=regression trainer.precision=16-mixed trainer.limit_val_batches=0 run_dir=run"


@pytest.mark.slow
@pytest.mark.usefixtures("scratch")
def test_a_run_that_skips_every_step_fails():
    outcome = train(f"{HALF} model._target_=users.NoGradient data._target_=users.points")
    assert (outcome.code, "are skipped" in outcome.out) == (1, True)
    assert "not finite in step 30 at any loss scale" in outcome.err


@pytest.mark.slow
@pytest.mark.usefixtures("scratch")
def test_the_loss_scale_fits_itself_to_the_number_of_targets():
    line = f"{HALF} model._target_=users.net data._target_=users.dense_targets trainer.max_steps=6"
    assert train(f"{line} trainer.log_every_n_steps=1").code == 0
    assert 2**13 <= scalars("run")["train/loss_scale"][6] <= 2**16
