"""Window attention, and the Swin Transformer detection backbone that DSIT uses as its prior.

Neither torchvision's nor timm's Swin matches it at every input size: the former omits the shift if one
window covers the feature map, and the latter rolls before it pads.
"""

from collections.abc import Collection, Mapping
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from ..checkpoints.state_dicts import StateDict, find_state_dict, rename_keys, select_prefix
from ..registry import ARCHS
from .base_prior import Prior

WINDOW_SIZE = 12
SHIFT_SIZE = 6
# The number of relative positions along one axis of a window.
RELATIVE_POSITION_COUNT = 2 * WINDOW_SIZE - 1
PUBLISHED_KEYS = {
    r"^patch_embed\.proj": "embed",
    r"^patch_embed\.norm": "embed_norm",
    r"^layers\.(\d)\.blocks": r"stages.\1",
    r"^layers\.(\d)\.downsample\.norm": r"merges.\1.0",
    r"^layers\.(\d)\.downsample\.reduction": r"merges.\1.1",
    r"mlp\.fc1": "mlp.0",
    r"mlp\.fc2": "mlp.2",
}


def pad_to_windows(x: Tensor) -> Tensor:
    """Zero-pads N×H×W×C `x` at the bottom and right to multiples of WINDOW_SIZE."""
    pad_height, pad_width = (
        (side + WINDOW_SIZE - 1) // WINDOW_SIZE * WINDOW_SIZE - side for side in x.shape[1:3]
    )
    return F.pad(x, (0, 0, 0, pad_width, 0, pad_height))


def partition_windows(x: Tensor) -> Tensor:
    """Reshapes N×H×W×C to N × windows × tokens × C."""
    grid = x.unflatten(2, (-1, WINDOW_SIZE)).unflatten(1, (-1, WINDOW_SIZE))
    return grid.transpose(2, 3).flatten(3, 4).flatten(1, 2)


def merge_windows(windows: Tensor, width: int) -> Tensor:
    """Reshapes N × windows × tokens × C to N × H × `width` × C, which inverts `partition_windows`."""
    grid = windows.unflatten(2, (WINDOW_SIZE, WINDOW_SIZE)).unflatten(1, (-1, width // WINDOW_SIZE))
    return grid.transpose(2, 3).flatten(3, 4).flatten(1, 2)


class Attention(nn.Module):
    """Maps `qkv` of windows × tokens × 3 × heads × C to windows × tokens × heads·C, with additive `bias`."""

    def forward(self, qkv: Tensor, bias: Tensor) -> Tensor:
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, bias.to(q.dtype)).transpose(1, 2).flatten(2)


class WindowAttention(nn.Module):
    """Multi-head self-attention with a relative position bias, over N × windows × tokens × C.

    Args:
        width: The channel count C.
        heads: The number of attention heads.
        streams: The number of streams whose tokens are concatenated in each window.
    """

    # Tokens × tokens indices into `relative_position_bias_table`.
    rows: Tensor

    def __init__(self, width: int, heads: int, streams: int = 1) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.relative_position_bias_table = nn.Parameter(
            torch.empty((2 * streams - 1) * RELATIVE_POSITION_COUNT**2, heads)
        )
        nn.init.normal_(self.relative_position_bias_table, 0, 0.02)
        self.attention = Attention()
        coordinates = torch.cartesian_prod(*map(torch.arange, (streams, WINDOW_SIZE, WINDOW_SIZE)))
        offsets = coordinates[:, None] - coordinates + torch.tensor([streams, WINDOW_SIZE, WINDOW_SIZE]) - 1
        table_strides = torch.tensor([RELATIVE_POSITION_COUNT**2, RELATIVE_POSITION_COUNT, 1])
        self.register_buffer("rows", (offsets * table_strides).sum(2), persistent=False)

    def forward(self, windows: Tensor, mask: Tensor | None = None) -> Tensor:
        bias = self.relative_position_bias_table[self.rows].permute(2, 0, 1).contiguous()[None]
        if mask is not None:
            bias = (bias + mask[:, None]).repeat(windows.shape[0], 1, 1, 1)
        qkv = self.qkv(windows.flatten(0, 1)).unflatten(2, (3, self.heads, -1))
        return self.proj(self.attention(qkv, bias)).unflatten(0, windows.shape[:2])


def roll_map(x: Tensor, shift: int) -> Tensor:
    """Shifts N×H×W×C `x` cyclically by `shift` along H and W."""
    return x.roll((shift, shift), (1, 2)) if shift else x


def build_shift_mask(x: Tensor) -> Tensor:
    """Returns the windows × tokens × tokens mask between regions that the cyclic shift made adjacent."""
    edge_distances = (side - torch.arange(side, device=x.device) for side in x.shape[1:3])
    row_regions, column_regions = (
        (distance <= WINDOW_SIZE).int() + (distance <= SHIFT_SIZE).int() for distance in edge_distances
    )
    regions = partition_windows((3 * row_regions[:, None] + column_regions)[None, ..., None])[0]
    return (regions != regions.mT) * -100.0


class SwinBlock(nn.Module):
    """Window attention with a cyclic `shift`, then an MLP, over N×H×W×C."""

    def __init__(self, width: int, heads: int, shift: int) -> None:
        super().__init__()
        self.shift = shift
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)
        self.attn = WindowAttention(width, heads)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        y = roll_map(pad_to_windows(self.norm1(x)), -self.shift)
        mask = build_shift_mask(y) if self.shift else None
        y = merge_windows(self.attn(partition_windows(y), mask), y.shape[2])
        x = x + roll_map(y, self.shift).narrow(1, 0, x.shape[1]).narrow(2, 0, x.shape[2])
        return x + self.mlp(self.norm2(x))


