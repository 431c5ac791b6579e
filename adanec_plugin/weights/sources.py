"""Opening whatever holds trained networks, and putting experts from several files together."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..checkpoints.state_dicts import hash_weights
from ..config.training import PathOptions
from ..ensemble.ensemble import Ensemble, EnsembleMetadata
from ..priors.cache import PriorCache
from ..utils.errors import AdanecError, format_names, suggest_name
from ..utils.files import hash_value
from .basicsr_checkpoint import load_basicsr_model
from .model_file import is_model_file, load_model
from .published import load_published_models, resolve_checkpoint_path


def open_models(
    paths: Sequence[Path], prior_cache: PriorCache, network: dict[str, Any] | None, path_opt: PathOptions
) -> list[Ensemble]:
    """Opens model files, published checkpoints and, given their `network`, BasicSR's, in order."""
    paths = [resolve_checkpoint_path(path) for path in paths]
    models: dict[Path, Ensemble | None] = {}
    for path in dict.fromkeys(paths):
        if is_model_file(path):
            models[path] = load_model(path, prior_cache)
        else:
            models[path] = load_basicsr_model(path, network, prior_cache, path_opt)
    models.update(load_published_models([path for path in paths if not models.get(path)], prior_cache))
    return [model for path in paths if (model := models.get(path))]


def open_model(
    paths: Sequence[Path],
    prior_cache: PriorCache | None = None,
    network: dict[str, Any] | None = None,
    allow_backbone_only: bool = False,
    path_opt: PathOptions | None = None,
) -> Ensemble:
    """Opens `paths` as one ensemble. The experts of several models are weighted equally.

    Args:
        network: The `network_g` options of any BasicSR checkpoint among them.
        allow_backbone_only: Also accept checkpoints that contain only pretrained backbone weights.
        path_opt: How to load a BasicSR checkpoint.
    """
    models = open_models(paths, prior_cache or PriorCache(), network, path_opt or PathOptions())
    if not allow_backbone_only and any(model.metadata.provenance.get("untrained") for model in models):
        raise AdanecError(
            f"{format_names(paths)}: one of these holds only the pretrained part of a network. "
            "Training can start from it: name it in path.pretrain_network_g."
        )
    if len(models) == 1:
        return models[0]
    single_experts = [extract_expert(model, name) for model in models for name in model.metadata.domains]
    names = [single_expert.metadata.domains[0] for single_expert in single_experts]
    is_distinctive = [names.count(name) == 1 and not re.fullmatch(r"expert\d+", name) for name in names]
    return assemble_experts(
        {
            names[index] if is_distinctive[index] else f"expert{index}": single_expert
            for index, single_expert in enumerate(single_experts)
        }
    )


def extract_expert(model: Ensemble, name: str) -> Ensemble:
    """Returns the expert `name` of `model`, as an ensemble of one."""
    domains = model.metadata.domains
    if name not in domains:
        raise AdanecError(f"The model has no expert '{name}'. {suggest_name(name, domains)}")
    index = domains.index(name)
    metadata = replace(model.metadata, experts=[model.metadata.experts[index]], router=None)
    return Ensemble(metadata, [model.experts[index]]).eval()


def assemble_experts(models: Mapping[str, Ensemble]) -> Ensemble:
    """Returns an ensemble of each domain's model. Of several experts, it takes the one of that name."""
    single_experts = {
        name: extract_expert(model, name) if len(model.experts) > 1 else model
        for name, model in models.items()
    }
    expert_entries = []
    for name, single_expert in single_experts.items():
        [entry] = single_expert.metadata.experts
        if entry.name != name and entry.name in models and not re.fullmatch(r"expert\d+", entry.name):
            raise AdanecError(f"The expert given for '{name}' was trained on '{entry.name}'.")
        expert_entries.append(replace(entry, name=name))
    provenance = {
        "experts": {name: single_expert.metadata.provenance for name, single_expert in single_experts.items()}
    }
    experts = [single_expert.experts[0] for single_expert in single_experts.values()]
    return Ensemble(EnsembleMetadata(expert_entries, None, provenance), experts).eval()


def hash_experts(model: Ensemble) -> list[str]:
    """Returns, for each expert, a hash of its weights, its options and its priors' weights."""
    return [
        hash_value(
            [hash_weights(expert), entry.architecture, *(t.prior.digest for t in expert.priors.values())]
        )
        for entry, expert in zip(model.metadata.experts, model.experts)
    ]
