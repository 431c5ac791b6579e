"""Published reflection synthesis methods. Images are H×W×3 floats in [0, 1].

Each registered function returns a `Blend`, or None to request other images, and takes:
    transmission: The reflection-free image.
    source: The image that the reflection is made from.
    rng: The source of all random values.
    blur: The range of the reflection's Gaussian σ, or None for the function's default.
"""

import math
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from ..registry import SYNTHESES

GAMMA = 2.2
VIGNETTE_SIDE = 560
# The truncated normal distributions of RDNet's red, green and blue gains.
RDNET_GAIN_MEAN = np.array([1.109, 1.106, 1.078])
RDNET_GAIN_STD = np.array([0.118, 0.115, 0.116])
RDNET_GAIN_MIN = np.array([0.82, 0.85, 0.85])
RDNET_GAIN_MAX = np.array([1.42, 1.35, 1.31])
BlurRange = tuple[float, float] | None


class Blend(NamedTuple):
    """A synthesized H×W×3 `lq` image and its reflection layer."""

    lq: np.ndarray
    reflection: np.ndarray
    # The transmittance of the glass.
    alpha: float = 1.0
    # The ground truth, if it differs from the `transmission` argument.
    gt: np.ndarray | None = None


def apply_ceil_blend(transmission: np.ndarray, source: np.ndarray, sigma: float) -> Blend:
    """Applies the blend of Fan et al. (2017), as implemented in ERRNet, with a Gaussian blur of `sigma`."""
    return apply_additive_blend(transmission, blur_reflection(source, 11, sigma))


def blur_reflection(source: np.ndarray, kernel_size: int, sigma: float) -> np.ndarray:
    """Applies a Gaussian blur with zero padding."""
    return cv2.GaussianBlur(source, (kernel_size, kernel_size), sigma, borderType=cv2.BORDER_CONSTANT)


def apply_screen_blend(transmission: np.ndarray, reflection: np.ndarray) -> Blend:
    """Computes T + R − T·R."""
    return Blend(transmission + reflection - transmission * reflection, reflection)


def apply_additive_blend(transmission: np.ndarray, reflection: np.ndarray) -> Blend:
    """Computes T + R, after subtracting 1.3 times the mean overflow of that sum from R."""
    excess = transmission + reflection - 1
    if count := int(np.count_nonzero(excess > 0)):
        reflection = (reflection - 1.3 * float(excess.clip(min=0).sum()) / count).clip(0, 1)
    return Blend((transmission + reflection).clip(0, 1), reflection)


@cache
def compute_vignette_profile(side: int) -> np.ndarray:
    """Returns the square root of a normal distribution's mass in `side` equal bins.

    The vignette of Zhang et al. is the outer product of two such profiles.
    """
    limit = 3 + 3.5 / VIGNETTE_SIDE
    mass = np.diff([math.erf(edge / math.sqrt(2)) for edge in np.linspace(-limit, limit, side + 1)])
    return np.sqrt(mass / mass.max()).astype(np.float32)


def get_vignette_side(side: int) -> int:
    """Returns the published vignette size, or a larger one if the image `side` exceeds 549."""
    return max(VIGNETTE_SIDE, side + 11)


def apply_zhang_blend(
    transmission: np.ndarray,
    source: np.ndarray,
    sigma: float,
    attenuation: float,
    alpha: float,
    vignette_offset: tuple[int, int],
) -> Blend:
    """Applies the blend of Zhang et al. (2018), in linear space.

    Args:
        transmission: The reflection-free image.
        source: The image that the reflection is made from.
        sigma: The standard deviation of the reflection's Gaussian blur.
        attenuation: The multiple of the mean overflow that is subtracted from the reflection.
        alpha: The transmittance of the glass.
        vignette_offset: The (row, column) at which the vignette is cropped.
    """
    light = transmission**GAMMA
    kernel_size = 2 * math.ceil(2 * sigma) + 1
    reflection = cv2.GaussianBlur(source**GAMMA, (kernel_size, kernel_size), sigma)
    excess = (light + reflection - 1).clip(min=0)
    mean_excess = np.divide(cv2.sumElems(excess), np.maximum(cv2.sumElems(np.sign(excess)), 1))[:3]
    reflection = (reflection - (attenuation * mean_excess).astype(np.float32)).clip(0, 1)
    rows, columns = (
        compute_vignette_profile(get_vignette_side(side))[start : start + side]
        for start, side in zip(vignette_offset, transmission.shape)
    )
    reflection *= np.outer(rows, columns)[..., None]
    return Blend(((alpha * light + reflection) ** (1 / GAMMA)).clip(0, 1), reflection ** (1 / GAMMA), alpha)


