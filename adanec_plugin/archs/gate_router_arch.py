"""The router of the default model: expert weights, and a gate for photos without a reflection."""

from collections.abc import Sequence

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from ..ensemble.router import Mode, Router
from ..priors.base_prior import Features
from ..priors.cache import build_taps
from ..registry import ARCHS
from .prior_router_arch import DEFAULT_PRIORS, FeatureStatistics, PriorOptions
from .prior_unet_arch import concatenate_features


@ARCHS.register
class GateRouter(Router):
    """Routes by prior features alone, so that network interpolation can use it.

    Maps N×3×H×W photos to N×(experts + 1) logits. The last one is the log odds that a photo is clean.

    Args:
        experts: The number of experts.
        priors: Each prior's `type`, arguments and `layers`.
        width: Hidden channels.
        clean_logit: A photo whose log odds exceed this is copied unchanged. It has no effect on training.
        sharpness: The slope of the gate in evaluation mode. A large value makes the decision binary.
        side_multiple: With the experts' value, each prior runs once for the router and the experts.
        default_mode: The default of `adanec remove --mode` for this model.
    """

    keeps_input = True
    clear_above = 0.5

    def __init__(
        self,
        experts: int,
        priors: PriorOptions = DEFAULT_PRIORS,
        width: PositiveInt = 64,
        clean_logit: float = 0,
        sharpness: PositiveFloat = 4,
        side_multiple: PositiveInt = 16,
        default_mode: Mode = "of",
    ) -> None:
        super().__init__()
        self.priors = build_taps(priors)
        self.clean_logit = clean_logit
        self.sharpness = sharpness
        self.default_mode = default_mode
        self.side_multiple = self.smallest_side = side_multiple
        self.summary = FeatureStatistics(self.priors)
        prior_channels = self.summary.size // 2
        self.local = nn.Sequential(
            nn.Dropout(0.2), nn.Linear(prior_channels, width), nn.SiLU(), nn.Linear(width, width)
        )
        self.project = nn.Sequential(nn.Dropout(0.5), nn.Linear(self.summary.size, width // 4))
        self.head = nn.Sequential(
            nn.Linear(2 * width + width // 4, width), nn.SiLU(), nn.Linear(width, experts + 1)
        )

    def forward(self, lq: Tensor, outputs: Sequence[Tensor], features: Features) -> Tensor:
        features = {name: features[name] for name in self.priors}
        local_features = self.local(concatenate_features(features)).flatten(1, 2).float()
        # The scale keeps thousands of statistics from learning faster than the local features.
        statistics = self.project(self.summary(features) / 16).float()
        pooled = torch.cat([local_features.mean(1), local_features.amax(1), statistics], 1)
        logits = self.head(pooled).float()
        gate = logits[:, -1:]
        if not self.training:
            gate = self.sharpness * (gate - self.clean_logit)
        return torch.cat([logits[:, :-1].log_softmax(1), gate], 1)
