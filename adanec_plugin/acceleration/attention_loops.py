"""Numba loops of window attention. Each SIMD lane is one query, so softmax needs no sum across lanes."""

from functools import partial
from math import log

import numba
import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray as Array
from torch import Tensor

from .loops import allocate_aligned, as_flat_array, compile_loop, multiply_block
from .memory import allocate_tensor
from .simd import (
    ACCUMULATOR_COUNT,
    LANE_COUNT,
    add_vectors,
    create_zeros,
    divide_vectors,
    load_vector,
    select_maximum,
    store_vector,
    subtract_vectors,
)
from .threads import run_in_parallel, split_range

# The Taylor series of e^x at zero, highest order first. It has float32 precision for |x| ≤ ln(2)/2.
TAYLOR_COEFFICIENTS = tuple(np.float32(1 / factorial) for factorial in (720, 120, 24, 6, 2, 1, 1))
LN_2 = np.float32(log(2))
MIN_EXPONENT = np.float32(-60)


@numba.njit(fastmath={"contract"}, error_model="numpy")
def exponentiate(values: Array) -> None:
    """Computes e^x in place for `values` ≤ 0. A call to the C library's `exp` would not be vectorized."""
    for index in range(len(values)):
        x = MIN_EXPONENT if values[index] < MIN_EXPONENT else values[index]
        binary_exponent = np.rint(x * (np.float32(1) / LN_2))
        series = np.float32(0)
        for coefficient in TAYLOR_COEFFICIENTS:
            series = series * (x - binary_exponent * LN_2) + coefficient
        values[index] = series * np.int32((np.int32(binary_exponent) + 127) << 23).view(np.float32)


@compile_loop
def attend_heads(qkv: Array, bias: Array, output: Array, head_range: tuple[int, int]) -> None:
    """Computes attention for a range of (window, head) pairs.

    Args:
        qkv: Windows × tokens × 3 × heads × head_dim.
        bias: (1 or windows) × heads × keys × queries, with the queries padded to a multiple of LANE_COUNT.
        output: A flat array of windows × tokens × heads × head_dim.
        head_range: The start and the length of the range, over windows × heads.
    """
    _, token_count, _, head_count, head_dim = qkv.shape
    flat_qkv = qkv.reshape(-1)
    flat_bias = bias.reshape(-1)
    token_stride = 3 * head_count * head_dim
    scale = np.float32(head_dim**-0.5)
    queries = allocate_aligned(head_dim * LANE_COUNT)
    scores = allocate_aligned(token_count * LANE_COUNT)
    output_block = allocate_aligned(ACCUMULATOR_COUNT * LANE_COUNT)
    for index in range(head_range[0], head_range[0] + head_range[1]):
        window, head = divmod(index, head_count)
        key_offset = window * token_count * token_stride + (head_count + head) * head_dim
        for first_query in range(0, token_count, LANE_COUNT):
            query_count = min(LANE_COUNT, token_count - first_query)
            for lane in range(LANE_COUNT):
                token = first_query + min(lane, query_count - 1)
                query_offset = key_offset - head_count * head_dim + token * token_stride
                for i in range(head_dim):
                    queries[np.uint64(i * LANE_COUNT + lane)] = scale * flat_qkv[np.uint64(query_offset + i)]

            bias_offset = (window % len(bias) * head_count + head) * token_count * bias.shape[3] + first_query
            for first_key in range(0, token_count, ACCUMULATOR_COUNT):
                key_layout = key_offset + first_key * token_stride, token_stride, 1
                sums = multiply_block(flat_qkv, key_layout, queries, 0, head_dim)
                for row in range(ACCUMULATOR_COUNT):
                    bias_vector = load_vector(flat_bias, bias_offset + (first_key + row) * bias.shape[3])
                    store_vector(scores, (first_key + row) * LANE_COUNT, add_vectors(sums[row], bias_vector))

            denominators = compute_softmax_numerators(scores[: token_count * LANE_COUNT])
            for first_channel in range(0, head_dim, ACCUMULATOR_COUNT):
                value_layout = key_offset + head_count * head_dim + first_channel, 1, token_stride
                sums = multiply_block(flat_qkv, value_layout, scores, 0, token_count)
                for row in range(ACCUMULATOR_COUNT):
                    store_vector(output_block, row * LANE_COUNT, divide_vectors(sums[row], denominators))
                for lane in range(query_count):
                    output_token = window * token_count + first_query + lane
                    target = (output_token * head_count + head) * head_dim + first_channel
                    for row in range(ACCUMULATOR_COUNT):
                        output[np.uint64(target + row)] = output_block[np.uint64(row * LANE_COUNT + lane)]


@numba.njit(inline="always")
def compute_softmax_numerators(scores: Array) -> object:
    """Replaces keys × LANE_COUNT `scores` with the softmax numerators. Returns the denominators."""
    maxima = load_vector(scores, 0)
    denominators = create_zeros()
    for start in range(0, len(scores), LANE_COUNT):
        maxima = select_maximum(maxima, load_vector(scores, start))
    for start in range(0, len(scores), LANE_COUNT):
        store_vector(scores, start, subtract_vectors(load_vector(scores, start), maxima))
    exponentiate(scores)
    for start in range(0, len(scores), LANE_COUNT):
        denominators = add_vectors(denominators, load_vector(scores, start))
    return denominators


def compute_attention(qkv: Tensor, bias: Tensor) -> Tensor:
    """Computes `Attention.forward` for float32 CPU tensors, on PyTorch's threads."""
    window_count, token_count, _, head_count, head_dim = qkv.shape
    key_major_bias = F.pad(bias.mT, (0, -token_count % LANE_COUNT)).contiguous()
    output = allocate_tensor(window_count, token_count, head_count * head_dim)
    attend_range = partial(
        attend_heads,
        qkv.detach().contiguous().numpy(),
        key_major_bias.detach().numpy(),
        as_flat_array(output),
    )
    head_ranges = split_range(window_count * head_count, 2 * torch.get_num_threads())
    run_in_parallel(attend_range, zip(head_ranges))
    return output
