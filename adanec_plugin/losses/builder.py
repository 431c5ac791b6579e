"""Builds `train.loss`: a loss of this package, one from BasicSR's registry, or a weighted sum of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError

from ..config.base import Weight
from ..data.samples import Batch
from ..ensemble.prediction import Prediction
from ..registry import LOSSES
from ..utils.errors import AdanecError
from .base_loss import LossTerms, RestorationLoss
from .loss_util import sum_terms

WEIGHT_KEYS = ("weight", "loss_weight")
ELEMENTWISE_LOSSES = ("L1Loss", "MSELoss", "CharbonnierLoss")


class BasicSRLossAdapter(RestorationLoss):
    """Wraps a BasicSR-style `loss(output, gt)`, which gets one sample at a time unless it is elementwise.

    `loss` returns a tensor, or a sequence of tensors and None values, which are summed.
    """

    def __init__(self, loss: Callable[..., Any]) -> None:
        super().__init__()
        self.loss = loss
        self.name = type(loss).__name__
        is_basicsr_loss = type(loss).__module__.startswith("basicsr.") and self.name in ELEMENTWISE_LOSSES
        self.is_elementwise = is_basicsr_loss and vars(loss)["reduction"] == "mean"
        if self.is_elementwise:
            vars(loss)["reduction"] = "none"

    def aligned(self, prediction: Prediction, batch: Batch) -> LossTerms:
        if self.is_elementwise:
            return {self.name: self.loss(prediction.transmission, batch.truths).mean((1, 2, 3))}
        sample_losses = []
        for output, gt in zip(prediction.transmission.split(1), batch.truths.split(1)):
            result = self.loss(output.contiguous(), gt.contiguous())
            terms = result if isinstance(result, tuple | list) else [result]
            sample_losses.append(sum_terms([term.mean() for term in terms if term is not None]))
        return {self.name: torch.stack(sample_losses)}


class WeightedSumLoss(RestorationLoss):
    """The sum of `losses` times `weights`. Unaligned samples get only the losses that support them."""

    def __init__(self, losses: Sequence[RestorationLoss], weights: Sequence[float]) -> None:
        super().__init__()
        self.parts = torch.nn.ModuleList(losses)
        self.weights = weights
        self.priors = {
            f"{index}.{name}": taps for index, loss in enumerate(losses) for name, taps in loss.priors.items()
        }

    @property
    def takes_unaligned(self) -> bool:
        return any(loss.takes_unaligned for loss in self.parts)

    def forward(self, prediction: Prediction, batch: Batch) -> LossTerms:
        terms: LossTerms = {}
        for loss, weight in zip(self.parts, self.weights):
            for name, values in loss(prediction, batch).items():
                terms[name] = terms.get(name, 0) + weight * values
        return terms


def build_weighted_loss(opt: Mapping[str, Any]) -> tuple[RestorationLoss, float]:
    """Builds one entry of `train.loss`.

    Args:
        opt: The loss's `type` and arguments, and optionally `weight` or `loss_weight`.

    Returns:
        The loss and its weight. A weight key that the loss's constructor accepts is passed to it instead.
    """
    parameters = LOSSES.get_parameters(opt.get("type"))
    weight_keys = [key for key in opt if key in WEIGHT_KEYS and key not in parameters]
    weight = opt[weight_keys[0]] if weight_keys else 1
    try:
        weight = TypeAdapter(Weight).validate_python(weight)
    except ValidationError:
        raise AdanecError(
            f"The weight of {opt['type']} must be a non-negative number, but {weight_keys[0]}={weight!r}."
        ) from None
    loss = LOSSES.build({key: value for key, value in opt.items() if key not in weight_keys})
    if isinstance(loss, RestorationLoss):
        return loss, weight
    class_name = type(loss).__name__
    # In this package, only the subclasses of RestorationLoss compare images.
    is_in_package = type(loss).__module__.startswith(f"{__package__}.")
    if is_in_package or "GAN" in class_name or "TVLoss" in class_name:
        raise AdanecError(
            f"train.loss: {opt['type']} doesn't compare an output with its ground truth; "
            "for a GAN, see train.gan."
        )
    return BasicSRLossAdapter(loss), weight


def build_loss(opt: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> RestorationLoss:
    """Builds the loss of `train.loss`, whose value `opt` is one entry or a list of entries to sum."""
    entries = [opt] if isinstance(opt, Mapping) else opt
    losses, weights = zip(*map(build_weighted_loss, entries))
    if weights == (1,):
        return losses[0]
    return WeightedSumLoss(losses, weights)