@SYNTHESES.register(name="ceil")
def synthesize_ceil(transmission: np.ndarray, source: np.ndarray, rng: Generator, blur: BlurRange) -> Blend:
    """Applies `apply_ceil_blend` with a random σ."""
    return apply_ceil_blend(transmission, source, rng.uniform(*(blur or (2, 5))))


@SYNTHESES.register(name="zhang")
def synthesize_zhang(
    transmission: np.ndarray, source: np.ndarray, rng: Generator, blur: BlurRange
) -> Blend | None:
    """Applies `apply_zhang_blend` with random parameters. Returns None if an image is too dark."""
    if source.mean() < transmission.mean() / 2:
        return None
    row, column = (int(rng.integers(get_vignette_side(side) - side - 10)) for side in transmission.shape[:2])
    sigma = rng.uniform(*(blur or (1, 5)))
    attenuation = rng.uniform(1.08, 1.18)
    alpha = rng.uniform(0.8, 1)
    blend = apply_zhang_blend(transmission, source, sigma, attenuation, alpha, (row, column))
    if min(transmission.max(), blend.reflection.max()) < 0.15 or blend.lq.max() < 0.1:
        return None
    return blend


@SYNTHESES.register(name="screen")
def synthesize_screen(transmission: np.ndarray, source: np.ndarray, rng: Generator, blur: BlurRange) -> Blend:
    """Computes T + R − T·R, as in Hu and Guo (2023), without attenuating the transmission."""
    reflection = cv2.GaussianBlur(source, (0, 0), rng.uniform(*(blur or (1, 4)))) * rng.uniform(0.3, 0.8)
    return apply_screen_blend(transmission, reflection)


def blur_randomly(source: np.ndarray, rng: Generator, blur: BlurRange) -> np.ndarray:
    """Blurs `source` with a random kernel size and a σ in the range `blur`."""
    kernel_size = int(rng.choice([5, 7, 9, 11], p=[0.1, 0.2, 0.3, 0.4]))
    sigma = rng.uniform(*(blur or (2, 5)))
    return blur_reflection(source, kernel_size, sigma)


@SYNTHESES.register(name="dsrnet")
def synthesize_dsrnet(
    transmission: np.ndarray,
    source: np.ndarray,
    rng: Generator,
    blur: BlurRange,
    screen_probability: float = 0.7,
) -> Blend:
    """Applies the blend of Hu and Guo (2023). The targets are the layers before attenuation."""
    reflection = blur_randomly(source, rng, blur)
    alpha = rng.uniform(0.8, 1)
    apply_blend = apply_screen_blend if rng.random() < screen_probability else apply_additive_blend
    blend = apply_blend(alpha * transmission, rng.uniform(0.4, 1) * reflection)
    return Blend(blend.lq, reflection, alpha)


@SYNTHESES.register(name="dsit")
def synthesize_dsit(transmission: np.ndarray, source: np.ndarray, rng: Generator, blur: BlurRange) -> Blend:
    """Applies DSRNet's synthesis, always with the screen blend."""
    return synthesize_dsrnet(transmission, source, rng, blur, screen_probability=1)


@SYNTHESES.register(name="rdnet")
def synthesize_rdnet(transmission: np.ndarray, source: np.ndarray, rng: Generator, blur: BlurRange) -> Blend:
    """Applies the blend of Zhao et al. (2025). Its RGB gains also scale `gt`, which may exceed 1."""
    gains = np.zeros(3)
    while (out_of_range := (gains < RDNET_GAIN_MIN) | (gains > RDNET_GAIN_MAX)).any():
        gains = np.where(out_of_range, rng.normal(RDNET_GAIN_MEAN, RDNET_GAIN_STD), gains)
    gt = transmission * gains.astype(np.float32)
    reflection = blur_randomly(source, rng, blur) * rng.uniform(0.4, 1)
    apply_blend = apply_screen_blend if rng.random() < 0.7 else apply_additive_blend
    return apply_blend(gt, reflection)._replace(gt=gt)


@SYNTHESES.register(name="none")
def synthesize_clean(transmission: np.ndarray, source: np.ndarray, rng: Generator, blur: BlurRange) -> Blend:
    """Adds no reflection: `lq` equals `gt`."""
    return Blend(transmission, np.zeros_like(transmission))


@SYNTHESES.register(name="faded")
def synthesize_faded(transmission: np.ndarray, source: np.ndarray, rng: Generator, blur: BlurRange) -> Blend:
    """Adds no reflection, but raises the black level of `lq` and `gt`, like haze or a matte finish."""
    black_level = (rng.uniform(0.01, 0.16) * np.exp(rng.normal(0, 0.2, 3))).astype(np.float32)
    lq = black_level + (1 - black_level) * transmission
    return Blend(lq, np.zeros_like(transmission), gt=lq)