@ARCHS.register
class SwinPrior(Prior):
    """Swin-L with window size 12, fine-tuned on Objects365. Input sides must be multiples of 32.

    Args:
        width: The channel count of the first stage. It doubles at each stage.
        depths: The block count of each of the four stages.
        heads: The attention head count of the first stage. It doubles at each stage.
    """

    name = "swin"
    default_layers = (0, 1, 2, 3)
    offline_help = "Set the option priors.swin to swin_large_o365_finetune.pth, or to any DSIT checkpoint."

    def __init__(
        self,
        width: PositiveInt = 192,
        depths: Annotated[tuple[PositiveInt, ...], Field(min_length=4, max_length=4)] = (2, 2, 18, 2),
        heads: PositiveInt = 6,
    ) -> None:
        super().__init__()
        self.channels = [width << stage for stage in range(4)]
        self.embed = nn.Conv2d(3, width, 4, 4)
        self.embed_norm = nn.LayerNorm(width)
        self.stages = nn.ModuleList(
            nn.Sequential(
                *(SwinBlock(width << stage, heads << stage, SHIFT_SIZE * (i % 2)) for i in range(depth))
            )
            for stage, depth in enumerate(depths)
        )
        self.merges = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(4 * channels), nn.Linear(4 * channels, 2 * channels, bias=False))
            for channels in self.channels[:3]
        )

    def found_in(self, contents: Mapping[str, Any]) -> StateDict:
        state = find_state_dict(contents, "weights", "model")
        published_state = select_prefix("swin_prior.", state) or select_prefix("backbone.", state)
        return super().found_in(rename_keys(published_state, PUBLISHED_KEYS) or state)

    def forward(self, images: Tensor, layers: Collection[int]) -> dict[int, Tensor]:
        x = self.embed_norm(self.embed(images).permute(0, 2, 3, 1))
        features = {}
        for index, stage in enumerate(self.stages):
            if index > 0:
                patches = x.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).permute(0, 1, 3, 4, 2, 5)
                x = self.merges[index - 1](patches.flatten(3))
            x = stage(x)
            features[index] = x.permute(0, 3, 1, 2)
        return features
