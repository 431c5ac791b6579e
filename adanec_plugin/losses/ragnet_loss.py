"""RAGNet's loss."""

import torch.nn.functional as F
from torch import Tensor

from ..data.samples import Batch
from ..ensemble.prediction import Prediction
from ..registry import LOSSES
from .base_loss import LossTerms
from .loss_util import average_per_sample, compute_exclusion, compute_l1, sum_terms
from .vgg_loss import STAGE_WEIGHTS, VGGLoss

# Weights by VGG layer index: conv1_2 to conv5_2.
LAYER_WEIGHTS = dict(zip((2, 7, 12, 21, 30), STAGE_WEIGHTS))


def compute_mask_loss(masks: list[Tensor], reflection_gt: Tensor) -> Tensor:
    """Computes the N mask losses.

    The target is 1 where there is no reflection. Where the reflection is strong, it is 0 for the first half
    of the channels, which masks the difference features.

    Args:
        masks: The N×C×h×w mask of each decoder stage, from the coarsest to the finest.
        reflection_gt: The N×3×H×W ground-truth reflection.
    """
    red, green, blue = reflection_gt.split(1, 1)
    luma = 0.299 * red + 0.587 * green + 0.114 * blue
    clean_region = (luma < 0.01).float()
    strong_region = (luma > 0.3).float()
    terms = []
    for mask in reversed(masks):
        clean_loss = average_per_sample(clean_region * (1 - mask))
        strong_loss = average_per_sample(strong_region * mask.chunk(2, 1)[0])
        terms.append(clean_loss + strong_loss)
        clean_region = F.max_pool2d(clean_region, 2)
        strong_region = F.max_pool2d(strong_region, 2)
    return sum_terms(terms)


@LOSSES.register
class RAGNetLoss(VGGLoss):
    """Perceptual losses on both layers, an L1 loss on the reflection, and exclusion and mask losses.

    Args:
        deepest: See `VGGLoss`.
    """

    def compute_bgr_perceptual(self, output: Tensor, gt: Tensor) -> Tensor:
        """Computes the N weighted perceptual losses of RGB images, which VGG gets as BGR, as published."""
        return 0.2 * self.compute_perceptual(output.flip(1), gt.flip(1), LAYER_WEIGHTS)

    def aligned(self, prediction: Prediction, batch: Batch) -> LossTerms:
        terms = {
            "perceptual_transmission": self.compute_bgr_perceptual(prediction.transmission, batch.truths)
        }
        if prediction.reflection is not None:
            terms["exclusion"] = compute_exclusion(prediction.transmission, prediction.reflection)
        return terms

    def synthetic(self, prediction: Prediction, batch: Batch) -> LossTerms:
        assert prediction.reflection is not None
        terms = {
            "perceptual_reflection": self.compute_bgr_perceptual(prediction.reflection, batch.reflections),
            "reflection_pixel": compute_l1(prediction.reflection, batch.reflections),
        }
        if masks := prediction.extras.get("masks"):
            terms["mask"] = compute_mask_loss(masks, batch.reflections)
        return terms
