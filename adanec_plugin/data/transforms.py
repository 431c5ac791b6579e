"""Data augmentation for the images of one scene."""

import numpy as np
from numpy.random import Generator

from ..config.data import TrainingDataOptions
from ..photo_io.pixels import resize_image, to_float
from .synthesis import GAMMA


def rotate_on_canvas(pixels: np.ndarray, quarter_turns: int) -> np.ndarray:
    """Rotates H×W×3 `pixels` by multiples of 90° and keeps H×W, so a non-square image gets black borders."""
    if quarter_turns % 2 == 0:
        return np.rot90(pixels, quarter_turns)
    side = min(pixels.shape[:2])
    center = tuple(slice((length - side) // 2, (length - side) // 2 + side) for length in pixels.shape[:2])
    canvas = np.zeros_like(pixels)
    canvas[center] = np.rot90(pixels[center], quarter_turns)
    return canvas


def augment_images(
    images: list[np.ndarray], data_options: TrainingDataOptions, rng: Generator, stretch: bool = False
) -> list[np.ndarray]:
    """Applies the same random rotation, scale, crop, flip and color gain to all images of one scene.

    Args:
        images: H×W×3 arrays.
        data_options: The options under `datasets.train`.
        rng: The source of all random values.
        stretch: Resize the whole image to the crop size instead of cropping it.

    Returns:
        One crop×crop×3 float array per image.
    """
    crop_size = data_options.crop
    min_side, max_side = data_options.short_side
    short_side = max(int(rng.integers(min_side, max_side + 1)) // 2 * 2, crop_size)
    top_fraction, left_fraction, flip_value = rng.random(3)
    stops = data_options.colour_jitter * (rng.uniform(-1, 0.5) + rng.uniform(-0.2, 0.2, 3))
    gains = 2 ** (stops / GAMMA)
    quarter_turns = int(rng.integers(1, 4)) if data_options.turn and rng.random() < 0.5 else 0
    flips_vertically, is_transposed = rng.random(2) < 0.5 if data_options.use_rot else (False, False)
    crops = []
    for pixels in images:
        pixels = rotate_on_canvas(pixels, quarter_turns)
        if not stretch:
            # Crop before resizing, so that only the crop is resampled.
            side = max(round(crop_size * min(pixels.shape[:2]) / short_side), 1)
            top = int(top_fraction * (pixels.shape[0] - side + 1))
            left = int(left_fraction * (pixels.shape[1] - side + 1))
            pixels = pixels[top : top + side, left : left + side]
        crop = resize_image(pixels, crop_size, crop_size)
        if data_options.flip and flip_value < 0.5:
            crop = crop[:, ::-1]
        if flips_vertically:
            crop = crop[::-1]
        if is_transposed:
            crop = crop.transpose(1, 0, 2)
        crop = to_float(np.ascontiguousarray(crop))
        if data_options.colour_jitter:
            crop = np.minimum(crop * gains.astype(np.float32), 1)
        crops.append(crop)
    return crops
