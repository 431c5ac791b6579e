"""The perceptual loss that the published losses share: L1 distances between VGG-19 features."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from ..priors.cache import Taps
from ..priors.vgg_prior import DEEPEST_LAYER, FrozenVGG19
from .base_loss import RestorationLoss
from .loss_util import compute_l1, sum_terms

# ERRNet's weights for one layer of each VGG-19 stage, which later networks use too.
STAGE_WEIGHTS = (1 / 2.6, 1 / 4.8, 1 / 3.7, 1 / 5.6, 10 / 1.5)
# The first ReLU of each stage: relu1_1 to relu5_1.
FIRST_RELU_LAYERS = (1, 6, 11, 20, 29)
# The last convolution of each stage, before its ReLU: conv1_2 to conv5_4.
LAST_CONV_LAYERS = (2, 7, 16, 25, 34)


class VGGLoss(RestorationLoss):
    """The base class of losses with a perceptual term. Its methods do not normalize their N×3×H×W images.

    Args:
        deepest: The index of the last VGG-19 layer to load. A smaller value than `DEEPEST_LAYER` is raised
            to it.
    """

    def __init__(self, deepest: int = DEEPEST_LAYER) -> None:
        super().__init__()
        self.priors = {"vgg": Taps(FrozenVGG19.__name__, deepest=max(deepest, DEEPEST_LAYER))}

    @torch.no_grad()
    def extract_features(self, gt: Tensor, layers: Collection[int]) -> Mapping[int, Tensor]:
        """Returns the VGG feature maps of `gt` by layer index, without gradients."""
        return self.priors["vgg"].prior(gt, layers)

    def compute_feature_distance(
        self, output: Tensor, gt_features: Mapping[int, Tensor], layer_weights: Mapping[int, float]
    ) -> Tensor:
        """Computes the N weighted L1 distances between the VGG features of `output` and `gt_features`."""
        features = self.priors["vgg"].prior(output, layer_weights)
        distances = [
            weight * compute_l1(features[layer].float(), gt_features[layer])
            for layer, weight in layer_weights.items()
        ]
        return sum_terms(distances)

    def compute_perceptual(self, output: Tensor, gt: Tensor, layer_weights: Mapping[int, float]) -> Tensor:
        """Computes the N perceptual losses. `layer_weights` maps VGG layer indices to weights."""
        return self.compute_feature_distance(output, self.extract_features(gt, layer_weights), layer_weights)
