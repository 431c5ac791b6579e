"""Reflection synthesis for whole batches, in PyTorch and without host synchronization.

Each registered function returns a batch of training pairs, and takes:
    base: The crops that provide the transmission.
    source: The crops that provide the reflection.
    blur: The range of the reflection's Gaussian σ, or None for the function's default.

All random values come from PyTorch's global generator, which the caller seeds.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..registry import BATCHED_SYNTHESES
from .synthesis import GAMMA, BlurRange


class ImagePairs(NamedTuple):
    """N×3×H×W RGB images in [0, 1]. For images without ground truth, `lq` equals `gt`."""

    lq: Tensor
    gt: Tensor


def sample_uniform(images: Tensor, low: float, high: float) -> Tensor:
    """Returns N×1×1×1 values in [`low`, `high`), one per image, on the device of `images`."""
    return torch.empty(len(images), 1, 1, 1, device=images.device).uniform_(low, high)


def sample_log_uniform(images: Tensor, low: float, high: float) -> Tensor:
    """Returns N×1×1×1 values in [`low`, `high`) whose logarithm is uniform."""
    return sample_uniform(images, math.log(low), math.log(high)).exp()


def sample_flags(images: Tensor, probability: float) -> Tensor:
    """Returns N×1×1×1 booleans that are true with `probability`."""
    return sample_uniform(images, 0, 1) < probability


def sample_color_gain(images: Tensor, log_std: float) -> Tensor:
    """Returns N×3×1×1 log-normal RGB gains."""
    return torch.empty(len(images), 3, 1, 1, device=images.device).log_normal_(0, log_std)


def sample_transmittance(images: Tensor) -> Tensor:
    """Returns the N×3×1×1 fraction of light that the glass transmits."""
    attenuation = 0.22 * sample_uniform(images, 0, 1) ** 2
    return ((1 - attenuation) * sample_color_gain(images, 0.012)).clamp(max=1)


def get_coordinates(height: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the pixel centers in [-1, 1], as 1×1×1×W and 1×1×H×1."""
    x = torch.linspace(1 / width - 1, 1 - 1 / width, width, device=device)
    y = torch.linspace(1 / height - 1, 1 - 1 / height, height, device=device)
    return x.view(1, 1, 1, -1), y.view(1, 1, -1, 1)


def sample_coverage_mask(images: Tensor) -> Tensor:
    """Returns an N×1×H×W reflection mask: a smooth field in 50% of the samples, a half-plane in 15%."""
    noise = 2 * torch.randn(len(images), 1, 4, 4, device=images.device) + sample_uniform(images, -1, 2)
    mask = F.interpolate(noise, images.shape[2:], mode="bicubic").sigmoid() ** sample_uniform(images, 1, 2.5)
    x, y = get_coordinates(images.shape[2], images.shape[3], images.device)
    angle = sample_uniform(images, 0, 2 * math.pi)
    distance = x * angle.cos() + y * angle.sin() + sample_uniform(images, -0.6, 0.6)
    half_plane = (distance / sample_log_uniform(images, 0.004, 0.1)).sigmoid()
    mask = torch.where(sample_flags(images, 0.5), mask, 1.0)
    return mask * torch.where(sample_flags(images, 0.15), half_plane, 1.0)


def blur_images(images: Tensor, sigma: Tensor, radius: float = math.inf) -> Tensor:
    """Applies a Gaussian of N×1×1×1 `sigma`, truncated at `radius` pixels and normalized at the borders."""

    def build_matrix(size: int) -> Tensor:
        positions = torch.arange(size, device=images.device, dtype=images.dtype)
        distances = (positions[:, None] - positions).abs()
        exponents = (-0.5 * distances.square()).masked_fill(distances > radius, -math.inf)
        return (exponents / sigma.square()).softmax(3)

    return build_matrix(images.shape[2]) @ images @ build_matrix(images.shape[3]).mT


def add_ghost(images: Tensor) -> Tensor:
    """In 30% of the N×3×H×W `images`, mixes in the shifted reflection from the second glass surface."""
    x, y = get_coordinates(images.shape[2], images.shape[3], images.device)
    x = x + sample_uniform(images, -0.06, 0.06)
    y = y + sample_uniform(images, -0.06, 0.06)
    grid = torch.stack(torch.broadcast_tensors(x, y), 4)[:, 0]
    ghost = F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
    return images.lerp(ghost, sample_flags(images, 0.3) * sample_uniform(images, 0.2, 0.5))


