"""Runs a function in a forked process, so that nothing that it changes lasts.

Reading a batch may move on a stream, a sampler's epoch or a generator, anywhere among the user's
objects. The run would then get other batches than one process does.
"""

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import warnings
from collections.abc import Callable
from typing import TypeVar

import psutil
import torch

from shoal.strategies import compat

T = TypeVar("T")
_TIMEOUT_S = 120


def in_a_fork(work: Callable[[], T], otherwise: Callable[[], T]) -> T | None:
    """Returns None for a result that cannot be pickled.

    `otherwise` runs here instead if `work` fails, as it does for data on a GPU; and off Linux.
    """
    if sys.platform != "linux":
        return otherwise()
    (reader, writer), files = multiprocessing.Pipe(False), psutil.Process().open_files()
    with warnings.catch_warnings(action="ignore"):  # of threads, as for any loader's worker
        child = os.fork()
    if not child:
        try:
            torch.set_num_threads(1)
            with compat.replacing_default_group(lambda _: None):  # its sockets are the parent's
                result, message = work(), pickle.dumps(None)
            with contextlib.suppress(Exception):
                message = pickle.dumps(result)
            writer.send_bytes(message)
        finally:
            os._exit(0)
    writer.close()
    try:
        with reader, contextlib.suppress(EOFError):
            if reader.poll(_TIMEOUT_S):
                sent: T | None = pickle.loads(reader.recv_bytes())
                return sent
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        for file in (file for file in files if file.mode == "r"):  # the two share their positions
            with contextlib.suppress(OSError):
                os.lseek(file.fd, file.position, os.SEEK_SET)
    return otherwise()
