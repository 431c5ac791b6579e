"""The network of the default model: a gated U-Net that is conditioned on the features of its priors."""

from itertools import pairwise
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from ..ensemble.expert import Expert
from ..ensemble.prediction import Prediction
from ..ensemble.resizing import has_size
from ..priors.base_prior import Features
from ..priors.cache import build_taps
from ..registry import ARCHS
from ..utils.errors import AdanecError
from .arch_util import build_conv
from .compact_unet_arch import GatedBlock


def concatenate_features(features: Features) -> Tensor:
    """Normalizes each N×C×h×w feature map over its channels, and returns N×h×w×ΣC at the last map's size."""
    feature_maps = [feature_map for layers in features.values() for feature_map in layers]
    size = feature_maps[-1].shape[2:]
    tokens = []
    for feature_map in feature_maps:
        if not has_size(feature_map, size):
            feature_map = F.interpolate(feature_map, size, mode="bilinear")
        tokens.append(F.layer_norm(feature_map.permute(0, 2, 3, 1), feature_map.shape[1:2]))
    return torch.cat(tokens, 3)


@ARCHS.register
class PriorUNet(Expert):
    """Predicts a gain and an offset for each pixel and color. Maps N×3×H×W to N×3×H×W.

    Args:
        widths: Channels of each level. Level `i` has 1/2^(i+1) of the input size.
        depths: Decoder blocks of each level. The encoder has one block per level.
        stem_width: Channels at the input size.
        priors: Each prior's `type`, arguments and `layers`. All their features are added to every level.
    """

    def __init__(
        self,
        widths: Annotated[tuple[PositiveInt, ...], Field(min_length=1, max_length=6)] = (48, 96, 144, 208),
        depths: tuple[NonNegativeInt, ...] = (2, 2, 2, 1),
        stem_width: PositiveInt = 16,
        priors: Annotated[tuple[dict[str, Any], ...], Field(min_length=1)] = ({"type": "DINOv2Prior"},),
    ) -> None:
        super().__init__()
        if len(widths) != len(depths):
            raise AdanecError(f"PriorUNet: widths={widths} and depths={depths} must have the same length.")
        self.side_multiple = self.smallest_side = 2 ** len(widths)
        self.priors = build_taps(priors)
        prior_channels = sum(sum(taps.channels) for taps in self.priors.values())
        width_pairs = list(pairwise([stem_width, *widths]))
        self.stem = build_conv(3, stem_width)
        self.downs = nn.ModuleList(nn.Conv2d(fine, coarse, 2, stride=2) for fine, coarse in width_pairs)
        self.conditions = nn.ModuleList(nn.Linear(prior_channels, width) for width in widths)
        self.encoders = nn.ModuleList(GatedBlock(width) for width in widths)
        self.decoders = nn.ModuleList(
            nn.Sequential(*(GatedBlock(width) for _ in range(depth))) for width, depth in zip(widths, depths)
        )
        self.ups = nn.ModuleList(
            nn.ConvTranspose2d(coarse, fine, 2, stride=2) for fine, coarse in width_pairs
        )
        self.refine = build_conv(stem_width, stem_width)
        self.head = build_conv(stem_width, 6)
        # The untrained network is the identity.
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def predict(self, lq: Tensor, features: Features) -> Prediction:
        tokens = concatenate_features(features)
        x = self.stem(4 * (lq - 0.5))
        skips = []
        for down, condition, encoder in zip(self.downs, self.conditions, self.encoders):
            skips.append(x)
            x = down(x)
            context = F.interpolate(condition(tokens).permute(0, 3, 1, 2), x.shape[2:], mode="bilinear")
            x = encoder(x + context.to(x.dtype))
        for up, decoder in zip(self.ups[::-1], self.decoders[::-1]):
            x = up(decoder(x)) + skips.pop()
        coefficients = self.head(F.silu(self.refine(x))).float() / 4
        gain, offset = coefficients.chunk(2, 1)
        return Prediction(lq * (1 + gain) + offset)
