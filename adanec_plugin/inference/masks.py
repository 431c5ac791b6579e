"""Reads a mask, however its selection is encoded: in white, in any one color, as 0 and 1, or in alpha."""

from os import PathLike

import numpy as np
from torch import Tensor

from ..photo_io.picture import Picture
from ..photo_io.pixels import to_float
from ..utils.errors import AdanecError
from .arrays import ImageInput, load_picture, validate_pixels
from .control import MASK_NOISE_THRESHOLD

WHITE_THRESHOLD = 0.9
# A pixel whose channels differ by more than this is colored.
SATURATION_THRESHOLD = 0.25


def normalize_levels(values: np.ndarray) -> np.ndarray:
    """Scales H×W `values` so that the selected level becomes 1. Lower levels stay partial selections."""
    maximum = values.max()
    if not maximum:
        return values
    # In a mask that is darker than white, the median ignores a JPEG's overshoot at edges.
    level = maximum if maximum >= WHITE_THRESHOLD else np.median(values[values > maximum / 2])
    return (values / level).clip(max=1)


def has_black_background(values: np.ndarray) -> bool:
    """Returns whether the visible `values` are a selection on black, not one color or part of a photo."""
    is_black = values < MASK_NOISE_THRESHOLD
    is_selected = values >= max(WHITE_THRESHOLD * values.max(), MASK_NOISE_THRESHOLD)
    return bool(is_selected.any() and is_black.mean() > 0.05 and (is_black | is_selected).mean() > 0.9)


def compute_mask_coverage(mask: Picture, name: str) -> np.ndarray:
    """Returns the H×W selection of `mask` in [0, 1]. `name` identifies it in error messages."""
    colors = to_float(mask.pixels)
    brightest = colors.max(2)
    darkest = colors.min(2)
    coverage = brightest
    alpha = mask.get_alpha()
    if alpha is not None:
        if alpha.min() < alpha.max() and not has_black_background(brightest[alpha > 0]):
            return normalize_levels(alpha)
        coverage = brightest * alpha
    has_color = (brightest - darkest > SATURATION_THRESHOLD).any()
    if has_color and darkest.max() >= WHITE_THRESHOLD and coverage.min() >= MASK_NOISE_THRESHOLD:
        raise AdanecError(
            f"{name} has white and colored regions but no black one, so its selection is ambiguous; "
            "make the background black or transparent."
        )
    return normalize_levels(coverage)


def read_mask(mask: ImageInput) -> np.ndarray:
    """Converts `mask` to H×W floats in [0, 1]. A float array keeps its values. An empty mask is an error."""
    name = f"The mask {mask}" if isinstance(mask, str | PathLike) else "The mask"
    if isinstance(mask, Tensor):
        mask = (mask.float() if mask.is_floating_point() else mask).detach().cpu().numpy()
    if isinstance(mask, np.ndarray):
        coverage = convert_mask_array(mask, name)
    else:
        coverage = compute_mask_coverage(load_picture(mask), name)
    if coverage.max() < MASK_NOISE_THRESHOLD:
        raise AdanecError(f"{name} selects no pixel: it is entirely black or transparent.")
    return coverage


def convert_mask_array(mask: np.ndarray, name: str) -> np.ndarray:
    """Returns the H×W selection of an H×W, 1×H×W or H×W×C `mask`."""
    if set(mask.shape[:-2]) == {1}:
        mask = mask.reshape(mask.shape[-2:])
    if mask.shape[2:] == (1,):
        mask = mask[..., 0]
    if mask.size and mask.max() <= 1:
        mask = mask.astype(np.float32)
    if mask.ndim == 3 and mask.shape[2] in (2, 4) and mask.dtype in (np.uint8, np.uint16):
        return compute_mask_coverage(Picture.from_samples(mask), name)
    pixels = validate_pixels(np.dstack([mask] * 3) if mask.ndim == 2 else mask)
    if pixels.dtype.kind == "f":
        return pixels.max(2)
    return compute_mask_coverage(Picture.from_samples(pixels), name)
