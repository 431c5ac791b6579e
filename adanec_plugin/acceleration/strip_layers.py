"""Subclasses of the backbones' blocks that compute their row-local parts in strips."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from ..archs.dsit_arch import DualAttentionBlock
from ..archs.dsrnet_arch import FeaturePyramid
from ..archs.gated_blocks import GatedBlockBase, GatedUnit, MutuallyGatedBlock, NAFBlock
from ..archs.ibcln_arch import UpsampleBlock
from ..archs.ragnet_arch import ReflectionStage, TransmissionStage
from ..archs.rdnet_arch import RDNet
from ..priors.swin_prior import WINDOW_SIZE
from .strips import run_in_strips


class StripGatedUnit(GatedUnit):
    """Runs the layers before and after the global average pooling in strips."""

    def forward(self, x: Tensor, epilogue: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
        """Returns `epilogue(unit(x))`. The pointwise `epilogue` runs in the same strips as the residual."""
        if self.attention is None:
            return epilogue(super().forward(x))
        gated = run_in_strips(self.apply_gate, x, halo=1)
        attention = self.attention(gated.mean((2, 3), keepdim=True))
        return run_in_strips(
            lambda x, y: epilogue(self.add_residual(x, y * attention)), x, gated, reusable=gated
        )


class StripGatedBlock(GatedBlockBase):
    """Runs the pointwise unit `feed` in the same strips as the residual of `mix`."""

    def forward(self, x: Tensor) -> Tensor:
        return self.mix(x, epilogue=self.feed)


class StripDualAttentionBlock(DualAttentionBlock):
    """Runs DSIT's attention in strips of whole windows."""

    def apply_attention(self, pair: Tensor) -> Tensor:
        return run_in_strips(super().apply_attention, pair, multiple=WINDOW_SIZE)


class StripFeaturePyramid(FeaturePyramid):
    """Concatenates and mixes DSRNet's pyramid levels in strips."""

    def merge_maps(self, conv: nn.Module, *maps: Tensor) -> Tensor:
        return run_in_strips(partial(super().merge_maps, conv), *maps)


class StripUpsampleBlock(UpsampleBlock):
    """Runs IBCLN's smoothing and skip connection in strips."""

    def smooth_and_add(self, x: Tensor, skip: Tensor) -> Tensor:
        return run_in_strips(super().smooth_and_add, x, skip, halo=1)


class StripReflectionStage(ReflectionStage):
    """Concatenates RAGNet's skip connections in strips."""

    def concatenate_maps(self, *maps: Tensor) -> Tensor:
        return run_in_strips(super().concatenate_maps, *maps)


class StripTransmissionStage(TransmissionStage):
    """Computes and applies RAGNet's mask in strips."""

    def compute_mask(self, *maps: Tensor) -> Tensor:
        return run_in_strips(super().compute_mask, *maps)

    def mask_difference(self, x: Tensor, lq_skip: Tensor, reflection_skip: Tensor, mask: Tensor) -> Tensor:
        return run_in_strips(super().mask_difference, x, lq_skip, reflection_skip, mask)


STRIP_LAYERS: dict[type, type] = {
    GatedUnit: StripGatedUnit,
    MutuallyGatedBlock: StripGatedBlock,
    NAFBlock: StripGatedBlock,
    DualAttentionBlock: StripDualAttentionBlock,
    FeaturePyramid: StripFeaturePyramid,
    UpsampleBlock: StripUpsampleBlock,
    ReflectionStage: StripReflectionStage,
    TransmissionStage: StripTransmissionStage,
}


def wrap_focalnet_mlps(network: RDNet) -> None:
    """Makes RDNet's MLPs run in strips. Subclassing them would import timm, which takes seconds."""
    for stage in network.focal.layers:
        for block in stage.blocks:
            block.mlp.forward = partial(run_in_strips, partial(type(block.mlp).forward, block.mlp))
