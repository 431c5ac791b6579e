"""Validation of `strength` and `short_side`, and the feathering of a mask."""

from numbers import Real

import cv2
import numpy as np

from ..utils.errors import AdanecError

MAX_STRENGTH = 2
# The width of the feathered edge, as a fraction of the short side. It lies inside the mask's nonzero region.
FEATHER_FRACTION = 0.01
# Mask values below this are JPEG noise in black regions, and are set to 0.
MASK_NOISE_THRESHOLD = 0.1


def check_strength(strength: float) -> float:
    """Returns `strength` as a float, or raises AdanecError if it is outside [0, MAX_STRENGTH]."""
    if not isinstance(strength, Real) or not 0 <= strength <= MAX_STRENGTH:
        raise AdanecError(f"strength must be from 0 to {MAX_STRENGTH}, not {strength}.")
    return float(strength)


def check_short_side(short_side: int | None) -> None:
    """Raises AdanecError unless `short_side` is None or a positive integer."""
    if short_side is not None and not (isinstance(short_side, int | np.integer) and short_side >= 1):
        raise AdanecError(f"short_side must be an integer of at least 1, not {short_side!r}.")


def feather_mask(mask: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resizes the 2D `mask` to `height`×`width` and feathers its edges. Black pixels stay exactly 0."""
    mask_height, mask_width = mask.shape[:2]
    aspect_tolerance = 0.01 * mask_height * width + max(height, width)
    if abs(mask_height * width - mask_width * height) > aspect_tolerance:
        raise AdanecError(
            f"The mask is {mask_width}×{mask_height}, "
            f"which does not match the aspect ratio of the {width}×{height} image."
        )
    resized_mask = cv2.resize(mask, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
    resized_mask[resized_mask < MASK_NOISE_THRESHOLD] = 0
    if not resized_mask.any():
        raise AdanecError(f"The mask selects no pixel at the image's size of {width}×{height}.")
    feather_width = max(round(FEATHER_FRACTION * min(height, width)), 2)
    edge_distance = cv2.distanceTransform((resized_mask > 0).astype(np.uint8), cv2.DIST_L2, 3)
    edge_distance = edge_distance.clip(max=feather_width + 1)
    # Dividing by the local maximum gives full strength at the center of a region narrower than two edges.
    kernel = np.ones((2 * feather_width + 1,) * 2, np.uint8)
    return resized_mask * edge_distance / cv2.dilate(edge_distance, kernel).clip(1e-6)
