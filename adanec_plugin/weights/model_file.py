"""The model file: one safetensors file with an ensemble, and its priors or their addresses."""

import json
import zlib
from collections import Counter
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save

from ..checkpoints.downloads import HubFile
from ..checkpoints.reading import is_safetensors
from ..checkpoints.state_dicts import StateDict, build_with_weights, get_raw_bytes, select_prefix
from ..ensemble.ensemble import Ensemble, EnsembleMetadata
from ..ensemble.expert import build_expert
from ..ensemble.router import build_router
from ..priors.base_prior import Prior, build_uninitialized_prior
from ..priors.cache import PriorCache, PriorConsumer
from ..registry import ARCHS
from ..utils.errors import AdanecError
from ..utils.extensions import get_extension_source
from ..utils.files import hash_file, write_bytes
from ..utils.version import __version__
from . import version1

# Only a file with a `base` needs version 3. All others are written as version 2, which older releases read.
FORMAT_VERSION = 3
STANDALONE_VERSION = 2
# The file beside a router's checkpoints that holds their experts and priors.
BASE_NAME = "experts.safetensors"
METADATA_KEY = "adanec"


@dataclass
class StoredPrior:
    """A prior's entry in the header."""

    network: dict[str, Any]
    # None if the file holds its tensors.
    source: HubFile | None = None


@dataclass
class Header(EnsembleMetadata):
    """The JSON metadata of a model file. docs/guarantees.md describes its fields."""

    priors: list[StoredPrior] = field(default_factory=list)
    # For each expert, and then the router: which of the priors it reads, in the order that it names them.
    reads: list[list[int]] = field(default_factory=list)
    # Type -> the user's file or module that defined it. It is shown, and never imported.
    extensions: dict[str, str] = field(default_factory=dict)
    crc32: int | None = None
    # If the file has only the router's tensors, the `crc32` of the file `BASE_NAME` that has the others.
    base: int | None = None


def compute_checksum(tensors: StateDict) -> int:
    """Returns the CRC-32 of the tensors, in the order of their keys."""
    checksum = 0
    for key in sorted(tensors):
        checksum = zlib.crc32(get_raw_bytes(tensors[key]), checksum)
    return checksum


def save_model(
    model: Ensemble, path: Path, half: bool = False, embed_priors: bool = False, uses_base: bool = False
) -> None:
    """Writes `model` to `path` atomically.

    Args:
        half: Store floating-point tensors in float16.
        embed_priors: Also store the weights of priors that came from the hub, instead of their address.
        uses_base: Store only the router. The rest goes to `BASE_NAME` beside `path`, if that is missing.
    """
    base_path = path.with_name(BASE_NAME)
    if uses_base and not base_path.exists():
        save_model(model, base_path, half, embed_priors)
    priors = [StoredPrior(prior.options, None if embed_priors else prior.source) for prior in model.priors]
    omitted_prefixes = tuple(f"priors.{index}." for index, prior in enumerate(priors) if prior.source)
    dtype = torch.float16 if half else torch.float32
    state = {
        key: tensor for key, tensor in model.state_dict().items() if not key.startswith(omitted_prefixes)
    }
    for index, prior in enumerate(model.priors):
        state |= {f"priors.{index}.{key}": tensor for key, tensor in prior.get_trained_state().items()}
    if uses_base:
        state = {key: tensor for key, tensor in state.items() if key.startswith("router.")}
    # safetensors rejects tensors that share a storage.
    storage_counts = Counter(tensor.untyped_storage().data_ptr() for tensor in state.values())
    tensors = {
        key: tensor.to(
            "cpu",
            dtype if tensor.is_floating_point() else tensor.dtype,
            copy=storage_counts[tensor.untyped_storage().data_ptr()] > 1,
        ).contiguous()
        for key, tensor in state.items()
    }
    for key, tensor in tensors.items():
        if half and not tensor.isfinite().all():
            raise AdanecError(f"{key} does not fit in 16 bits; leave out --half.")
    networks = [expert.network for expert in model.metadata.experts] + [prior.network for prior in priors]
    networks.append(model.metadata.router or {})
    header = Header(
        **vars(model.metadata),
        priors=priors,
        reads=[
            [list(model.priors).index(taps.prior) for taps in network.priors.values()]
            for network in model.networks
        ],
        extensions={
            name: source
            for name in ARCHS.find_type_names(networks)
            if (source := get_extension_source(ARCHS.get(name)))
        },
        crc32=compute_checksum(tensors),
        base=read_header(base_path).crc32 if uses_base else None,
    )
    versions = {
        "format_version": FORMAT_VERSION if uses_base else STANDALONE_VERSION,
        "written_by": __version__,
    }
    write_bytes(path, save(tensors, {METADATA_KEY: json.dumps(versions | asdict(header))}))


