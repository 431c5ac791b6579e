"""Convolution layers that use the Winograd algorithm where it is faster, and PyTorch's kernel otherwise."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ..utils.devices import Convolution
from .conditions import HAS_AMX, is_autocast_enabled, is_eager_cpu
from .memory import as_float32
from .tiles import find_best_tile

# The speedup of a direct convolution in bfloat16, casts included. Winograd in float32 is often still faster.
BFLOAT16_SPEEDUP = 8 if HAS_AMX else 1.5


def import_winograd() -> ModuleType:
    """Imports `winograd` lazily, so that Numba is loaded only if a layer uses it."""
    from . import winograd

    return winograd


def select_tile_size(x: Tensor, layer: Convolution, kernel_size: int) -> int | None:
    """Returns the Winograd tile size for `layer` on N×C×H×W `x`, or None to use PyTorch's kernel.

    The Numba loops do not check bounds, so the channel counts come from the tensors: the attributes of a
    pruned layer may be stale.
    """
    weight = layer.weight
    bias = layer.bias
    out_channels, in_channels = (weight.transpose(0, 1) if layer.transposed else weight).shape[:2]
    if x.ndim != 4 or x.shape[1] != in_channels or weight.dtype != torch.float32 or not is_eager_cpu(x):
        return None
    if bias is not None and (bias.shape, bias.dtype) != ((out_channels,), torch.float32):
        return None
    direct_speedup = BFLOAT16_SPEEDUP if is_autocast_enabled() else 1
    return find_best_tile(x.shape, out_channels, kernel_size, layer.dilation[0], direct_speedup)


def get_geometry(layer: Convolution) -> tuple:
    """Returns the hyperparameters of `layer` in the argument order of `aten.convolution_backward`."""
    return layer.stride, layer.padding, layer.dilation, layer.transposed, layer.output_padding, layer.groups


def as_nhwc(x: Tensor) -> Tensor:
    """Permutes N×C×H×W to N×H×W×C."""
    return x.permute(0, 2, 3, 1)


def as_nchw(x: Tensor) -> Tensor:
    """Permutes N×H×W×C to N×C×H×W, detached: autograd forbids later in-place operations on a view."""
    return x.permute(0, 3, 1, 2).detach()


class WinogradConv(torch.autograd.Function):
    """Connects `algorithm`, a `SameSizeConvolution` or a `TransposedConvolution`, to autograd."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, algorithm: Any, layer: Convolution
    ) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        ctx.algorithm = algorithm
        ctx.geometry = get_geometry(layer)
        ctx.input_shape = x.shape
        return as_nchw(algorithm.forward(as_nhwc(x).contiguous(), as_nhwc(weight), bias))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        if torch.is_grad_enabled():  # Double backward, as for a gradient penalty, needs PyTorch's kernel.
            if x is None:
                x = grad_output.new_zeros(1).expand(ctx.input_shape)
            gradients = torch.ops.aten.convolution_backward(
                grad_output, x, weight, None, *ctx.geometry, ctx.needs_input_grad[:3]
            )
            return *gradients, None, None
        needs_input_grad, needs_weight_grad, needs_bias_grad = ctx.needs_input_grad[:3]
        grad_output = as_nhwc(grad_output).contiguous()
        grad_input = grad_weight = grad_bias = None
        if needs_input_grad:
            grad_input = as_nchw(ctx.algorithm.compute_input_gradient(grad_output, as_nhwc(weight)))
        if needs_weight_grad:
            grad_weight = as_nchw(ctx.algorithm.compute_weight_gradient(as_nhwc(x).contiguous(), grad_output))
        if needs_bias_grad:
            grad_bias = grad_output.sum((0, 1, 2))
        return grad_input, grad_weight, grad_bias, None, None


class FastConv2d(nn.Conv2d):
    """Uses Winograd for a 3×3 kernel with stride 1, one group and zero padding equal to the dilation."""

    # During inference, an input of fewer elements uses PyTorch's kernel.
    min_inference_size = 0

    def forward(self, x: Tensor) -> Tensor:
        dilation = self.dilation[0]
        is_supported = (
            get_geometry(self) == ((1, 1), (dilation, dilation), (dilation, dilation), False, (0, 0), 1)
            and self.weight.shape[2:] == (3, 3)
            and self.padding_mode == "zeros"
            and (torch.is_grad_enabled() or x.numel() >= self.min_inference_size)
        )
        if is_supported and (tile_size := select_tile_size(x, self, 3)):
            algorithm = import_winograd().SameSizeConvolution(tile_size, dilation)
            return WinogradConv.apply(as_float32(x), self.weight, self.bias, algorithm, self)
        return super().forward(x)


class FastConvTranspose2d(nn.ConvTranspose2d):
    """Uses Winograd for a 4×4 kernel with stride 2, one group and padding 1."""

    def forward(self, x: Tensor, output_size: list[int] | None = None) -> Tensor:
        is_supported = (
            get_geometry(self) == ((2, 2), (1, 1), (1, 1), True, (0, 0), 1)
            and self.weight.shape[2:] == (4, 4)
            and output_size is None
        )
        if is_supported and (tile_size := select_tile_size(x, self, 2)):
            algorithm = import_winograd().TransposedConvolution(tile_size)
            return WinogradConv.apply(as_float32(x), self.weight, self.bias, algorithm, self)
        return super().forward(x, output_size)
