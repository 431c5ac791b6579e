"""Numba loops of the Winograd algorithm.

A window is a square table of offsets, with a side of at most MAX_SPAN. Each offset is the start of a run of
contiguous floats. A negative offset is outside the image: it reads as zeros, and is not written.
"""

from typing import NamedTuple

import numba
import numpy as np
from numpy import ndarray as Array

from .loops import (
    CACHE_LINE_FLOATS,
    accumulate_terms,
    allocate_aligned,
    compile_loop,
    create_accumulators,
    multiply_block,
    prefetch_run,
)
from .simd import ACCUMULATOR_COUNT, LANE_COUNT, load_vector, store_vector
from .tiles import INTERPOLATION_POINTS, Transforms

MAX_SPAN = max(INTERPOLATION_POINTS)
# The number of kernel weights that are transformed as one run.
KERNEL_RUN_LENGTH = 8 * LANE_COUNT


class Windows(NamedTuple):
    """A grid of windows over flat N×H×W×C `values`. Each offset is a row offset plus a column offset."""

    values: Array
    row_offsets: Array
    column_offsets: Array
    channel_count: int


class Kernel(NamedTuple):
    """Flat convolution weights with their layout."""

    values: Array
    # The window of output channel 0 and input channel 0.
    tap_offsets: Array
    output_stride: int
    input_stride: int


class PointMatrices(NamedTuple):
    """One matrix per point of a window. Window `i` consists of row `i` of every matrix."""

    values: Array
    windows: Array
    row_length: int
    row_stride: int
    point_stride: int


@numba.njit(inline="always")
def combine_runs(
    coefficients: Array, source: Array, read_offsets: Array, target: Array, write_offsets: Array, length: int
) -> None:
    """Writes each run of `target` as a weighted sum of the runs of `source`. A run has `length` floats."""
    for first_row in range(0, len(write_offsets), ACCUMULATOR_COUNT):
        for lane in range(0, length, LANE_COUNT):
            sums = create_accumulators()
            for term in range(len(read_offsets)):
                if read_offsets[term] >= 0:
                    vector = load_vector(source, read_offsets[term] + lane)
                    sums = accumulate_terms(sums, coefficients, term * MAX_SPAN + first_row, 1, vector)
            for row in range(ACCUMULATOR_COUNT):
                if first_row + row < len(write_offsets) and write_offsets[first_row + row] >= 0:
                    store_vector(target, write_offsets[first_row + row] + lane, sums[row])


@numba.njit(inline="always")
def prefetch_window(values: Array, offsets: Array) -> None:
    """Starts loading the first LANE_COUNT floats of each run of a window into the cache."""
    for row in range(offsets.shape[0]):
        for column in range(offsets.shape[1]):
            if offsets[row, column] >= 0:
                prefetch_run(values, offsets[row, column], LANE_COUNT)


