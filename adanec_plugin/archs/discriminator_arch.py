"""The discriminators (`network_d`) of ERRNet, IBCLN and RAGNet."""

from itertools import pairwise
from typing import Annotated

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from ..registry import ARCHS
from .arch_util import build_conv, build_instance_norm


def build_leaky_relu() -> nn.Module:
    """Builds the activation that all discriminators use."""
    return nn.LeakyReLU(0.2, inplace=True)


class Discriminator(nn.Module):
    """The base class: applies `layers` in sequence."""

    # If True, the input is `lq` concatenated with the images.
    conditional = False

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, images: Tensor, lq: Tensor) -> Tensor:
        """Returns N×1×h×w scores for N×3×H×W `images`, which are the output or the ground truth for `lq`."""
        return self.layers(torch.cat([lq, images], 1) if self.conditional else images)

    def get_convolutions(self) -> list[nn.Conv2d]:
        return [layer for layer in self.layers if isinstance(layer, nn.Conv2d)]


@ARCHS.register
class ERRNetDiscriminator(Discriminator):
    """Ten convolutions, global average pooling and one score per image.

    Args:
        width: Channels of the first convolution.
    """

    def __init__(self, width: Annotated[int, Field(ge=2, multiple_of=2)] = 64) -> None:
        layers = [build_conv(3, width), build_leaky_relu()]
        widths = [width * factor for factor in (1, 1, 2, 2, 4, 4, 8, 8, 8, 8)]
        for index, (in_channels, out_channels) in enumerate(pairwise(widths)):
            layers += [
                build_conv(in_channels, out_channels, stride=2 if index % 2 == 0 else 1),
                nn.GroupNorm(width // 2, out_channels),
                build_leaky_relu(),
            ]
        layers += [
            nn.AdaptiveAvgPool2d(1),
            build_conv(8 * width, 16 * width, 1),
            build_leaky_relu(),
            build_conv(16 * width, 1, 1),
        ]
        super().__init__(*layers)
        for layer in self.get_convolutions():
            nn.init.kaiming_normal_(layer.weight)


@ARCHS.register
class IBCLNDiscriminator(Discriminator):
    """The 70×70 PatchGAN, with instance normalization.

    Args:
        width: Channels of the first convolution.
    """

    def __init__(self, width: PositiveInt = 64) -> None:
        layers = [build_conv(3, width, 4, stride=2), build_leaky_relu()]
        for in_channels, stride in (width, 2), (2 * width, 2), (4 * width, 1):
            out_channels = 2 * in_channels
            layers += [
                build_conv(in_channels, out_channels, 4, stride),
                nn.GroupNorm(out_channels, out_channels, affine=False),
                build_leaky_relu(),
            ]
        super().__init__(*layers, build_conv(8 * width, 1, 4))
        for layer in self.get_convolutions():
            nn.init.normal_(layer.weight, std=0.02)


@ARCHS.register
class RAGNetDiscriminator(Discriminator):
    """Three strided convolutions, conditioned on the input image.

    Args:
        width: Channels of each hidden layer.
    """

    conditional = True

    def __init__(self, width: PositiveInt = 64) -> None:
        layers = []
        for in_channels in (6, width, width):
            layers += [
                build_conv(in_channels, width, 4, stride=2),
                build_instance_norm(width),
                build_leaky_relu(),
            ]
        super().__init__(*layers, build_conv(width, 1, 4))
