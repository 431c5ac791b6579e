"""A compact expert that is trainable on a CPU: a NAFNet-style gated U-Net with global context."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from ..ensemble.expert import Expert
from ..ensemble.prediction import Prediction
from ..ensemble.resizing import has_size
from ..priors.base_prior import Features
from ..priors.cache import build_taps
from ..registry import ARCHS
from ..utils.errors import AdanecError
from .arch_util import ChannelNorm, build_conv

# The side in pixels of a cell, the square that shares one gain and one offset.
CELL_SIZE = 4
# The output channels of `compute_cell_statistics`.
CELL_STATISTIC_COUNT = 15


class GatedBlock(nn.Module):
    """A gated residual block on N×width×H×W, whose global average predicts a scale and shift per channel."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = ChannelNorm(width, eps=1e-5)
        self.spread = build_conv(width, 2 * width)
        self.merge = build_conv(width, width, 1)
        self.context = nn.Linear(width, 2 * width)
        nn.init.zeros_(self.merge.weight)

    def forward(self, x: Tensor) -> Tensor:
        values, gates = self.spread(self.norm(x)).chunk(2, 1)
        gated = values * F.silu(gates)
        scale, shift = self.context(gated.mean((2, 3)))[..., None, None].chunk(2, 1)
        return x + self.merge(torch.addcmul(shift, gated, 1 + scale.tanh()))


class FeatureAdapter(nn.Module):
    """Projects a prior's N×in_channels×h×w feature map to `out_channels` and resizes it to `size`."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(in_channels)
        self.linear = nn.Linear(in_channels, out_channels)

    def forward(self, feature_map: Tensor, size: Sequence[int]) -> Tensor:
        x = self.linear(self.norm(feature_map.permute(0, 2, 3, 1))).permute(0, 3, 1, 2)
        return x if has_size(x, size) else F.interpolate(x, list(size), mode="bilinear")


def compute_cell_statistics(lq: Tensor) -> Tensor:
    """Computes the per-cell cues of a reflection: a raised black level and reduced contrast.

    Args:
        lq: N×3×H×W images.

    Returns:
        N×15×H/4×W/4: the mean, minimum, maximum, log minimum and log range of each color channel.
    """
    minimum = -F.max_pool2d(-lq, CELL_SIZE)
    maximum = F.max_pool2d(lq, CELL_SIZE)
    linear_statistics = torch.cat([F.avg_pool2d(lq, CELL_SIZE), minimum, maximum], 1) * 4 - 2
    log_statistics = (torch.cat([minimum, maximum - minimum], 1).clamp(min=0) + 0.02).log() + 2
    return torch.cat([linear_statistics, log_statistics], 1)


@ARCHS.register
class CompactUNet(Expert):
    """Predicts a gain and an offset for each cell of 4×4 pixels, which preserves the input's detail.

    Maps N×3×H×W to N×3×H×W.

    Args:
        widths: Channels of each level. Level `i` has 1/2^(i+2) of the input size.
        priors: Each prior's `type`, arguments and `layers`. Its layers are added to consecutive encoder
            levels, the last layer to the deepest level.
    """

    def __init__(
        self,
        widths: Annotated[tuple[PositiveInt, ...], Field(min_length=1, max_length=6)] = (32, 48, 72, 104),
        priors: tuple[dict[str, Any], ...] = (),
    ) -> None:
        super().__init__()
        self.side_multiple = self.smallest_side = CELL_SIZE * 2 ** (len(widths) - 1)
        self.texture = nn.Conv2d(3, 16, CELL_SIZE, stride=CELL_SIZE)
        self.stem = build_conv(16 + CELL_STATISTIC_COUNT, widths[0], 1)
        self.encoders = nn.ModuleList(GatedBlock(width) for width in widths)
        self.downs = nn.ModuleList(nn.Conv2d(fine, coarse, 2, stride=2) for fine, coarse in pairwise(widths))
        self.ups = nn.ModuleList(build_conv(coarse, fine, 1) for fine, coarse in pairwise(widths))
        self.decoders = nn.ModuleList(GatedBlock(width) for width in widths)
        self.out = build_conv(widths[0], 6, 1)
        # The untrained network is the identity.
        for parameter in self.out.parameters():
            nn.init.zeros_(parameter)
        self.priors = build_taps(priors)
        self.adapters = nn.ModuleList()
        for taps in self.priors.values():
            if len(taps.layers) > len(widths):
                raise AdanecError(
                    f"CompactUNet: with widths={widths}, a prior can have at most {len(widths)} `layers`, "
                    f"but {taps.name} has layers={taps.layers}."
                )
            deepest_widths = widths[-len(taps.layers) :]
            self.adapters.append(nn.ModuleList(map(FeatureAdapter, taps.channels, deepest_widths)))

    def add_prior_features(self, x: Tensor, level: int, features: Features) -> Tensor:
        """Adds to `x`, the input of the encoder at `level`, each prior's feature map for that level."""
        # A negative index, because a prior's last layer belongs to the deepest level.
        index = level - len(self.encoders)
        for adapters, feature_maps in zip(self.adapters, features.values()):
            if len(feature_maps) >= -index:
                x = x + adapters[index](feature_maps[index], x.shape[2:])  # type: ignore[index]
        return x

    def predict(self, lq: Tensor, features: Features) -> Prediction:
        detail = lq - F.interpolate(F.avg_pool2d(lq, CELL_SIZE), scale_factor=CELL_SIZE)
        x = self.stem(torch.cat([self.texture(8 * detail).abs(), compute_cell_statistics(lq)], 1))
        skips = [self.encoders[0](self.add_prior_features(x, 0, features))]
        for level, (down, encoder) in enumerate(zip(self.downs, self.encoders[1:]), start=1):
            skips.append(encoder(self.add_prior_features(down(skips[-1]), level, features)))
        x = self.decoders[-1](skips.pop())
        for up, decoder in zip(self.ups[::-1], self.decoders[-2::-1]):
            x = decoder(skips.pop() + F.interpolate(up(x), scale_factor=2, mode="bilinear"))
        gain, offset = (0.1 * self.out(x).float()).chunk(2, 1)
        gain = F.interpolate(gain, scale_factor=CELL_SIZE, mode="bilinear")
        offset = F.interpolate(offset, scale_factor=CELL_SIZE, mode="bilinear")
        return Prediction(lq + offset + gain * (lq - 0.5))
