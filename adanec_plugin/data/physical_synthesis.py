"""Physically based reflection synthesis, which approximates what a camera records through glass.

The registered functions take the arguments that `synthesis.py` describes, and `clear_share`: the
probability that a sample has no reflection.
"""

import math

import cv2
import numpy as np
from numpy.random import Generator

from ..photo_io.pixels import from_float, to_float
from ..registry import SYNTHESES
from .synthesis import GAMMA, Blend, BlurRange

DEFAULT_CLEAR_SHARE = 0.2


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    """Returns a value in [`low`, `high`) whose logarithm is uniform."""
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def sample_color_gain(rng: Generator, log_std: float) -> np.ndarray:
    """Returns three log-normal RGB gains."""
    return np.exp(rng.normal(0, log_std, 3)).astype(np.float32)


def sample_coverage_mask(rng: Generator, image: np.ndarray) -> np.ndarray:
    """Returns a smooth H×W×1 mask in (0, 1), which varies the reflection strength across `image`."""
    coarse = rng.normal(rng.uniform(-0.5, 2), 2, rng.integers(2, 5, 2)).astype(np.float32)
    logits = cv2.resize(coarse, image.shape[1::-1], interpolation=cv2.INTER_CUBIC)
    return 1 / (1 + np.exp(-logits))[..., None]


def simulate_camera(
    transmission: np.ndarray, light: np.ndarray, rng: Generator, clear_share: float, gamma: float = GAMMA
) -> Blend:
    """Adds a reflection in linear space, then simulates sensor noise, quantization and JPEG compression.

    Args:
        transmission: H×W×3, gamma-encoded.
        light: The H×W×3 reflection, in linear space.
        rng: The source of all random values.
        clear_share: The probability of returning `transmission` unchanged.
        gamma: The exponent of the tone curve.
    """
    if rng.random() < clear_share:
        return Blend(transmission, np.zeros_like(transmission))
    alpha = 1 - 0.2 * rng.random() ** 2
    lq = (alpha ** (gamma / GAMMA) * transmission**gamma + light) ** (1 / gamma)
    if rng.random() < 0.25:
        lq += rng.standard_normal(lq.shape, np.float32) * rng.uniform(0, 0.008)
    quantized = from_float(lq)
    if rng.random() < 0.25:
        jpeg = cv2.imencode(".jpg", quantized, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(88, 99))])[1]
        quantized = np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR))
    return Blend(to_float(quantized), light.clip(0, 1) ** (1 / gamma), alpha)


def blur_and_ghost(light: np.ndarray, rng: Generator, blur: tuple[float, float]) -> np.ndarray:
    """Blurs H×W×3 `light` with a σ in the range `blur`, and adds a ghost with probability 0.3."""
    light = cv2.GaussianBlur(light, (0, 0), sample_log_uniform(rng, *blur))
    if rng.random() < 0.3:
        # The second glass surface reflects a weaker, shifted ghost.
        shift = np.hstack([np.eye(2), rng.uniform(-5, 5, (2, 1))])
        ghost = cv2.warpAffine(light, shift, light.shape[1::-1], borderMode=cv2.BORDER_REFLECT)
        light = light + rng.uniform(0.3, 0.9) * ghost
    return light


@SYNTHESES.register(name="physical")
def synthesize_physical(
    transmission: np.ndarray,
    source: np.ndarray,
    rng: Generator,
    blur: BlurRange,
    clear_share: float = DEFAULT_CLEAR_SHARE,
) -> Blend:
    """Adds a blurred, masked and tinted reflection in linear space."""
    # A higher exponent restores some of the contrast that the source image's tone curve compressed.
    light = blur_and_ghost(source ** rng.uniform(GAMMA, 3.5), rng, blur or (0.5, 6))
    light *= sample_coverage_mask(rng, light)
    strength = sample_log_uniform(rng, 0.015, 0.2) / max(float(light.mean()), 0.03)
    return simulate_camera(transmission, light * (strength * sample_color_gain(rng, 0.12)), rng, clear_share)


@SYNTHESES.register(name="camera")
def synthesize_camera(
    transmission: np.ndarray,
    source: np.ndarray,
    rng: Generator,
    blur: BlurRange,
    clear_share: float = DEFAULT_CLEAR_SHARE,
) -> Blend:
    """Extends `physical` with a random tone curve, and with reflections from faint and local to full-frame.

    Cameras compress shadows and highlights, so their values add as under a gamma below that of sRGB.
    """
    gamma = rng.uniform(1.3, 2.3)
    light = blur_and_ghost(source ** (gamma * rng.uniform(0.9, 1.7)), rng, blur or (0.4, 4))
    if rng.random() < 0.6:
        light *= sample_coverage_mask(rng, light) ** rng.uniform(1, 3)
    light *= sample_color_gain(rng, 0.1) / max(float(light.mean()), 0.02)
    level = float(transmission.mean()) / 1.3
    level_increase = sample_log_uniform(rng, 0.02, 0.22)
    # The strength at which a uniform reflection raises the mean level by `level_increase`.
    strength = (level + level_increase) ** gamma - level**gamma
    return simulate_camera(transmission, light * strength, rng, clear_share, gamma)


def extract_reflection(lq: np.ndarray, gt: np.ndarray) -> np.ndarray:
    """Estimates the H×W×3 reflection layer of a real pair. A slight blur hides its misalignment."""
    return cv2.GaussianBlur(lq**GAMMA - 0.9 * gt**GAMMA, (0, 0), 1).clip(0, 1) ** (1 / GAMMA)


@SYNTHESES.register(name="cut")
def synthesize_cut(
    transmission: np.ndarray,
    source: np.ndarray,
    rng: Generator,
    blur: BlurRange,
    clear_share: float = DEFAULT_CLEAR_SHARE,
) -> Blend:
    """Adds the real reflection `source`, from `extract_reflection`, with a random rotation and gain."""
    light = np.rot90(source, 2 * int(rng.integers(2))) ** GAMMA
    gain = sample_log_uniform(rng, 0.5, 1.6) * sample_color_gain(rng, 0.1)
    return simulate_camera(transmission, light * gain, rng, clear_share)
