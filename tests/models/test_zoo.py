"""A varied dozen of transformers' architectures in a pipeline. scripts/check_zoo.py tries all."""

import itertools

import pytest
from any_model_jobs import compare_zoo
from cases import MODES, SCHEDULES
from ranks import run_on

pytest.importorskip("transformers")

pytestmark = pytest.mark.slow

NAMES = [
    *(f"causal_lm/{name}" for name in ("llama", "gpt2", "gemma2", "granite", "opt")),
    "causal_lm/mixtral+balancing",
    *(f"causal_lm/{name}" for name in ("mamba", "bert", "rwkv")),
    *(f"seq2seq/{name}" for name in ("t5", "bart", "switch_transformers")),
    *(f"image/{name}" for name in ("vit", "resnet", "convnext")),
]
JOBS = [(name, *way) for name, way in zip(NAMES, itertools.product(SCHEDULES, MODES), strict=True)]


@pytest.fixture(scope="module")
def results():
    return dict(zip(JOBS, run_on(2, compare_zoo, JOBS, timeout=500)[0], strict=True))


@pytest.mark.parametrize("job", JOBS, ids="-".join)
def test_matches_a_plain_loop_with_no_rank_holding_all(results, job):
    result = results[job]
    assert result["verdict"] == "exact", result
    assert result["passes"] == 1 + job[0].endswith(("balancing", "switch_transformers"))
    assert max(result["shares"]) < 1
