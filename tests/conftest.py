import contextlib
import os

# Before torch loads. Threads that spin for each other crawl when other tests share the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# For every process of the tests. Or gloo's threads take the cores only to spin for a lock.
if hasattr(os, "SCHED_BATCH"):
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

import pytest


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """An empty working folder, with a cache of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return tmp_path
