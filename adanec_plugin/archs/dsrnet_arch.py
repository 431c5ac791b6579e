"""DSRNet, the dual-stream network with a learnable residue (Hu and Guo, ICCV 2023)."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from ..checkpoints.downloads import Download
from ..checkpoints.state_dicts import find_state_dict, rename_keys
from ..ensemble.expert import Expert, Published
from ..ensemble.prediction import Prediction
from ..priors.base_prior import Features
from ..priors.cache import Taps
from ..priors.vgg_prior import FrozenVGG19
from ..registry import ARCHS
from ..utils.errors import AdanecError
from .arch_util import build_conv
from .gated_blocks import (
    MutuallyGatedBlock,
    NAFBlock,
    PixelShuffle,
    build_pair_blocks,
    convert_block_keys,
    duplicate_stream,
    split_streams,
)

# relu1_1 to relu5_1.
VGG_LAYERS = (1, 6, 11, 20, 29)
# Regular expressions that rename the authors' state-dict keys, applied in order.
PUBLISHED_KEYS = {
    **{rf"^intro\.block{level + 1}\.0\.": f"pyramid.taps.{level}." for level in range(5)},
    **{rf"^intro\.ch_map{level + 1}\.": f"pyramid.merges.{level}." for level in range(4)},
    r"^(pyramid\.merges\.[123])\.1\.": r"\1.2.",
    r"^intro\.block_intro": "pyramid.photo",
    r"^intro\.ch_map0": "pyramid.out",
    "^middle_blks": "middle",
    r"^lrm\.intro": "residual.widen",
    r"^lrm\.blocks_inter": "residual.pairs",
    r"^lrm\.blocks_merge": "residual.singles",
    r"^lrm\.tail\.0": "residual.out",
}


class FeaturePyramid(nn.Module):
    """The dual-stream pyramid fusion network: merges VGG features from the deepest level up, then the input.

    Args:
        vgg_channels: Channels of each VGG feature map, from the finest to the deepest.
        width: Output channels.
        split: See `MutuallyGatedBlock`.
    """

    def __init__(self, vgg_channels: Sequence[int], width: int, split: bool) -> None:
        super().__init__()
        self.taps = nn.ModuleList(MutuallyGatedBlock(channels, split) for channels in vgg_channels)
        # For each level, the channels of the upsampled output of the next deeper level.
        upsampled_channels = [*vgg_channels[:-2], vgg_channels[-1]]
        finest_merge = nn.Sequential(
            build_conv(upsampled_channels[0] + vgg_channels[0], 128, 1),
            MutuallyGatedBlock(128, split),
            build_conv(128, 32, 1),
            MutuallyGatedBlock(32, split),
        )
        self.merges = nn.ModuleList([finest_merge])
        for level in range(1, len(vgg_channels) - 1):
            in_channels = upsampled_channels[level] + vgg_channels[level]
            out_channels = vgg_channels[level - 1]
            self.merges.append(
                nn.Sequential(
                    build_conv(in_channels, 4 * out_channels, 1),
                    PixelShuffle(),
                    MutuallyGatedBlock(out_channels, split),
                )
            )
        self.photo = nn.Sequential(build_conv(3, 32), MutuallyGatedBlock(32, split))
        self.out = build_conv(64, width, 1)

    def merge_maps(self, conv: nn.Module, *maps: Tensor) -> Tensor:
        """Applies the 1×1 convolution `conv` to `maps`, concatenated along the channel axis."""
        return conv(torch.cat(maps, 1))

    def forward(self, lq: Tensor, vgg_maps: Sequence[Tensor]) -> Tensor:
        """Maps N×3×H×W `lq` and its `vgg_maps` to a 2N×width×H×W pair of streams."""
        x = self.taps[-1](duplicate_stream(vgg_maps[-1]))
        x = F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True)
        for level in reversed(range(len(self.merges))):
            conv, *other_layers = self.merges[level].children()
            x = self.merge_maps(conv, x, self.taps[level](duplicate_stream(vgg_maps[level])))
            for layer in other_layers:
                x = layer(x)
        return self.merge_maps(self.out, x, self.photo(duplicate_stream(lq)))


class ResidualBranch(nn.Module):
    """The learnable residue module: predicts `lq - transmission - reflection`. Only the loss uses it.

    Maps a 2N×width×H×W pair of streams to N×3×H×W, with `block_count` blocks after the streams are merged.
    """

    def __init__(self, width: int, block_count: int) -> None:
        super().__init__()
        self.widen = build_conv(width, 2 * width, 1)
        self.pairs = nn.Sequential(*build_pair_blocks(2, 2 * width, split=True))
        self.singles = nn.Sequential(*(NAFBlock(4 * width, 8 * width) for _ in range(block_count)))
        self.out = build_conv(4 * width, 3)

    def forward(self, pair: Tensor) -> Tensor:
        merged = torch.cat(split_streams(self.pairs(self.widen(pair))), 1)
        return self.out(self.singles(merged)).tanh()


@ARCHS.register
class DSRNet(Expert):
    """A U-Net of two mutually gated streams over a VGG feature pyramid. The defaults are the variant L.

    Maps N×3×H×W to a transmission and a reflection of the same shape.

    Args:
        width: Channels at the input size. Each deeper level has twice as many.
        encoders: Blocks of each encoder level, from the finest to the deepest.
        middle: Blocks of the bottleneck.
        decoders: Blocks of each decoder level, from the deepest to the finest.
        split: If True, each stream has a separate residual scale in the feed-forward units too.
        merge_blocks: Single-stream blocks of the residual branch.
        levels: The number of VGG layers in the feature pyramid.
    """

    sensitive_parts = ("pyramid",)
    published_short_side = 416
    published_download = Download(
        "https://checkpoints.mingjia.li/dsr-25.8915.ckpt",
        "XReflection's retraining of DSRNet (Hu and Guo), 1.7 GB. DSRNet's code is under Apache-2.0; see "
        "github.com/hainuo-wang/XReflection for the terms of these weights.",
        "337e23a63fd93fc154330a6bbe21894ebd030fe9b8fa68ea7a6c8173e90f83aa",
    )

    def __init__(
        self,
        width: PositiveInt = 64,
        encoders: Annotated[tuple[NonNegativeInt, ...], Field(max_length=6)] = (2, 2, 4, 8),
        middle: NonNegativeInt = 12,
        decoders: tuple[NonNegativeInt, ...] = (2, 2, 2, 2),
        split: bool = False,
        merge_blocks: NonNegativeInt = 4,
        levels: Annotated[int, Field(ge=2, le=5)] = 5,
    ) -> None:
        super().__init__()
        if len(encoders) != len(decoders):
            raise AdanecError(
                f"DSRNet: encoders={encoders} and decoders={decoders} must have the same length."
            )
        self.side_multiple = self.smallest_side = 2 ** max(len(encoders), levels - 1)
        self.priors = {"vgg": Taps(FrozenVGG19.__name__, VGG_LAYERS[:levels])}
        self.pyramid = FeaturePyramid(self.priors["vgg"].channels, width, split)
        widths = [width * 2**level for level in range(len(encoders))]
        self.encoders = nn.ModuleList(
            nn.Sequential(*build_pair_blocks(depth, channels, split))
            for depth, channels in zip(encoders, widths)
        )
        self.downs = nn.ModuleList(nn.Conv2d(channels, 2 * channels, 2, stride=2) for channels in widths)
        self.middle = nn.Sequential(*build_pair_blocks(middle, width * 2 ** len(encoders), split))
        self.ups = nn.ModuleList(
            nn.Conv2d(2 * channels, 4 * channels, 1, bias=False) for channels in widths[::-1]
        )
        self.decoders = nn.ModuleList(
            nn.Sequential(*build_pair_blocks(depth, channels, split))
            for depth, channels in zip(decoders, widths[::-1])
        )
        self.shuffle = PixelShuffle()
        self.ending = build_conv(width, 3)
        self.residual = ResidualBranch(width, merge_blocks)

    def predict(self, lq: Tensor, features: Features) -> Prediction:
        x = self.pyramid(lq, features["vgg"])
        skips = []
        for encoder, down in zip(self.encoders, self.downs):
            skips.append(encoder(x))
            x = down(skips[-1])
        x = self.middle(x)
        for up, decoder in zip(self.ups, self.decoders):
            x = decoder(self.shuffle(up(x)) + skips.pop())
        transmission, reflection = split_streams(self.ending(x))
        extras = {"residual": [self.residual(x)]} if self.training else {}
        return Prediction(transmission, reflection, extras)

    @classmethod
    def from_published(cls, checkpoints: Mapping[str, Any]) -> list[Published]:
        """Converts DSRNet checkpoints, and infers each one's variant from its keys and shapes."""
        networks = []
        for file, contents in checkpoints.items():
            published_state = find_state_dict(contents, "weight")
            if "middle_blks.0.a_l" not in published_state:
                continue
            state = convert_block_keys(rename_keys(published_state, PUBLISHED_KEYS))
            arguments: dict[str, Any] = {}
            if state["ending.weight"].shape[1] == 32:
                # The variant S.
                arguments = {"width": 32, "encoders": [2, 2, 2], "middle": 4, "decoders": [2, 2, 2]}
            if "middle_blks.0.b_l" in published_state:
                arguments["split"] = True
            if "lrm.blocks_merge.3.a" not in published_state:
                arguments["merge_blocks"] = 2
            networks.append(Published(state, (file,), arguments))
        return networks
