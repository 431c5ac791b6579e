"""Downsampling to a network's working resolution, and residual upsampling back to the input resolution.

The residual (output minus input) is upsampled and added to the full-resolution input, which keeps its fine
detail. Where the residual removed edges, that detail is attenuated too, so that a reflection leaves no
outline. The attenuation is the local slope of the residual against the input, as in the guided filter
(He et al., 2010).
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

WINDOW_SIZE = 5
# Below this variance a window has no reliable slope, so its noise is attenuated like its intensity.
FLAT_VARIANCE = 1e-4
DARK_LEVEL = 0.05
# Maps are upsampled bicubically up to this factor. Bilinear interpolation suffices for the rest.
MAX_BICUBIC_FACTOR = 3


def compute_working_size(size: Sequence[int], short_side: int | None) -> list[Any]:
    """Returns the (height, width) `size`, scaled down so that its short side is at most `short_side`.

    It uses integer arithmetic, so that an exported graph can compute it for any input size.
    """
    if short_side is None:
        return list(size)
    min_side: Any = torch.sym_min(*size)
    return [(2 * side * torch.sym_min(min_side, short_side) + min_side) // (2 * min_side) for side in size]


def has_size(images: Tensor, size: Sequence[int]) -> bool:
    """Returns whether `images` are H×W = `size`. Always False during export, where sizes are dynamic."""
    return not torch.compiler.is_exporting() and list(images.shape[2:]) == list(size)


def downsample_images(lq: Tensor, size: Sequence[int]) -> Tensor:
    """Resizes float or uint8 N×3×H×W `lq` to `size`, with Pillow's antialiased bicubic filter."""
    if has_size(lq, size):
        return lq
    small_lq = F.interpolate(lq, list(size), mode="bicubic", antialias=True)
    # Networks are trained on 8-bit images, and respond differently to smooth areas without quantization.
    return (small_lq.clamp(0, 1) * 255).round() / 255 if small_lq.is_floating_point() else small_lq


def compute_detail_gain(lq: Tensor, residual: Tensor) -> Tensor:
    """Returns the N×3×h×w local slope of `residual` against `lq`: −1 removes detail, and 0 keeps it."""

    def box_filter(values: Tensor) -> Tensor:
        return F.avg_pool2d(values, WINDOW_SIZE, 1, WINDOW_SIZE // 2, count_include_pad=False)

    lq_mean = box_filter(lq)
    covariance = box_filter(lq * residual) - lq_mean * box_filter(residual)
    variance = box_filter(lq * lq) - lq_mean * lq_mean
    flat_slope = residual / (lq.clamp(min=0) + DARK_LEVEL)
    return box_filter(((covariance + FLAT_VARIANCE * flat_slope) / (variance + FLAT_VARIANCE)).clamp(-1, 0))


def compute_affine_maps(small_lq: Tensor, small_output: Tensor, size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Returns per-channel (gain, offset) maps, so that the full-resolution output is gain · lq + offset.

    Args:
        small_lq: The N×3×h×w input of the network.
        small_output: Its N×3×h×w output.
        size: The full (height, width). The maps may be smaller, and are to be upsampled to it bilinearly.
    """
    # With three channels, pooling and interpolation take almost twice as long in channels-last format.
    small_lq = small_lq.contiguous()
    residual = small_output.contiguous() - small_lq
    map_size: list[Any] = [
        torch.sym_min(side, MAX_BICUBIC_FACTOR * small_side)
        for side, small_side in zip(size, small_lq.shape[2:])
    ]
    upsampled = F.interpolate(torch.cat([small_lq, residual], 1), map_size, mode="bicubic")
    upsampled_lq, upsampled_residual = upsampled.chunk(2, 1)
    detail_gain = F.interpolate(compute_detail_gain(small_lq, residual), map_size, mode="bilinear")
    return 1 + detail_gain, upsampled_residual - upsampled_lq * detail_gain


def upsample_residual(lq: Tensor, small_lq: Tensor, small_output: Tensor) -> Tensor:
    """Applies the N×3×h×w residual `small_output - small_lq` to the N×3×H×W `lq`."""
    size = lq.shape[2:]
    gain, offset = (
        F.interpolate(affine_map, size, mode="bilinear")
        for affine_map in compute_affine_maps(small_lq, small_output, size)
    )
    return torch.addcmul(offset, gain, lq)
