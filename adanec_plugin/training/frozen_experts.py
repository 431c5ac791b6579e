"""The frozen experts' outputs for a batch. An expert never runs on a sample that excludes it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..acceleration.cuda_graphs import GraphCache, supports_graphs
from ..data.samples import Batch
from ..ensemble.ensemble import Ensemble
from ..ensemble.forward_pass import EnsemblePass
from ..ensemble.prediction import Prediction
from ..utils.tensors import select_samples
from .output_cache import OutputCache, decode_layers, encode_layers

# `outputs[expert_index][sample_index]` is the transmission (3, H, W), or with the reflection (6, H, W).
ExpertOutputs = list[dict[int, Tensor]]


class FrozenExperts:
    """Computes the predictions of the experts of `ensemble`, or reads them from `output_cache`."""

    def __init__(
        self, ensemble: Ensemble, output_cache: OutputCache | None, is_compiled: bool = False
    ) -> None:
        self.ensemble = ensemble
        self.output_cache = output_cache
        self.graphs = None
        router_priors = {taps.prior for taps in ensemble.router.priors.values()}
        # A graph does not return prior features, so a prior that the router shares would run twice.
        shares_prior = any(
            taps.prior in router_priors for expert in ensemble.experts for taps in expert.priors.values()
        )
        if supports_graphs(ensemble) and not (is_compiled or shares_prior):
            self.graphs = GraphCache(lambda lq, samples: self.compute_outputs(ensemble.run(lq), samples))
        architectures = [expert.architecture for expert in ensemble.metadata.experts]
        self.has_mixed_architectures = any(other != architectures[0] for other in architectures[1:])

    def compute_outputs(
        self, ensemble_pass: EnsemblePass, samples_by_expert: Sequence[Sequence[int]]
    ) -> ExpertOutputs:
        """Runs expert `i` on the samples of `ensemble_pass` with the indices `samples_by_expert[i]`."""
        outputs: ExpertOutputs = [{} for _ in samples_by_expert]
        for expert, sample_indices, expert_outputs in zip(ensemble_pass.experts, samples_by_expert, outputs):
            if sample_indices:
                prediction = ensemble_pass.predict(expert, samples=sample_indices)
                layers = [prediction.transmission]
                if prediction.reflection is not None:
                    layers.append(prediction.reflection)
                expert_outputs.update(zip(sample_indices, torch.cat(layers, 1).float()))
        return outputs

    def load_or_compute_outputs(
        self, output_cache: OutputCache, batch: Batch, samples_by_expert: Sequence[Sequence[int]]
    ) -> ExpertOutputs:
        """Returns the outputs for `batch` as `compute_outputs` does, through `output_cache`.

        A cache miss runs at batch size 1 and is decoded from its new entry, so a value never depends on which
        run or batch cached it. Only a miss synchronizes with the device.
        """
        outputs: ExpertOutputs = [{} for _ in samples_by_expert]
        new_entries: dict[bytes, bytes] = {}
        lq = batch.photos
        for sample_index, image in enumerate(batch.host_photos or lq):
            keys = output_cache.compute_keys(image)
            entries = {}
            cache_misses: list[list[int]] = [[] for _ in samples_by_expert]
            for expert_index, sample_indices in enumerate(samples_by_expert):
                if sample_index not in sample_indices:
                    continue
                entry = output_cache.read_entry(keys[expert_index])
                if entry is None:
                    # The sample's index in the batch of one below.
                    cache_misses[expert_index].append(0)
                else:
                    entries[expert_index] = entry
            ensemble_pass = self.ensemble.run(select_samples(lq, [sample_index]))
            for expert_index, expert_outputs in enumerate(self.compute_outputs(ensemble_pass, cache_misses)):
                if expert_outputs:
                    entries[expert_index] = encode_layers(expert_outputs[0])
                    new_entries[keys[expert_index]] = entries[expert_index]
            for expert_index, entry in entries.items():
                outputs[expert_index][sample_index] = decode_layers(entry, image.shape[-1]).to(
                    lq.device, non_blocking=True
                )
        if new_entries:
            output_cache.write_entries(new_entries)
        return outputs

    @torch.no_grad()
    def fill_predictions(
        self, ensemble_pass: EnsemblePass, batch: Batch, excluded_experts: Sequence[int | None]
    ) -> None:
        """Sets `ensemble_pass.predictions` for every expert.

        Args:
            ensemble_pass: The pass over `batch`.
            batch: N samples.
            excluded_experts: For each image, None or the index of an expert whose layers are set to zero.
        """
        lq = ensemble_pass.lq
        samples_by_expert = tuple(
            tuple(index for index, excluded in enumerate(excluded_experts) if excluded != expert_index)
            for expert_index in range(len(ensemble_pass.experts))
        )
        if self.output_cache:
            outputs = self.load_or_compute_outputs(self.output_cache, batch, samples_by_expert)
        else:
            replayed_outputs = self.graphs.replay(lq, samples_by_expert) if self.graphs else None
            outputs = replayed_outputs or self.compute_outputs(ensemble_pass, samples_by_expert)
        for expert_index, expert_outputs in enumerate(outputs):
            zeros = torch.zeros_like(next(iter(expert_outputs.values()), lq[0]))
            # Stacking as (H, W, C) gives the batch the channels-last memory format.
            samples = [expert_outputs.get(index, zeros).permute(1, 2, 0) for index in range(len(lq))]
            layers = torch.stack(samples).permute(0, 3, 1, 2)
            prediction = Prediction(*layers.split(3, 1))
            if self.has_mixed_architectures:
                # Whether a sample's loss has a reflection must not depend on which experts ran on its batch.
                prediction.reflection = prediction.get_reflection(lq)
            ensemble_pass.predictions[expert_index] = prediction