@numba.njit
def allocate_points(span: int, row_count: int, row_length: int, row_padding: int) -> PointMatrices:
    """Allocates `span`² matrices. The padding between rows and between points avoids cache conflicts."""
    row_stride = row_length + row_padding
    point_stride = -(-row_count // ACCUMULATOR_COUNT) * ACCUMULATOR_COUNT * row_stride + CACHE_LINE_FLOATS
    values = allocate_aligned(span**2 * point_stride)
    windows = np.empty((row_count, span, span), np.int64)
    for point in range(span**2):
        # Rows are multiplied ACCUMULATOR_COUNT at a time, and uninitialized values (such as denormals) in the
        # padding rows could be slow to multiply.
        values[point * point_stride + row_count * row_stride : (point + 1) * point_stride] = 0
        for row in range(row_count):
            windows[row, point // span, point % span] = point * point_stride + row * row_stride
    return PointMatrices(values, windows, row_length, row_stride, point_stride)


@numba.njit
def transform_windows(
    matrix: Array, source: Array, read_windows: Array, target: Array, write_windows: Array, length: int
) -> None:
    """Computes target = matrix · source · matrixᵀ for each window, over runs of `length` floats."""
    row_count, column_count = matrix.shape
    coefficients = np.zeros(column_count * MAX_SPAN, np.float32)
    # `scratch` receives matrix · source.
    scratch_offsets = np.empty((row_count, column_count), np.int64)
    scratch = allocate_aligned(matrix.size * (length + CACHE_LINE_FLOATS))
    for row in range(row_count):
        for column in range(column_count):
            coefficients[column * MAX_SPAN + row] = matrix[row, column]
            scratch_offsets[row, column] = (row * column_count + column) * (length + CACHE_LINE_FLOATS)
    for window in range(len(read_windows)):
        if window + 1 < len(read_windows):
            prefetch_window(source, read_windows[window + 1])
        prefetch_window(target, write_windows[window])
        for column in range(column_count):
            combine_runs(
                coefficients,
                source,
                read_windows[window, :, column],
                scratch,
                scratch_offsets[:, column],
                length,
            )
        for row in range(row_count):
            combine_runs(
                coefficients, scratch, scratch_offsets[row], target, write_windows[window, row], length
            )


@numba.njit
def multiply_points(
    left: PointMatrices,
    row_stride: int,
    term_stride: int,
    right: PointMatrices,
    output: PointMatrices,
    term_count: int,
) -> None:
    """Multiplies rows × `term_count` of `left` by `term_count` × LANE_COUNT of `right`, at each point.

    The operands exceed the L2 cache, and their runs are too short for the hardware's prefetcher.
    """
    left_values = left.values
    right_values = right.values
    output_values = output.values
    row_count = len(output.windows)
    # The floats of each operand to prefetch per row, so that a point's matrix is loaded during one point.
    left_step = left.point_stride // row_count
    right_step = right.point_stride // row_count + 1
    # A block of a transposed `left` reads from every row of the point's matrix.
    lookahead = ACCUMULATOR_COUNT * row_stride if term_stride == 1 else left.point_stride
    for point in range(left.windows[0].size):
        left_offset = point * left.point_stride
        right_offset = point * right.point_stride
        for first_row in range(0, row_count, ACCUMULATOR_COUNT):
            output_offset = point * output.point_stride + first_row * LANE_COUNT
            next_right_offset = right_offset + right.point_stride + first_row * right_step
            prefetch_run(right_values, next_right_offset, ACCUMULATOR_COUNT * right_step)
            prefetch_run(output_values, output_offset, ACCUMULATOR_COUNT * LANE_COUNT)
            layout = left_offset + first_row * row_stride, row_stride, term_stride
            prefetch_offset = left_offset + first_row * left_step + lookahead
            sums = multiply_block(
                left_values, layout, right_values, right_offset, term_count, prefetch_offset
            )
            for row in range(ACCUMULATOR_COUNT):
                store_vector(output_values, output_offset + row * LANE_COUNT, sums[row])


@numba.njit
def interleave_kernel(kernel: Kernel, first_output: int, in_channels: int, packed: PointMatrices) -> None:
    """Packs LANE_COUNT output channels as taps × `in_channels` × LANE_COUNT, a few cache lines at a time."""
    source, tap_offsets, output_stride, input_stride = kernel
    target = packed.values
    for tap in range(tap_offsets.size):
        for first_input in range(0, in_channels, ACCUMULATOR_COUNT):
            for lane in range(LANE_COUNT):
                source_offset = (
                    tap_offsets.flat[tap] + (first_output + lane) * output_stride + first_input * input_stride
                )
                target_offset = tap * packed.point_stride + first_input * LANE_COUNT + lane
                for i in range(ACCUMULATOR_COUNT):
                    value = source[np.uint64(source_offset + i * input_stride)]
                    target[np.uint64(target_offset + i * LANE_COUNT)] = value


@numba.njit
def compute_offsets(windows: Windows, first_window: int, window_count: int) -> Array:
    """Returns the offsets of a range of `windows`, as `window_count` × span × span."""
    span = windows.row_offsets.shape[1]
    offsets = np.empty((window_count, span, span), np.int64)
    for window in range(window_count):
        row, column = divmod(first_window + window, len(windows.column_offsets))
        for y in range(span):
            for x in range(span):
                offsets[window, y, x] = windows.row_offsets[row, y] + windows.column_offsets[column, x]
    return offsets


@compile_loop
def convolve_block(
    transforms: Transforms,
    images: Windows,
    kernel: Kernel,
    bias: Array,
    outputs: Windows,
    block: tuple[int, int],
    channel_starts: Array,
) -> None:
    """Convolves one block of tiles of `images` into `outputs`.

    Args:
        block: The first tile and the tile count.
        channel_starts: The first channel of each group of LANE_COUNT output channels to compute.
    """
    first_tile, tile_count = block
    span, kernel_size = transforms.kernel.shape
    in_channels = images.channel_count
    tiles = allocate_points(span, tile_count, in_channels, CACHE_LINE_FLOATS)
    products = allocate_points(span, tile_count, LANE_COUNT, 0)
    run_count = in_channels * LANE_COUNT // KERNEL_RUN_LENGTH
    taps = allocate_points(kernel_size, run_count, KERNEL_RUN_LENGTH, 0)
    weights = allocate_points(span, run_count, KERNEL_RUN_LENGTH, 0)
    read_windows = compute_offsets(images, first_tile, tile_count)
    write_windows = compute_offsets(outputs, first_tile, tile_count)
    transform_windows(transforms.image, images.values, read_windows, tiles.values, tiles.windows, in_channels)
    for first_channel in channel_starts:
        interleave_kernel(kernel, first_channel, in_channels, taps)
        transform_windows(
            transforms.kernel, taps.values, taps.windows, weights.values, weights.windows, weights.row_length
        )
        multiply_points(tiles, tiles.row_stride, 1, weights, products, in_channels)
        for offset in products.windows[:, 1, 1]:
            # The product at point (1, 1) contributes to every output of its tile with weight 1.
            for lane in range(LANE_COUNT):
                products.values[np.uint64(offset + lane)] += bias[np.uint64(first_channel + lane)]
        target = outputs.values[first_channel:]
        transform_windows(
            transforms.output, products.values, products.windows, target, write_windows, products.row_length
        )


@compile_loop
def compute_kernel_gradient_block(
    transforms: Transforms,
    images: Windows,
    grad_output: Windows,
    grad_kernel: Windows,
    block: tuple[int, int],
    channel_starts: Array,
) -> None:
    """Writes the kernel gradient of one block of tiles to `grad_kernel`.

    Args:
        transforms: The forward transforms, with `kernel` and `output` transposed.
        block: The first tile and the tile count.
        channel_starts: The first channel of each group of LANE_COUNT input channels to compute.
    """
    first_tile, tile_count = block
    span = len(transforms.image)
    out_channels = grad_output.channel_count
    grad_tiles = allocate_points(span, tile_count, out_channels, CACHE_LINE_FLOATS)
    tiles = allocate_points(span, tile_count, LANE_COUNT, 0)
    products = allocate_points(span, out_channels, LANE_COUNT, 0)
    read_windows = compute_offsets(grad_output, first_tile, tile_count)
    transform_windows(
        transforms.output,
        grad_output.values,
        read_windows,
        grad_tiles.values,
        grad_tiles.windows,
        out_channels,
    )
    read_windows = compute_offsets(images, first_tile, tile_count)
    write_windows = compute_offsets(grad_kernel, 0, out_channels)
    for first_channel in channel_starts:
        source = images.values[first_channel:]
        transform_windows(
            transforms.image, source, read_windows, tiles.values, tiles.windows, tiles.row_length
        )
        multiply_points(grad_tiles, 1, grad_tiles.row_stride, tiles, products, tile_count)
        target = grad_kernel.values[first_channel:]
        transform_windows(
            transforms.kernel, products.values, products.windows, target, write_windows, products.row_length
        )
