"""The interface of the routers, which predict the weights of the experts."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from torch import Tensor

from ..priors.base_prior import Features
from ..priors.cache import PriorConsumer
from ..registry import ARCHS
from ..utils.errors import AdanecError

Mode = Literal["of", "ni"]


class Router(PriorConsumer):
    """The base class of routers. The routers of the AdaNEC paper use the defaults of the attributes below."""

    # Whether `forward` receives the experts' outputs.
    reads_outputs = False
    # Whether the unchanged input is an additional, last choice.
    keeps_input = False
    # Whether the logits are N×choices×h×w maps.
    spatial = False
    # If the input's weight exceeds this threshold, the image counts as reflection-free and is not changed.
    clear_above: float | None = None
    # Whether it is trained only on the domain of its last expert.
    learns_last_only = False
    # How `remove` combines the experts unless a mode is given: output fusion or network interpolation.
    default_mode: Mode = "of"

    def forward(self, lq: Tensor, outputs: Sequence[Tensor], features: Features) -> Tensor:
        """Returns N×choices logits, or N×choices×h×w if `spatial`.

        Args:
            lq: N×3×H×W RGB images in [0, 1].
            outputs: The N×3×H×W transmission of each expert if `reads_outputs`, and otherwise empty.
            features: The feature maps for each entry of `priors`.
        """
        raise NotImplementedError


class EqualRouter(Router):
    """Gives all experts the same weight."""

    def __init__(self, expert_count: int) -> None:
        super().__init__()
        self.experts = expert_count

    def forward(self, lq: Tensor, outputs: Sequence[Tensor], features: Features) -> Tensor:
        return lq.new_zeros(lq.shape[0], self.experts)


def build_router(options: Mapping[str, Any] | None, experts: int) -> Router:
    """Builds a router for `experts` experts from the `router` options, or an `EqualRouter` for None."""
    if options is None:
        return EqualRouter(experts)
    arch_class = ARCHS.get(options.get("type"))
    if not (isinstance(arch_class, type) and issubclass(arch_class, Router)):
        raise AdanecError(f"{options['type']} is not a router.")
    return ARCHS.build(options, experts=experts)


def average_weight_maps(weights: Tensor) -> Tensor:
    """Averages N×choices×h×w `weights` to N×choices. Returns N×choices `weights` unchanged."""
    return weights if weights.ndim == 2 else weights.mean((2, 3))


def drop_small_weights(weights: Tensor, threshold: float) -> Tensor:
    """Zeroes the `weights` below `threshold`, except each image's largest, and renormalizes them."""
    masked_weights = weights * (weights >= weights.amax(1, keepdim=True).clamp(max=threshold))
    return masked_weights / masked_weights.sum(1, keepdim=True)
