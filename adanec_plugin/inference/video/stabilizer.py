"""Runs the model on key frames only, and moves its corrections along the optical flow to the others."""

import math
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cv2
import numpy as np

# The range of the number of frames between key frames.
MIN_KEY_INTERVAL = 6
MAX_KEY_INTERVAL = 15
# A frame becomes a key frame if the last one leaves this mean luma error, or this fraction uncovered.
MAX_MEAN_ERROR = 0.012
MAX_UNCOVERED_FRACTION = 0.2
# Consecutive frames are in different shots if their luma error exceeds both of these: an absolute one, and
# one relative to their contrast.
MIN_CUT_ERROR = 0.015
MIN_RELATIVE_CUT_ERROR = 0.4
# At this local luma error, a moved correction has half its weight.
ERROR_SCALE = 0.015
# The weight of the previous key frame's correction in a new one's, where they show the same content.
HISTORY_WEIGHT = 0.4
# The gate's judgments are averaged with this time constant. The decision changes at these two averages.
GATE_SECONDS = 1.5
GATE_THRESHOLDS = (0.25, 0.75)
MIN_SHOT_SECONDS = 0.2
FLOW_SHORT_SIDE = 160
# (h×w×3 signal, whether to clean it even if it is judged clean) -> (h×w×4 correction, the judgment).
PredictFunction = Callable[[np.ndarray, bool], tuple[np.ndarray, bool]]


@dataclass
class Frame:
    """A decoded frame. `correction` is set for key frames, in the format of `apply_correction`."""

    source: Any
    seconds: float
    signal: np.ndarray
    correction: np.ndarray | None = None

    @cached_property
    def luma(self) -> np.ndarray:
        """The uint8 luma for the optical flow, which needs 32 pixels on each side."""
        scale = min(FLOW_SHORT_SIDE / min(self.signal.shape[:2]), 1)
        size = [max(round(side * scale), 32) for side in self.signal.shape[1::-1]]
        luma = cv2.resize(self.signal[..., 0], size, interpolation=cv2.INTER_AREA)
        return cv2.convertScaleAbs(cv2.GaussianBlur(luma, (0, 0), 0.7), alpha=255)


class Motion:
    """The optical flow from each pixel of `frame` to its position in `key_frame`."""

    def __init__(self, flow_estimator: cv2.DISOpticalFlow, frame: Frame, key_frame: Frame) -> None:
        self.key_frame = key_frame
        self.flow = flow_estimator.calc(frame.luma, key_frame.luma, None)  # type: ignore[call-overload]
        self.coverage = self.warp_image(np.ones(frame.luma.shape, np.float32), cv2.BORDER_CONSTANT)
        difference = cv2.absdiff(self.warp_image(key_frame.luma), frame.luma) * (self.coverage / 255)
        self.mean_error = float(difference.sum() / max(self.coverage.sum(), 1))
        self.local_error = cv2.blur(difference, (15, 15))

    def warp_image(self, image: np.ndarray, border: int = cv2.BORDER_REPLICATE) -> np.ndarray:
        """Moves `image`, of any size, from the key frame's positions to the frame's."""
        flow = self.flow
        if image.shape[:2] != flow.shape[:2]:
            scales = np.divide(image.shape[1::-1], flow.shape[1::-1])
            flow = cv2.resize(cv2.transform(flow, np.diag(scales)), image.shape[1::-1])
        return cv2.remap(image, flow, None, cv2.INTER_LINEAR | cv2.WARP_RELATIVE_MAP, borderMode=border)  # type: ignore[call-overload]

    def get_confidence(self) -> np.ndarray:
        """Returns a map in (0, 1] of how well the key frame explains each pixel."""
        # The blur hides the edge of the covered region.
        coverage = (2 * cv2.blur(self.coverage, (15, 15)) - 1).clip(1e-3)
        return coverage / (1 + np.square(self.local_error / ERROR_SCALE))

    def move_correction(self) -> np.ndarray:
        assert self.key_frame.correction is not None
        return self.warp_image(self.key_frame.correction)


def blend_corrections(first: np.ndarray, second: np.ndarray, second_weight: np.ndarray) -> np.ndarray:
    """Interpolates two h×w×4 corrections by a 2D weight map of any size."""
    weight = cv2.resize(second_weight, first.shape[1::-1])
    return cv2.blendLinear(first, second, 1 - weight, weight)


