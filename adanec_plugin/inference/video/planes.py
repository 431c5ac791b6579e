"""The Y′CbCr planes of video frames. Corrections are applied to them directly, so the rest stays exact."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from av import VideoFrame
from av.video.reformatter import ColorRange

from ...photo_io.picture import Picture, apply_orientation, undo_orientation
from ...photo_io.tone import ToneCurve, build_transfer_tone

# H.273 matrix code -> the weights of red and blue in luma.
LUMA_WEIGHTS = {1: (0.2126, 0.0722), 5: (0.299, 0.114), 6: (0.299, 0.114), 9: (0.2627, 0.0593)}
# The signs of the 2×2 part of a display matrix -> the EXIF orientation with the same effect.
ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


def read_display_matrix(frame: VideoFrame) -> list[int] | None:
    """Returns the nine values that rotate or flip `frame` for display, if it has them."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    return np.frombuffer(side_data, np.int32).tolist() if side_data else None


def get_planes(frame: VideoFrame) -> list[np.ndarray]:
    """Returns views of the three planes of `frame`, as uint8 or uint16."""
    dtype = np.uint8 if frame.format.components[0].bits == 8 else np.uint16
    return [
        np.frombuffer(plane, dtype).reshape(plane.height, -1)[:, : plane.width] for plane in frame.planes[:3]
    ]


def shrink_plane(plane: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Resizes the 2D `plane` to the (height, width) `size`, as float32."""
    # OpenCV has a much faster kernel for a factor of exactly 2.
    while plane.shape[0] >= 2 * size[0] and not (plane.shape[0] % 2 or plane.shape[1] % 2):
        plane = cv2.resize(plane, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    interpolation = cv2.INTER_AREA if len(plane) >= size[0] else cv2.INTER_LINEAR
    return cv2.resize(plane.astype(np.float32), (size[1], size[0]), interpolation=interpolation)


@dataclass(frozen=True)
class FrameCoding:
    """How a stream's planes encode an upright RGB picture.

    A *signal* is h×w×3 float32 Y′CbCr in the stored orientation, with luma in [0, 1] and chroma around 0.
    """

    bit_depth: int
    is_full_range: bool
    luma_weights: tuple[float, float]
    orientation: int
    tone: ToneCurve | None

    @classmethod
    def from_frame(cls, frame: VideoFrame, display_matrix: list[int] | None) -> "FrameCoding":
        signs = tuple(np.sign(display_matrix)[[0, 1, 3, 4]]) if display_matrix else ()
        return cls(
            frame.format.components[0].bits,
            frame.color_range == ColorRange.JPEG or frame.format.name.startswith("yuvj"),
            # As players do, untagged video is read as BT.709 from 720 lines, and as BT.601 below.
            LUMA_WEIGHTS.get(frame.colorspace, LUMA_WEIGHTS[1 if frame.height >= 720 else 6]),
            ORIENTATIONS.get(signs, 1),  # type: ignore[arg-type]
            build_transfer_tone(frame.color_trc),
        )

    @cached_property
    def levels(self) -> list[tuple[int, int]]:
        """For each plane, the code value of a signal of 0, and the number of code values per unit."""
        step = 2 ** (self.bit_depth - 8)
        if self.is_full_range:
            return [(zero * step, 256 * step - 1) for zero in (0, 128, 128)]
        return [(16 * step, 219 * step), (128 * step, 224 * step), (128 * step, 224 * step)]

    @cached_property
    def rgb_to_signal(self) -> np.ndarray:
        red, blue = self.luma_weights
        luma = np.array([red, 1 - red - blue, blue])
        return np.array([luma, ([0, 0, 1] - luma) / (2 - 2 * blue), ([1, 0, 0] - luma) / (2 - 2 * red)])

    def read_signal(self, frame: VideoFrame, size: Sequence[int]) -> np.ndarray:
        """Returns the signal of `frame` at the (height, width) `size`."""
        planes = zip(get_planes(frame), self.levels)
        return cv2.merge([(shrink_plane(plane, size) - zero) / scale for plane, (zero, scale) in planes])

    def build_picture(self, signal: np.ndarray) -> Picture:
        """Returns the upright RGB picture of `signal`."""
        samples = cv2.transform(signal, np.linalg.inv(self.rgb_to_signal)).clip(0, 1)
        return Picture(apply_orientation(samples, self.orientation), 3, self.tone)

    def compute_residual(self, picture: Picture, pixels: np.ndarray) -> np.ndarray:
        """Returns the change of the signal that gives `picture` the RGB `pixels`."""
        change = picture.convert_to_samples(pixels) - picture.samples
        return cv2.transform(undo_orientation(change, self.orientation), self.rgb_to_signal)

    def apply_correction(
        self, frame: VideoFrame, signal: np.ndarray, correction: np.ndarray, masks: Sequence[np.ndarray]
    ) -> VideoFrame:
        """Returns a corrected copy of `frame`, by residual upsampling.

        Args:
            frame: The full-size frame.
            signal: Its h×w×3 signal.
            correction: h×w×4: the residual of `signal`, and the gain of the detail that `signal` lacks.
            masks: A factor on the change for each value of each plane, or no entries.
        """
        output = VideoFrame(frame.width, frame.height, frame.format.name)
        *residuals, detail_gain = cv2.split(correction)
        full_gain: np.ndarray = np.empty(0)
        for index, (plane, output_plane) in enumerate(zip(get_planes(frame), get_planes(output))):
            zero, scale = self.levels[index]
            offset = scale * (residuals[index] - detail_gain * signal[..., index]) - zero * detail_gain
            if full_gain.shape != plane.shape:
                full_gain = cv2.resize(detail_gain, plane.shape[::-1])
            change = cv2.resize(offset, plane.shape[::-1])
            values = plane.astype(np.float32)
            cv2.accumulateProduct(values, full_gain, change)
            if masks:
                change *= masks[index]
            values += change
            np.clip(values, 0, 2**self.bit_depth - 1, out=values)
            np.add(values, 0.5, out=output_plane, casting="unsafe")
        return output
