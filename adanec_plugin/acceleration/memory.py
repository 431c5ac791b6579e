"""Allocation with few page faults, which otherwise cost as much as the arithmetic on large images."""

import ctypes
import math
import platform

import numpy as np
import torch
from torch import Tensor

GLIBC = ctypes.CDLL(None) if platform.system() == "Linux" and platform.libc_ver()[0] == "glibc" else None
# Parameters of `mallopt`, from malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
# In bytes. NumPy requests huge pages for allocations of at least this size. PyTorch does not.
HUGE_PAGE_THRESHOLD = 4 << 20


def configure_allocator() -> None:
    """Makes glibc reuse the memory of freed tensors instead of unmapping it and faulting it in again."""
    if GLIBC:
        GLIBC.mallopt(M_MMAP_THRESHOLD, 32 << 20)
        GLIBC.mallopt(M_TRIM_THRESHOLD, 512 << 20)


def allocate_tensor(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Returns an uninitialized CPU tensor, in huge pages if it is large enough."""
    element_count = math.prod(shape)
    byte_count = element_count * dtype.itemsize
    if byte_count < HUGE_PAGE_THRESHOLD:
        return torch.empty(shape, dtype=dtype, device="cpu")
    # The 64 extra bytes allow alignment to a cache line.
    buffer = np.empty(byte_count + 64, np.uint8)
    offset = -buffer.ctypes.data % 64
    return torch.frombuffer(buffer.data, dtype=dtype, count=element_count, offset=offset).view(shape)


def allocate_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Returns `torch.empty_like(tensor, dtype=dtype)`, from `allocate_tensor` on the CPU."""
    if not tensor.is_cpu:
        return torch.empty_like(tensor, dtype=dtype)
    strides = torch.empty_like(tensor, device="meta").stride()
    return allocate_tensor(tensor.numel(), dtype=dtype or tensor.dtype).as_strided(tensor.shape, strides)


def as_float32(x: Tensor) -> Tensor:
    """Returns `x.float()`, from `allocate_like` if gradients are disabled."""
    if x.dtype == torch.float32 or torch.is_grad_enabled():
        return x.float()
    return allocate_like(x, torch.float32).copy_(x)


def release() -> None:
    """Returns freed heap memory to the operating system."""
    if GLIBC:
        GLIBC.malloc_trim(0)
