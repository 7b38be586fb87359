"""Each strategy on a device that is not the CPU: no mixing of devices, and one wait in a step."""

import device_jobs
import pytest
import torch
from cases import assert_same_weights
from ranks import run_on

from shoal.strategies import Herring

pytestmark = pytest.mark.slow

CLIPPED, HALF = {"gradient_clip_val": 0.1}, {"precision": "16-mixed"}
DDP = {"ddp": True, "chunks": 2}
# By world size: the module, the strategy's arguments and the Trainer's.
JOBS = {
    1: {
        "single": ("tied", {"chunks": 2}, CLIPPED),
        "single own step": ("logging", {"chunks": 2, "checkpoint": "always"}, {}),
        "single batch norm": ("batch_norm", {"chunks": 2}, {}),
    },
    2: {
        "pipe": ("tied", {"chunks": 2, "schedule": "zero_bubble", "balance": [5, 5]}, CLIPPED),
        "pipe own step": ("logging", {"chunks": 2, "schedule": "zbv", "checkpoint": "always"}, {}),
        "pipe host tensor": ("lengths", {"chunks": 2, "schedule": "gpipe"}, {}),
        "pipe 16-mixed": ("tied", {"chunks": 2, "balance": [5, 5]}, HALF | CLIPPED),
        "pipe replicas": ("logging", {"chunks": 2, "stages": 1}, {}),
        "ddp": ("tied", DDP, CLIPPED),
        "ddp own step": ("logging", DDP, {}),
        "ddp_syncbn": ("batch_norm", DDP | {"sync_bn": True}, {}),
        "ddp_herring": ("logging", DDP | {"reduce": Herring(ranks_per_machine=1)}, {}),
        "ddp_herring on one machine": ("logging", DDP | {"reduce": "herring"}, {}),
        "fsdp": ("tied", DDP | {"shard": "all"}, CLIPPED),
        "sharded optimizer": ("logging", DDP | {"shard": "optimizer"}, {}),
    },
}
EVERY_JOB = [(world, name) for world in JOBS for name in JOBS[world]]


@pytest.fixture(scope="module")
def results():
    found = {}
    for world, jobs in JOBS.items():
        by_rank = run_on(world, device_jobs.run_all, list(jobs.values()))
        found |= zip([*jobs, "saving"], zip(*by_rank, strict=True), strict=False)
    return found


@pytest.mark.parametrize(("world", "name"), EVERY_JOB)
def test_gives_the_result_of_one_process_on_the_cpu(results, world, name):
    module, _, options = JOBS[world][name]
    expected = device_jobs.run(module, {"chunks": 2}, **options)
    tolerance = 1e-5 if "precision" in options else 1e-9
    assert_same_weights([rank["weights"] for rank in results[name]], expected["weights"], tolerance)
    for rank in results[name]:
        assert rank["metrics"] == pytest.approx(expected["metrics"], rel=1e-5)


@pytest.mark.parametrize(("world", "name"), EVERY_JOB)
def test_a_step_waits_at_most_once_and_not_after_its_backward_pass(results, world, name):
    for rank in results[name]:
        assert max(map(len, rank["steps"][1:])) <= 1, rank["steps"]
        assert rank["late"][1:] == [[]] * 5
    assert sum(len(rank["steps"][-1]) for rank in results[name]) >= 1  # so the count works


@pytest.mark.parametrize(("world", "split"), [(1, {"chunks": 2}), (2, DDP | {"shard": "all"})])
def test_transformers_models_wait_no_more_often_than_in_a_plain_loop(world, split):
    jobs = [("llama", "plain"), ("llama", "packed"), ("qwen3", "right")]
    # In float32, torch's grouped product waits for each micro-batch.
    jobs = [*((*job, split) for job in jobs), ("mixtral", "plain", split | {"chunks": 1})]
    for rank in run_on(world, device_jobs.language_model_waits, jobs):
        for plain, own, heads in rank:
            assert 0 < len(own) <= len(plain), (plain, own)
            assert heads == {4}  # in float32, only repeated keys reach a fused kernel


def test_a_save_holds_one_tensor_at_a_time_on_the_host(results):
    [(tensors, held)] = results["saving"]
    assert held == [4000] * 5
    assert all(torch.equal(tensors[str(i)], torch.full((1000,), float(i))) for i in range(5))


def test_the_device_refuses_a_mix_and_holds_back_a_copy():
    [found] = run_on(1, device_jobs.mistakes)
    assert found == {"mixed": "refused", "early": "nan", "after waiting": "2.0", "waits": 1}
