"""ConvNeXt-atto (Liu et al., 2022), as a prior. `TimmPrior` has the same features, but imports slowly."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..checkpoints.state_dicts import StateDict, rename_keys
from ..registry import ARCHS
from ..utils.tensors import normalize_imagenet, pad_to_multiple
from .base_prior import Prior

WIDTHS = (40, 80, 160, 320)
DEPTHS = (2, 2, 6, 2)
STRIDE = 32
PUBLISHED_KEYS = {
    r"^stem\.0": "stages.0.conv",
    r"^stem\.1": "stages.0.norm",
    r"downsample\.0": "norm",
    r"downsample\.1": "conv",
    r"mlp\.": "",
}


def apply_to_nhwc(conv: nn.Module, x: Tensor) -> Tensor:
    """Applies the 2D convolution `conv` to N×H×W×C `x`."""
    return conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class ConvNeXtBlock(nn.Module):
    """A depthwise convolution and an MLP with LayerScale, over N×H×W×`width`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv_dw = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.norm = nn.LayerNorm(width, 1e-6)
        self.fc1 = nn.Linear(width, 4 * width)
        self.fc2 = nn.Linear(4 * width, width)
        self.gamma = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        hidden = F.gelu(self.fc1(self.norm(apply_to_nhwc(self.conv_dw, x))))
        return torch.addcmul(x, self.gamma, self.fc2(hidden))


class ConvNeXtStage(nn.Module):
    """Downsamples N×H×W×C by a strided convolution, and applies the blocks of stage `index`."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self.is_stem = index == 0
        in_channels, stride = (3, 4) if self.is_stem else (WIDTHS[index - 1], 2)
        self.conv = nn.Conv2d(in_channels, WIDTHS[index], stride, stride)
        self.norm = nn.LayerNorm(WIDTHS[0] if self.is_stem else in_channels, 1e-6)
        self.blocks = nn.Sequential(*(ConvNeXtBlock(WIDTHS[index]) for _ in range(DEPTHS[index])))

    def forward(self, x: Tensor) -> Tensor:
        if self.is_stem:
            return self.blocks(self.norm(apply_to_nhwc(self.conv, x)))
        return self.blocks(apply_to_nhwc(self.conv, self.norm(x)))


@ARCHS.register
class ConvNeXtPrior(Prior):
    """The four stages of ConvNeXt-atto, at 1/4 to 1/32 of the input size. It has no arguments."""

    name = "convnext-atto"
    repository = "timm/convnext_atto.d2_in1k"
    channels = WIDTHS
    default_layers = range(len(WIDTHS))

    def __init__(self) -> None:
        super().__init__()
        self.stages = nn.ModuleList(map(ConvNeXtStage, self.default_layers))

    def found_in(self, contents: Mapping[str, Any]) -> StateDict:
        state = super().found_in(rename_keys(contents, PUBLISHED_KEYS))
        # The published MLPs are 1×1 convolutions.
        return {key: tensor.squeeze() if ".fc" in key else tensor for key, tensor in state.items()}

    def forward(self, images: Tensor, layers: Collection[int]) -> dict[int, Tensor]:
        x = normalize_imagenet(pad_to_multiple(images, 1, STRIDE)).permute(0, 2, 3, 1)
        features = {}
        for index, stage in zip(range(max(layers) + 1), self.stages):
            x = stage(x)
            if index in layers:
                features[index] = x.permute(0, 3, 1, 2)
        return features
