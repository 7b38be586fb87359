"""Settings of glibc and of the Linux scheduler that speed up CPU ranks."""

import contextlib
import ctypes
import os
import platform
import sys

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """Makes glibc keep large freed blocks for reuse.

    By default it unmaps them, and each step page-faults them in again.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def use_batch_scheduling() -> None:
    """Sets SCHED_BATCH for this thread and those that it starts, so that waking preempts nothing.

    Otherwise gloo's thread wakes on the core of a thread that is sending, and spins there waiting
    for that thread's lock.
    """
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
