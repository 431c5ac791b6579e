"""DSIT, the dual-stream interactive transformer (Hu, Wang and Guo, NeurIPS 2024)."""

from collections.abc import Mapping
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn

from ..checkpoints.downloads import Download
from ..checkpoints.state_dicts import StateDict, find_state_dict, rename_keys
from ..ensemble.expert import Expert, Published
from ..ensemble.prediction import Prediction
from ..priors.base_prior import Features
from ..priors.cache import build_taps
from ..priors.swin_prior import WindowAttention, merge_windows, pad_to_windows, partition_windows
from ..registry import ARCHS
from ..utils.errors import AdanecError
from .arch_util import build_conv
from .gated_blocks import (
    GatedUnit,
    NAFBlock,
    PixelShuffle,
    build_pair_blocks,
    convert_block_keys,
    duplicate_stream,
    split_streams,
)

# Attention heads, from the finest level to the deepest.
HEAD_COUNTS = (1, 2, 4, 8, 8)
# Regular expressions that rename the authors' state-dict keys, applied in order.
PUBLISHED_KEYS = {
    r"^conv_prior\.stem": "stem",
    **{rf"^conv_prior\.block{level + 1}\.": f"encoders.{level}." for level in range(5)},
    **{f"^aib{level + 2}": f"fusions.{level}" for level in range(4)},
    "^lib": "decoders.",
    r"^lrm\.": "residual.",
    "dsia_sa": "own",
    "dsia_ca": "joint",
    "feedforward": "block1",
}


class DualAttentionBlock(nn.Module):
    """The dual-attention interactive block. Maps a 2N×width×H×W pair of streams to the same shape.

    It adds window self-attention within each stream (`own`) to window attention across both streams
    (`joint`), and then applies a mutually gated unit (`mix`).
    """

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.scale = nn.Parameter(torch.zeros(1, 1, width))
        self.own = WindowAttention(width, head_count)
        self.joint = WindowAttention(width, head_count, 2)
        self.mix = GatedUnit(width, 2 * width, spatial=True, paired=True)

    def forward(self, pair: Tensor) -> Tensor:
        return self.mix(self.apply_attention(pair))

    def apply_attention(self, pair: Tensor) -> Tensor:
        """Returns `pair` plus the scaled sum of both attention outputs."""
        x = pair.permute(0, 2, 3, 1)
        padded = pad_to_windows(self.norm1(x))
        windows = partition_windows(padded)
        attended = self.own(windows) + self.apply_joint_attention(windows)
        residual = merge_windows(attended, padded.shape[2]).narrow(1, 0, x.shape[1]).narrow(2, 0, x.shape[2])
        return torch.addcmul(x, self.scale, residual).permute(0, 3, 1, 2)

    def apply_joint_attention(self, windows: Tensor) -> Tensor:
        """Attends over both streams' tokens in each window. `windows` is 2N×windows×tokens×width."""
        joint_tokens = torch.cat(split_streams(windows), 2)
        return torch.cat(self.joint(joint_tokens).chunk(2, 2))


def convert_state_dict(published_state: StateDict) -> StateDict:
    """Renames the authors' keys to those of `DSIT`, and drops the Swin prior and the position indices."""
    # The scales `a` and `b` of a dual-attention block have other roles than those of a gated block.
    scale_keys = {}
    for key in published_state:
        if key.endswith("norm1.seq.0.weight"):
            block_prefix = key.removesuffix("norm1.seq.0.weight")
            scale_keys[f"{block_prefix}a"] = f"{block_prefix}scale"
            scale_keys[f"{block_prefix}b"] = f"{block_prefix}mix.scale"
    state = {
        scale_keys.get(key, key): tensor
        for key, tensor in published_state.items()
        if not (key.startswith("swin_prior.") or key.endswith("position_index"))
    }
    return convert_block_keys(rename_keys(state, PUBLISHED_KEYS))


