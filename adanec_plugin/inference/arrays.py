"""Validation of input images, and conversion between their pixel arrays and the networks' tensors."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO

import cv2
import numpy as np
import torch
from PIL import Image as PIL
from PIL import ImageOps
from torch import Tensor

from ..ensemble.resizing import compute_affine_maps, downsample_images
from ..photo_io.formats.base import convert_to_gray_or_rgb
from ..photo_io.picture import Picture
from ..photo_io.pixels import from_batch, from_float, to_batch, to_float
from ..photo_io.reading import read_picture, wrap_decoder_errors
from ..utils.errors import AdanecError

ImageInput = np.ndarray | Tensor | PIL.Image | str | PathLike[str] | bytes | BinaryIO
# Array elements per strip of rows. A strip fits the CPU cache, and bounds the size of temporary arrays.
STRIP_ELEMENT_COUNT = 1 << 17


@dataclass
class Layers:
    """The result for one image. `transmission` and `reflection` are H×W×3, with the input's dtype."""

    transmission: np.ndarray
    reflection: np.ndarray | None
    # Domain name -> routing weight.
    weights: dict[str, float]
    # True if the input was classified as reflection-free. `transmission` is then the input array.
    clear: bool = False
    # The router's judgment alone, which `force` and `mask` do not override.
    looks_clean: bool = False


def load_picture(image: Any) -> Picture:
    """Decodes `image`, which is a path, bytes, a binary file object or a PIL image."""
    if not isinstance(image, PIL.Image):
        return read_picture(resolve_file_source(image))
    if image.mode in ("I", "F"):
        raise AdanecError(f"Expected a PIL image of 8 or 16 bits, not one of mode {image.mode}.")
    with wrap_decoder_errors("The PIL image"):
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):
            return Picture.from_samples(np.asarray(image).astype(np.uint16))
        return Picture.from_samples(convert_to_gray_or_rgb(image))


def resolve_file_source(image: Any) -> Path | bytes:
    """Returns a path for a path-like `image`, and the contents for bytes or a binary file object."""
    if isinstance(image, str | PathLike):
        return Path(image).expanduser()
    with wrap_decoder_errors("The open file"):
        data = image.read() if hasattr(image, "read") else image
    if not isinstance(data, bytes | bytearray | memoryview):
        raise AdanecError(
            "Expected a path, bytes, a file opened with 'rb', a PIL image, an array or a tensor, "
            f"not {type(image).__name__}."
        )
    return bytes(data)


def validate_pixels(image: ImageInput) -> np.ndarray:
    """Converts `image` to an H×W×3 RGB array of uint8, uint16, or float32 in [0, 1]."""
    if isinstance(image, Tensor):
        if image.shape[:-2] not in ((3,), (1, 3)):
            raise AdanecError(f"Expected a 3×H×W tensor, not one of shape {tuple(image.shape)}.")
        values = image.detach().reshape(image.shape[-3:]).permute(1, 2, 0).cpu()
        image = (values.float() if values.is_floating_point() else values).numpy()
    if not isinstance(image, np.ndarray):
        return load_picture(image).pixels
    if image.ndim != 3 or image.shape[2] != 3 or not image.size:
        raise AdanecError(f"Expected a height × width × 3 RGB array, not one of shape {image.shape}.")
    if image.dtype.kind == "f" and image.min() >= -1e-3 and image.max() <= 1 + 1e-3:
        return np.ascontiguousarray(image, np.float32)
    if image.dtype not in (np.uint8, np.uint16):
        raise AdanecError(
            f"Expected uint8, uint16, or floats from 0 to 1; these {image.dtype} values are not."
        )
    return np.ascontiguousarray(image)


def validate_batch(lq: Tensor, device: torch.device) -> Tensor:
    """Checks that `lq` is N×3×H×W floats in about [0, 1], and returns it as float32 on `device`."""
    if not (isinstance(lq, Tensor) and lq.ndim == 4 and lq.shape[1] == 3 and lq.numel()):
        raise AdanecError("Expected an N×3×H×W tensor; `remove` takes arrays and paths.")
    if not (lq.is_floating_point() and lq.min() > -0.5 and lq.max() < 1.5):
        raise AdanecError("Expected floats from 0 to 1; divide 8-bit values by 255.")
    return lq.to(device, torch.float32)


def resize_to_tensor(pixels: np.ndarray, size: Sequence[int]) -> Tensor:
    """Downsamples H×W×3 `pixels` to a 1×3×h×w float tensor, where `size` is (h, w)."""
    if pixels.dtype != np.uint8:
        return downsample_images(to_batch(pixels), size)
    # Downsampling is several times faster in uint8 than in float32.
    # `pixels` is not modified, so PyTorch's warning about read-only arrays does not apply.
    with warnings.catch_warnings(action="ignore"):
        return downsample_images(torch.from_numpy(pixels)[None].permute(0, 3, 1, 2), size) / 255


def upsample_residual_pixels(
    pixels: np.ndarray, lq: Tensor, output: Tensor, strength: np.ndarray | float = 1
) -> np.ndarray:
    """Applies the change from `lq` to `output` to the full-resolution `pixels` (residual upsampling).

    Args:
        pixels: H×W×3 input image.
        lq: 1×3×h×w network input, downsampled from `pixels`.
        output: 1×3×h×w transmission predicted from `lq`.
        strength: Factor on the residual: a scalar or an H×W map.

    Returns:
        An array with the shape and dtype of `pixels`.
    """
    height, width = pixels.shape[:2]
    is_same_size = lq.shape[2:] == pixels.shape[:2]
    if is_same_size:
        output_pixels = from_batch(output)
    else:
        # OpenCV resizes three channels several times faster than PyTorch.
        # The gain and offset maps are resized vertically here, and horizontally for each strip.
        affine_maps = [from_batch(x) for x in compute_affine_maps(lq, output, (height, width))]
        affine_maps = [cv2.resize(x, (x.shape[1], height)) for x in affine_maps]
    result = np.empty_like(pixels)
    strip_height = max(STRIP_ELEMENT_COUNT // pixels[0].size, 1)
    for top in range(0, height, strip_height):
        rows = slice(top, top + strip_height)
        strip = to_float(pixels[rows])
        if is_same_size:
            values = output_pixels[rows]
        else:
            gain, offset = (cv2.resize(x[rows], (width, len(strip))) for x in affine_maps)
            values = gain * strip + offset
        if isinstance(strength, np.ndarray) or strength != 1:
            strip_strength = strength[rows, :, None] if isinstance(strength, np.ndarray) else strength
            values = strip + strip_strength * (values.clip(0, 1) - strip)
        result[rows] = from_float(values, pixels.dtype)
    return result


def compute_reflection_layer(
    pixels: np.ndarray, transmission: np.ndarray, predicted_reflection: Tensor | None
) -> np.ndarray:
    """Returns the 1×3×h×w `predicted_reflection` as H×W×3, or without one, max(pixels - transmission, 0)."""
    if predicted_reflection is None:
        return np.maximum(pixels, transmission) - transmission
    return cv2.resize(from_float(from_batch(predicted_reflection), pixels.dtype), pixels.shape[1::-1])
