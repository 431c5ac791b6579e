"""The base class of the backbones' losses."""

from collections.abc import Callable, Mapping

from torch import Tensor, nn

from ..data.samples import Batch
from ..ensemble.prediction import Prediction
from ..priors.cache import Taps
from ..utils.devices import copy_to_device
from ..utils.tensors import select_samples

# Each term's name and its N values, one per sample.
LossTerms = dict[str, Tensor]


class RestorationLoss(nn.Module):
    """Maps a `Prediction` and its `Batch` to named, weighted loss terms with one value per sample.

    A subclass overrides `aligned`, and optionally `unaligned` and `synthetic`. Each method receives only the
    samples that it applies to. The other samples get 0 for its terms, without computation.
    """

    priors: Mapping[str, Taps] = {}

    def aligned(self, prediction: Prediction, batch: Batch) -> LossTerms:
        """Computes the terms of samples whose ground truth is pixel-aligned with the input."""
        raise NotImplementedError

    def unaligned(self, prediction: Prediction, batch: Batch) -> LossTerms:
        """Computes the terms of samples whose ground truth is not pixel-aligned with the input."""
        raise NotImplementedError

    def synthetic(self, prediction: Prediction, batch: Batch) -> LossTerms:
        """Computes additional terms of samples with both a ground-truth and a predicted reflection."""
        return {}

    @property
    def takes_unaligned(self) -> bool:
        """Whether the loss supports unaligned samples; by default, whether `unaligned` is overridden."""
        return type(self).unaligned is not RestorationLoss.unaligned

    def forward(self, prediction: Prediction, batch: Batch) -> LossTerms:
        terms = compute_selected_terms(batch.aligned, self.aligned, prediction, batch)
        if self.takes_unaligned:
            unaligned_mask = [not is_aligned for is_aligned in batch.aligned]
            terms |= compute_selected_terms(unaligned_mask, self.unaligned, prediction, batch)
        if prediction.reflection is not None:
            terms |= compute_selected_terms(batch.synthetic, self.synthetic, prediction, batch)
        return terms


def compute_selected_terms(
    mask: list[bool],
    compute_terms: Callable[[Prediction, Batch], LossTerms],
    prediction: Prediction,
    batch: Batch,
) -> LossTerms:
    """Calls `compute_terms` on the samples where `mask` is True, and fills in 0 for the other samples."""
    if not any(mask):
        return {}
    if all(mask):
        return compute_terms(prediction, batch)
    indices = [index for index, is_selected in enumerate(mask) if is_selected]
    selected_prediction = prediction.map_layers(lambda layer: select_samples(layer, indices))
    terms = compute_terms(selected_prediction, batch.select_samples(indices))
    index = copy_to_device(indices, prediction.transmission.device)
    return {name: values.new_zeros(len(mask)).index_copy(0, index, values) for name, values in terms.items()}
