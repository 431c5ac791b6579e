"""The in-domain expert (IDE) loss of the AdaNEC paper, which trains the router."""

from torch import Tensor, nn

from ..registry import LOSSES
from ..utils.devices import copy_to_device


def build_choice_indices(logits: Tensor, domain_indices: list[int]) -> Tensor:
    """Returns the N `domain_indices` as an index for `gather` or `scatter` along dimension 1 of `logits`."""
    indices = copy_to_device(domain_indices, logits.device)
    return indices.view(-1, *[1] * (logits.ndim - 1)).expand_as(logits[:, :1])


@LOSSES.register
class InDomainExpertLoss(nn.Module):
    """The in-domain expert (IDE) loss on the router's logits. `train.ide_weight` enables it."""

    def forward(self, logits: Tensor, domain_indices: list[int]) -> Tensor:
        """Computes one loss per sample.

        Args:
            logits: N×choices or N×choices×h×w, with no expert masked out. A map's losses are averaged.
            domain_indices: For each sample, the index of the expert of its domain.
        """
        log_weights = logits.log_softmax(1).gather(1, build_choice_indices(logits, domain_indices))
        return -log_weights.flatten(1).mean(1)
