"""The gated blocks of DSRNet, DSIT and RDNet.

A `pair` is the transmission and reflection streams, each N×C×H×W, concatenated to one 2N×C×H×W batch.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..checkpoints.state_dicts import StateDict, rename_keys
from .arch_util import ChannelNorm, build_conv

PARAMETER_SUFFIX = r"(?=\.(weight|bias)$)"
# Regular expressions that rename the authors' state-dict keys, applied in order.
PUBLISHED_KEYS = {
    r"\.seq_l\.": ".seq.",
    rf"block1\.0(\.seq\.0)?{PARAMETER_SUFFIX}": "mix.norm",
    rf"block1\.(0\.seq\.)?1{PARAMETER_SUFFIX}": "mix.expand",
    rf"block1\.(0\.seq\.)?2{PARAMETER_SUFFIX}": "mix.local",
    r"block1\.(2\.seq\.0|4)\.ca\.1": "mix.attention",
    rf"block1\.(3\.seq\.0|5){PARAMETER_SUFFIX}": "mix.project",
    rf"block2\.0(\.seq\.0)?{PARAMETER_SUFFIX}": "feed.norm",
    rf"block2\.(0\.seq\.)?1{PARAMETER_SUFFIX}": "feed.expand",
    rf"block2\.(2\.seq\.0|3){PARAMETER_SUFFIX}": "feed.project",
    r"\.seq\.0": "",
    r"\.a(?=$|_[lr]$)": ".mix.scale",
    r"\.b(?=$|_[lr]$)": ".feed.scale",
}


def convert_block_keys(state: StateDict) -> StateDict:
    """Renames the authors' keys of gated blocks to those of this module.

    Their checkpoints repeat shared tensors for the second stream (`seq_r`), which are dropped, and store one
    scale per stream (`_l`, `_r`), which are concatenated.
    """
    state = {key: tensor for key, tensor in state.items() if ".seq_r." not in key}
    state = rename_keys(state, PUBLISHED_KEYS)
    scale_keys = [key.removesuffix("_l") for key in state if key.endswith("scale_l")]
    for key in scale_keys:
        state[key] = torch.cat([state.pop(f"{key}_l"), state.pop(f"{key}_r")])
    return state


def duplicate_stream(x: Tensor) -> Tensor:
    """Returns the 2N×C×H×W pair whose streams both equal the N×C×H×W tensor `x`."""
    return torch.cat([x, x])


def split_streams(pair: Tensor) -> tuple[Tensor, ...]:
    """Splits a 2N×… pair into its two N×… streams."""
    # ONNX cannot export `chunk` along a dynamic batch axis.
    return pair.unflatten(0, (2, -1)).unbind()


class PixelShuffle(nn.Module):
    """Maps N×4C×H×W to N×C×2H×2W in channels-last memory format."""

    def forward(self, x: Tensor) -> Tensor:
        return F.pixel_shuffle(x, 2).contiguous(memory_format=torch.channels_last)


class Gate(nn.Module):
    """Multiplies the first half of the channels by the second half. Maps N×2C×H×W to N×C×H×W.

    Args:
        paired: If True, the input is a pair of streams, and the second half comes from the other stream.
    """

    def __init__(self, paired: bool) -> None:
        super().__init__()
        self.paired = paired

    def multiply_halves(self, first: Tensor, second: Tensor) -> Tensor:
        """Multiplies two streams×N×H×W×C tensors. If `paired`, the streams of `second` are swapped."""
        return first * (second.flip(0) if self.paired else second)

    def forward(self, x: Tensor) -> Tensor:
        stream_count = 2 if self.paired else 1
        first, second = x.permute(0, 2, 3, 1).unflatten(0, (stream_count, -1)).chunk(2, 4)
        return self.multiply_halves(first, second).flatten(0, 1).permute(0, 3, 1, 2)


class GatedUnit(nn.Module):
    """A residual unit on N×width×H×W: normalization, expansion, gate, projection and a learned scale.

    Args:
        width: Input and output channels.
        hidden_channels: Channels before the gate, which halves them.
        spatial: If True, it also has a depthwise 3×3 convolution and channel attention. If False, it is
            pointwise.
        paired: See `Gate`.
        scale_count: 2 for a residual scale per stream, 1 for a shared one.
        initial_scale: The initial value of the residual scales.
    """

    def __init__(
        self,
        width: int,
        hidden_channels: int,
        spatial: bool,
        paired: bool,
        scale_count: int = 1,
        initial_scale: float = 0,
    ) -> None:
        super().__init__()
        gated_channels = hidden_channels // 2
        self.gate = Gate(paired)
        self.norm = ChannelNorm(width)
        self.expand = build_conv(width, hidden_channels, 1)
        self.local = (
            nn.Conv2d(hidden_channels, hidden_channels, 3, padding=1, groups=hidden_channels)
            if spatial
            else nn.Identity()
        )
        self.attention = build_conv(gated_channels, gated_channels, 1) if spatial else None
        self.project = build_conv(gated_channels, width, 1)
        self.scale = nn.Parameter(torch.full((scale_count, width, 1, 1), float(initial_scale)))

    def apply_gate(self, x: Tensor) -> Tensor:
        """Maps N×width×H×W to the gate's output, which has `hidden_channels // 2` channels."""
        return self.gate(self.local(self.expand(self.norm(x))))

    def add_residual(self, x: Tensor, gated: Tensor) -> Tensor:
        """Returns `x` plus the scaled projection of `gated`."""
        samples_per_scale = x.shape[0] // len(self.scale)
        scale = self.scale[:, None].expand(-1, samples_per_scale, -1, -1, -1).flatten(0, 1)
        return torch.addcmul(x, scale, self.project(gated))

    def forward(self, x: Tensor) -> Tensor:
        gated = self.apply_gate(x)
        if self.attention is not None:
            gated = gated * self.attention(gated.mean((2, 3), keepdim=True))
        return self.add_residual(x, gated)


class GatedBlockBase(nn.Module):
    """A spatial unit (`mix`) followed by a pointwise feed-forward unit (`feed`)."""

    mix: GatedUnit
    feed: GatedUnit

    def forward(self, x: Tensor) -> Tensor:
        return self.feed(self.mix(x))


class MutuallyGatedBlock(GatedBlockBase):
    """The mutually gated interactive (MuGI) block, on a 2N×width×H×W pair of streams.

    Args:
        width: Channels of each stream.
        split: If True, each stream has a separate residual scale in `feed` too, not only in `mix`.
    """

    def __init__(self, width: int, split: bool = False) -> None:
        super().__init__()
        self.mix = GatedUnit(width, 2 * width, spatial=True, paired=True, scale_count=2)
        self.feed = GatedUnit(width, 2 * width, spatial=False, paired=True, scale_count=2 if split else 1)


class NAFBlock(GatedBlockBase):
    """NAFNet's block, on a single N×width×H×W stream. `GatedUnit` describes the arguments."""

    def __init__(self, width: int, hidden_channels: int, initial_scale: float = 0) -> None:
        super().__init__()
        self.mix = GatedUnit(width, hidden_channels, spatial=True, paired=False, initial_scale=initial_scale)
        self.feed = GatedUnit(
            width, hidden_channels, spatial=False, paired=False, initial_scale=initial_scale
        )


def build_pair_blocks(block_count: int, width: int, split: bool = False) -> Sequence[nn.Module]:
    """Builds `block_count` instances of `PairBlock(width, split)`."""
    return [MutuallyGatedBlock(width, split) for _ in range(block_count)]
