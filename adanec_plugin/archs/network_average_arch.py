"""One expert that consists of several networks, whose errors partly cancel."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, cast

import torch
from pydantic import Field
from torch import Tensor, nn

from ..checkpoints.state_dicts import StateDict
from ..ensemble.expert import Expert, build_expert
from ..ensemble.prediction import Prediction, fuse_predictions
from ..priors.base_prior import Features
from ..registry import ARCHS


@ARCHS.register
class NetworkAverage(Expert):
    """A weighted mean of the outputs of several networks, with one trained weight each.

    Maps N×3×H×W to N×3×H×W. In an ensemble, a prior that several of the networks use runs once. The
    networks' auxiliary outputs are dropped, so train it with a loss such as `DecibelLoss`.

    Args:
        networks: The options of each network, as in `network_g`.
    """

    def __init__(self, networks: Annotated[tuple[dict[str, Any], ...], Field(min_length=2)]) -> None:
        super().__init__()
        self.networks = cast(Sequence[Expert], nn.ModuleList(map(build_expert, networks)))
        self.logits = nn.Parameter(torch.zeros(len(networks)))
        self.side_multiple = math.lcm(*(network.side_multiple for network in self.networks))
        self.smallest_side = max(network.smallest_side for network in self.networks)
        self.priors = {
            f"{index}.{name}": taps
            for index, network in enumerate(self.networks)
            for name, taps in network.priors.items()
        }

    def extract_prior_states(self, state: StateDict, prefix: str = "") -> None:
        """Also removes the entries under each network's prefix, which repeat those of `priors`."""
        super().extract_prior_states(state, prefix)
        for index, network in enumerate(self.networks):
            network.extract_prior_states(state, f"{prefix}networks.{index}.")

    def predict(self, lq: Tensor, features: Features) -> Prediction:
        predictions = [
            network.predict(lq, {name: features[f"{index}.{name}"] for name in network.priors})
            for index, network in enumerate(self.networks)
        ]
        return fuse_predictions(lq, predictions, self.logits.softmax(0)[None])
