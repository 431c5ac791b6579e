"""Terms that several losses share. Each `compute_*` function maps N×C×H×W tensors to N values."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

# RAGNet's published exclusion loss divides by zero if the reflection is constant.
MIN_EDGE_MAGNITUDE = 1e-6
# The fourth root in the exclusion loss has an infinite derivative at zero.
MIN_OVERLAP = 1e-16


def average_per_sample(values: Tensor) -> Tensor:
    """Averages N×C×H×W `values` to N values."""
    return values.mean((1, 2, 3))


def sum_terms(terms: Sequence[Tensor]) -> Tensor:
    """Returns the elementwise sum of `terms`, which have the same shape."""
    return torch.stack(list(terms)).sum(0)


def compute_l1(output: Tensor, gt: Tensor) -> Tensor:
    """Computes the mean absolute error of each sample."""
    return average_per_sample((output - gt).abs())


def compute_mse(output: Tensor, gt: Tensor) -> Tensor:
    """Computes the mean squared error of each sample."""
    return average_per_sample((output - gt).square())


def compute_edge_l1(output: Tensor, gt: Tensor) -> Tensor:
    """Computes the gradient loss: the L1 error of the vertical plus the horizontal finite differences."""
    error = output - gt
    return average_per_sample(error.diff(dim=2).abs()) + average_per_sample(error.diff(dim=3).abs())


def compute_pixel_loss(output: Tensor, gt: Tensor, mse_weight: float, edge_weight: float) -> Tensor:
    """Computes the weighted sum of the mean squared error and the gradient loss."""
    return mse_weight * compute_mse(output, gt) + edge_weight * compute_edge_l1(output, gt)


def compute_exclusion(transmission: Tensor, reflection: Tensor, epsilon: float = 0) -> Tensor:
    """Computes the exclusion loss: the overlap of the two layers' image gradients, at three scales.

    Args:
        transmission: The predicted transmission.
        reflection: The predicted reflection.
        epsilon: Added to the reflection's mean gradient magnitude, and to each overlap before its root.
    """
    overlaps = []
    for _ in range(3):
        for axis in (2, 3):
            transmission_edges = transmission.diff(dim=axis)
            reflection_edges = reflection.diff(dim=axis)
            edge_scale = (
                2
                * average_per_sample(transmission_edges.abs())
                / (average_per_sample(reflection_edges.abs()) + epsilon).clamp(min=MIN_EDGE_MAGNITUDE)
            )
            # The published 2·sigmoid(x) − 1 equals tanh(x / 2).
            transmission_response = (transmission_edges / 2).tanh()
            reflection_response = (edge_scale.view(-1, 1, 1, 1) * reflection_edges / 2).tanh()
            overlap = average_per_sample((transmission_response * reflection_response).square())
            overlaps.append((overlap + epsilon).clamp(min=MIN_OVERLAP) ** 0.25)
        transmission = F.interpolate(transmission, scale_factor=0.5, mode="bilinear")
        reflection = F.interpolate(reflection, scale_factor=0.5, mode="bilinear")
    return sum_terms(overlaps) / len(overlaps)
