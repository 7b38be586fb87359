import contextlib
import gc
import os

# Before torch loads. Threads that spin for each other crawl when other tests share the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# For every process of the tests. Or gloo's threads take the cores only to spin for a lock.
if hasattr(os, "SCHED_BATCH"):
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

import pytest

from shoal.trainer.launcher import processes

# Hundreds of workers would each take seconds to import these. Tests of imports start new commands.
processes.PRELOADED[:0] = [
    "peft",
    "transformers.models.auto.tokenization_auto",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("llama", "gpt2")),
]


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk through all the libraries


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture
def scratch(tmp_path, monkeypatch, request):
    """An empty working folder, with a cache of its own. Only a test marked `gpu` sees GPUs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return tmp_path
