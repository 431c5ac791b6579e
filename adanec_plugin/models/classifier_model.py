"""Measures the domain gap: the accuracy of a small classifier at predicting an image's domain."""

from collections import Counter

from torch import Tensor

from ..acceleration import accelerate
from ..data.base_dataset import ReflectionDataset
from ..data.samples import Batch, Sample
from ..ensemble.ensemble import Ensemble, EnsembleMetadata
from ..ensemble.forward_pass import EnsemblePass
from ..ensemble.router import average_weight_maps, build_router
from ..evaluation.domain_gap import write_domain_gap
from ..evaluation.sharding import map_samples
from ..losses.base_loss import LossTerms
from ..losses.ide_loss import InDomainExpertLoss
from ..photo_io.pixels import to_batch
from ..registry import MODELS
from ..runs import processes
from ..training.network_trainer import NetworkTrainer
from .base_training_model import TrainingModel


@MODELS.register
class AdanecClassifierModel(TrainingModel):
    """Trains a router architecture, without experts, as a domain classifier.

    Args:
        opt: BasicSR's options dict. The option `router` configures `net_g`, and the domains of
            `datasets.train.mix` are the classes.
    """

    def build_networks(self) -> dict[str, NetworkTrainer]:
        self.domains = self.options.domains
        self.cri_cross_entropy = InDomainExpertLoss()
        net_g = build_router(self.options.router, len(self.domains))
        # An ensemble without experts assigns the router its priors.
        self.ensemble = accelerate(Ensemble(EnsembleMetadata([]), [], net_g, self.prior_cache), self.device)
        return {"g": self.build_trainer(net_g)}

    def compute_logits(self, lq: Tensor) -> Tensor:
        """Maps `lq` (N, 3, H, W) to logits (N, domains), or (N, domains, h, w) for a spatial router."""
        return EnsemblePass(lq, [], self.ensemble.router, []).logits

    def compute_losses(self, batch: Batch) -> LossTerms:
        labels = [self.domains.index(domain) for domain in batch.domains]
        return {"cross_entropy": self.cri_cross_entropy(self.compute_logits(batch.photos), labels)}

    def predict_domain(self, sample: Sample, _index: int) -> str:
        """Classifies a center crop of `sample`, so that the image size cannot leak the label."""
        crop_size = self.options.training_data.crop
        top, left = (max(side - crop_size, 0) // 2 for side in sample.lq.shape[:2])
        lq = to_batch(sample.lq[top : top + crop_size, left : left + crop_size]).to(self.device)
        logits = average_weight_maps(self.compute_logits(lq))
        return self.domains[int(logits.argmax())]

    def validate_datasets(self, datasets: list[ReflectionDataset]) -> None:
        confusion_matrix = {}
        for dataset in datasets:
            counts = Counter(map_samples(dataset, self.predict_domain))
            confusion_matrix[dataset.name] = {domain: counts[domain] for domain in self.domains}
        labels = {dataset.name: dataset.domain for dataset in datasets}
        output_directory = self.run.directory.path
        processes.run_on_rank_zero(lambda: write_domain_gap(output_directory, confusion_matrix, labels))
