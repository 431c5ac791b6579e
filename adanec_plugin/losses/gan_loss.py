"""The adversarial losses of ERRNet, IBCLN and RAGNet."""

from typing import Literal

import torch.nn.functional as F
from torch import Tensor, nn

from ..registry import LOSSES
from .loss_util import average_per_sample


@LOSSES.register
class PerSampleGANLoss(nn.Module):
    """A GAN loss with one value per sample, from a discriminator's N×1×h×w scores. `train.gan` enables it.

    Args:
        form: `relativistic` (relativistic average), `least_squares`, or `plain` (binary cross-entropy). The
            relativistic average is over the scores of one sample, as at the authors' batch size of 1.
    """

    def __init__(self, form: Literal["relativistic", "least_squares", "plain"]) -> None:
        super().__init__()
        self.form = form

    def compute_label_loss(self, scores: Tensor, target_is_real: bool) -> Tensor:
        """Computes the loss of `scores` against the label 1 if `target_is_real`, and otherwise 0."""
        if self.form == "least_squares":
            return average_per_sample((scores - float(target_is_real)).square())
        return average_per_sample(F.softplus(-scores if target_is_real else scores))

    def forward(self, real_scores: Tensor, fake_scores: Tensor) -> Tensor:
        """Computes the discriminator's loss."""
        if self.form == "relativistic":
            real_logits = real_scores - fake_scores.mean((1, 2, 3), keepdim=True)
            fake_logits = fake_scores - real_scores.mean((1, 2, 3), keepdim=True)
        else:
            real_logits = real_scores
            fake_logits = fake_scores
        real_loss = self.compute_label_loss(real_logits, target_is_real=True)
        fake_loss = self.compute_label_loss(fake_logits, target_is_real=False)
        return (real_loss + fake_loss) / 2

    def compute_generator_loss(self, real_scores: Tensor | None, fake_scores: Tensor) -> Tensor:
        """Computes the generator's loss. `real_scores` must be None unless `form` is `relativistic`."""
        if real_scores is None:
            return self.compute_label_loss(fake_scores, target_is_real=True)
        # The discriminator's loss with the labels swapped.
        return self(fake_scores, real_scores)
