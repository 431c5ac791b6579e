"""The loss of DSRNet and of DSIT."""

from typing import Literal

import torch
from torch import Tensor

from ..data.samples import Batch
from ..ensemble.prediction import Prediction
from ..registry import LOSSES
from ..utils.tensors import normalize_imagenet
from .base_loss import LossTerms
from .loss_util import compute_exclusion, compute_l1, compute_pixel_loss
from .vgg_loss import FIRST_RELU_LAYERS, LAST_CONV_LAYERS, STAGE_WEIGHTS, VGGLoss


@LOSSES.register
class DSRNetLoss(VGGLoss):
    """Pixel and gradient losses on both layers, and perceptual, exclusion and reconstruction losses.

    Args:
        reflection: The target of the predicted reflection. With `given`, it is the ground-truth reflection
            of a synthetic sample and `lq - gt` of a real one. `clipped` also clamps `lq - gt` to [0, 1].
            With `difference`, it is `lq - gt` for all samples.
        toolbox: If True, uses the VGG layers of the XReflection toolbox.
    """

    def __init__(
        self, reflection: Literal["given", "clipped", "difference"] = "given", toolbox: bool = False
    ) -> None:
        self.layers = dict(zip(LAST_CONV_LAYERS if toolbox else FIRST_RELU_LAYERS, STAGE_WEIGHTS))
        super().__init__(max(self.layers))
        self.reflection = reflection

    def get_reflection_targets(self, batch: Batch) -> Tensor:
        """Returns the N×3×H×W targets that the option `reflection` selects."""
        differences = batch.photos - batch.truths
        if self.reflection == "difference":
            return differences
        if self.reflection == "clipped":
            differences = differences.clamp(0, 1)
        targets = [
            reflection if is_synthetic else difference
            for is_synthetic, reflection, difference in zip(batch.synthetic, batch.reflections, differences)
        ]
        return torch.stack(targets)

    def aligned(self, prediction: Prediction, batch: Batch) -> LossTerms:
        transmission = prediction.transmission
        reflection = prediction.reflection
        gt = batch.truths
        terms = {"transmission_pixel": compute_pixel_loss(transmission, gt, mse_weight=0.3, edge_weight=0.6)}
        perceptual = self.compute_perceptual(
            normalize_imagenet(transmission), normalize_imagenet(gt), self.layers
        )
        terms["perceptual"] = 0.01 * perceptual
        if reflection is None:
            return terms
        reflection_gt = self.get_reflection_targets(batch)
        terms["reflection_pixel"] = compute_pixel_loss(
            reflection, reflection_gt, mse_weight=0.3, edge_weight=0.6
        )
        terms["exclusion"] = compute_exclusion(transmission, reflection, epsilon=1e-6)
        if residuals := prediction.extras.get("residual"):
            terms["reconstruction"] = 0.2 * compute_l1(
                transmission + reflection + residuals[-1], batch.photos
            )
        return terms
