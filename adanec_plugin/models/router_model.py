"""Trains the router over frozen experts."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..checkpoints.state_dicts import load_weights
from ..data.samples import Batch
from ..ensemble.ensemble import Ensemble
from ..ensemble.router import average_weight_maps, build_router
from ..evaluation.verdict import diagnose_router
from ..losses.base_loss import LossTerms
from ..losses.ide_loss import InDomainExpertLoss, build_choice_indices
from ..registry import MODELS
from ..runs import processes
from ..runs.run import logger
from ..training.frozen_experts import FrozenExperts
from ..training.monitors import RunningMeans
from ..training.network_trainer import NetworkTrainer
from ..training.objective import Objective, prepare_for_training, uses_bfloat16
from ..training.output_cache import OutputCache
from ..training.preflight import find_domain_errors
from ..utils.errors import AdanecError, format_names, raise_if_any
from ..weights.sources import assemble_experts, hash_experts, open_model
from .base_ensemble_model import EnsembleModel


@MODELS.register
class AdanecRouterModel(EnsembleModel):
    """Trains the router, as `net_g`, to weight the outputs of frozen experts.

    The loss is the in-domain expert (IDE) loss `cri_ide` on the router's logits, plus the restoration loss on
    the fused output. With `train.leave_out`, a sample's in-domain expert is excluded from that fusion.

    Args:
        opt: BasicSR's options dict. `router` configures `net_g`, `experts` lists the experts' model files,
            and `train.ide_weight` scales the IDE loss.
    """

    def load_experts(self) -> Ensemble:
        """Loads the option `experts`: model files by domain, or the files of one whole ensemble."""
        expert_files = self.options.experts
        assert expert_files
        if not isinstance(expert_files, dict):
            return open_model(expert_files, self.prior_cache)
        return assemble_experts(
            {domain: open_model(paths, self.prior_cache) for domain, paths in expert_files.items()}
        )

    def build_initial_ensemble(self) -> Ensemble:
        """Returns the frozen experts with a pretrained or randomly initialized router."""
        options = self.options
        expert_ensemble = self.load_experts()
        torch.manual_seed(options.manual_seed)
        router = build_router(options.router, len(expert_ensemble.experts))
        raise_if_any(find_domain_errors(options, expert_ensemble.metadata.domains, router), "")
        if paths := options.path.pretrain_network_g:
            pretrained = open_model(paths, self.prior_cache)
            if hash_experts(pretrained) != hash_experts(expert_ensemble):
                raise AdanecError(
                    f"path.pretrain_network_g: the router in {format_names(paths)} was trained with other "
                    "experts, or in another order."
                )
            load_weights(
                router, pretrained.router.state_dict(), format_names(paths), options.path.strict_load_g
            )
        metadata = replace(expert_ensemble.metadata, router=options.router)
        expert_ensemble.requires_grad_(False)
        return Ensemble(metadata, expert_ensemble.experts, router, self.prior_cache)

    def build_networks(self) -> dict[str, NetworkTrainer]:
        self.ensemble = prepare_for_training(self.build_initial_ensemble(), self.options, self.device)
        self.cri_ide = InDomainExpertLoss()
        # By domain: the means of the router's weights and of their squares, of shape (2, choices).
        self.weight_moments = RunningMeans()
        self.latest_weight_moments: dict[str, Tensor] = {}

        fused_count = len(self.ensemble.choices)
        if self.train_opt.leave_out:
            fused_count -= 1
        # With one choice left, the fused output does not depend on the router.
        if self.train_opt.restoration and fused_count > 1:
            self.objective = Objective(self.options, self.prior_cache, self.device)
        elif not self.train_opt.ide_weight:
            raise AdanecError(
                "The router has no loss: train.ide_weight is 0, and the fused output has no gradient."
            )

        self.needs_expert_outputs = self.objective is not None or self.ensemble.router.reads_outputs
        self.compile_experts()
        output_cache = self.open_output_cache() if self.needs_expert_outputs else None
        self.frozen_experts = FrozenExperts(self.ensemble, output_cache, self.train_opt.compile != "off")
        return self.build_trainers(self.ensemble.router)

    def open_output_cache(self) -> OutputCache | None:
        """Opens the cache at `train.store` and checks the disk space. Returns None if that is unset."""
        if not self.train_opt.store:
            return None
        precision = "mixed" if uses_bfloat16(self.options, self.device) else "float32"
        kernel_settings = f"{self.device.type} {precision} {self.train_opt.compile} {torch.__version__}"
        fingerprints = [f"{digest} {kernel_settings}" for digest in hash_experts(self.ensemble)]
        output_cache = OutputCache(self.train_opt.store, fingerprints)
        logger.info(output_cache.check_disk_space(self.estimate_cache_bytes()))
        return output_cache

    def estimate_cache_bytes(self) -> int:
        """Estimates the output cache's maximum size. Runs each expert once to count its output channels."""
        data_opt = self.options.training_data
        experts = self.ensemble.experts
        ensemble_pass = self.ensemble.run(torch.zeros(1, 3, 1, 1, device=self.device))
        with torch.no_grad():
            channel_count = sum(
                3 if ensemble_pass.predict(expert).reflection is None else 6 for expert in experts
            )
        # Two bytes per value, and one LMDB page of overhead.
        entry_bytes = 2 * data_opt.crop**2 * channel_count // len(experts) + 4096

        view_count = sum(len(dataset) for dataset in self.run.training_sets) * (data_opt.views or 0)
        batch_count = self.train_opt.total_iter * self.train_opt.accumulate * processes.get_world_size()
        sample_count = min(view_count, batch_count * data_opt.batch_size_per_gpu)
        entries_per_sample = len(experts) - 1 if self.skips_in_domain_expert else len(experts)
        return sample_count * entries_per_sample * entry_bytes

    @property
    def skips_in_domain_expert(self) -> bool:
        """True if neither the fusion nor the router uses the output of a sample's in-domain expert."""
        return self.train_opt.leave_out and not self.ensemble.router.reads_outputs

    def compute_losses(self, batch: Batch) -> LossTerms:
        lq = batch.photos
        choices = self.ensemble.choices
        # -1 is a domain without an expert, which is valid if no loss uses the labels.
        labels = [choices.index(domain) if domain in choices else -1 for domain in batch.domains]
        ensemble_pass = self.ensemble.run(lq)
        with self.autocast():
            if self.needs_expert_outputs:
                excluded_experts = [label if self.skips_in_domain_expert else None for label in labels]
                self.frozen_experts.fill_predictions(ensemble_pass, batch, excluded_experts)
            logits = ensemble_pass.logits
        for domain, weights in zip(batch.domains, average_weight_maps(logits.detach().softmax(1))):
            self.weight_moments.add_values(domain, torch.stack([weights, weights.square()])[None])

        loss_dict: LossTerms = {}
        if self.train_opt.ide_weight:
            loss_dict["ide"] = self.train_opt.ide_weight * self.cri_ide(logits, labels)
        if self.objective:
            if self.train_opt.leave_out:
                logits = logits.scatter(1, build_choice_indices(logits, labels), -math.inf)
            prediction = ensemble_pass.fuse_outputs(logits.softmax(1))
            loss_dict |= self.compute_restoration_losses(prediction, batch)
        return loss_dict

    def log_router_weights(self) -> None:
        """Logs the router's mean weights on each domain since the previous call."""
        moments = self.weight_moments.pop_means()
        self.latest_weight_moments |= moments
        if not self.run.tb_logger:
            return
        for domain, (weights, _) in moments.items():
            for choice, weight in zip(self.ensemble.choices, weights):
                self.run.tb_logger.add_scalar(f"weights_on_{domain}/{choice}", weight, self.iteration)

    def get_current_log(self) -> dict[str, float]:
        self.log_router_weights()
        return super().get_current_log()

    def save(self, epoch: int, current_iter: int) -> None:
        """Saves, and warns if the router's weights have collapsed or do not depend on the input."""
        super().save(epoch, current_iter)
        self.log_router_weights()
        if len(self.latest_weight_moments) <= 1:
            return
        means, mean_squares = torch.stack(list(self.latest_weight_moments.values())).unbind(1)
        deviations = (mean_squares.mean(0) - means.mean(0).square()).clamp(min=0).sqrt()
        if current_iter >= 0:
            # Constant weights are normal early in training, so only the final save reports them.
            deviations += 1
        if warning := diagnose_router(self.ensemble.choices, means.amin(0).numpy(), deviations.numpy()):
            logger.warning(warning)
