"""A job that cannot fit is refused before it starts."""

from unittest import mock

import pytest
from configs import run_spec

from shoal.strategies.errors import ShoalError
from shoal.trainer import placement
from shoal.trainer.launcher.oom_hints import hint_for
from shoal.trainer.worker import builders, capacity

pytestmark = pytest.mark.usefixtures("scratch")


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    monkeypatch.setattr(placement, "usable_cores", lambda: 2)
    monkeypatch.setattr(capacity, "usable_memory", lambda: 24 << 30)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("strategy=ddp trainer.devices=500", r"500 processes on 2 cores.*\nTry trainer.devices=2"),
        ("strategy=pipe strategy.stages=500", "Try strategy.stages=2"),
        ("model.layers=6 model.dim=65536", r"309,.*has 24.*\n.*pipe over at least 193 machines"),
        ("model.dim=4096 strategy=ddp", "Try strategy=fsdp, or strategy=pipe strategy.stages=2"),
        ("model.dim=4096 model.layers=8", "try trainer.precision=bf16-true"),
        ("model.layers=1000000", "more than the limit of 8,000"),
    ],
)
def test_is_refused_with_advice(line, words):
    with pytest.raises(ShoalError, match=words):
        run_spec(line)


@pytest.mark.parametrize(
    "line",
    [
        "model.dim=4096 strategy=pipe strategy.stages=2",
        "model.dim=4096 strategy=fsdp",
        "model.dim=4096 model.layers=8 trainer.precision=bf16-true",
        "model.dim=4096 model.layers=8 optimizer=sgd",
    ],
)
def test_the_advice_fits(line):
    assert run_spec(line).parameters > 800e6


def test_advice_after_running_out_of_memory_goes_by_the_cause(monkeypatch):
    monkeypatch.setattr(capacity, "free_memory", lambda: 2 << 30)
    small, large = (
        hint_for("CUDA out of memory", run_spec(f"strategy=ddp model.dim={dim}").memory_hints)
        for dim in (64, 1024)
    )
    assert "so activations are the likely cause.\nTry chunks=2, checkpoint=always" in small
    assert "so they are the likely cause.\nTry strategy.shard=optimizer, strategy=fsdp" in large


def test_any_constructor_is_stopped_at_the_limit_of_parameter_tensors():
    with (
        mock.patch.object(builders, "MAX_PARAMETER_TENSORS", 100),
        pytest.raises(ShoalError, match="more than 100 parameter tensors"),
    ):
        run_spec("model.layers=5000")
