import sys

import pytest
from commands import shell

# The script ends while one of gloo's threads is still freeing a collective's tensor.
LATE_RELEASE = """
import hashlib, threading, time
import torch, torch.distributed as dist
import shoal.strategies.parallel.process_groups

main, freeing = threading.get_ident(), threading.Event()

class SlowToFree(torch.Tensor):
    def __del__(self):
        if threading.get_ident() != main:
            freeing.set()
            end = time.monotonic() + 0.3
            while time.monotonic() < end:
                hashlib.pbkdf2_hmac("sha256", b"", b"", 20_000)  # works without the GIL

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
while not freeing.wait(0.1):
    dist.group.WORLD.allreduce([torch.ones(1).as_subclass(SlowToFree)])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows the threads' states")
def test_a_script_that_ends_on_a_collective_does_not_abort():
    done = shell(sys.executable, "-c", LATE_RELEASE, timeout=60)
    assert done.code == 0, done.err
