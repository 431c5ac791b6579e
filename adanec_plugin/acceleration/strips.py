"""Processes large feature maps in horizontal strips, so that intermediate tensors fit the CPU cache."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .conditions import is_cpu_inference
from .memory import allocate_tensor

# The input floats of one strip, per thread.
STRIP_FLOATS = 500_000
# Wide layers exceed STRIP_FLOATS, to amortize reading their weights once per strip.
MIN_STRIP_PIXELS = 2048


def allocate_output(strip: Tensor, height: int, reusable: Tensor | None) -> Tensor:
    """Returns a tensor like N×C×h×W `strip` with `height` rows: `reusable`, if its C and dtype match."""
    batch_size, channels, _, width = strip.shape
    if reusable is not None and (reusable.shape[1], reusable.dtype) == (channels, strip.dtype):
        return reusable
    return allocate_tensor(batch_size, height, width, channels, dtype=strip.dtype).permute(0, 3, 1, 2)


def run_in_strips(
    function: Callable[..., Tensor],
    *maps: Tensor,
    halo: int = 0,
    multiple: int = 1,
    reusable: Tensor | None = None,
) -> Tensor:
    """Returns `function(*maps)` for N×C×H×W maps of one height, computed in strips during CPU inference.

    Args:
        halo: An output row may depend on this many input rows above and below it.
        multiple: An output row may depend on every row of its aligned group of this many rows.
        reusable: A map that the output may overwrite. It requires `halo=0`.
    """
    if not is_cpu_inference(maps[0]):
        return function(*maps)
    batch_size, _, height, width = maps[0].shape
    channel_count = sum(feature_map.shape[1] for feature_map in maps)
    strip_pixels = max(STRIP_FLOATS * torch.get_num_threads() // channel_count, MIN_STRIP_PIXELS)
    min_strip_height = max(strip_pixels // (batch_size * width), 16 * halo, 1)
    strip_height = math.ceil(min_strip_height / multiple) * multiple
    if height < 2 * strip_height:
        return function(*maps)
    for top in range(0, height, strip_height):
        input_top = max(top - halo, 0)
        strip = function(*(feature_map[:, :, input_top : top + strip_height + halo] for feature_map in maps))
        if top == 0:
            output = allocate_output(strip, height, reusable)
        output[:, :, top : top + strip_height] = strip[:, :, top - input_top : top - input_top + strip_height]
    return output
