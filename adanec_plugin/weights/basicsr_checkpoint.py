"""BasicSR's checkpoint of one network, `{"params": state_dict}`: reading and writing."""

import io
import json
from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError
from torch import nn

from ..checkpoints.reading import read_checkpoint
from ..checkpoints.state_dicts import build_uninitialized, load_weights
from ..config.training import PathOptions
from ..ensemble.ensemble import Ensemble, EnsembleMetadata, ExpertMetadata
from ..ensemble.expert import Expert, PlainExpert, build_expert
from ..priors.cache import PRIOR_PREFIX, PriorCache
from ..utils.errors import AdanecError, format_names
from ..utils.files import write_bytes
from .published import build_provenance

# The entry in the state dict's `_metadata`, PyTorch's record of versions, that describes the expert.
METADATA_KEY = "adanec"


def get_network(expert: Expert) -> nn.Module:
    """Returns the module that BasicSR builds from the expert's `network_g`."""
    return expert.network if isinstance(expert, PlainExpert) else expert


def export_checkpoint(model: Ensemble, path: Path) -> None:
    """Writes the only expert of `model`, with whatever of its priors cannot be downloaded by name."""
    if len(model.choices) > 1:
        raise AdanecError(
            f"{path.suffix} holds one network, but the model routes between "
            f"{format_names(model.choices)}. `adanec merge` interpolates them into one."
        )
    [expert] = model.experts
    state: Any = OrderedDict(get_network(expert).state_dict())
    for name, taps in expert.priors.items():
        prior_state = taps.prior.get_trained_state() if taps.prior.source else taps.prior.state_dict()
        state.update({f"{PRIOR_PREFIX}{name}.{key}": tensor for key, tensor in prior_state.items()})
    state._metadata = {
        **get_network(expert).state_dict()._metadata,  # type: ignore[attr-defined]
        METADATA_KEY: {"expert": json.dumps(vars(model.metadata.experts[0]))},
    }
    buffer = io.BytesIO()
    torch.save({"params": state}, buffer)
    write_bytes(path, buffer.getbuffer())


def select_state(contents: Mapping[str, Any], path: Path, path_opt: PathOptions) -> Any:
    """Returns the entry of `contents` that `path.param_key_g` names, or None if it has no such entries."""
    key = path_opt.param_key_g
    if key == "auto":
        return contents.get("params_ema") or contents.get("params")
    if key is None:
        return contents
    # BasicSR falls back to `params` too, but for any key.
    state = contents.get(key, contents.get("params") if key == "params_ema" else None)
    if not isinstance(state, dict):
        raise AdanecError(f"path.param_key_g is '{key}', but {path} has: {format_names(contents)}.")
    return state


def read_expert_metadata(state: Any, path: Path) -> ExpertMetadata | None:
    """Returns the description that `export_checkpoint` attached to `state`, if there is one."""
    if not (entry := getattr(state, "_metadata", {}).get(METADATA_KEY)):
        return None
    try:
        return TypeAdapter(ExpertMetadata).validate_json(entry["expert"])
    except (ValidationError, KeyError, TypeError):
        raise AdanecError(f"{path} is damaged: its description of the network is invalid.") from None


def load_basicsr_model(
    path: Path, network: dict[str, Any] | None, prior_cache: PriorCache, path_opt: PathOptions
) -> Ensemble | None:
    """Returns the network in a BasicSR checkpoint or a bare state dict, and None for any other file.

    Args:
        path: The checkpoint.
        network: Its `network_g` options. An exported checkpoint has its own.
        prior_cache: Provides the priors, and receives the contents of a file that is not recognized.
        path_opt: `param_key_g` and `strict_load_g` apply.
    """
    contents = prior_cache.checkpoints[str(path)] = read_checkpoint(path)
    state = select_state(contents, path, path_opt)
    metadata = read_expert_metadata(state, path) or ExpertMetadata("expert0", {})
    metadata.network = network or metadata.network
    if not metadata.network:
        return None
    build = partial(build_expert, metadata.network)
    expert = build_uninitialized(build) if path_opt.strict_load_g else build()
    # BasicSR removes the prefix that DataParallel adds.
    tensors = {str(key).removeprefix("module."): value for key, value in (state or contents).items()}
    if not state and tensors.keys().isdisjoint(get_network(expert).state_dict()):
        return None
    if not all(isinstance(value, torch.Tensor) for value in tensors.values()):
        raise AdanecError(f"{path} has entries that are not tensors; set path.param_key_g to one of them.")
    expert.extract_prior_states(tensors)
    prior_cache.assign_priors(expert.priors.values())
    for taps in expert.priors.values():
        # An ensemble stores its priors itself.
        taps.stored_state = {}
    load_weights(get_network(expert), tensors, path, path_opt.strict_load_g)
    return Ensemble(EnsembleMetadata([metadata], None, build_provenance([path])), [expert], None, prior_cache)
