"""A router with spatially varying weights, which compares the experts' residuals. It is not in the paper."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from ..ensemble.router import Router
from ..priors.base_prior import Features
from ..registry import ARCHS
from ..utils.tensors import pad_to_multiple
from .arch_util import build_conv
from .compact_unet_arch import CELL_SIZE, CELL_STATISTIC_COUNT, GatedBlock, compute_cell_statistics

# The side in pixels of a square that shares one set of logits.
PATCH_SIZE = 4 * CELL_SIZE


@ARCHS.register
class LocalRouter(Router):
    """Predicts weights for the experts and the unchanged input in each patch of 16×16 pixels.

    Maps N×3×H×W images to N×choices×H/16×W/16 logits.

    Args:
        experts: The number of experts.
        width: Hidden channels.
        spatial: If False, the logits are averaged to N×choices.
        keeps_input: If True, the unchanged input is an additional, last choice.
        reads_outputs: If True, the router also receives each expert's residual, `output - lq`.
    """

    def __init__(
        self,
        experts: int,
        width: PositiveInt = 32,
        spatial: bool = True,
        keeps_input: bool = True,
        reads_outputs: bool = True,
    ) -> None:
        super().__init__()
        self.spatial = spatial
        self.keeps_input = keeps_input
        self.reads_outputs = reads_outputs
        in_channels = CELL_STATISTIC_COUNT
        if reads_outputs:
            # Each expert's RGB residual and its log magnitude.
            in_channels += 4 * experts
        self.body = nn.Sequential(
            build_conv(in_channels, width, 1),
            nn.SiLU(),
            nn.AvgPool2d(2),
            nn.Conv2d(width, width, 2, stride=2),
            GatedBlock(width),
            GatedBlock(width),
        )
        choice_count = experts + 1 if keeps_input else experts
        self.out = build_conv(width, choice_count, 1)
        # The untrained router gives equal weights.
        for parameter in self.out.parameters():
            nn.init.zeros_(parameter)

    def forward(self, lq: Tensor, outputs: Sequence[Tensor], features: Features) -> Tensor:
        cell_features = [compute_cell_statistics(pad_to_multiple(lq, 1, PATCH_SIZE))]
        if self.reads_outputs:
            for output in outputs:
                residual = F.avg_pool2d(pad_to_multiple(output - lq, 1, PATCH_SIZE), CELL_SIZE)
                cell_features.append(8 * residual)
                cell_features.append((residual.abs().mean(1, keepdim=True) + 0.003).log() / 2 + 2)
        logits = self.out(self.body(torch.cat(cell_features, 1)))
        return logits if self.spatial else logits.mean((2, 3))
