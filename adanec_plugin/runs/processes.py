"""Distributed utilities for one process, or for several under torchrun or Slurm.

BasicSR's `init_dist` divides by the number of GPUs and supports only NCCL, so it is never called.
"""

import atexit
import os
import subprocess
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from ..utils.devices import resolve_device
from ..utils.errors import AdanecError


def export_slurm_environment() -> None:
    """Sets torchrun's variables from Slurm's. As in BasicSR, the first node is the default master."""
    slurm_names = {"RANK": "SLURM_PROCID", "WORLD_SIZE": "SLURM_NTASKS", "LOCAL_RANK": "SLURM_LOCALID"}
    try:
        variables = {name: os.environ[slurm_name] for name, slurm_name in slurm_names.items()}
        if "MASTER_ADDR" not in os.environ:
            command = ["scontrol", "show", "hostnames", os.environ["SLURM_NODELIST"]]
            variables["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]
    except KeyError as error:
        raise AdanecError(f"--launcher slurm must run under srun, but {error} is not set.") from None
    except (OSError, IndexError, subprocess.CalledProcessError) as error:
        raise AdanecError(f"--launcher slurm: scontrol failed ({error}); set MASTER_ADDR.") from None
    os.environ.update(variables)
    os.environ.setdefault("MASTER_PORT", "29500")


def initialize_processes(use_gpu: bool, require_gpu: bool, launcher: str = "none") -> torch.device:
    """Initializes the process group, if there are several ranks, and returns this rank's device.

    Args:
        use_gpu: Use a GPU if one is available.
        require_gpu: Raise if no GPU is available.
        launcher: The value of `--launcher`.
    """
    if launcher == "slurm" and "WORLD_SIZE" not in os.environ:
        export_slurm_environment()
    device = resolve_device() if use_gpu else torch.device("cpu")
    if require_gpu and device.type == "cpu":
        raise AdanecError("num_gpu is 1, but PyTorch finds no GPU; set it to auto.")
    is_distributed = int(os.environ.get("WORLD_SIZE", 1)) > 1
    if device.type == "cuda":
        # Deterministic cuBLAS kernels need this before their first use.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        gpu_count = torch.cuda.device_count()
        # Slurm may restrict each process to one visible GPU.
        has_isolated_gpu = launcher == "slurm" and gpu_count == 1
        if is_distributed and not has_isolated_gpu:
            gpu_index = int(os.environ.get("LOCAL_RANK", 0))
        else:
            gpu_index = device.index or 0
        if gpu_index >= gpu_count:
            raise AdanecError(
                f"This process needs GPU index {gpu_index}, but the node has {gpu_count} GPUs; "
                "start at most one process per GPU."
            )
        device = torch.device("cuda", gpu_index)
        torch.cuda.set_device(device)
    elif is_distributed:
        # Processes that use other accelerators cannot exchange gradients.
        device = torch.device("cpu")
    if is_distributed and not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        atexit.register(dist.destroy_process_group)
    return device


@contextmanager
def skip_shutdown_on_failure() -> Iterator[None]:
    """Skips NCCL's shutdown after an exception: it waits for the other ranks, which could deadlock."""
    try:
        yield
    except BaseException:
        if dist.is_initialized() and "nccl" in dist.get_backend():
            atexit.unregister(dist.destroy_process_group)
        raise


def get_rank() -> int:
    """Returns the rank of this process, or 0 without a process group."""
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    """Returns the number of ranks, or 1 without a process group."""
    return dist.get_world_size() if dist.is_initialized() else 1


def gather_objects[Value](value: Value) -> list[Value]:
    """Returns the `value` of every rank, in rank order. Every rank must call it."""
    values = [value] * get_world_size()
    if get_world_size() > 1:
        dist.all_gather_object(values, value)
    return values


@torch.no_grad()
def broadcast_tensors(tensors: Iterable[torch.Tensor]) -> None:
    """Overwrites `tensors` with those of rank 0, in one collective per dtype. Every rank must call it."""
    if get_world_size() == 1:
        return
    tensors_by_dtype = defaultdict(list)
    for tensor in tensors:
        tensors_by_dtype[tensor.dtype].append(tensor)
    for group in tensors_by_dtype.values():
        values = torch.cat([tensor.flatten() for tensor in group])
        dist.broadcast(values, 0)
        for tensor, chunk in zip(group, values.split([tensor.numel() for tensor in group])):
            tensor.copy_(chunk.view(tensor.shape))


def is_true_on_any_rank(flag: bool) -> bool:
    """Returns the logical OR of `flag` over all ranks. Every rank must call it."""
    true_count = torch.tensor(int(flag))
    if get_world_size() > 1:
        dist.all_reduce(true_count)
    return bool(true_count)


def run_on_all_ranks[Value](function: Callable[[], Value]) -> list[Value]:
    """Returns each rank's `function()`. All ranks raise any rank's AdanecError, so that none blocks."""
    local_result: Value | AdanecError
    try:
        local_result = function()
    except AdanecError as error:
        local_result = error
    results = []
    for result in gather_objects(local_result):
        if isinstance(result, AdanecError):
            raise result
        results.append(result)
    return results


def run_on_rank_zero[Value](function: Callable[[], Value]) -> Value:
    """Calls `function` on rank 0 only, and returns its result on every rank."""
    return run_on_all_ranks(lambda: [function()] if get_rank() == 0 else [])[0][0]
