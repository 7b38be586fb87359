"""Tensor and context parallelism from the command line."""

import json
import re
from pathlib import Path

import pytest
import torch
from commands import TINY, finish, shoal, train
from configs import run_spec
from safetensors.torch import load_file

from shoal.strategies import ShoalError
from shoal.trainer.checkpoints import load_weights
from shoal.trainer.planning.axes import over_axes
from shoal.trainer.protocol.planning import Choice, Prediction, SearchSpace

pytestmark = pytest.mark.usefixtures("scratch")
JOB = f"{TINY} trainer.precision=64-true trainer.gradient_clip_val=0.1 scheduler=constant"
TENSOR, CONTEXT = "strategy.tensor_parallel", "strategy.context_parallel"


@pytest.mark.parametrize(
    ("line", "text"),
    [
        (f"strategy=ddp {TENSOR}=3 trainer.devices=4", f"Try trainer.devices=3, or {TENSOR}=2."),
        (f"strategy=fsdp {TENSOR}=2 {CONTEXT}=4 trainer.devices=4", f"or {CONTEXT}=2."),
        (f"strategy=pipe {TENSOR}=2 strategy.stages=3 trainer.devices=4", "trainer.devices=6"),
        (f"strategy=ddp {CONTEXT}=2 trainer.devices=4 chunks=5", "over 2 replicas"),
        (f"strategy=ddp {TENSOR}=2 model=unet", "can split no weight of UNet"),
    ],
)
def test_sizes_that_do_not_fit_are_refused_before_a_rank_starts(line, text):
    with pytest.raises(ShoalError, match=re.escape(text)):
        run_spec(f"{'data.batch_size=8' if 'unet' in line else TINY} {line}")


@pytest.mark.parametrize(("strategy", "ranks"), [("ddp", 6), ("pipe", 12)])
def test_a_job_on_the_cpu_gets_the_ranks_that_it_needs(strategy, ranks):
    assert run_spec(f"{TINY} strategy={strategy} {TENSOR}=2 {CONTEXT}=3").placement.ranks == ranks


@pytest.mark.slow
def test_a_run_resumes_and_exports_under_other_splits():
    finish(f"{JOB} trainer.max_steps=9", "whole")
    first = train(
        f"{JOB} strategy=fsdp {TENSOR}=2 trainer.devices=4 trainer.max_steps=2 run_dir=run"
    )
    assert re.search(r"parameters +split\n.* 9\d\.\d%", first.out), first
    finish(f"resume=run strategy=ddp {TENSOR}=1 {CONTEXT}=2 trainer.devices=2 trainer.max_steps=3")
    more = f"{TENSOR}=2 {CONTEXT}=1 trainer.devices=4 trainer.max_steps=9 timeline=true"
    assert finish(f"resume=run strategy=pipe {more}")["tensor_parallel"] == 2
    assert "activation exchange" in Path("run/timeline.json").read_text()
    assert shoal("export run weights.safetensors").code == 0
    expected = dict(load_weights("whole"))
    torch.testing.assert_close(load_file("weights.safetensors"), expected, rtol=0, atol=1e-9)


@pytest.mark.slow
def test_verify_compares_a_split_job():
    outcome = shoal(f"verify {TINY} strategy=ddp {TENSOR}=2 verify.steps=1")
    assert (outcome.code, "tensor_parallel=2" in outcome.out) == (0, True), outcome


@pytest.mark.slow
def test_on_paper_a_sample_that_fits_no_device_gets_its_tokens_split():
    model = "model.layers=2 model.dim=1024 model.heads=8 model.positions=sinusoidal"
    data = "data=synthetic_tokens data.seq_len=100000 data.batch_size=1"
    plan = "trainer.devices=2 plan.device=H100 plan.file=plan.json checkpoint=never strategy=ddp"
    outcome = shoal(f"plan {model} {data} {plan} trainer.precision=bf16-mixed memory_limit=6GiB")
    assert "On paper" in outcome.out, outcome
    found = json.loads(Path("plan.json").read_text())["predictions"]
    by_tokens, by_weights = found[0], next(own for own in found if own["tensor_parallel"] == 2)
    assert f"{CONTEXT}=2" in by_tokens["overrides"]
    assert by_tokens["fits"] > by_weights["fits"]
    attention = 2 * 3.5 * 2 * 100_000**2 * 1024  # causal, in both passes of both blocks
    assert 1 < by_tokens["step_s"] / (attention / 2 / (0.4 * 989e12)) < 1.3


def test_the_planner_keeps_tensor_parallelism_in_a_machine_and_measures_no_more_than_it_needs():
    space, asked = SearchSpace(16, 4, (), tensor_parallel=None, context_parallel=None), []

    def predict(tensor, context):
        asked.append((tensor, context))
        return [Prediction(Choice("ddp", 1, "never"), 1.0, (1,), fits=context > 1)]

    over_axes(space, predict, is_free=False)
    assert asked == [(1, 1), (1, 2)]
    over_axes(space, predict, is_free=True)
    assert asked[2:] == [(tensor, context) for tensor in (1, 2, 4) for context in (1, 2, 4)]
