import sys

import pytest
from commands import shell

KILLED_RANK = """
import multiprocessing, os, sys, time
from shoal.trainer.system.signals import init_loader_worker

def worker(is_late, started):
    while is_late and os.getppid() == multiprocessing.parent_process().pid:
        time.sleep(0.01)
    init_loader_worker(lambda _: started.set(), 0)
    time.sleep(20)
    print("outlived its rank", flush=True)

context, is_late = multiprocessing.get_context("fork"), sys.argv[1] == "before"
context.Process(target=worker, args=(is_late, started := context.Event())).start()
if not is_late:
    print(started.wait(20), flush=True)
os.kill(os.getpid(), 9)
"""
LIVING_RANK = """
import multiprocessing, sys
from shoal.trainer.system.signals import init_loader_worker

context = multiprocessing.get_context(sys.argv[1])
worker = context.Process(target=init_loader_worker, args=(sys.exit, 7))
worker.start()
worker.join()
print(worker.exitcode)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's parent-death signal")
@pytest.mark.parametrize(("killed", "printed"), [("before", ""), ("after", "True\n")])
def test_a_loader_worker_ends_with_a_rank_killed_before_or_after_its_start(killed, printed):
    done = shell(sys.executable, "-c", KILLED_RANK, killed)
    assert (done.code, done.out, done.err) == (-9, printed, "")


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_loader_worker_that_is_not_forked_lives_while_its_rank_does(method):
    done = shell(sys.executable, "-c", LIVING_RANK, method)
    assert done.out == "7\n", done.err
