"""Layers and layer builders that several architectures share."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def build_conv(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, dilation: int = 1
) -> nn.Conv2d:
    """Builds a zero-padded convolution that preserves H×W if `stride` is 1 and `kernel_size` is odd."""
    padding = dilation * ((kernel_size - 1) // 2)
    return nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, dilation)


def interleave_relu(*layers: nn.Module) -> nn.Sequential:
    """Chains `layers`, with an in-place ReLU after each one."""
    sequence = nn.Sequential()
    for layer in layers:
        sequence.extend([layer, nn.ReLU(inplace=True)])
    return sequence


def build_instance_norm(channels: int) -> nn.GroupNorm:
    """Builds the equivalent of BatchNorm at batch size 1, which keeps the samples of a batch independent."""
    return nn.GroupNorm(channels, channels)


class MultiScaleConv(nn.Conv2d):
    """A 1×1 convolution of feature maps that are upsampled to a common size and concatenated.

    Interpolation commutes with a 1×1 convolution, so each map is convolved at its own resolution and the
    concatenated tensor is never allocated.

    Args:
        in_channels: The sum of the channels of all maps.
        out_channels: Output channels.
        mode: The `mode` of `F.interpolate`.
    """

    def __init__(self, in_channels: int, out_channels: int, mode: str) -> None:
        super().__init__(in_channels, out_channels, 1)
        self.mode = mode

    def forward(self, maps: Sequence[Tensor], largest_index: int) -> Tensor:  # type: ignore[override]
        """Maps N×Cᵢ×hᵢ×wᵢ `maps` to N×out_channels×H×W, the size of `maps[largest_index]`."""
        weights = self.weight.split([feature_map.shape[1] for feature_map in maps], 1)
        output = F.conv2d(maps[largest_index], weights[largest_index], self.bias)
        for index, (feature_map, weight) in enumerate(zip(maps, weights)):
            if index != largest_index:
                projected = F.conv2d(feature_map, weight)
                # On a GPU, autocast would interpolate in float32.
                with torch.autocast(output.device.type, enabled=False):
                    output += F.interpolate(projected, output.shape[2:], mode=self.mode)
        return output


class ChannelNorm(nn.LayerNorm):
    """Layer normalization over the channel axis of an N×C×H×W tensor."""

    def __init__(self, channels: int, eps: float = 1e-6) -> None:
        super().__init__(channels, eps)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
