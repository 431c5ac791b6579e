"""A run's identity: the options that its result depends on, with each path replaced by a content hash."""

import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ..config.options import Options
from ..config.package_paths import PACKAGE_DIRECTORY
from ..data.base_dataset import ReflectionDataset
from ..data.registered_dataset import hash_if_path
from ..registry import ARCHS, BATCHED_SYNTHESES, DATASETS, LOSSES, METRICS, MODELS, OPTIMIZERS, SYNTHESES
from ..utils.extensions import get_extension_source
from ..utils.files import hash_file, hash_value
from ..weights.published import resolve_checkpoint_path

Identity = dict[str, Any]
LIBRARIES = ("basicsr", "torch", "torchvision", "numpy", "pillow", "mmengine")
# Durations, frequencies, locations and parallelism: these may change when a run resumes.
MUTABLE_OPTIONS = {
    "train.total_iter",
    "train.store",
    "train.bad_steps",
    "val.val_freq",
    "test.model",
    "test.joint",
    "datasets.train.num_worker_per_gpu",
    "datasets.train.batch_size_per_gpu",
}


def flatten_options(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the dotted key, after `prefix`, and the value of each leaf of the nested dict `values`."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flatten_options(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def hash_code() -> str:
    """Hashes the source of this package and of the user's extensions, and the versions of `LIBRARIES`."""
    entries = (entry for registry in (ARCHS, DATASETS, METRICS) for _, entry in registry.basicsr_registry)
    modules = {sys.modules.get(entry.__module__) for entry in entries if get_extension_source(entry)}
    extension_files = sorted(Path(file) for module in modules if (file := getattr(module, "__file__", None)))
    package_files = [*sorted(PACKAGE_DIRECTORY.rglob("*.py")), *sorted(PACKAGE_DIRECTORY.rglob("*.html"))]
    return hash_value([*map(hash_file, package_files + extension_files), *map(version, LIBRARIES)])


def hash_user_classes(option_dicts: list[Any]) -> Iterator[tuple[str, str]]:
    """Yields an identity key and a source hash for each user-defined class that `option_dicts` name."""
    flat_options = dict(flatten_options(dict(enumerate(option_dicts))))  # type: ignore[arg-type]
    syntheses = [value for key, value in flat_options.items() if key.endswith(".synthesis")]
    model_types = [value for key, value in flat_options.items() if key.endswith(".model_type")]
    references = [*option_dicts, *({"type": name} for name in (*syntheses, *model_types))]
    for registry in ARCHS, DATASETS, LOSSES, MODELS, OPTIMIZERS, SYNTHESES, BATCHED_SYNTHESES:
        for name in registry.find_type_names(references):
            entry = registry.get(name)
            if get_extension_source(entry):
                # A class defined in an interactive interpreter has no source.
                with suppress(OSError, TypeError):
                    yield f"the code of {name}", hash_value(inspect.getsource(entry))


def compute_identity(options: Options, datasets: Sequence[ReflectionDataset], world_size: int) -> Identity:
    """Returns the identity of a run of `options` on `datasets` with `world_size` processes, by dotted key.

    Default values are omitted, so that a release that adds options still resumes the run.
    """
    included_keys = options.identity_keys | {"model_type"}
    values = options.model_dump(mode="json", include=included_keys, exclude_defaults=True)
    values["datasets"] = {}
    for name, dataset_opt in options.scored_sets.items():
        excluded_keys = {"resize"} if dataset_opt.resize == "bicubic" else None
        values["datasets"][name] = dataset_opt.model_dump(
            mode="json", exclude_defaults=True, exclude=excluded_keys
        )
    if options.is_train:
        values["datasets"]["train"] = options.training_data.model_dump(mode="json", exclude_defaults=True)
    identity = {key: value for key, value in flatten_options(values) if key not in MUTABLE_OPTIONS}

    for dataset in datasets:
        prefix = f"sets.{dataset.name}."
        settings, image_hashes = dataset.compute_identity()
        identity.update(flatten_options(settings, prefix))
        identity[f"{prefix}{dataset.opt['phase']}_images"] = image_hashes
    for option, paths in options.model_files.items():
        identity[option] = [hash_if_path(str(resolve_checkpoint_path(path))) for path in paths]
    loading_keys = {"param_key_g", "strict_load_g"}
    identity.update(
        flatten_options(options.path.model_dump(include=loading_keys, exclude_defaults=True), "path.")
    )
    if options.uses_restoration_loss:
        identity |= {option: hash_file(path) for option, path in options.prior_options.items()}
    if not options.is_train:
        identity["the code that scores"] = hash_code()
        return identity

    option_dicts = [options.model_dump(mode="json", include=included_keys)]
    option_dicts += [dataset.opt["set"] for dataset in datasets]
    identity.update(hash_user_classes(option_dicts))
    if options.path.pretrain_expert:
        identity["path.pretrain_expert"] = options.path.pretrain_expert
    identity["samples per iteration"] = options.training_data.batch_size_per_gpu * world_size
    domains = list(options.experts) if isinstance(options.experts, dict) else options.domains
    identity["order of domains"] = domains
    # The cosine schedule depends on the run's length.
    if options.training.cosine:
        identity["train.total_iter"] = options.training.total_iter
    # The output cache quantizes the experts' outputs, but its path is irrelevant.
    if options.training.store:
        identity["train.store"] = True
    return identity


def find_differences(old_identity: Identity, new_identity: Identity) -> list[str]:
    """Returns the sorted keys whose values differ. A missing key equals None."""
    keys = old_identity.keys() | new_identity.keys()
    return sorted(key for key in keys if old_identity.get(key) != new_identity.get(key))
