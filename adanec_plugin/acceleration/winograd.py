"""Convolutions and their gradients by the Winograd algorithm, for contiguous N×H×W×C images.

Each thread processes a block of tiles from input to output, so the intermediate values stay in its cache.
With a BLAS library for the matrix products they do not, and a layer takes up to twice as long.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from .loops import as_flat_array
from .memory import allocate_tensor
from .simd import LANE_COUNT
from .threads import run_in_parallel, split_range
from .tile_loops import Kernel, Windows, compute_kernel_gradient_block, convolve_block
from .tiles import Transforms, build_transforms, get_tile_coordinates

# Every block transforms the kernel again, so a block should have as many tiles as fit the cache.
BLOCK_FLOATS = 1_000_000
MIN_BLOCK_TILES = 128


def build_windows(images: Tensor, rows: np.ndarray, columns: np.ndarray) -> Windows:
    """Returns windows over contiguous N×H×W×C `images`. `rows` and `columns` are tiles × span coordinates."""
    batch_size, height, width, channel_count = images.shape
    out_of_bounds = -images.numel()
    row_offsets = np.where((rows >= 0) & (rows < height), rows * width * channel_count, out_of_bounds)
    column_offsets = np.where((columns >= 0) & (columns < width), columns * channel_count, out_of_bounds)
    image_offsets = height * width * channel_count * np.arange(batch_size)[:, None, None]
    row_offsets = (row_offsets + image_offsets).reshape(-1, rows.shape[1])
    return Windows(as_flat_array(images), row_offsets, column_offsets, channel_count)


def build_tile_windows(images: Tensor, tile_size: int, dilation: int, margin: int = 0) -> Windows:
    """Returns one window per tile of N×H×W×C `images`, extended by `margin` pixels on every side."""
    span = tile_size + 2 * margin
    rows, columns = (
        get_tile_coordinates(length, tile_size, dilation, span) - dilation * margin
        for length in images.shape[1:3]
    )
    return build_windows(images, rows, columns)


def build_kernel(weight: Tensor, flip: bool) -> Kernel:
    """Wraps out_channels × k × k × in_channels `weight`, of any strides. `flip` reverses rows and columns."""
    taps = np.arange(weight.shape[1])
    if flip:
        taps = taps[::-1]
    output_stride, row_stride, column_stride, input_stride = weight.stride()
    tap_offsets = row_stride * taps[:, None] + column_stride * taps
    return Kernel(as_flat_array(weight), tap_offsets, output_stride, input_stride)


def partition_work(
    tiles: Windows, span: int, channel_count: int
) -> tuple[list[tuple[int, int]], list[np.ndarray]]:
    """Returns blocks of `tiles` and groups of channels. Threads share a block only if blocks are few."""
    thread_count = torch.get_num_threads()
    tile_count = len(tiles.row_offsets) * len(tiles.column_offsets)
    tiles_per_block = max(BLOCK_FLOATS // (span**2 * tiles.channel_count), MIN_BLOCK_TILES)
    block_count = -(-tile_count // tiles_per_block)
    group_count = min(max(thread_count // block_count, 1), channel_count // LANE_COUNT)
    block_count = -(-block_count * group_count // thread_count) * thread_count // group_count
    channel_starts = np.arange(0, channel_count, LANE_COUNT)
    return split_range(tile_count, block_count), np.array_split(channel_starts, group_count)


def convolve(
    transforms: Transforms, images: Windows, kernel: Kernel, bias: Tensor | None, outputs: Windows
) -> None:
    """Convolves each window of `images` into the corresponding window of `outputs`, in parallel."""
    biases = np.zeros(outputs.channel_count, np.float32) if bias is None else as_flat_array(bias.contiguous())
    blocks, channel_groups = partition_work(images, len(transforms.image), outputs.channel_count)
    jobs = product(blocks, channel_groups)
    run_in_parallel(partial(convolve_block, transforms, images, kernel, biases, outputs), jobs)


def compute_kernel_gradient(transforms: Transforms, images: Windows, grad_output: Windows) -> Tensor:
    """Returns the out_channels × k × k × in_channels gradient of `convolve`, by transposed `transforms`."""
    span, kernel_size = transforms.kernel.shape
    transposed = Transforms(transforms.image, transforms.kernel.T.copy(), transforms.output.T.copy())
    blocks, channel_groups = partition_work(grad_output, span, images.channel_count)
    taps = np.arange(kernel_size)[None]
    block_gradients = allocate_tensor(
        len(blocks), grad_output.channel_count, kernel_size, kernel_size, images.channel_count
    )
    jobs = (
        (build_windows(gradient, taps, taps), block, channel_starts)
        for gradient, block in zip(block_gradients, blocks)
        for channel_starts in channel_groups
    )
    run_in_parallel(partial(compute_kernel_gradient_block, transposed, images, grad_output), jobs)
    return block_gradients.sum(0)


@dataclass
class SameSizeConvolution:
    """A 3×3 convolution with padding equal to `dilation`. Weights are out_channels × 3 × 3 × in_channels."""

    tile_size: int
    dilation: int

    def build_tiles(self, images: Tensor, margin: int = 0) -> Windows:
        return build_tile_windows(images, self.tile_size, self.dilation, margin)

    def forward(self, images: Tensor, weight: Tensor, bias: Tensor | None, flip: bool = False) -> Tensor:
        """Maps N×H×W×in_channels to N×H×W×out_channels. `flip` reverses the kernel's rows and columns."""
        output = allocate_tensor(*images.shape[:3], len(weight))
        kernel = build_kernel(weight, flip)
        transforms = build_transforms(self.tile_size, 3)
        convolve(transforms, self.build_tiles(images, 1), kernel, bias, self.build_tiles(output))
        return output

    def compute_input_gradient(self, grad_output: Tensor, weight: Tensor) -> Tensor:
        return self.forward(grad_output, weight.permute(3, 1, 2, 0), None, flip=True)

    def compute_weight_gradient(self, images: Tensor, grad_output: Tensor) -> Tensor:
        transforms = build_transforms(self.tile_size, 3)
        return compute_kernel_gradient(transforms, self.build_tiles(images, 1), self.build_tiles(grad_output))


