"""The base class of the expert and router models: restoration losses, validation and model files."""

import math
from dataclasses import replace
from functools import cached_property, partial
from statistics import fmean

import torch

from ..config.testing import normalize_metric_entries
from ..data.base_dataset import ReflectionDataset
from ..data.samples import Batch, Sample
from ..ensemble.ensemble import Ensemble
from ..ensemble.prediction import Prediction
from ..evaluation.sharding import map_samples
from ..losses.base_loss import LossTerms
from ..metrics.builder import Metric, build_metrics, compute_scores
from ..photo_io.pixels import from_batch, to_batch
from ..photo_io.writing import write_image
from ..runs import processes
from ..runs.run import logger
from ..training.network_trainer import NetworkTrainer
from ..training.objective import Objective
from ..weights.model_file import read_header, save_model
from .base_training_model import TrainingModel


class EnsembleModel(TrainingModel):
    """Trains one part of an `Ensemble` as `net_g`, and validates and saves the whole ensemble.

    Attributes:
        ensemble: The experts, the router and their priors.
        objective: The restoration and GAN losses, or None if the router trains on the IDE loss alone.
    """

    ensemble: Ensemble
    objective: Objective | None = None

    def build_trainers(self, net_g: torch.nn.Module) -> dict[str, NetworkTrainer]:
        """Returns the trainer of `net_g` under "g" and, with a GAN loss, the discriminator's under "d"."""
        trainers = {"g": self.build_trainer(net_g)}
        if self.objective and self.objective.trainer_d:
            trainers["d"] = self.objective.trainer_d
        return trainers

    def compile_experts(self) -> None:
        """Applies `torch.compile` to the experts and the trainable priors, unless `train.compile` is off."""
        mode = self.train_opt.compile
        if mode == "off":
            return
        for expert in self.ensemble.experts:
            expert.predict = torch.compile(expert.predict, mode=mode)  # type: ignore[method-assign]
        for prior in self.ensemble.priors:
            if prior.is_trainable:
                prior.compile(mode=mode)

    @cached_property
    def metrics(self) -> dict[str, Metric]:
        return build_metrics(normalize_metric_entries(self.options.val.metric), self.device)

    def compute_restoration_losses(self, prediction: Prediction, batch: Batch) -> LossTerms:
        """Returns the objective's terms for `prediction`, each of shape (N,), and logs sample images."""
        assert self.objective
        loss_dict, log_dict = self.objective(prediction, batch, self.iteration)
        self.record_losses(log_dict)
        if self.run.tb_logger and self.is_image_log_due():
            lq, gt = batch.photos, batch.truths
            output = prediction.transmission.detach().float().clamp(0, 1)
            images = torch.cat([lq, output, gt], 2)[:4].nan_to_num()
            self.run.tb_logger.add_images("photo_output_truth", images, self.iteration)
        return loss_dict

    def is_image_log_due(self) -> bool:
        """Returns True at the first iteration, at the last, and at every checkpoint."""
        is_checkpoint = self.iteration % self.options.logger.save_checkpoint_freq == 0
        return is_checkpoint or self.iteration in (1, self.train_opt.total_iter)

    def write_model(self, name: str, **extra_provenance: object) -> None:
        """Writes the ensemble to `models/<name>.safetensors`, with `extra_provenance` in its metadata."""
        metadata = self.ensemble.metadata
        provenance: dict[str, object] = {
            "run": self.options.name,
            "iteration": self.iteration,
            "options": self.run.directory.identity,
        }
        if changes := self.run.directory.read_record().get("changes"):
            provenance["changes"] = changes
        provenance |= extra_provenance
        provenance["started_from"] = metadata.provenance

        expert_metadata = metadata.experts
        short_side = self.options.short_side
        if short_side and len({expert.short_side for expert in expert_metadata}) == 1:
            expert_metadata = [replace(expert, short_side=short_side) for expert in expert_metadata]
        metadata = replace(metadata, experts=expert_metadata, provenance=provenance)
        ensemble = Ensemble(metadata, self.ensemble.experts, self.ensemble.router)
        # The numbered checkpoints of a router share one copy of the frozen experts.
        uses_base = name.isdigit() and self.net_g is self.ensemble.router
        save_model(ensemble, self.run.directory.get_model_path(name), uses_base=uses_base)

    def score_dataset(self, dataset: ReflectionDataset) -> list[dict[str, float]]:
        """Returns `val.metric` for each sample of `dataset`, and saves the outputs if `val.save_img`."""
        visualization_directory = self.run.directory.path / "visualization" / str(self.iteration)

        def score_sample(sample: Sample, _index: int) -> dict[str, float]:
            assert sample.gt is not None
            lq = to_batch(sample.lq).to(self.device)
            output = from_batch(self.ensemble(lq))
            if self.options.val.save_img:
                write_image(visualization_directory / dataset.name / f"{sample.name}.png", output)
            return compute_scores(self.metrics, output, sample.gt)

        return map_samples(dataset, score_sample)

    def validate_datasets(self, datasets: list[ReflectionDataset]) -> None:
        scores = {dataset.name: self.score_dataset(dataset) for dataset in datasets}
        scores["all"] = [sample_scores for set_scores in scores.values() for sample_scores in set_scores]
        for index, metric in enumerate(self.metrics.values()):
            means = {name: fmean(sample[metric.name] for sample in values) for name, values in scores.items()}
            summary = ", ".join(f"{name} {score:.4f}" for name, score in means.items())
            logger.info(f"Validation {metric.name} at {self.iteration}: {summary}")
            if self.run.tb_logger:
                for name, score in means.items():
                    self.run.tb_logger.add_scalar(f"{metric.name}/{name}", score, self.iteration)
            if index == 0:
                processes.run_on_rank_zero(partial(self.save_if_best, metric, means["all"]))

    def save_if_best(self, metric: Metric, score: float) -> None:
        """Writes `best.safetensors` if `score` is the best so far.

        The previous best score is read from that file, so the two cannot be inconsistent after a crash.
        """
        best_path = self.run.directory.get_model_path("best")
        sign = -1 if metric.lower_is_better else 1
        best_score = -sign * math.inf
        if best_path.exists():
            best_score = read_header(best_path).provenance["validation"]
        if sign * score > sign * best_score:
            self.write_model("best", validation=score)
