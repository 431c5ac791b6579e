"""Resizing of (H, W, 3) arrays, and conversion between integers, floats and tensors."""

from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

if TYPE_CHECKING:
    from torch import Tensor


def to_float(pixels: np.ndarray) -> np.ndarray:
    """Converts to float32. Unsigned integers are scaled to [0, 1]."""
    if pixels.dtype.kind == "f":
        return pixels.astype(np.float32, copy=False)
    return np.divide(pixels, np.iinfo(pixels.dtype).max, dtype=np.float32)


def from_float(values: np.ndarray, dtype: np.dtype | type = np.uint8) -> np.ndarray:
    """Clips to [0, 1] and converts to `dtype`, scaling and rounding if that is an integer type."""
    values = values.clip(0, 1)
    if np.dtype(dtype).kind != "f":
        values *= np.iinfo(dtype).max
        np.rint(values, out=values)
    return values.astype(dtype, copy=False)


def to_batch(pixels: np.ndarray) -> "Tensor":
    """Converts an (H, W, C) array to a (1, C, H, W) float32 tensor in channels-last layout."""
    import torch

    return torch.from_numpy(np.require(to_float(pixels), requirements=["C", "W"]))[None].permute(0, 3, 1, 2)


def from_batch(images: "Tensor") -> np.ndarray:
    """Converts the first image of an (N, C, H, W) tensor to an (H, W, C) float32 array."""
    return images[0].detach().permute(1, 2, 0).float().contiguous().cpu().numpy()


def resize_image(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resizes an (H, W, 3) array with Pillow's antialiased bicubic, as reflection removal code does."""

    def resize_with_pillow(array: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(array).resize((width, height), Image.Resampling.BICUBIC))

    if pixels.shape[:2] == (height, width):
        return pixels
    if pixels.dtype == np.uint8:
        return resize_with_pillow(pixels)
    return np.dstack([resize_with_pillow(np.ascontiguousarray(pixels[..., channel])) for channel in range(3)])


def limit_short_side(pixels: np.ndarray, short_side: int) -> np.ndarray:
    """Downsamples an (H, W, 3) array if its short side exceeds `short_side`."""
    height, width = pixels.shape[:2]
    current_side = min(height, width)
    if current_side <= short_side:
        return pixels
    return resize_image(pixels, height * short_side // current_side, width * short_side // current_side)
