"""A perceptual loss on the features of any prior."""

from typing import Any

import torch
import torch.nn.functional as F

from ..data.samples import Batch
from ..ensemble.prediction import Prediction
from ..priors.cache import build_taps
from ..registry import LOSSES
from .base_loss import LossTerms, RestorationLoss
from .loss_util import sum_terms


@LOSSES.register
class PriorFeatureLoss(RestorationLoss):
    """The cosine distance between the features of the output and of the ground truth, averaged over layers.

    Args:
        prior: The prior's `type`, arguments and `layers`.
    """

    def __init__(self, prior: dict[str, Any]) -> None:
        super().__init__()
        self.priors = build_taps([prior])

    def aligned(self, prediction: Prediction, batch: Batch) -> LossTerms:
        [extractor] = self.priors.values()
        with torch.no_grad():
            gt_features = extractor(batch.truths)
        distances = [
            1 - F.cosine_similarity(output.float(), gt.float()).mean((1, 2))
            for output, gt in zip(extractor(prediction.transmission), gt_features)
        ]
        return {"prior_features": sum_terms(distances) / len(distances)}
