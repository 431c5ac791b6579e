"""Device selection, kernel settings and inference precision."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from .errors import AdanecError, format_names

Convolution = nn.Conv2d | nn.ConvTranspose2d
Precision = Literal["auto", "float32", "float16", "bfloat16"]
TF32_BACKENDS: tuple[Any, ...] = (
    torch.backends.cudnn.conv,  # type: ignore[attr-defined]
    torch.backends.cudnn.rnn,  # type: ignore[attr-defined]
    torch.backends.cuda.matmul,
)

if hasattr(os, "register_at_fork"):
    # OpenMP's threads do not survive a fork, so a child process would deadlock waiting for them.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


def resolve_device(name: str | torch.device | None = None) -> torch.device:
    """Returns the device `name`; by default ADANEC_DEVICE, or else the accelerator, or else the CPU."""
    name = (
        name or os.environ.get("ADANEC_DEVICE") or torch.accelerator.current_accelerator(check_available=True)
    )
    try:
        device = torch.device(name or "cpu")
        # An allocation would create a context on GPU 0, before a rank has selected its own GPU.
        if device.type != "cuda":
            torch.zeros(1, device=device)
        elif (device.index or 0) >= torch.cuda.device_count():
            raise RuntimeError
    except (RuntimeError, AssertionError, ImportError):
        raise AdanecError(f"PyTorch cannot use the device '{name}' on this machine.") from None
    return device


def has_bfloat16(device: torch.device) -> bool:
    """Returns whether `device` supports bfloat16 in hardware. Emulation is slower than float32."""
    if device.type == "cpu":
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)


def set_tf32(is_enabled: bool) -> None:
    """Enables or disables TF32 through both of PyTorch's interfaces, whose getters raise if they disagree."""
    torch.backends.cudnn.allow_tf32 = is_enabled
    torch.backends.cuda.matmul.allow_tf32 = is_enabled
    for backend in TF32_BACKENDS:
        backend.fp32_precision = "tf32" if is_enabled else "ieee"


@contextmanager
def use_exact_kernels(device: torch.device) -> Iterator[None]:
    """Disables TF32 and cuDNN's autotuning on a GPU, and restores the host program's settings afterwards."""
    if device.type != "cuda":
        yield
        return
    # `cudnn.flags` raises if the host program has set `fp32_precision`.
    cudnn = torch.backends.cudnn
    precisions = [backend.fp32_precision for backend in TF32_BACKENDS]
    kernel_selection = cudnn.benchmark, cudnn.deterministic
    set_tf32(False)
    cudnn.benchmark = False
    cudnn.deterministic = True
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.deterministic = kernel_selection
        conv_precision, _, matmul_precision = precisions
        cudnn.allow_tf32 = conv_precision == "tf32"
        torch.backends.cuda.matmul.allow_tf32 = matmul_precision == "tf32"
        for backend, precision in zip(TF32_BACKENDS, precisions):
            backend.fp32_precision = precision


def configure_kernels(device: torch.device, deterministic: bool) -> None:
    """Selects the GPU kernels for a whole run: deterministic and without TF32, or else the fastest."""
    use_fast_kernels = device.type == "cuda" and not deterministic
    torch.backends.cudnn.benchmark = use_fast_kernels
    if device.type == "cuda":
        set_tf32(use_fast_kernels)
        # An operation without a deterministic kernel warns. So would fused attention, which has a substitute.
        torch.backends.cuda.enable_flash_sdp(use_fast_kernels)
        torch.backends.cuda.enable_mem_efficient_sdp(use_fast_kernels)
        torch.backends.cuda.enable_cudnn_sdp(use_fast_kernels)
        torch.use_deterministic_algorithms(deterministic, warn_only=True)


def seed_device(device: torch.device, seed: int) -> None:
    """Seeds the global generator of `device` only."""
    generator = torch.default_generator if device.type == "cpu" else torch.get_device_module(device)
    generator.manual_seed(seed)


def copy_to_device(values: Sequence[int], device: torch.device) -> Tensor:
    """Returns `values` as a 1-D tensor on `device`, without synchronizing with that device."""
    return torch.tensor(values, pin_memory=device.type == "cuda").to(device, non_blocking=True)


def resolve_precision(device: torch.device, precision: Precision) -> Precision:
    """Validates `precision` for `device`. "auto" becomes "float16" on a CUDA device, and else "float32"."""
    if precision not in get_args(Precision):
        raise AdanecError(
            f"`precision` must be one of {format_names(get_args(Precision))}, not '{precision}'."
        )
    if precision == "auto":
        return "float16" if device.type == "cuda" else "float32"
    is_supported = {"float32": True, "float16": device.type != "cpu", "bfloat16": has_bfloat16(device)}
    if not is_supported[precision]:
        raise AdanecError(f"This {device.type} device has no {precision} arithmetic; use float32.")
    return precision


@contextmanager
def enter_inference_mode(device: torch.device, precision: Precision) -> Iterator[None]:
    """Disables gradients, TF32 and autotuning, and autocasts to `precision` unless that is "float32"."""
    dtype = torch.float16 if precision == "float16" else torch.bfloat16
    with (
        torch.no_grad(),
        use_exact_kernels(device),
        torch.autocast(device.type, dtype, enabled=precision != "float32"),
    ):
        yield
