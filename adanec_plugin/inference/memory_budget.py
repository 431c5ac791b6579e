"""Measurement of the available memory, and of a model's peak memory per input pixel."""

import math
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# The built-in backbones need at most about 2 GB for this many pixels, so the default budget skips measuring.
MAX_UNMEASURED_PIXELS = 512 * 1024
PROBE_SIDE = 192
# Covers the kernels' workspace buffers, and memory that is freed but not yet reused.
SAFETY_FACTOR = 1.6
# By controller name: cgroup v2, then v1.
CGROUP_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


class PeakMemoryMeter(TorchDispatchMode):
    """A context that records in `peak_bytes` the peak total size of the tensors allocated inside it."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes_by_address: dict[int, int] = {}
        self.peak_bytes = 0

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        input_addresses = {
            x.untyped_storage().data_ptr() for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)
        }
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, Tensor)):
            address = storage.data_ptr()
            if address not in input_addresses and address not in self.bytes_by_address:
                self.bytes_by_address[address] = storage.nbytes()
                weakref.finalize(storage, self.bytes_by_address.pop, address)
        self.peak_bytes = max(self.peak_bytes, sum(self.bytes_by_address.values()))
        return result


def measure_bytes_per_pixel(forward: Callable[[Tensor], object], device: torch.device) -> float:
    """Measures the peak bytes per pixel of `forward` on a 1×3×H×W input. This works for any architecture."""
    lq = torch.full((1, 3, PROBE_SIDE, PROBE_SIDE), 0.5, device=device)
    # Accelerated layers fall back to PyTorch's kernels under a dispatch mode, so those are measured.
    with torch.no_grad(), PeakMemoryMeter() as meter:
        forward(lq)
    return SAFETY_FACTOR * meter.peak_bytes / PROBE_SIDE**2


def read_cgroup_limit(root: Path = Path("/")) -> float:
    """Returns the lowest memory limit of this process's cgroup and its ancestors, in bytes."""
    membership_path = root / "proc/self/cgroup"
    if not membership_path.exists():
        return math.inf
    limits = [math.inf]
    for line in membership_path.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers not in CGROUP_LIMIT_FILES:
            continue
        relative_path = Path(group.lstrip("/"))
        for ancestor in (relative_path, *relative_path.parents):
            limit_path = root / "sys/fs/cgroup" / controllers / ancestor / CGROUP_LIMIT_FILES[controllers]
            # An unlimited group has the value "max", or no file.
            with suppress(OSError, ValueError):
                limits.append(int(limit_path.read_text()))
    return min(limits)


def get_free_bytes(device: torch.device) -> float:
    """Returns how many more bytes this process can allocate on `device`."""
    if device.type == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached_bytes
    process = psutil.Process()
    free_bytes: float = psutil.virtual_memory().available
    free_bytes = min(free_bytes, read_cgroup_limit() - process.memory_info().rss)
    # `ulimit -v`, on systems that have it.
    with suppress(AttributeError):
        address_space_limit = process.rlimit(psutil.RLIMIT_AS)[0]
        if address_space_limit != psutil.RLIM_INFINITY:
            free_bytes = min(free_bytes, address_space_limit - process.memory_info().vms)
    return max(free_bytes, 0)
