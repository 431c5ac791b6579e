"""Any backbone of the `timm` library, as a prior."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..checkpoints.reading import read_checkpoint
from ..checkpoints.state_dicts import StateDict
from ..registry import ARCHS
from ..utils.errors import AdanecError, suggest_name
from ..utils.tensors import pad_to_multiple
from .base_prior import Prior


@ARCHS.register
class TimmPrior(Prior):
    """The feature maps of a `timm` model, from the highest resolution to the lowest.

    Args:
        name: The model's name in `timm`, optionally with a pretrained tag.
        stages: The `out_indices` of `timm.create_model`; by default the model's own.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, name: str = "convnext_atto.d2_in1k", stages: tuple[int, ...] | None = None) -> None:
        import timm

        super().__init__()
        self.name = name
        self.stages = stages
        if ":" in name or not timm.is_model(name):
            raise AdanecError(f"timm has no model '{name}'. {suggest_name(name, timm.list_pretrained())}")
        self.backbone = self.create_backbone()
        pretrained_cfg: Any = timm.get_pretrained_cfg(name)
        self.repository = pretrained_cfg.hf_hub_id
        self.fixed_size = pretrained_cfg.input_size[1:] if pretrained_cfg.fixed_input_size else None
        self.channels = self.backbone.feature_info.channels()
        self.stride = max(self.backbone.feature_info.reduction())
        self.default_layers = range(len(self.channels))[-4:]
        self.register_buffer("mean", torch.tensor(pretrained_cfg.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("deviation", torch.tensor(pretrained_cfg.std).view(3, 1, 1), persistent=False)

    def create_backbone(self, **kwargs: Any) -> Any:
        """Creates the features-only model, passing `kwargs` to `timm.create_model`."""
        import timm

        try:
            return timm.create_model(self.name, features_only=True, out_indices=self.stages, **kwargs)
        except (RuntimeError, AssertionError, IndexError) as error:
            raise AdanecError(
                f"timm cannot extract features from '{self.name}': {str(error)[:300]}"
            ) from None

    def read(self, path: Path) -> StateDict:
        overlay = {"state_dict": read_checkpoint(path), "custom_load": False}
        backbone = self.create_backbone(pretrained=True, pretrained_cfg_overlay=overlay)
        return backbone.state_dict(prefix="backbone.")

    def forward(self, images: Tensor, layers: Collection[int]) -> dict[int, Tensor]:
        if self.fixed_size:
            images = F.interpolate(images, self.fixed_size, mode="bilinear", antialias=True)
        features = self.backbone((pad_to_multiple(images, 1, self.stride) - self.mean) / self.deviation)
        if getattr(self.backbone, "output_fmt", None) == "NHWC":
            return {layer: features[layer].permute(0, 3, 1, 2) for layer in layers}
        return {layer: features[layer] for layer in layers}
