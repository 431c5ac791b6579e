"""DINOv2 (Oquab et al., 2023), as a prior."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from einops import rearrange
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from ..checkpoints.state_dicts import StateDict, rename_keys
from ..registry import ARCHS
from ..utils.errors import AdanecError
from ..utils.tensors import normalize_imagenet
from .base_prior import Prior

WIDTHS_AND_DEPTHS = {"small": (384, 12), "base": (768, 12), "large": (1024, 24)}
PATCH_SIZE = 14
HEAD_DIM = 64
# The side of the patch grid that the position embeddings were trained on.
PRETRAINED_GRID_SIZE = 37
# Input pixels per patch before resizing, so that the feature maps align with a U-Net's levels.
STRIDE = 16
PUBLISHED_KEYS = {
    r"^embeddings\.patch_embeddings\.projection": "patches",
    r"^embeddings\.": "",
    r"^encoder\.layer": "blocks",
    r"attention\.(attention|output)\.|mlp\.|layer_|\.lambda1": "",
}


class TransformerBlock(nn.Module):
    """A pre-norm ViT block with LayerScale, over N × tokens × `width`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, 1e-6)
        self.norm2 = nn.LayerNorm(width, 1e-6)
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.dense = nn.Linear(width, width)
        self.fc1 = nn.Linear(width, 4 * width)
        self.fc2 = nn.Linear(4 * width, width)
        self.scale1 = nn.Parameter(torch.ones(width))
        self.scale2 = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        normalized = self.norm1(x)
        q, k, v = (
            projection(normalized).unflatten(2, (-1, HEAD_DIM)).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = torch.addcmul(x, self.scale1, self.dense(attended))
        return torch.addcmul(x, self.scale2, self.fc2(F.gelu(self.fc1(self.norm2(x)))))


@ARCHS.register
class DINOv2Prior(Prior):
    """DINOv2's patch tokens after each block, at 1/16 of the input size, or coarser for a large input.

    Args:
        size: The model variant.
        blocks: The number of leading transformer blocks to keep. Layer `i` is the output of block `i`.
        most_patches: The maximum patch count along the longer side of the input.
    """

    is_global = True

    def __init__(
        self,
        size: Literal["small", "base", "large"] = "small",
        blocks: Annotated[int, Field(ge=1, le=24)] = 8,
        most_patches: PositiveInt = 64,
    ) -> None:
        super().__init__()
        width, depth = WIDTHS_AND_DEPTHS[size]
        if blocks > depth:
            raise AdanecError(f"Invalid blocks={blocks}: DINOv2-{size} has {depth} blocks.")
        self.name = f"dinov2-{size}"
        self.repository = f"facebook/dinov2-{size}"
        self.channels = [width] * blocks
        self.most_patches = most_patches
        self.default_layers = sorted({max(blocks * quarter // 4 - 1, 0) for quarter in (1, 2, 3, 4)})
        self.patches = nn.Conv2d(3, width, PATCH_SIZE, PATCH_SIZE)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.position_embeddings = nn.Parameter(torch.zeros(1, 1 + PRETRAINED_GRID_SIZE**2, width))
        self.blocks = nn.ModuleList(TransformerBlock(width) for _ in range(blocks))

    def found_in(self, contents: Mapping[str, Any]) -> StateDict:
        return super().found_in(rename_keys(contents, PUBLISHED_KEYS))

    def compute_grid_size(self, images: Tensor) -> list[Any]:
        """Returns the patch rows and columns, capped because attention is quadratic in the patch count."""
        # torch.compile turns `max` into `sym_max` itself. PyTorch 2.11 fails on `sym_max` of constants.
        maximum: Any = max if torch.compiler.is_dynamo_compiling() else torch.sym_max
        longer_side = maximum(maximum(*images.shape[2:]), STRIDE * self.most_patches)
        return [maximum(side * self.most_patches // longer_side, 1) for side in images.shape[2:]]

    def forward(self, images: Tensor, layers: Collection[int]) -> dict[int, Tensor]:
        grid_size = self.compute_grid_size(images)
        images = F.interpolate(
            images, [PATCH_SIZE * side for side in grid_size], mode="bilinear", antialias=True
        )
        cls_embedding, grid_embeddings = self.position_embeddings.split([1, PRETRAINED_GRID_SIZE**2], 1)
        grid_embeddings = rearrange(grid_embeddings, "n (h w) c -> n c h w", h=PRETRAINED_GRID_SIZE)
        grid_embeddings = F.interpolate(grid_embeddings, grid_size, mode="bicubic")
        x = (self.patches(normalize_imagenet(images)) + grid_embeddings).flatten(2).transpose(1, 2)
        x = torch.cat([(self.cls_token + cls_embedding).expand(x.shape[0], -1, -1), x], 1)
        features = {}
        for index, block in zip(range(max(layers) + 1), self.blocks):
            x = block(x)
            if index in layers:
                features[index] = x[:, 1:].unflatten(1, grid_size).permute(0, 3, 1, 2)
        return features
