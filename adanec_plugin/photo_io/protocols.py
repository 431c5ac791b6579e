"""The evaluation protocols of published papers: how test images are resized and outputs are quantized."""

import cv2
import numpy as np

from ..config.data import ScoringDataOptions
from .pixels import limit_short_side, resize_image


def resize_for_scoring(pixels: np.ndarray, scoring: ScoringDataOptions) -> np.ndarray:
    """Resizes an (H, W, 3) array to the size at which the protocol in `scoring` evaluates it."""
    height, width = pixels.shape[:2]
    current_side = min(height, width)
    max_side = scoring.side
    if max_side and current_side > max_side:
        if scoring.method == "antialiased":
            pixels = limit_short_side(pixels, max_side)
        elif scoring.method == "bilinear":
            size = [round(length * max_side / current_side) for length in (width, height)]
            pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR)
        else:
            size = [max(length * max_side // current_side // 2 * 2, 1) for length in (width, height)]
            pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_CUBIC)
    if scoring.protocol == "multiple32":
        pixels = resize_image(pixels, *(length // 32 * 32 or length for length in pixels.shape[:2]))
    return pixels


def quantize_for_scoring(output: np.ndarray, scoring: ScoringDataOptions) -> np.ndarray:
    """Truncate `output`, in [0, 1], to 8 bits under the `ragnet` protocol, as RAGNet's script does."""
    if scoring.protocol != "ragnet":
        return output
    # The epsilon keeps exact 8-bit values from being rounded down.
    return np.floor(output.clip(0, 1) * 255 + 1e-4) / 255
