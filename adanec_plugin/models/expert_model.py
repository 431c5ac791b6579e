"""Trains one restoration network: the joint network on all domains, or an expert on one domain."""

from dataclasses import replace

from torch import nn

from ..checkpoints.state_dicts import hash_weights, load_weights
from ..data.samples import Batch
from ..ensemble.ensemble import Ensemble, EnsembleMetadata, ExpertMetadata
from ..ensemble.expert import Expert, build_expert
from ..losses.base_loss import LossTerms
from ..registry import MODELS
from ..training.network_trainer import NetworkTrainer
from ..training.objective import Objective, prepare_for_training
from ..training.optimizers import PRIOR_ADAPTERS
from ..utils.errors import AdanecError, format_names
from ..weights.sources import extract_expert, open_model
from .base_ensemble_model import EnsembleModel


@MODELS.register
class AdanecExpertModel(EnsembleModel):
    """Trains `net_g` to map `lq` to the transmission layer `gt`. The counterpart of BasicSR's `SRGANModel`.

    Args:
        opt: BasicSR's options dict. `network_g` configures `net_g`, and `path.pretrain_network_g` initializes
            it. `train.loss` is the restoration loss; `network_d` and `train.gan` add a GAN loss.
    """

    def load_pretrained_expert(self, domain: str) -> Ensemble | None:
        """Loads one expert from `path.pretrain_network_g`, or returns None if that option is unset.

        It is the expert named by `path.pretrain_expert`, else the only one, else the one named `domain`.
        """
        paths = self.options.path.pretrain_network_g
        if not paths:
            return None
        pretrained = open_model(
            paths,
            self.prior_cache,
            self.options.network_g,
            allow_backbone_only=True,
            path_opt=self.options.path,
        )
        expert_names = pretrained.metadata.domains
        if self.options.path.pretrain_expert:
            return extract_expert(pretrained, self.options.path.pretrain_expert)
        if len(expert_names) == 1:
            return extract_expert(pretrained, expert_names[0])
        if domain not in expert_names:
            raise AdanecError(
                f"{format_names(paths)} contains {len(expert_names)} experts, and none is named '{domain}'. "
                f"Select one with path.pretrain_expert: {format_names(expert_names)}."
            )
        return extract_expert(pretrained, domain)

    def build_initial_ensemble(self) -> Ensemble:
        """Returns an ensemble of one expert, with pretrained or randomly initialized weights."""
        options = self.options
        domain = options.domains[0] if len(options.domains) == 1 else "joint"
        pretrained = self.load_pretrained_expert(domain)
        network_opt = options.network_g or {}
        if pretrained and not network_opt:
            network_opt = pretrained.metadata.experts[0].network
        expert = build_expert(network_opt)
        if pretrained is None:
            metadata = EnsembleMetadata([ExpertMetadata(domain, network_opt, hash_weights(expert)[:16])])
        else:
            pretrained_expert = pretrained.experts[0]
            source_name = format_names(options.path.pretrain_network_g or ())
            load_weights(expert, pretrained_expert.state_dict(), source_name, options.path.strict_load_g)
            expert_metadata = replace(pretrained.metadata.experts[0], name=domain, network=network_opt)
            metadata = replace(pretrained.metadata, experts=[expert_metadata])
            for name, taps in pretrained_expert.priors.items():
                if name in expert.priors and expert.priors[name].options == taps.options:
                    expert.priors[name].assigned_prior = taps.prior
        return Ensemble(metadata, [expert], None, self.prior_cache)

    def build_networks(self) -> dict[str, NetworkTrainer]:
        self.ensemble = prepare_for_training(self.build_initial_ensemble(), self.options, self.device)
        expert = self.ensemble.experts[0]
        crop_size = self.options.training_data.crop
        if crop_size % expert.side_multiple or crop_size < expert.smallest_side:
            raise AdanecError(
                f"datasets.train.crop is {crop_size}, but network_g requires a multiple of "
                f"side_multiple={expert.side_multiple} that is at least smallest_side={expert.smallest_side}."
            )
        self.objective = Objective(self.options, self.prior_cache, self.device)
        self.objective.resume_discriminator(self.options.path.pretrain_network_d)
        net_g = self.add_prior_adapters(expert) if self.train_opt.prior_adapters else expert
        self.compile_experts()
        return self.build_trainers(net_g)

    def add_prior_adapters(self, expert: Expert) -> nn.Module:
        """Returns a module with the parameters of `expert` and of its priors' adapters."""
        adapters = [module for prior in self.ensemble.priors if (module := prior.unfreeze_adapters())]
        if not adapters:
            raise AdanecError("train.prior_adapters is true, but network_g uses no prior of type LoRAPrior.")
        return nn.ModuleDict({"network": expert, PRIOR_ADAPTERS: nn.ModuleList(adapters)})

    def compute_losses(self, batch: Batch) -> LossTerms:
        lq = batch.photos
        with self.autocast():
            prediction = self.ensemble.run(lq).get_prediction(0)
        return self.compute_restoration_losses(prediction, batch)
