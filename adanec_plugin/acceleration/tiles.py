"""Tiling, transform matrices and a cost model for the Winograd algorithm (Lavin and Gray, 2016).

A tile of m×m outputs of an r×r kernel takes (m + r − 1)² multiplications per pair of channels instead of
m²·r². Here m is `tile_size`, r is `kernel_size`, and m + r − 1, the side of the input window, is `span`.
Offset tables locate each tile's pixels, so padding, dilation, batching and interleaving need no copy.
"""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch

# The loops process this many channels at once, or a divisor of it: two SIMD registers.
CHANNEL_MULTIPLE = 32 if torch.cpu._is_avx512_supported() else 16
# Span -> interpolation points that keep the float32 rounding error small.
INTERPOLATION_POINTS = {
    4: (0, 1, -1),
    5: (0, 1, -1, 2),
    6: (0, 1, -1, 0.5, -2),
    7: (0, 1, -1, 0.5, -0.5, 2),
    8: (0, 1, -1, 0.5, -0.5, 2, -2),
}
# Costs in multiply-adds of a direct convolution, fitted to timings and rounded up.
PRODUCT_COST = 1.1  # One multiply-add of the Winograd loops.
TILE_COST = 20  # Transforming one value of a tile.
POINT_COST = 2000  # The overhead per point of a tile.
KERNEL_COST = 25  # Transforming one value of a kernel.
LAUNCH_COST = 100_000_000  # The overhead per convolution.


class Transforms(NamedTuple):
    """The matrices Bᵀ (span × span), G (span × kernel_size) and Aᵀ (tile_size × span) of the paper."""

    image: np.ndarray
    kernel: np.ndarray
    output: np.ndarray


@cache
def build_transforms(tile_size: int, kernel_size: int) -> Transforms:
    """Returns the Toom-Cook matrices of F(`tile_size`, `kernel_size`)."""
    span = tile_size + kernel_size - 1

    def build_vandermonde(term_count: int) -> np.ndarray:
        finite_rows = np.vander(INTERPOLATION_POINTS[span], term_count, increasing=True)
        row_at_infinity = np.eye(term_count)[-1:]
        return np.vstack([finite_rows, row_at_infinity])

    image = np.linalg.inv(build_vandermonde(span)).T
    kernel = build_vandermonde(kernel_size)
    output = build_vandermonde(tile_size).T
    return Transforms(*(np.ascontiguousarray(matrix, np.float32) for matrix in (image, kernel, output)))


@lru_cache(1024)
def find_best_tile(
    shape: torch.Size, out_channels: int, kernel_size: int, dilation: int = 1, direct_speedup: float = 1
) -> int | None:
    """Returns the cheapest tile size for an N×C×H×W input, or None if a direct convolution costs less."""
    batch_size, in_channels, height, width = shape
    if in_channels % CHANNEL_MULTIPLE or out_channels % CHANNEL_MULTIPLE:
        return None

    def estimate_cost(tile_size: int | None) -> float:
        if tile_size is None:
            return shape.numel() * out_channels * kernel_size**2 / direct_speedup
        row_count = len(get_tile_starts(height, tile_size, dilation))
        column_count = len(get_tile_starts(width, tile_size, dilation))
        tile_count = batch_size * row_count * column_count
        product_cost = PRODUCT_COST * in_channels * out_channels
        tile_cost = product_cost + TILE_COST * (in_channels + out_channels) + POINT_COST
        kernel_cost = KERNEL_COST * in_channels * out_channels
        return (tile_size + kernel_size - 1) ** 2 * (tile_count * tile_cost + kernel_cost) + LAUNCH_COST

    tile_sizes = (span - kernel_size + 1 for span in INTERPOLATION_POINTS)
    return min((None, *tile_sizes), key=estimate_cost)


def get_tile_starts(length: int, tile_size: int, dilation: int) -> list[int]:
    """Returns each tile's first coordinate on one axis. Dilation splits the axis into interleaved grids."""
    return [start for phase in range(dilation) for start in range(phase, length, tile_size * dilation)]


def get_tile_coordinates(length: int, tile_size: int, dilation: int, span: int) -> np.ndarray:
    """Returns the coordinates that each tile covers on an axis of `length` pixels, as tiles × `span`."""
    return np.array(get_tile_starts(length, tile_size, dilation))[:, None] + dilation * np.arange(span)
