"""Runs the Numba loops on PyTorch's OpenMP threads.

Those threads spin-wait after each operation, so a second thread pool would compete with them for the cores.
"""

import ctypes
from collections.abc import Callable, Iterable
from itertools import pairwise

import torch

WorkerCallback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# OpenMP's entry point, from the runtime that PyTorch links. PyTorch's Linux builds have it.
gomp_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def run_in_parallel(function: Callable[..., object], jobs: Iterable[tuple]) -> None:
    """Calls `function(*job)` for each job, and re-raises the first exception. It should release the GIL."""
    pending_jobs = iter(list(jobs))
    errors = []

    def run_jobs(_: object) -> None:
        try:
            for job in pending_jobs:
                function(*job)
        except BaseException as error:  # ctypes would discard it, even a KeyboardInterrupt.
            errors.append(error)

    if gomp_parallel:
        gomp_parallel(WorkerCallback(run_jobs), None, torch.get_num_threads(), 0)
    if not errors:
        run_jobs(None)
    if errors:
        raise errors[0]


def split_range(length: int, chunk_count: int) -> list[tuple[int, int]]:
    """Splits `range(length)` into at most `chunk_count` non-empty chunks. Returns (start, length) pairs."""
    boundaries = sorted({length * index // chunk_count for index in range(chunk_count + 1)})
    return [(start, stop - start) for start, stop in pairwise(boundaries)]