class Stabilizer:
    """Computes a temporally stable correction for each frame of a video.

    Averaging the corrections of key frames also averages their routing. It keeps at most `MAX_KEY_INTERVAL`
    frames.
    """

    def __init__(self, predict: PredictFunction) -> None:
        self.predict = predict
        self.flow_estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
        self.flow_estimator.setFinestScale(1)
        # The running mean of the gate's judgments in this shot, where 1 is clean, and the decision.
        self.clean_score = 0.0
        self.is_clean = False
        self.judgment_count = 0
        self.cut_seconds = -math.inf

    def estimate_motion(self, frame: Frame, key_frame: Frame) -> Motion:
        return Motion(self.flow_estimator, frame, key_frame)

    def is_cut(self, frame: Frame, previous_frame: Frame) -> bool:
        """Returns whether motion and a change of exposure fail to explain the difference of two frames."""
        contrast = frame.luma.std()
        gain = contrast / max(previous_frame.luma.std(), 1)
        offset = frame.luma.mean() - gain * previous_frame.luma.mean()
        matched_frame = copy(previous_frame)
        matched_frame.luma = (gain * previous_frame.luma + offset).clip(0, 255).astype(np.uint8)
        error = self.estimate_motion(frame, matched_frame).mean_error
        return error > max(MIN_CUT_ERROR, MIN_RELATIVE_CUT_ERROR * contrast / 255)

    def start_shot(self, frame: Frame) -> tuple[Frame, np.ndarray]:
        """Makes `frame` a key frame with no history."""
        # Fast motion can look like a series of cuts, which must not toggle the decision.
        is_brief = 0 < frame.seconds - self.cut_seconds < MIN_SHOT_SECONDS
        self.cut_seconds = frame.seconds
        frame.correction, looks_clean = self.predict(frame.signal, is_brief and not self.is_clean)
        if not is_brief:
            self.is_clean = looks_clean
        elif self.is_clean:
            frame.correction = np.zeros_like(frame.correction)
        self.clean_score = float(self.is_clean)
        self.judgment_count = 1
        return frame, frame.correction

    def add_key_frame(self, frame: Frame, motion: Motion) -> np.ndarray:
        """Runs the model on `frame`, and returns its average with the previous key frame's correction."""
        correction, looks_clean = self.predict(frame.signal, not self.is_clean)
        weight = 1 - math.exp(-abs(frame.seconds - motion.key_frame.seconds) / GATE_SECONDS)
        self.judgment_count += 1
        self.clean_score += min(max(weight, 1 / self.judgment_count), 0.5) * (looks_clean - self.clean_score)
        self.is_clean = self.clean_score > GATE_THRESHOLDS[0 if self.is_clean else 1]
        if self.is_clean:
            return np.zeros_like(correction)
        return blend_corrections(
            correction, motion.move_correction(), HISTORY_WEIGHT * motion.get_confidence()
        )

    def finish_segment(self, segment: list[tuple[Frame, Motion]]) -> Iterator[tuple[Frame, np.ndarray]]:
        """Makes the last frame of `segment` a key frame, and interpolates the others' corrections."""
        if not segment:
            return
        key_frame, key_motion = segment[-1]
        key_frame.correction = self.add_key_frame(key_frame, key_motion)
        for index, (frame, backward) in enumerate(segment[:-1], 1):
            forward = self.estimate_motion(frame, key_frame)
            backward_weight = (len(segment) - index) * backward.get_confidence()
            forward_weight = index * forward.get_confidence()
            weight = forward_weight / (forward_weight + backward_weight)
            yield frame, blend_corrections(backward.move_correction(), forward.move_correction(), weight)
        yield key_frame, key_frame.correction

    def correct_frames(self, frames: Iterable[Frame]) -> Iterator[tuple[Frame, np.ndarray]]:
        """Yields each of `frames`, in order, with its correction."""
        key_frame = None
        # The frames since `key_frame`, each with its motion to that.
        segment: list[tuple[Frame, Motion]] = []
        for frame in frames:
            motion = self.estimate_motion(frame, key_frame) if key_frame else None
            previous_frame = segment[-1][0] if segment else key_frame
            if not (motion and previous_frame) or (
                motion.mean_error > MIN_CUT_ERROR and self.is_cut(frame, previous_frame)
            ):
                yield from self.finish_segment(segment)
                yield self.start_shot(frame)
                key_frame = frame
                segment = []
                continue
            segment.append((frame, motion))
            has_changed = (
                motion.mean_error > MAX_MEAN_ERROR or 1 - motion.coverage.mean() > MAX_UNCOVERED_FRACTION
            )
            if len(segment) >= (MIN_KEY_INTERVAL if has_changed else MAX_KEY_INTERVAL):
                yield from self.finish_segment(segment)
                key_frame = frame
                segment = []
        yield from self.finish_segment(segment)