def degrade_transmission(images: Tensor) -> Tensor:
    """Adds defocus and sensor noise to some N×3×H×W `images`. Both are part of the ground truth."""
    sigma = torch.where(sample_flags(images, 0.15), sample_uniform(images, 0.5, 2), 0.1)
    noise_std = sample_uniform(images, 0, 0.012) * sample_flags(images, 0.3)
    return (blur_images(images, sigma) + noise_std * torch.randn_like(images)).clamp(0, 1)


def add_reflected_light(transmission: Tensor, source: Tensor, blur: BlurRange, max_increase: float) -> Tensor:
    """Adds `source` under a random tone curve, which raises the mean level by 0.015 to `max_increase`."""
    gamma = sample_uniform(transmission, 1.2, 2.3)
    light = source ** (gamma * sample_uniform(source, 0.9, 1.9))
    light = add_ghost(blur_images(light, sample_log_uniform(light, *(blur or (0.3, 6)))))
    light = light * sample_color_gain(light, 0.1)
    light = light / light.mean((1, 2, 3), True).clamp(min=0.03) * sample_coverage_mask(light)
    level = transmission.mean((1, 2, 3), True) / 1.3
    level_increase = sample_log_uniform(light, 0.015, max_increase)
    light = light * ((level + level_increase) ** gamma - level**gamma)
    return (transmission**gamma + light) ** (1 / gamma)


@BATCHED_SYNTHESES.register
def blend_physical(base: ImagePairs, source: ImagePairs, blur: BlurRange) -> ImagePairs:
    """Adds transmitted and reflected light. The reflection ranges from faint and local to full-frame."""
    gt = degrade_transmission(base.gt)
    return ImagePairs(add_reflected_light(sample_transmittance(gt) * gt, source.gt, blur, 0.28), gt)


@BATCHED_SYNTHESES.register
def blend_screen(base: ImagePairs, source: ImagePairs, blur: BlurRange) -> ImagePairs:
    """Computes T + R − T·R (Hu and Guo, 2023), with ghosting and partial coverage."""
    gt = degrade_transmission(base.gt)
    reflection = add_ghost(blur_images(source.gt, sample_log_uniform(gt, *(blur or (0.5, 5)))))
    reflection = reflection * sample_uniform(gt, 0.15, 0.8) * sample_coverage_mask(gt).sqrt()
    transmission = gt * sample_uniform(gt, 0.8, 1)
    return ImagePairs(transmission + reflection - transmission * reflection, gt)


@BATCHED_SYNTHESES.register
def blend_ceil(base: ImagePairs, source: ImagePairs, blur: BlurRange) -> ImagePairs:
    """Adds a blurred reflection, reduced by 1.3 times the mean overflow of the sum (Fan et al., 2017)."""
    reflection = blur_images(source.gt, sample_uniform(source.gt, *(blur or (2, 5))), radius=5)
    overflow = (base.gt + reflection - 1).clamp(min=0)
    overflow_count = (overflow > 0).sum((1, 2, 3), True).clamp(min=1)
    mean_overflow = overflow.sum((1, 2, 3), True) / overflow_count
    return ImagePairs(base.gt + (reflection - 1.3 * mean_overflow).clamp(0, 1), base.gt)


@BATCHED_SYNTHESES.register
def blend_transplant(base: ImagePairs, source: ImagePairs, blur: BlurRange) -> ImagePairs:
    """Transfers the reflection of the real pairs in `source` to `base`. Blur hides their misalignment."""
    gt = degrade_transmission(base.gt)
    light = source.lq**GAMMA - 0.9 * source.gt**GAMMA
    light = blur_images(light, sample_uniform(gt, *(blur or (0.7, 2)))).clamp(min=0)
    light = light * sample_log_uniform(gt, 0.5, 1.6) * sample_color_gain(gt, 0.08)
    return ImagePairs(((sample_transmittance(gt) * gt) ** GAMMA + light) ** (1 / GAMMA), gt)


@BATCHED_SYNTHESES.register
def vary_reflection(base: ImagePairs, source: ImagePairs, blur: BlurRange) -> ImagePairs:
    """Augments real pairs: scales the reflection in 40% of the samples, and adds a synthetic one in 25%."""
    strength = torch.where(sample_flags(base.lq, 0.4), sample_uniform(base.lq, 0.4, 1.3), 1.0)
    lq = base.gt.lerp(base.lq, strength).clamp(0, 1)
    lq = torch.where(sample_flags(lq, 0.25), add_reflected_light(lq, source.gt, blur, 0.12), lq)
    return ImagePairs(lq, base.gt)


@BATCHED_SYNTHESES.register
def keep_clean(base: ImagePairs, source: ImagePairs, blur: BlurRange) -> ImagePairs:
    """Adds no reflection: `lq` equals `gt`."""
    gt = degrade_transmission(base.gt)
    return ImagePairs(gt, gt)
