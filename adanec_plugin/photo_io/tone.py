"""Transfer functions that differ from sRGB's: linear, PQ, HLG and unusual gammas."""

import io
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

# SMPTE ST 2084.
PQ_M1 = 2610 / 16384
PQ_M2 = 2523 / 32
PQ_C1 = 107 / 128
PQ_C2 = 2413 / 128
PQ_C3 = 2392 / 128
# BT.2408's diffuse white: 203 of 10,000 nits.
PQ_WHITE = 0.0203

# BT.2100.
HLG_A = 0.17883277
HLG_B = 0.28466892
HLG_C = 0.55991073
# Diffuse white, at a signal of 0.75.
HLG_WHITE = 0.26496

# A gamma in this range, such as ProPhoto's 1.8, is passed to the networks as if it were sRGB.
MIN_SRGB_LIKE_GAMMA = 1.7
MAX_SRGB_LIKE_GAMMA = 2.9


@dataclass(frozen=True)
class ToneCurve:
    """Converts between stored values and linear light, where 1 is diffuse white and highlights exceed it."""

    to_linear: Callable[[np.ndarray], np.ndarray]
    from_linear: Callable[[np.ndarray], np.ndarray]


def srgb_to_linear(values: np.ndarray) -> np.ndarray:
    """Decodes sRGB values in [0, 1]."""
    return np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)


def linear_to_srgb(linear: np.ndarray) -> np.ndarray:
    """Clips linear light to [0, 1] and encodes it as sRGB."""
    linear = linear.clip(0, 1)
    return np.where(linear <= 0.0031308, linear * 12.92, 1.055 * linear ** (1 / 2.4) - 0.055).clip(0, 1)


def pq_to_linear(values: np.ndarray) -> np.ndarray:
    """Decodes a perceptual quantizer (PQ) signal."""
    root = values ** (1 / PQ_M2)
    return ((root - PQ_C1).clip(0) / (PQ_C2 - PQ_C3 * root)) ** (1 / PQ_M1) / PQ_WHITE


def linear_to_pq(linear: np.ndarray) -> np.ndarray:
    """Encodes linear light as a PQ signal."""
    power = (linear.clip(0) * PQ_WHITE) ** PQ_M1
    return ((PQ_C1 + PQ_C2 * power) / (1 + PQ_C3 * power)) ** PQ_M2


def hlg_to_linear(values: np.ndarray) -> np.ndarray:
    """Decodes a hybrid log-gamma (HLG) signal."""
    return np.where(values <= 0.5, values**2 / 3, (np.exp((values - HLG_C) / HLG_A) + HLG_B) / 12) / HLG_WHITE


def linear_to_hlg(linear: np.ndarray) -> np.ndarray:
    """Encodes linear light as an HLG signal."""
    scaled = linear.clip(0) * HLG_WHITE
    return np.where(
        scaled <= 1 / 12, np.sqrt(3 * scaled), HLG_A * np.log((12 * scaled - HLG_B).clip(1e-6)) + HLG_C
    )


def build_linear_tone(white_level: float = 1) -> ToneCurve:
    """Builds the curve of linear samples whose diffuse white is `white_level`."""
    return ToneCurve(lambda values: values / white_level, lambda linear: linear * white_level)


def build_gamma_tone(gamma: float) -> ToneCurve | None:
    """Builds a power curve; None if `gamma` is sRGB-like or implausible."""
    if MIN_SRGB_LIKE_GAMMA < gamma < MAX_SRGB_LIKE_GAMMA or not 0.1 < gamma < 10:
        return None
    if abs(gamma - 1) < 0.05:
        return build_linear_tone()
    return ToneCurve(lambda values: values.clip(0) ** gamma, lambda linear: linear.clip(0) ** (1 / gamma))


def build_transfer_tone(transfer_code: int) -> ToneCurve | None:
    """Builds the curve of an H.273 transfer code, as in nclx and cICP; None if it is sRGB-like."""
    return {
        8: build_linear_tone(),
        16: ToneCurve(pq_to_linear, linear_to_pq),
        18: ToneCurve(hlg_to_linear, linear_to_hlg),
    }.get(transfer_code)


def get_profile_color_space(profile: bytes) -> bytes:
    """Returns the color space signature in an ICC profile's header, such as b"RGB " or b"GRAY"."""
    return profile[16:20]


@lru_cache(16)
def build_profile_tone(profile: bytes) -> ToneCurve | None:
    """Builds an ICC profile's curve from its cicp tag or its mid-gray response; None if it is sRGB-like."""
    mode = {b"RGB ": "RGB", b"GRAY": "L"}.get(get_profile_color_space(profile))
    if mode is None:
        return None
    if cicp_match := re.search(rb"cicp\0\0\0\0.(.)", profile, re.DOTALL):
        return build_transfer_tone(cicp_match[1][0])
    try:
        mid_gray = Image.new(mode, (1, 1), "#808080")
        srgb_profile = ImageCms.createProfile("sRGB")
        converted = ImageCms.profileToProfile(mid_gray, io.BytesIO(profile), srgb_profile, outputMode="RGB")
    except ImageCms.PyCMSError:
        return None
    linear = float(srgb_to_linear(np.asarray(converted)[0, 0, 1] / np.float32(255)))
    return build_gamma_tone(math.log(max(linear, 1e-6)) / math.log(128 / 255))