def is_model_file(path: Path) -> bool:
    """Returns whether `path` is a model file. A damaged safetensors file counts, so that it gets reported."""
    if not (path.is_file() and is_safetensors(path)):
        return False
    try:
        with safe_open(path, "pt") as file:
            return METADATA_KEY in (file.metadata() or {})
    except SafetensorError:
        return True


def read_header(path: Path) -> Header:
    """Returns the validated header, upgraded to the current format version."""
    if not path.is_file():
        raise AdanecError(f"There is no model file at {path}.")
    if not is_safetensors(path):
        raise AdanecError(f"{path} is not a model file; `adanec import` makes one from a checkpoint.")
    try:
        with safe_open(path, "pt") as file:
            values = json.loads((file.metadata() or {})[METADATA_KEY])
            if values["format_version"] > FORMAT_VERSION:
                raise AdanecError(f"{path} was written by a newer adanec-plugin; upgrade to open it.")
            if values["format_version"] == 1:
                values = version1.upgrade_header(values, file.keys())
        header = TypeAdapter(Header).validate_python(values)
    except (SafetensorError, KeyError, TypeError, ValueError):
        raise AdanecError(f"{path} is damaged, or is not an adanec-plugin model file.") from None
    has_valid_indices = all(
        index in range(len(header.priors)) for indices in header.reads for index in indices
    )
    if not (has_valid_indices and header.experts and len(header.reads) == len(header.experts) + 1):
        raise AdanecError(f"{path} is damaged: its lists of experts and priors don't agree.")
    return header


def read_tensors(path: Path, header: Header) -> StateDict:
    """Returns the tensors under their current keys, after verifying the checksum."""
    tensors = load_file(path)
    if header.crc32 is None:
        is_damaged = version1.has_zeroed_tail(tensors)
    else:
        is_damaged = header.crc32 != compute_checksum(tensors)
    if is_damaged:
        raise AdanecError(f"{path} is damaged: its tensors fail their checksum. Copy or download it again.")
    if header.base is not None:
        base_path = path.with_name(BASE_NAME)
        base_header = read_header(base_path) if base_path.is_file() else None
        if not base_header or (base_header.crc32, base_header.base) != (header.base, None):
            raise AdanecError(
                f"{path} is a router's checkpoint, and needs the {BASE_NAME} of its run beside it. "
                "There, `adanec import` makes one file of the two."
            )
        tensors = read_tensors(base_path, base_header) | tensors
    return {version1.upgrade_key(key): tensor for key, tensor in tensors.items()}


def load_prior(stored: StoredPrior, state: StateDict, path: Path, prior_cache: PriorCache) -> Prior:
    """Builds a prior from its stored tensors `state` and, if it has a source, from a file or the hub."""
    prior = build_uninitialized_prior(stored.network)
    source = stored.source
    if source is None:
        return prior.load_frozen_weights(state, path)
    cached_prior = next(
        (
            candidate
            for candidate in prior_cache.priors
            if (candidate.source, candidate.options) == (source, prior.options)
        ),
        None,
    )
    # `state` has the prior's adapters, which may differ from those of the cached one.
    if cached_prior and not state:
        return cached_prior
    prior.repository = source.repository
    prior.source = source
    file = prior_cache.files.get(prior.name)
    if file and hash_file(file) == source.sha256:
        return prior.load_frozen_weights(prior.read(file) | state, file)
    return prior.load_frozen_weights(prior.download(source.sha256) | state, source.repository)


def load_model(path: Path, prior_cache: PriorCache | None = None) -> Ensemble:
    """Returns the ensemble in the model file `path`, on the CPU and in evaluation mode."""
    header = read_header(path)
    prior_cache = prior_cache or PriorCache()
    for name, source in header.extensions.items():
        if name not in ARCHS:
            raise AdanecError(
                f"{path} needs {name}, which came from {source!r}. If you trust that code, load it with "
                "--import, or import it in Python first."
            )
    tensors = read_tensors(path, header)
    experts = [
        build_with_weights(
            partial(build_expert, expert.network), select_prefix(f"experts.{index}.", tensors), path
        )
        for index, expert in enumerate(header.experts)
    ]
    router = build_with_weights(
        lambda: build_router(header.router, len(experts)), select_prefix("router.", tensors), path
    )
    priors = [
        load_prior(stored, select_prefix(f"priors.{index}.", tensors), path, prior_cache)
        for index, stored in enumerate(header.priors)
    ]
    networks: list[PriorConsumer] = [*experts, router]
    for network, indices in zip(networks, header.reads):
        if [taps.options for taps in network.priors.values()] != [priors[i].options for i in indices]:
            raise AdanecError(f"{path} does not have the priors that {type(network).__name__} reads.")
        for taps, index in zip(network.priors.values(), indices):
            taps.assigned_prior = priors[index]
    return Ensemble(
        EnsembleMetadata(header.experts, header.router, header.provenance), experts, router, prior_cache
    ).eval()
