"""Pixel-space losses, which need no prior and work with any backbone."""

from pydantic import NonNegativeFloat, PositiveFloat

from ..data.samples import Batch
from ..ensemble.prediction import Prediction
from ..registry import LOSSES
from .base_loss import LossTerms, RestorationLoss
from .loss_util import compute_edge_l1, compute_l1, compute_mse


@LOSSES.register
class PixelLoss(RestorationLoss):
    """The L1 loss on pixels and on their finite differences.

    Args:
        edges: The weight of the finite-difference term.
    """

    def __init__(self, edges: NonNegativeFloat = 0.5) -> None:
        super().__init__()
        self.edges = edges

    def aligned(self, prediction: Prediction, batch: Batch) -> LossTerms:
        return {
            "pixel": compute_l1(prediction.transmission, batch.truths),
            "edges": self.edges * compute_edge_l1(prediction.transmission, batch.truths),
        }


@LOSSES.register
class DecibelLoss(RestorationLoss):
    """The logarithm of each sample's MSE, so that 1 dB has equal weight on faint and strong reflections.

    Args:
        floor: The loss is log(1 + MSE / floor), so an MSE far below `floor` contributes almost nothing.
        edges: The weight of an L1 loss on finite differences.
    """

    def __init__(self, floor: PositiveFloat = 3e-4, edges: NonNegativeFloat = 10) -> None:
        super().__init__()
        self.floor = floor
        self.edges = edges

    def aligned(self, prediction: Prediction, batch: Batch) -> LossTerms:
        terms = {"log_error": (compute_mse(prediction.transmission, batch.truths) / self.floor).log1p()}
        if self.edges:
            terms["edges"] = self.edges * compute_edge_l1(prediction.transmission, batch.truths)
        return terms
