"""ERRNet (Wei et al., CVPR 2019)."""

from collections.abc import Mapping
from typing import Annotated, Any

import torch.nn.functional as F
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn

from ..checkpoints.state_dicts import rename_keys, split_module_list
from ..ensemble.expert import Expert, Published
from ..ensemble.prediction import Prediction
from ..priors.base_prior import Features
from ..priors.cache import Taps
from ..priors.vgg_prior import CHANNELS, DEEPEST_LAYER, FrozenVGG19
from ..registry import ARCHS
from .arch_util import MultiScaleConv, build_conv, interleave_relu

# Regular expressions that rename the authors' state-dict keys, applied in order.
PUBLISHED_KEYS = {
    r"\.conv2d": "",
    r"res_module\.(\d+)\.conv1": r"blocks.\1.body.0",
    r"res_module\.(\d+)\.conv2": r"blocks.\1.body.2",
    r"res_module\.(\d+)\.se_layer\.fc": r"blocks.\1.gate",
    r"\bconv1": "head",
    r"\bconv2": "down.1",
    r"\bconv3": "down.3",
    "deconv1": "up.0",
    "deconv2": "up.2",
    r"pyramid_module\.stages\.(\d)\.1": r"pyramid.levels.\1",
    r"pyramid_module\.bottleneck": "pyramid.mix",
    "deconv3": "out.0",
}


class ResidualBlock(nn.Module):
    """A residual block on N×width×H×W, with channel-wise context (squeeze and excitation)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = interleave_relu(build_conv(width, width)).append(build_conv(width, width))
        self.gate = interleave_relu(nn.Linear(width, width // 8)).append(nn.Linear(width // 8, width))

    def forward(self, x: Tensor) -> Tensor:
        residual = self.body(x)
        channel_weights = self.gate(residual.mean((2, 3))).sigmoid()[..., None, None]
        return residual.mul_(0.1 * channel_weights).add_(x)


class PyramidPooling(nn.Module):
    """Multi-scale spatial context: fuses N×width×H×W with its averages over 4, 8, 16 and 32 pixel squares."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.levels = nn.ModuleList(nn.Conv2d(width, width // 4, 1, bias=False) for _ in range(4))
        self.mix = MultiScaleConv(4 * (width // 4) + width, width, "nearest")

    def forward(self, x: Tensor) -> Tensor:
        pooled = x
        context_maps = []
        for conv, pool_size in zip(self.levels, (4, 2, 2, 2)):
            pooled = F.avg_pool2d(pooled, pool_size)
            context_maps.append(F.leaky_relu(conv(pooled), 0.2))
        return F.leaky_relu_(self.mix([*context_maps, x], largest_index=4), 0.2)


@ARCHS.register
class ERRNet(Expert):
    """Residual blocks with channel and spatial context, over a VGG hypercolumn.

    Maps N×3×H×W to a transmission of the same shape.

    Args:
        width: Hidden channels.
        depth: The number of residual blocks.
        hypercolumn: Indices of the VGG-19 layers that are concatenated with the input. If empty, VGG is not
            used.
    """

    side_multiple = 2
    smallest_side = 32
    published_short_side = 512
    published_domains = ("syn_ceil", "unaligned", "real89")

    def __init__(
        self,
        width: Annotated[int, Field(ge=8)] = 256,
        depth: NonNegativeInt = 13,
        hypercolumn: tuple[Annotated[int, Field(ge=0, le=DEEPEST_LAYER)], ...] = (1, 6, 11, 20, 29),
    ) -> None:
        super().__init__()
        self.priors = {"vgg": Taps(FrozenVGG19.__name__, hypercolumn)} if hypercolumn else {}
        in_channels = 3 + sum(CHANNELS[layer] for layer in hypercolumn)
        self.head = MultiScaleConv(in_channels, width, "bilinear")
        self.down = nn.Sequential(
            nn.ReLU(inplace=True),
            *interleave_relu(build_conv(width, width), build_conv(width, width, stride=2)),
        )
        self.blocks = nn.Sequential(*(ResidualBlock(width) for _ in range(depth)))
        self.up = interleave_relu(
            nn.ConvTranspose2d(width, width, 4, stride=2, padding=1), build_conv(width, width)
        )
        self.pyramid = PyramidPooling(width)
        self.out = interleave_relu(build_conv(width, 3, 1))
        # PyTorch's default bias can make a color channel negative before the last ReLU: it gets no gradient.
        nn.init.constant_(self.out.get_parameter("0.bias"), 0.4)

    def predict(self, lq: Tensor, features: Features) -> Prediction:
        x = self.head([lq, *features.get("vgg", ())], largest_index=0)
        # One layer at a time, so that each full-size map is freed as soon as it has been read.
        for layer in (*self.down, *self.blocks, *self.up, self.pyramid, self.out):
            x = layer(x)
        return Prediction(x)

    @classmethod
    def from_published(cls, checkpoints: Mapping[str, Any]) -> list[Published]:
        """Converts ERRNet checkpoints, and AdaNEC checkpoints, which contain several experts."""
        networks = []
        for file, contents in checkpoints.items():
            if "icnn" not in contents:
                continue
            for state in split_module_list(rename_keys(contents["icnn"], PUBLISHED_KEYS)):
                if "pyramid.mix.weight" in state:
                    networks.append(Published(state, (file,)))
        return networks