@dataclass
class TransposedConvolution:
    """A 4×4 transposed convolution of stride 2, as four 2×2 convolutions: one per phase of the output.

    Weights are in_channels × 4 × 4 × out_channels.
    """

    tile_size: int

    def iterate_phases(self, images: Tensor) -> Iterator[tuple[int, int, np.ndarray, np.ndarray]]:
        """Yields each phase (y, x) with the tiles' row and column coordinates in N×H×W×C input `images`."""
        rows, columns = (
            get_tile_coordinates(length, self.tile_size, 1, self.tile_size + 1)
            for length in images.shape[1:3]
        )
        return ((y, x, rows, columns) for y, x in product(range(2), repeat=2))

    def forward(self, images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Maps N×H×W×in_channels to N×2H×2W×out_channels."""
        output = allocate_tensor(len(images), 2 * images.shape[1], 2 * images.shape[2], weight.shape[3])
        transforms = build_transforms(self.tile_size, 2)
        for y, x, rows, columns in self.iterate_phases(images):
            kernel = build_kernel(weight[:, y::2, x::2].permute(3, 1, 2, 0), flip=True)
            output_windows = build_windows(output, 2 * rows[:, :-1] + 1 - y, 2 * columns[:, :-1] + 1 - x)
            input_windows = build_windows(images, rows - y, columns - x)
            convolve(transforms, input_windows, kernel, bias, output_windows)
        return output

    def compute_input_gradient(self, grad_output: Tensor, weight: Tensor) -> Tensor:
        batch_size, height, width, _ = grad_output.shape
        phase_gradients = allocate_tensor(4, batch_size, height // 2, width // 2, len(weight))
        transforms = build_transforms(self.tile_size, 2)
        for gradient, (y, x, rows, columns) in zip(phase_gradients, self.iterate_phases(phase_gradients[0])):
            grad_windows = build_windows(grad_output, 2 * rows + y - 1, 2 * columns + x - 1)
            kernel = build_kernel(weight[:, y::2, x::2], flip=False)
            convolve(transforms, grad_windows, kernel, None, build_tile_windows(gradient, self.tile_size, 1))
        return phase_gradients.sum(0)

    def compute_weight_gradient(self, images: Tensor, grad_output: Tensor) -> Tensor:
        grad_weight = allocate_tensor(images.shape[3], 4, 4, grad_output.shape[3])
        transforms = build_transforms(self.tile_size, 2)
        for y, x, rows, columns in self.iterate_phases(images):
            grad_windows = build_windows(grad_output, 2 * rows + y - 1, 2 * columns + x - 1)
            input_tiles = build_tile_windows(images, self.tile_size, 1)
            grad_weight[:, y::2, x::2] = compute_kernel_gradient(transforms, grad_windows, input_tiles)
        return grad_weight
