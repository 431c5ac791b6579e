"""An adapter for the datasets in BasicSR's registry."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.random import Generator

from ..config.data import RegisteredSetOptions, TrainingDataOptions
from ..photo_io.listing import list_files
from ..photo_io.pixels import from_batch
from ..registry import DATASETS
from ..utils.errors import AdanecError, CorruptDataError
from ..utils.files import hash_file, hash_value
from ..utils.random_streams import create_rng
from .base_dataset import ReflectionDataset
from .file_backends import DirectoryBackend
from .samples import Sample
from .selection import select_split
from .transforms import augment_images

LOCAL_BACKENDS = ("disk", "lmdb")


def check_io_backend(options: Mapping[str, Any]) -> None:
    """Accepts only local backends, because BasicSR's memcached backend imports from a path in `options`."""
    backend = options.get("io_backend", {"type": "disk"})
    if not (isinstance(backend, Mapping) and backend.get("type") in LOCAL_BACKENDS):
        raise AdanecError(f"io_backend must be {{type: disk}} or {{type: lmdb}}, not {backend}.")


@contextmanager
def seed_global_generators(rng: Generator) -> Iterator[None]:
    """Temporarily seeds the global Python, NumPy and PyTorch generators from `rng`."""
    seed = int(rng.integers(2**32))
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    with torch.random.fork_rng([]):
        for set_seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            set_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def hash_if_path(value: Any) -> Any:
    """Returns the content hash if `value` names an existing file or directory, and otherwise `value`."""
    if not (isinstance(value, str) and value and Path(value).exists()):
        return value
    path = Path(value)
    if not path.is_dir():
        return hash_file(path)
    return DirectoryBackend(path).hash_files(
        file.as_posix() for file in list_files(path) if file.name != "lock.mdb"
    )


@DATASETS.register
class RegisteredReflectionDataset(ReflectionDataset):
    """Wraps a BasicSR dataset, which returns whole images. The wrapper crops and flips them.

    Args:
        opt: Dataset options from `build_dataset_options`. `opt["set"]` follows `RegisteredSetOptions`, and
            its extra keys are passed to the wrapped dataset.
    """

    def __init__(self, opt: dict[str, Any]) -> None:
        settings = RegisteredSetOptions.model_validate(opt["set"])
        super().__init__(opt, settings)
        self.extra_options = {
            key: str(Path(value).expanduser()) if str(value).startswith("~/") else value
            for key, value in (settings.model_extra or {}).items()
        }
        check_io_backend(self.extra_options)
        dataset_class = DATASETS.get(settings.type)
        dataset_opt = {"name": self.name, "type": settings.type, "scale": 1, "io_backend": {"type": "disk"}}
        for key, value in self.extra_options.items():
            # Copy nested dictionaries, because BasicSR's datasets modify `io_backend`.
            dataset_opt[key] = dict(value) if isinstance(value, dict) else value
        dataset_opt["phase"] = "val"
        with self.wrap_errors(), seed_global_generators(create_rng(self.name)):
            self.dataset = dataset_class(dataset_opt)
        # BasicSR's datasets list their files in file system order, so sort by name if names are unique.
        paths = getattr(self.dataset, "paths", None)
        stems = []
        if isinstance(paths, list) and all(isinstance(entry, dict) and "lq_path" in entry for entry in paths):
            stems = [Path(entry["lq_path"]).stem for entry in paths]
        if not len(set(stems)) == len(stems) == len(self.dataset):
            stems = [f"{index:06}" for index in range(len(self.dataset))]
        self.index_by_name = {name: index for index, name in enumerate(stems)}
        self.names = select_split(sorted(stems), self.split)

    @contextmanager
    def wrap_errors(self) -> Iterator[None]:
        """Converts the wrapped dataset's exceptions to a `CorruptDataError` that names the set."""
        try:
            yield
        except (OSError, KeyError, AssertionError, ValueError, AttributeError) as error:
            reason = f"it needs the key {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise CorruptDataError(
                f"Set '{self.name}' ({self.opt['set']['type']}): {reason}.", self.name
            ) from None

    def load_images(self, index: int, rng: Generator) -> list[np.ndarray]:
        """Returns `[lq]` or `[lq, gt]` as H×W×3 floats. `rng` seeds the wrapped dataset."""
        name = self.names[self.get_scene_index(index)]
        with self.wrap_errors(), seed_global_generators(rng):
            item = self.dataset[self.index_by_name[name]]
            if not isinstance(item, Mapping):
                raise ValueError("its items must be dictionaries with `lq` and `gt`")
            images = [torch.as_tensor(item["lq"])]
            if "gt" in item:
                images.append(torch.as_tensor(item["gt"]))
            expected_shape = (3, *images[0].shape[-2:])
            for image in images:
                if image.shape != expected_shape or image.min() < -1e-3 or image.max() > 1.001:
                    raise ValueError(f"`lq` and `gt` of {name} must be 3×H×W of one size, from 0 to 1")
        return [from_batch(image[None]) for image in images]

    def check_images(self, training: bool) -> None:
        if not len(self):
            raise AdanecError(f"Set '{self.name}' is empty.")
        if self[0].gt is None and training:
            raise AdanecError(f"Set '{self.name}' has no `gt`, which training and validation need.")

    def compute_identity(self) -> tuple[dict[str, Any], list[str]]:
        settings = self.settings.model_dump(
            mode="json", exclude_defaults=True, exclude=set(self.extra_options)
        )
        hashed_options = {key: hash_if_path(value) for key, value in self.extra_options.items()}
        return settings, [hash_value([self.names, hashed_options])]

    def __getitem__(self, index: int) -> Sample:
        images = self.load_images(index, create_rng(self.name, index))
        return self.build_sample(index, [self.resize_for_scoring(image).clip(0, 1) for image in images])

    def draw_sample(self, index: int, data_options: TrainingDataOptions, rng: Generator) -> Sample:
        crops = augment_images(self.load_images(index, rng), data_options, rng)
        return self.build_sample(index, [crop.clip(0, 1) for crop in crops])