@ARCHS.register
class DSIT(Expert):
    """Two streams of window attention, over a convolutional encoder and a frozen Swin Transformer.

    Maps N×3×H×W to a transmission and a reflection of the same shape.

    Args:
        width: Channels at the input size. Each deeper level has twice as many.
        depths: Dual-attention blocks of each decoder level, from the finest to the deepest.
        blocks: Mutually gated blocks of each encoder level and each decoder level.
        prior: The prior's `type`, arguments and `layers`; by default `SwinPrior`. Its four layers must have
            4, 8, 16 and 32 times `width` channels.
    """

    side_multiple = smallest_side = 32
    published_short_side = 416
    published_download = Download(
        "https://checkpoints.mingjia.li/dsit-26.6959.ckpt",
        "XReflection's retraining of DSIT (Hu, Wang and Guo), about 2.5 GB. DSIT states no license; see "
        "github.com/hainuo-wang/XReflection for the terms of these weights.",
    )

    def __init__(
        self,
        width: Annotated[int, Field(ge=2, multiple_of=2)] = 48,
        depths: Annotated[tuple[NonNegativeInt, ...], Field(min_length=5, max_length=5)] = (2, 2, 4, 8, 12),
        blocks: NonNegativeInt = 2,
        prior: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        widths = [width * 2**level for level in range(6)]
        self.priors = build_taps([prior or {"type": "SwinPrior"}])
        prior_channels = self.priors["0"].channels
        if prior_channels != widths[2:]:
            raise AdanecError(
                f"DSIT: width={width} needs a prior with {widths[2:]} channels, not {prior_channels}."
            )
        self.stem = build_conv(3, width)
        self.encoders = nn.ModuleList(
            nn.Sequential(
                *build_pair_blocks(blocks, channels), nn.Conv2d(channels, 2 * channels, 2, stride=2)
            )
            for channels in widths[:5]
        )
        self.fusions = nn.ModuleList(
            nn.Sequential(DualAttentionBlock(widths[level], HEAD_COUNTS[level])) for level in (2, 3, 4)
        )
        self.fusions.append(
            nn.Sequential(
                PixelShuffle(), DualAttentionBlock(widths[3], 8), build_conv(widths[3], widths[4], 1)
            )
        )
        self.decoders = nn.ModuleList()
        for level, (channels, depth, head_count) in enumerate(zip(widths, depths, HEAD_COUNTS)):
            if level == 0:
                output_layers = build_pair_blocks(blocks, channels)
            else:
                output_layers = [
                    PixelShuffle(),
                    *build_pair_blocks(blocks, channels // 4),
                    build_conv(channels // 4, channels // 2, 1),
                ]
            attention_blocks = [DualAttentionBlock(channels, head_count) for _ in range(depth)]
            self.decoders.append(nn.Sequential(*attention_blocks, *output_layers))
        self.out = build_conv(width, 3)
        self.residual = nn.Sequential(NAFBlock(width, 2 * width), build_conv(width, 3), nn.Tanh())

    def predict(self, lq: Tensor, features: Features) -> Prediction:
        skips = [duplicate_stream(self.stem(lq))]
        for encoder in self.encoders:
            skips.append(encoder(skips[-1]))
        # The prior's feature map is paired with each encoder stream, and each fused pair is summed.
        for level, (fusion, prior_map) in enumerate(zip(self.fusions, features["0"]), start=2):
            skips[level] = torch.add(*split_streams(fusion(torch.cat([prior_map, prior_map, skips[level]]))))
        x = skips.pop()
        for decoder in self.decoders[::-1]:
            x = decoder(x + skips.pop())
        transmission, reflection = split_streams(self.out(x))
        extras = {"residual": [self.residual(torch.add(*split_streams(x)))]} if self.training else {}
        return Prediction(transmission, reflection, extras)

    @classmethod
    def from_published(cls, checkpoints: Mapping[str, Any]) -> list[Published]:
        """Converts DSIT checkpoints. A Swin detector's checkpoint gives an untrained DSIT over its Swin."""
        networks = []
        for file, contents in checkpoints.items():
            state = find_state_dict(contents, "weights", "model")
            if "lib0.0.a" in state:
                networks.append(Published(convert_state_dict(state), (file,)))
            elif "backbone.layers.2.blocks.17.attn.qkv.weight" in state:
                networks.append(Published(cls().state_dict(), (file,), trained=False))
        return networks
