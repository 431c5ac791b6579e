"""Checkpoints as their authors published them. Each backbone detects its own."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from ..archs.rtaw_arch import RTAW
from ..checkpoints.downloads import Download
from ..checkpoints.reading import read_checkpoint
from ..checkpoints.state_dicts import build_with_weights
from ..ensemble.ensemble import Ensemble, EnsembleMetadata, ExpertMetadata
from ..ensemble.expert import Expert, Published, build_expert
from ..priors.base_prior import build_uninitialized_prior
from ..priors.cache import PriorCache
from ..registry import ARCHS
from ..utils.errors import AdanecError, format_names
from ..utils.extensions import import_installed_extensions
from ..utils.files import hash_file


def list_backbones() -> list[type[Expert]]:
    """Returns every registered subclass of `Expert`."""
    import_installed_extensions()
    return [
        entry for entry in ARCHS.entries.values() if isinstance(entry, type) and issubclass(entry, Expert)
    ]


def build_provenance(files: Sequence[str | Path]) -> dict[str, Any]:
    """Returns the names and SHA-256 hashes of imported `files`."""
    return {"imported": [{"file": Path(file).name, "sha256": hash_file(Path(file))} for file in files]}


def find_download(path: Path) -> Download | None:
    """Returns the download that a backbone's lowercase name stands for, unless a file has that name."""
    downloads = (
        backbone.published_download for backbone in list_backbones() if backbone.__name__.lower() == str(path)
    )
    return None if path.is_file() else next(downloads, None)


def resolve_checkpoint_path(path: Path) -> Path:
    """Returns `path`, or the downloaded file if it names a download."""
    return download.fetch_file() if (download := find_download(path)) else path


def load_expert(network: Mapping[str, Any], published: Published, prior_cache: PriorCache) -> Expert:
    """Builds `network` with the `published` weights, and with any prior that their files embed."""
    expert = build_with_weights(
        partial(build_expert, network), published.state, format_names(published.files)
    )
    for taps in expert.priors.values():
        taps.assigned_prior = prior_cache.load_embedded(
            build_uninitialized_prior(taps.options), published.files
        )
    return expert


def build_ensemble(
    backbone: type[Expert], networks: list[Published], contents: Any, prior_cache: PriorCache
) -> Ensemble:
    """Returns the `networks` of one checkpoint's `contents`: one network, or AdaNEC's experts and router."""
    files = networks[0].files
    metadata = EnsembleMetadata([], None, build_provenance(files))
    if not networks[0].trained:
        metadata.provenance["untrained"] = True
    domains = [f"expert{index}" for index in range(len(networks))]
    router = None
    if RTAW.is_in_checkpoint(contents):
        metadata.router = {"type": RTAW.__name__}
        router = build_with_weights(
            partial(RTAW, len(networks)), RTAW.from_published(contents), format_names(files)
        )
        if len(networks) == len(backbone.published_domains):
            domains = list(backbone.published_domains)
    experts = []
    for domain, published in zip(domains, networks):
        options = {"type": backbone.__name__, **published.arguments}
        metadata.experts.append(ExpertMetadata(domain, options, None, backbone.published_short_side))
        experts.append(load_expert(options, published, prior_cache))
    return Ensemble(metadata, experts, router, prior_cache).eval()


def load_published_models(paths: Sequence[Path], prior_cache: PriorCache) -> Iterator[tuple[Path, Ensemble]]:
    """Yields the first file of each model in `paths`, and that model."""
    if not paths:
        return
    checkpoints = {
        str(path): prior_cache.checkpoints.get(str(path)) or read_checkpoint(path) for path in paths
    }
    prior_cache.checkpoints |= checkpoints
    try:
        detected = {backbone: backbone.from_published(checkpoints) for backbone in list_backbones()}
        recognized_files = {
            file for networks in detected.values() for network in networks for file in network.files
        }
        if unknown_files := [file for file in checkpoints if file not in recognized_files]:
            names = format_names(
                (backbone.__name__ for backbone in detected if backbone.published_short_side), 20
            )
            raise AdanecError(
                f"{format_names(unknown_files)}: not a model file, nor a published checkpoint of {names}. "
                "For a network that BasicSR trained, give its options: network_g, or --network for "
                "`adanec import`."
            )
        for backbone, networks in detected.items():
            for files, group in groupby(networks, lambda network: network.files):
                yield (
                    Path(files[0]),
                    build_ensemble(backbone, list(group), checkpoints[files[0]], prior_cache),
                )
    except (KeyError, AttributeError, TypeError) as error:
        raise AdanecError(f"{format_names(paths)}: incomplete or of an unknown type ({error}).") from None
