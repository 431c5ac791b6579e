"""Routers that compute image-level weights from pooled prior features."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Annotated, Any, Self

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from ..ensemble.router import Router, build_router
from ..priors.base_prior import Features
from ..priors.cache import Taps, build_taps
from ..registry import ARCHS

PriorOptions = Annotated[tuple[dict[str, Any], ...], Field(min_length=1)]
Probability = Annotated[float, Field(gt=0, lt=1)]
DEFAULT_PRIORS = ({"type": "TimmPrior"},)
# `ExtendedRouter` copies these from its base router.
INHERITED_ATTRIBUTES = (
    "reads_outputs",
    "keeps_input",
    "spatial",
    "clear_above",
    "side_multiple",
    "smallest_side",
    "default_mode",
)


class FeatureStatistics(nn.Module):
    """Pools prior features to N×size z-scores: each channel's spatial mean and log standard deviation.

    The z-scores use running moments of the training images, so the samples of a batch are independent.
    """

    # 2×size: the running mean and the running standard deviation.
    moments: Tensor
    # The number of training batches in `moments`.
    batches: Tensor

    def __init__(self, priors: Mapping[str, Taps]) -> None:
        super().__init__()
        self.names = list(priors)
        self.size = 2 * sum(sum(taps.channels) for taps in priors.values())
        self.register_buffer("moments", torch.stack([torch.zeros(self.size), torch.ones(self.size)]))
        self.register_buffer("batches", torch.zeros((), dtype=torch.long))

    def forward(self, features: Features) -> Tensor:
        pooled = []
        for name in self.names:
            for feature_map in features[name]:
                tokens = feature_map.float().flatten(2).mT
                tokens = F.layer_norm(tokens, tokens.shape[2:])
                mean = tokens.mean(1, keepdim=True)
                pooled.append(mean[:, 0])
                pooled.append(((tokens - mean).square().mean(1) + 1e-4).log() / 2)
        statistics = torch.cat(pooled, 1)
        running_mean, running_std = self.moments
        if self.training:
            momentum = 1 / self.batches.add_(1).clamp(max=500)
            running_mean.lerp_(statistics.mean(0), momentum)
            batch_variance = (statistics - running_mean).square().mean(0)
            running_std.copy_(running_std.square().lerp(batch_variance, momentum).sqrt())
        return ((statistics - running_mean) / (running_std + 0.01)).clamp(-4, 4)


def compute_log_distance(first: Tensor, second: Tensor) -> Tensor:
    """Returns the scaled log MSE of each N×3×H×W sample: about −1 at a PSNR of 50 dB, and 1 at 15 dB."""
    return ((first - second).square().mean((1, 2, 3)) + 1e-5).log() / 4 + 1.9


def fit_tone_curve(lq: Tensor, output: Tensor) -> Tensor:
    """Returns the least-squares fit of `gain * lq + offset` to `output`, per sample and color channel."""
    centered_lq = lq - lq.mean((2, 3), keepdim=True)
    output_mean = output.mean((2, 3), keepdim=True)
    covariance = (centered_lq * output).mean((2, 3), keepdim=True)
    variance = centered_lq.square().mean((2, 3), keepdim=True)
    gain = covariance / (variance + 1e-6)
    return output_mean + gain * centered_lq


@ARCHS.register
class PriorRouter(Router):
    """Weights the experts and the unchanged input by prior features and distances between the outputs.

    Maps N×3×H×W images and the experts' outputs to N×(experts + 1) logits. The last is that of the input.

    Args:
        experts: The number of experts.
        priors: Each prior's `type`, arguments and `layers`.
        width: The dimension that the feature statistics are projected to.
        clear_above: If the weight of the input exceeds this threshold, the image is returned unchanged.
            None disables this.
        side_multiple: With the experts' value, each prior runs once for the router and the experts.
    """

    keeps_input = True
    reads_outputs = True

    def __init__(
        self,
        experts: int,
        priors: PriorOptions = DEFAULT_PRIORS,
        width: PositiveInt = 16,
        clear_above: Probability | None = 0.5,
        side_multiple: PositiveInt = 32,
    ) -> None:
        super().__init__()
        self.priors = build_taps(priors)
        self.clear_above = clear_above
        self.side_multiple = self.smallest_side = side_multiple
        self.summary = FeatureStatistics(self.priors)
        self.narrow = nn.Sequential(nn.Dropout(0.5), nn.Linear(self.summary.size, width))
        distance_count = math.comb(experts + 1, 2) + experts
        in_features = width + distance_count
        self.direct = nn.Linear(in_features, experts + 1)
        self.hidden = nn.Sequential(
            nn.Linear(in_features, 2 * width), nn.SiLU(), nn.Linear(2 * width, experts + 1)
        )

    def forward(self, lq: Tensor, outputs: Sequence[Tensor], features: Features) -> Tensor:
        image_pairs = list(combinations([lq, *outputs], 2))
        image_pairs += [(output, fit_tone_curve(lq, output)) for output in outputs]
        distances = torch.stack([compute_log_distance(*pair) for pair in image_pairs], 1)
        # The scales keep thousands of statistics from learning much faster than the few distances.
        x = torch.cat([self.narrow(self.summary(features) / 16).float(), 4 * distances], 1)
        return self.direct(x) + self.hidden(x)


@ARCHS.register
class ExtendedRouter(Router):
    """Extends the frozen router `base` with a last expert, selected by cosine similarity to its domain.

    It is trained on the new domain alone. The feature statistics of other images have a low cosine with that
    domain's mean, so these images keep the weights that `base` gives them.

    Args:
        experts: The number of experts, including the new one.
        base: The options of the router of the other experts. None gives them equal weights.
        priors: Each prior's `type`, arguments and `layers`.
        least_cosine: The lower bound of the cosine threshold above which the new expert is selected.
    """

    learns_last_only = True
    # The running mean of the cosine on the new domain.
    typical: Tensor

    def __init__(
        self,
        experts: int,
        base: dict[str, Any] | None = None,
        priors: PriorOptions = DEFAULT_PRIORS,
        least_cosine: Probability = 0.25,
    ) -> None:
        super().__init__()
        self.base = build_router(base, experts - 1).requires_grad_(False)
        self.new_expert_index = experts - 1
        for attribute in INHERITED_ATTRIBUTES:
            setattr(self, attribute, getattr(self.base, attribute))
        self.summary_priors = build_taps(priors)
        self.summary = FeatureStatistics(self.summary_priors)
        self.priors = self.summary_priors | {f"base.{name}": taps for name, taps in self.base.priors.items()}
        self.direction = nn.Parameter(torch.zeros(self.summary.size))
        self.least_cosine = least_cosine
        self.register_buffer("typical", torch.zeros(()))

    def train(self, mode: bool = True) -> Self:
        """Sets the mode of this module only. `base` and `summary` stay in evaluation mode."""
        super().train(False)
        self.training = mode
        return self

    def compute_log_odds(self, features: Features) -> Tensor:
        """Returns the N log odds of the new expert. In evaluation mode they are 0 at the cosine threshold."""
        projections = (F.normalize(self.summary(features)) * self.direction).sum(1)
        cosines = projections / (self.direction.square().sum() + 1e-12).sqrt()
        if self.training:
            self.typical.lerp_(cosines.detach().mean(), 0.15)
            # Each image contributes a unit vector to the gradient, so `direction` aligns with their mean.
            return projections
        threshold = (0.6 * self.typical).clamp(min=self.least_cosine)
        return 40 * (cosines - threshold)

    def forward(self, lq: Tensor, outputs: Sequence[Tensor], features: Features) -> Tensor:
        index = self.new_expert_index
        base_features = {name: features[f"base.{name}"] for name in self.base.priors}
        base_logits = self.base(lq, outputs[:index], base_features).float()
        # An earlier extension keeps its log odds, so an image near both domains is routed to the nearer one.
        if not isinstance(self.base, ExtendedRouter):
            base_logits = base_logits.log_softmax(1)
        # The logits of a spatial router have four axes.
        singleton_axes = [1] * (base_logits.ndim - 1)
        log_odds = self.compute_log_odds(features).view(-1, *singleton_axes).expand_as(base_logits[:, :1])
        return torch.cat([base_logits[:, :index], log_odds, base_logits[:, index:]], 1)
