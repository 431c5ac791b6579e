"""RTAW, the router of the AdaNEC paper, and the linear router of its ablations."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from ..checkpoints.state_dicts import StateDict, rename_keys
from ..ensemble.router import Router
from ..priors.base_prior import Features
from ..registry import ARCHS
from ..utils.tensors import pad_to_multiple
from .arch_util import build_conv, interleave_relu

EMBEDDING_DIM = 64
# Regular expressions that rename the authors' state-dict keys, applied in order.
PUBLISHED_KEYS = {
    **{rf"model\.conv{layer + 1}": f"convs.{2 * layer}" for layer in range(5)},
    r"model\.FC": "linear",
    "w_qs": "w_query",
    "w_ks": "w_key",
}


class Extractor(nn.Module):
    """Maps N×3×H×W to N×out_features by five stride-2 convolutions, global pooling and a linear layer."""

    def __init__(self, width: int, out_features: int) -> None:
        super().__init__()
        widths = [3, *(width * 2**level for level in range(5))]
        self.convs = interleave_relu(
            *(
                build_conv(in_channels, out_channels, 4, stride=2)
                for in_channels, out_channels in pairwise(widths)
            )
        )
        self.linear = nn.Linear(widths[-1], out_features)

    def forward(self, lq: Tensor) -> Tensor:
        return self.linear(self.convs(pad_to_multiple(lq, 1, 32)).mean((2, 3)))


@ARCHS.register
class RTAW(Router):
    """The paper's router (reflection type-aware weighting): cross-domain attention, one key per expert.

    Maps N×3×H×W images to N×experts logits.

    Args:
        experts: The number of experts.
        width: Channels of the first convolution of each feature extractor.
        heads: The number of attention heads.
    """

    def __init__(self, experts: int, width: PositiveInt = 32, heads: Literal[1, 2, 4, 8, 16] = 1) -> None:
        super().__init__()
        self.heads = heads
        self.query = Extractor(width, EMBEDDING_DIM)
        self.keys = nn.ModuleList(Extractor(width, EMBEDDING_DIM) for _ in range(experts))
        self.w_query = nn.Linear(EMBEDDING_DIM, EMBEDDING_DIM, bias=False)
        self.w_key = nn.Linear(EMBEDDING_DIM, EMBEDDING_DIM, bias=False)

    def forward(self, lq: Tensor, outputs: Sequence[Tensor], features: Features) -> Tensor:
        query = self.w_query(self.query(lq))
        keys = self.w_key(torch.stack([extractor(lq) for extractor in self.keys], 1))
        products = (query[:, None] * keys).unflatten(2, (self.heads, -1))
        logits = products.sum(3) / math.sqrt(EMBEDDING_DIM / self.heads)
        if self.heads == 1:
            return logits[..., 0]
        # Each head has a separate softmax over the experts, and the heads' weights are averaged.
        return logits.log_softmax(1).logsumexp(2)

    @staticmethod
    def is_in_checkpoint(contents: Mapping[str, Any]) -> bool:
        """Returns whether the authors' checkpoint `contents` includes a router."""
        return "net_A" in contents

    @staticmethod
    def from_published(contents: Mapping[str, Any]) -> StateDict:
        """Converts the router in the authors' checkpoint `contents` to a state dict of this class."""
        entry_names = {"query.": "net_p", "keys.": "net_p_list", "": "net_A"}
        return {
            prefix + key: tensor
            for prefix, entry_name in entry_names.items()
            for key, tensor in rename_keys(contents[entry_name], PUBLISHED_KEYS).items()
        }


@ARCHS.register
class LinearRouter(Router):
    """One extractor with an output per expert: the `cl` and `pl` ablations, and the domain classifier.

    Maps N×3×H×W images to N×experts logits.

    Args:
        experts: The number of experts.
        width: Channels of the first convolution of the feature extractor.
    """

    def __init__(self, experts: int, width: PositiveInt = 32) -> None:
        super().__init__()
        self.extractor = Extractor(width, experts)

    def forward(self, lq: Tensor, outputs: Sequence[Tensor], features: Features) -> Tensor:
        return self.extractor(lq)
