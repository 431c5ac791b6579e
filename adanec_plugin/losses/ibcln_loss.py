"""IBCLN's loss."""

import torch.nn.functional as F
from torch import Tensor

from ..data.samples import Batch
from ..data.synthesis import GAMMA
from ..ensemble.prediction import Prediction
from ..registry import LOSSES
from .base_loss import LossTerms
from .loss_util import compute_mse, sum_terms
from .vgg_loss import STAGE_WEIGHTS, VGGLoss

# Weights by VGG layer index: relu1_1 and relu2_1.
LAYER_WEIGHTS = dict(zip((1, 6), STAGE_WEIGHTS))
# Weights of the perceptual loss at full, 1/2 and 1/4 size.
SCALE_WEIGHTS = (1, 0.8, 0.6)


def decode_gamma(images: Tensor) -> Tensor:
    """Converts gamma-encoded `images` to linear intensities."""
    return images.clamp(min=0) ** GAMMA


@LOSSES.register
class IBCLNLoss(VGGLoss):
    """Pixel and reconstruction losses on every iteration, and a perceptual loss at three scales.

    A fused prediction counts as one iteration at one scale.

    Args:
        deepest: See `VGGLoss`.
    """

    def aligned(self, prediction: Prediction, batch: Batch) -> LossTerms:
        multiscale_outputs = [prediction.transmission, *prediction.extras.get("smaller", [])]
        gt = batch.truths
        perceptual_terms = []
        for weight, output in zip(SCALE_WEIGHTS, multiscale_outputs):
            cropped = output[..., : gt.shape[2], : gt.shape[3]]
            perceptual_terms.append(weight * self.compute_perceptual(cropped, gt, LAYER_WEIGHTS))
            gt = F.avg_pool2d(gt, 2)
        transmissions = prediction.extras.get("transmissions", [prediction.transmission])
        pixel_terms = [compute_mse(transmission, batch.truths) for transmission in transmissions]
        return {"transmission_pixel": sum_terms(pixel_terms), "perceptual": sum_terms(perceptual_terms)}

    def synthetic(self, prediction: Prediction, batch: Batch) -> LossTerms:
        """Compares the input with α·T + R in linear intensities, for the true T and for the predicted T."""
        assert prediction.reflection is not None
        transmissions = prediction.extras.get("transmissions", [prediction.transmission])
        reflections = prediction.extras.get("reflections", [prediction.reflection])
        reflections = [decode_gamma(reflection) for reflection in reflections]
        lq = decode_gamma(batch.photos)
        # The authors' code rounds α here.
        alphas = batch.alphas.round(decimals=1)
        attenuated_gt = alphas * decode_gamma(batch.truths)
        reconstructions = [
            alphas * decode_gamma(transmission) + reflection
            for transmission, reflection in zip(transmissions, reflections)
        ]
        reflection_loss = sum_terms(
            [compute_mse(lq, attenuated_gt + reflection) for reflection in reflections]
        )
        reconstruction_loss = sum_terms(
            [compute_mse(lq, reconstruction) for reconstruction in reconstructions]
        )
        return {"reflection_pixel": 10 * reflection_loss, "reconstruction": 10 * reconstruction_loss}
