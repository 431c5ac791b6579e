"""Images that wait for the networks. Those of one working size can share a batch."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..ensemble.forward_pass import EnsemblePass
from .arrays import Layers


@dataclass
class PendingImage:
    """H×W×3 `pixels` for `Remover.layers`, with their part of a batched pass, if they had one."""

    pixels: np.ndarray
    ensemble_pass: EnsemblePass | None = None

    def pop_pass(self) -> EnsemblePass | None:
        """Returns the pass only once, so that a retry in float32 computes a new one."""
        ensemble_pass, self.ensemble_pass = self.ensemble_pass, None
        return ensemble_pass


@dataclass
class LayersRequest:
    """A deferred call of `separate_layers` on `image`."""

    image: PendingImage
    separate_layers: Callable[[PendingImage], Layers]

    def __call__(self) -> Layers:
        return self.separate_layers(self.image)
