"""The conditions under which a fast kernel may replace PyTorch's."""

import sys
from pathlib import Path

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

# With Intel AMX, PyTorch's bfloat16 kernels are much faster than any float32 kernel.
HAS_AMX = torch.cpu._is_amx_tile_supported()
# PyTorch's matrix products use MKL, which does not use AVX-512 on AMD CPUs. On others it is near optimal.
IS_MKL_SLOW = (
    sys.platform == "linux"
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
)


def is_eager_cpu(x: Tensor) -> bool:
    """Returns whether `x` is a CPU tensor in eager mode, in float32 or in bfloat16 under autocast.

    Compilers, tracers, dispatch modes (such as FLOP counters) and function transforms cannot intercept the
    fast kernels.
    """
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or is_in_torch_dispatch_mode()
    if is_traced or torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    return x.is_cpu and (x.dtype == torch.float32 or (is_autocast_enabled() and x.dtype == torch.bfloat16))


def is_cpu_inference(x: Tensor) -> bool:
    """Returns whether gradients are disabled and `x` is a 4D tensor that satisfies `is_eager_cpu`."""
    return not torch.is_grad_enabled() and x.ndim == 4 and is_eager_cpu(x)


def is_autocast_enabled() -> bool:
    """Returns whether autocast is enabled for the CPU."""
    return torch.is_autocast_enabled("cpu")
