"""An expert's output for a batch, and the weighted sum of several outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass
class Prediction:
    """The predicted layers of a batch: N×3×H×W, RGB, not clamped."""

    transmission: Tensor
    reflection: Tensor | None = None
    # Auxiliary outputs for the backbone's own loss. Empty in a fused prediction.
    extras: dict[str, list[Tensor]] = field(default_factory=dict)

    def map_layers(self, transform: Callable[[Tensor], Tensor]) -> "Prediction":
        """Returns a prediction with `transform` applied to every tensor, including `extras`."""
        reflection = None if self.reflection is None else transform(self.reflection)
        extras = {name: [transform(layer) for layer in layers] for name, layers in self.extras.items()}
        return Prediction(transform(self.transmission), reflection, extras)

    def crop_layers(self, height: int, width: int) -> "Prediction":
        """Crops the transmission and the reflection to their top left `height`×`width`. Keeps `extras`."""
        layers = replace(self, extras={}).map_layers(
            lambda layer: layer.narrow(2, 0, height).narrow(3, 0, width)
        )
        return replace(layers, extras=self.extras)

    def get_reflection(self, lq: Tensor) -> Tensor:
        """Returns the predicted reflection or, if there is none, the clamped residual `lq - transmission`."""
        return (lq - self.transmission).clamp(0, 1) if self.reflection is None else self.reflection


def concatenate_predictions(predictions: Sequence[Prediction]) -> Prediction:
    """Joins the `predictions` of one architecture into one batch, without their `extras`."""
    reflections = [prediction.reflection for prediction in predictions if prediction.reflection is not None]
    transmission = torch.cat([prediction.transmission for prediction in predictions])
    return Prediction(transmission, torch.cat(reflections) if reflections else None)


def fuse_predictions(lq: Tensor, predictions: Sequence[Prediction], weights: Tensor) -> Prediction:
    """Applies output fusion (OF): sums `predictions` by N×experts or N×experts×h×w `weights`."""
    if weights.ndim == 2:
        weight_maps = weights[..., None, None]
    else:
        weight_maps = F.interpolate(weights, lq.shape[2:], mode="bilinear")

    def sum_weighted(layers: list[Tensor]) -> Tensor:
        first, *others = zip(layers, weight_maps.split(1, 1))
        return reduce(lambda total, term: torch.addcmul(total, *term), others, torch.mul(*first))

    transmission = sum_weighted([prediction.transmission for prediction in predictions])
    if all(prediction.reflection is None for prediction in predictions):
        return Prediction(transmission)
    reflection = sum_weighted([prediction.get_reflection(lq) for prediction in predictions])
    return Prediction(transmission, reflection)
