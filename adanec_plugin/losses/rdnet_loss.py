"""RDNet's loss."""

from torch import Tensor

from ..data.samples import Batch
from ..ensemble.prediction import Prediction
from ..registry import LOSSES
from ..utils.tensors import normalize_imagenet
from .base_loss import LossTerms
from .loss_util import compute_pixel_loss, sum_terms
from .vgg_loss import FIRST_RELU_LAYERS, LAST_CONV_LAYERS, STAGE_WEIGHTS, VGGLoss


def sum_column_losses(losses: list[Tensor]) -> Tensor:
    """Sums the `losses` of K columns with the weights 1/K, 2/K, …, 1."""
    return sum_terms([loss * (index + 1) / len(losses) for index, loss in enumerate(losses)])


@LOSSES.register
class RDNetLoss(VGGLoss):
    """Pixel, gradient and perceptual losses on every column's output, with larger weights for later columns.

    Args:
        toolbox: If True, uses the VGG layers and the loss weights of the XReflection toolbox.
    """

    def __init__(self, toolbox: bool = False) -> None:
        if toolbox:
            self.layers = dict(zip(LAST_CONV_LAYERS, (0.1, 0.1, 1, 1, 1)))
        else:
            self.layers = {layer: 0.1 * weight for layer, weight in zip(FIRST_RELU_LAYERS, STAGE_WEIGHTS)}
        super().__init__(max(self.layers))
        # (mse_weight, edge_weight) of the transmission, then of the reflection.
        self.weights = ((1, 1), (1, 0)) if toolbox else ((0.3, 0.6), (0.45, 0.9))

    def get_reflection_targets(self, batch: Batch) -> Tensor:
        """Returns the N×3×H×W targets of the predicted reflection, `lq - gt`."""
        return batch.photos - batch.truths

    def aligned(self, prediction: Prediction, batch: Batch) -> LossTerms:
        transmission_weights, reflection_weights = self.weights
        transmissions = prediction.extras.get("transmissions", [prediction.transmission])
        gt_features = self.extract_features(normalize_imagenet(batch.truths), self.layers)
        terms = {}
        terms["transmission_pixel"] = sum_column_losses(
            [compute_pixel_loss(output, batch.truths, *transmission_weights) for output in transmissions]
        )
        terms["perceptual"] = sum_column_losses(
            [
                self.compute_feature_distance(normalize_imagenet(output), gt_features, self.layers)
                for output in transmissions
            ]
        )
        if prediction.reflection is not None:
            reflections = prediction.extras.get("reflections", [prediction.reflection])
            reflection_gt = self.get_reflection_targets(batch)
            terms["reflection_pixel"] = sum_column_losses(
                [compute_pixel_loss(output, reflection_gt, *reflection_weights) for output in reflections]
            )
        return terms
