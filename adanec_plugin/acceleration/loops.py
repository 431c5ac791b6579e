"""Helpers shared by the Numba loops. Their float arrays are flat, and bounds are not checked.

Numba compiles a loop on first use and caches it in __pycache__. It invalidates the cache only when the file
that defines the loop changes, so delete that directory after editing this file or simd.py.
"""

from collections.abc import Callable
from contextlib import suppress
from pickle import UnpicklingError
from typing import Any

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numpy import ndarray as Array
from torch import Tensor

from .simd import ACCUMULATOR_COUNT, LANE_COUNT, add_scaled, create_zeros, load_vector, prefetch_line

CACHE_LINE_FLOATS = 16
CACHE_ERRORS = OSError, EOFError, UnpicklingError


def as_flat_array(tensor: Tensor) -> Array:
    """Returns a flat NumPy view of the memory from the first element of `tensor` to its last."""
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.detach().as_strided([extent], [1]).numpy()


class OptionalCache(FunctionCache):
    """A Numba cache that falls back to compiling if the disk is full or a cache file is corrupt."""

    def load_overload(self, *arguments: Any) -> Any:
        with suppress(*CACHE_ERRORS):
            return super().load_overload(*arguments)
        with suppress(OSError):
            self.flush()

    def save_overload(self, *arguments: Any) -> None:
        with suppress(*CACHE_ERRORS):
            super().save_overload(*arguments)


def compile_loop(function: Callable[..., None]) -> Any:
    """Compiles `function` with Numba, releasing the GIL and caching the code on disk if possible."""
    loop: Any = numba.njit(function, nogil=True, error_model="numpy")
    with suppress(RuntimeError):  # No cache directory is writable.
        loop._cache = OptionalCache(function)
    return loop


@numba.njit(inline="always")
def accumulate_terms(sums: tuple, coefficients: Array, start: int, stride: int, vector: Any) -> tuple:
    """Returns `sums[row] + coefficients[start + row * stride] * vector` for each accumulator."""

    def add_term(row: int) -> Any:
        return add_scaled(coefficients, start + row * stride, vector, sums[row])

    if ACCUMULATOR_COUNT == 4:
        return add_term(0), add_term(1), add_term(2), add_term(3)
    return (
        add_term(0),
        add_term(1),
        add_term(2),
        add_term(3),
        add_term(4),
        add_term(5),
        add_term(6),
        add_term(7),
    )


@numba.njit(inline="always")
def create_accumulators() -> tuple:
    """Returns ACCUMULATOR_COUNT zero vectors."""
    return (
        create_zeros(),
        create_zeros(),
        create_zeros(),
        create_zeros(),
        create_zeros(),
        create_zeros(),
        create_zeros(),
        create_zeros(),
    )[:ACCUMULATOR_COUNT]


@numba.njit
def allocate_aligned(size: int) -> Array:
    """Returns at least `size` uninitialized floats that start on a cache line."""
    values = np.empty(size + CACHE_LINE_FLOATS, np.float32)
    return values[CACHE_LINE_FLOATS - np.int64(values.ctypes.data) // values.itemsize % CACHE_LINE_FLOATS :]


@numba.njit(inline="always")
def prefetch_run(values: Array, start: int, length: int) -> None:
    """Starts loading `values[start : start + length]` into the cache."""
    for index in range(start, start + length, CACHE_LINE_FLOATS):
        prefetch_line(values, index)


@numba.njit(inline="always")
def multiply_block(
    left: Array,
    left_layout: tuple[int, int, int],
    right: Array,
    right_offset: int,
    term_count: int,
    prefetch_offset: int = -1,
) -> tuple:
    """Returns the rows of a matrix product, as ACCUMULATOR_COUNT vectors.

    Args:
        left: Contains an ACCUMULATOR_COUNT × `term_count` matrix.
        left_layout: That matrix's offset, row stride and term stride.
        right: Contains a contiguous `term_count` × LANE_COUNT matrix at `right_offset`.
        prefetch_offset: Unless negative, ACCUMULATOR_COUNT × `term_count` contiguous floats of `left` from
            this offset are prefetched meanwhile.
    """
    sums = create_accumulators()
    left_offset, row_stride, term_stride = left_layout
    for term in range(term_count):
        vector = load_vector(right, right_offset + term * LANE_COUNT)
        if prefetch_offset >= 0:
            prefetch_line(left, prefetch_offset + term * ACCUMULATOR_COUNT)
        sums = accumulate_terms(sums, left, left_offset + term * term_stride, row_stride, vector)
    return sums
