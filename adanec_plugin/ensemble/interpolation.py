"""Network interpolation (NI): one expert whose parameters are the weighted sum of several experts'."""

import copy
from collections.abc import Callable, Sequence
from itertools import combinations

import torch
from torch import Tensor, nn

from ..utils.errors import AdanecError
from .ensemble import Ensemble, ExpertMetadata
from .expert import Expert

MIN_COSINE = 0.5


def compute_weight_cosine(first: Expert, second: Expert) -> float:
    """Returns the cosine similarity of the weight matrices, or of all parameters if there are none.

    Tensors that are equal in both experts are ignored: they were frozen, so they do not show whether the
    others had the same initialization.
    """
    pairs = [(a, b) for a, b in zip(first.parameters(), second.parameters()) if not torch.equal(a, b)]
    pairs = [(a, b) for a, b in pairs if a.ndim > 1] or pairs
    if not pairs:
        return 1.0
    vectors = ((a.flatten(), b.flatten()) for a, b in pairs)
    products = [[a.dot(b).item(), a.dot(a).item(), b.dot(b).item()] for a, b in vectors]
    dot_product, first_squared_norm, second_squared_norm = torch.tensor(products).sum(0)
    return float((dot_product / (first_squared_norm * second_squared_norm).sqrt()).nan_to_num(0))


def describe_incompatibility(
    metadata: ExpertMetadata, expert: Expert, other_metadata: ExpertMetadata, other: Expert
) -> str | None:
    """Returns the reason why `expert` and `other` cannot be interpolated, or None if they can."""
    if metadata.architecture != other_metadata.architecture:
        return "they are different networks"
    if metadata.short_side != other_metadata.short_side:
        return "they run at different scales"
    if any(taps.prior is not other.priors[name].prior for name, taps in expert.priors.items()):
        return "their priors have different weights"
    if metadata.origin and other_metadata.origin and metadata.origin != other_metadata.origin:
        return "they were trained from different initial weights"
    cosine = compute_weight_cosine(expert, other)
    if cosine < MIN_COSINE:
        return f"the cosine between their weights is {cosine:.2f}"
    return None


@torch.no_grad()
def find_interpolation_error(model: Ensemble) -> str | None:
    """Returns an error message if `model` does not support network interpolation, and otherwise None."""
    if model.router.reads_outputs or model.router.spatial:
        return (
            "This model's router reads the experts' outputs or weighs each pixel, which network "
            "interpolation cannot do, so use output fusion."
        )
    for first, second in combinations(zip(model.metadata.experts, model.experts), 2):
        if reason := describe_incompatibility(*first, *second):
            return (
                "Network interpolation needs experts fine-tuned from one starting point, but "
                f"'{first[0].name}' and '{second[0].name}' are not: {reason}, so use output fusion."
            )
    return None


def require_interpolation(model: Ensemble) -> None:
    """Raises `AdanecError` if `model` does not support network interpolation."""
    if message := find_interpolation_error(model):
        raise AdanecError(message)


@torch.no_grad()
def interpolate_experts(
    experts: Sequence[Expert],
    weights: Sequence[float],
    allocate: Callable[[Tensor], Tensor] = torch.empty_like,
) -> Expert:
    """Returns an expert whose parameters and buffers are the weighted sums of those of `experts`.

    Args:
        experts: Networks of one architecture.
        weights: One per expert. An extra last weight, for the unchanged input, is dropped, and the others
            are renormalized.
        allocate: Returns an uninitialized tensor like its argument, to store one sum.
    """
    if len(weights) > len(experts):
        expert_weight_sum = sum(weights[:-1])
        weights = [
            weight / expert_weight_sum if expert_weight_sum else 1 / len(experts) for weight in weights[:-1]
        ]
    # Some layers store tensors that they recompute from their parameters before each use, as weight_norm
    # does. `deepcopy` needs those detached.
    derived_tensors = (
        value for layer in experts[0].modules() for value in vars(layer).values() if isinstance(value, Tensor)
    )
    memo = {id(value): value.detach() for value in derived_tensors}
    for first, *others in zip(*([*expert.parameters(), *expert.buffers()] for expert in experts)):
        if first.is_floating_point():
            total = torch.mul(first, weights[0], out=allocate(first))
            for other, weight in zip(others, weights[1:]):
                total.add_(other, alpha=weight)
            memo[id(first)] = nn.Parameter(total, False) if isinstance(first, nn.Parameter) else total
    return copy.deepcopy(experts[0], memo=memo)
