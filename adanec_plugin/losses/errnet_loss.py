"""ERRNet's loss."""

from pydantic import NonNegativeFloat
from torch import Tensor

from ..data.samples import Batch
from ..ensemble.prediction import Prediction
from ..registry import LOSSES
from ..utils.tensors import normalize_imagenet
from .base_loss import LossTerms
from .loss_util import compute_pixel_loss
from .vgg_loss import FIRST_RELU_LAYERS, STAGE_WEIGHTS, VGGLoss

# Weights by VGG layer index: of the perceptual loss, and of the alignment-invariant loss (conv5_2).
LAYERS = dict(zip(FIRST_RELU_LAYERS, STAGE_WEIGHTS))
INVARIANT_LAYER_WEIGHTS = {30: 1.0}


@LOSSES.register
class ERRNetLoss(VGGLoss):
    """Pixel, gradient and perceptual losses on aligned pairs; an alignment-invariant loss on unaligned ones.

    Args:
        perceptual: The weight of both VGG terms. With 0, VGG is not loaded and unaligned pairs are not
            supported.
    """

    def __init__(self, perceptual: NonNegativeFloat = 0.1) -> None:
        super().__init__()
        self.weight = perceptual
        if not perceptual:
            self.priors = {}

    @property
    def takes_unaligned(self) -> bool:
        return self.weight > 0

    def compute_normalized_perceptual(
        self, prediction: Prediction, batch: Batch, layer_weights: dict[int, float]
    ) -> Tensor:
        """Computes the N weighted perceptual losses of the transmission, after ImageNet normalization."""
        output = normalize_imagenet(prediction.transmission)
        gt = normalize_imagenet(batch.truths)
        return self.weight * self.compute_perceptual(output, gt, layer_weights)

    def aligned(self, prediction: Prediction, batch: Batch) -> LossTerms:
        fidelity = compute_pixel_loss(prediction.transmission, batch.truths, mse_weight=0.2, edge_weight=0.4)
        terms = {"fidelity": fidelity}
        if self.weight:
            terms["perceptual"] = self.compute_normalized_perceptual(prediction, batch, LAYERS)
        return terms

    def unaligned(self, prediction: Prediction, batch: Batch) -> LossTerms:
        return {"invariant": self.compute_normalized_perceptual(prediction, batch, INVARIANT_LAYER_WEIGHTS)}
