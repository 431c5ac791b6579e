"""Experts, their router and their priors. A single network is an ensemble of one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from pydantic import PositiveInt
from torch import Tensor, nn

from ..priors.base_prior import Prior
from ..priors.cache import PriorCache, PriorConsumer
from ..registry import ARCHS
from ..utils.errors import AdanecError, format_names
from .expert import Expert
from .forward_pass import EnsemblePass
from .router import EqualRouter, Router

INPUT_CHOICE = "input"


@dataclass
class ExpertMetadata:
    """The description of one expert in a model file's header."""

    name: str
    # The `network_g` options: `type` and its arguments.
    network: dict[str, Any]
    # A hash of the random initial weights that it was trained from; None if it was imported.
    origin: str | None = None
    # The input short side that it was trained for; None for any size.
    short_side: PositiveInt | None = None

    @property
    def architecture(self) -> dict[str, Any]:
        return ARCHS.fill_defaults(self.network)


@dataclass
class EnsembleMetadata:
    """The description of the experts and the router in a model file's header."""

    experts: list[ExpertMetadata]
    router: dict[str, Any] | None = None
    provenance: dict[str, Any] = field(default_factory=dict)

    @property
    def domains(self) -> list[str]:
        return [expert.name for expert in self.experts]

    @property
    def short_side(self) -> int | None:
        """The largest short side of the experts, at which the router runs and the outputs are fused."""
        return max((expert.short_side for expert in self.experts), key=lambda side: side or math.inf)


class Ensemble(nn.Module):
    """The experts, the router and the priors that they share.

    Args:
        metadata: The description of `experts` and `router`.
        experts: The expert networks, in the order of `metadata.experts`.
        router: Predicts the weights of the experts. By default they are equal.
        prior_cache: Provides the priors that the networks do not have yet.
    """

    def __init__(
        self,
        metadata: EnsembleMetadata,
        experts: Sequence[Expert],
        router: Router | None = None,
        prior_cache: PriorCache | None = None,
    ) -> None:
        super().__init__()
        self.metadata = metadata
        self.experts = cast(Sequence[Expert], nn.ModuleList(experts))
        self.router = router or EqualRouter(len(experts))
        all_taps = [taps for network in self.networks for taps in network.priors.values()]
        (prior_cache or PriorCache()).assign_priors(all_taps)
        self.priors = cast(Sequence[Prior], nn.ModuleList(dict.fromkeys(taps.prior for taps in all_taps)))

    @property
    def networks(self) -> list[PriorConsumer]:
        return [*self.experts, self.router]

    @property
    def choices(self) -> list[str]:
        """The names that the router's weights correspond to, in order."""
        domains = self.metadata.domains
        return [*domains, INPUT_CHOICE] if self.router.keeps_input else domains

    def run(self, lq: Tensor, is_downsampled: bool = False) -> EnsemblePass:
        """Starts a lazy forward pass, the only entry point to these networks.

        Args:
            lq: N×3×H×W RGB images in [0, 1].
            is_downsampled: True if `lq` is limited to `metadata.short_side`. Experts with a smaller short
                side receive a downsampled copy. Otherwise all experts receive `lq`.
        """
        max_short_side = self.metadata.short_side
        scales = [
            expert.short_side if is_downsampled and expert.short_side != max_short_side else None
            for expert in self.metadata.experts
        ]
        return EnsemblePass(lq, self.experts, self.router, scales)

    def forward(self, lq: Tensor) -> Tensor:
        """Returns the fused N×3×H×W transmission of `lq`, clamped to [0, 1]."""
        return self.run(lq).fuse_outputs().transmission.clamp(0, 1)

    def normalize_weights(self, weights: Sequence[float]) -> list[float]:
        """Validates user-specified `weights`, one per entry of `choices`, and scales them to sum to 1."""
        if len(weights) != len(self.choices):
            raise AdanecError(
                f"Got {len(weights)} weights, but need one for each of: {format_names(self.choices)}."
            )
        if not (min(weights) >= 0 and 0 < sum(weights) < math.inf):
            raise AdanecError(f"Weights must be finite, not negative, and not all zero; got {list(weights)}.")
        return [weight / sum(weights) for weight in weights]
