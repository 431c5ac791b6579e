"""One decoded image of a file: its stored samples, and their conversion to and from the network's RGB."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from .pixels import from_float, to_float
from .tone import ToneCurve, linear_to_srgb, srgb_to_linear

# EXIF orientation -> (counterclockwise quarter turns, whether a horizontal flip precedes them).
ORIENTATION_TRANSFORMS = {
    2: (0, True),
    3: (2, False),
    4: (2, True),
    5: (1, True),
    6: (3, False),
    7: (3, True),
    8: (1, False),
}


def apply_orientation(samples: np.ndarray, orientation: int) -> np.ndarray:
    """Rotates and flips stored (H, W) or (H, W, C) samples to upright. The result has a channel axis."""
    quarter_turns, is_flipped = ORIENTATION_TRANSFORMS.get(orientation, (0, False))
    samples = np.atleast_3d(samples)
    if is_flipped:
        samples = samples[:, ::-1]
    elif quarter_turns and samples.shape[2] == 3 and samples.dtype == np.uint8:
        # The usual case for portrait photos. OpenCV rotates them several times faster than NumPy.
        return cv2.rotate(np.ascontiguousarray(samples), 3 - quarter_turns)
    return np.ascontiguousarray(np.rot90(samples, quarter_turns))


def undo_orientation(samples: np.ndarray, orientation: int) -> np.ndarray:
    """Inverts `apply_orientation`. Every orientation but 6 and 8 is its own inverse."""
    return apply_orientation(samples, {6: 8, 8: 6}.get(orientation, orientation))


def count_color_channels(samples: np.ndarray) -> int:
    """Returns 1 for gray and 3 for RGB (H, W, C) samples, either of which may have alpha."""
    return 1 if samples.shape[2] < 3 else 3


@dataclass
class Picture:
    """A decoded, upright image in its file's own encoding.

    Attributes:
        samples: (H, W, C) array: the color channels, then alpha and any other channels.
        color_count: Number of color channels, 1 or 3.
        tone: The transfer function, or None if it is close to sRGB's.
        premultiplied: Whether the colors are multiplied by the channel that follows them.
        has_unspecified_channel: Whether the channel after the colors is declared not to be alpha.
        transparency_mask: (H, W) booleans, True where opaque, if the file stores them apart from `samples`.
    """

    samples: np.ndarray
    color_count: int
    tone: ToneCurve | None = None
    premultiplied: bool = False
    has_unspecified_channel: bool = False
    transparency_mask: np.ndarray | None = None

    @classmethod
    def from_samples(
        cls, samples: np.ndarray, orientation: int = 1, tone: ToneCurve | None = None
    ) -> "Picture":
        """Builds a picture from gray or RGB samples, with or without alpha, stored in `orientation`."""
        samples = apply_orientation(samples, orientation)
        return cls(samples, count_color_channels(samples), tone)

    @property
    def needs_conversion(self) -> bool:
        """False if the color samples are unsigned integers that a network can take as they are."""
        return self.samples.dtype.kind != "u" or bool(self.tone or self.premultiplied)

    @property
    def premultiplied_alpha(self) -> np.ndarray | float:
        """The factor in the stored colors: (H, W, 1) alpha if they are premultiplied, else 1."""
        return to_float(self.samples[..., self.color_count, None]).clip(1e-6) if self.premultiplied else 1.0

    def get_alpha(self) -> np.ndarray | None:
        """Returns the (H, W) opacity in [0, 1], or None without transparency."""
        if self.transparency_mask is not None:
            return self.transparency_mask.astype(np.float32)
        if self.samples.shape[2] == self.color_count or self.has_unspecified_channel:
            return None
        return to_float(self.samples[..., self.color_count])

    def composite_on_white(self, pixels: np.ndarray) -> np.ndarray:
        """Returns (H, W, 3) `pixels` as a viewer shows them under this picture's alpha."""
        alpha = self.get_alpha()
        return pixels if alpha is None else 1 - alpha[..., None] * (1 - to_float(pixels))

    def get_unpremultiplied_colors(self) -> np.ndarray:
        """Returns (H, W, color_count) floats, in linear light if `tone` is set."""
        colors = to_float(self.samples[..., : self.color_count]) / self.premultiplied_alpha
        return self.tone.to_linear(colors) if self.tone else colors

    @cached_property
    def pixels(self) -> np.ndarray:
        """(H, W, 3) RGB with an sRGB-like transfer function: uint8, uint16, or floats in [0, 1]."""
        if not self.needs_conversion:
            colors = self.samples[..., : self.color_count]
        elif self.tone:
            colors = linear_to_srgb(self.get_unpremultiplied_colors())
        else:
            colors = self.get_unpremultiplied_colors().clip(0, 1)
        return np.ascontiguousarray(colors if self.color_count == 3 else colors[..., [0, 0, 0]])

    def convert_to_samples(self, pixels: np.ndarray) -> np.ndarray:
        """Converts edited (H, W, 3) `pixels` to the encoding of `samples`. Unchanged values stay exact."""
        if pixels is self.pixels:
            return self.samples
        stored_colors, extra_channels = np.split(self.samples, [self.color_count], 2)
        dtype = stored_colors.dtype
        old_pixels = self.pixels[..., : self.color_count]
        new_pixels = pixels if self.color_count == 3 else pixels.mean(2, keepdims=True, dtype=np.float64)
        if self.needs_conversion:
            # Only the difference is applied, which preserves highlights beyond the network's range.
            linearize = srgb_to_linear if self.tone else np.asarray
            colors = self.get_unpremultiplied_colors() + linearize(new_pixels.astype(np.float32))
            colors = colors - linearize(old_pixels)
            if self.tone:
                colors = self.tone.from_linear(colors)
            colors = colors * self.premultiplied_alpha
            colors = from_float(colors, dtype) if dtype.kind == "u" else colors.astype(dtype)
            colors = np.where(new_pixels == old_pixels, stored_colors, colors)
        else:
            colors = new_pixels if self.color_count == 3 else np.rint(new_pixels).astype(dtype)
        return np.dstack([colors, extra_channels]) if extra_channels.size else colors
