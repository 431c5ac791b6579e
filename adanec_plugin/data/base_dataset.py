"""Dataset base classes: whole images for evaluation, and random crops for training."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator

from ..config.data import AnySetOptions, ScoringDataOptions, SetOptions, SourceOptions, TrainingDataOptions
from ..photo_io.formats import ImageFile, Png
from ..photo_io.metadata import Metadata
from ..photo_io.pixels import from_float, resize_image
from ..photo_io.protocols import resize_for_scoring
from ..utils.errors import format_names
from ..utils.files import hash_value
from .collection import ImageCollection, Scene
from .layouts import GT_ROLE, LQ_ROLE
from .samples import Sample


class ReflectionDataset:
    """Base class of the datasets. `dataset[index]` is for evaluation, and `draw_sample` for training.

    Args:
        opt: BasicSR's dataset options: `name`, `set`, and `split` or `scoring` (see `build_dataset_options`).
        settings: The validated `opt["set"]`.
    """

    # One name per scene.
    names: list[str]
    supports_device_sampling = False

    def __init__(self, opt: dict[str, Any], settings: AnySetOptions) -> None:
        self.opt = opt
        self.name = opt["name"]
        self.settings = settings
        self.scoring = ScoringDataOptions.model_validate(opt.get("scoring") or {"short_side": "native"})
        self.split = tuple(opt.get("split", self.scoring.split))
        self.domain = settings.domain or self.name

    def __len__(self) -> int:
        count = len(self.names) * self.settings.repeat
        return min(count, self.scoring.limit or count)

    def get_scene_index(self, index: int) -> int:
        """Maps a sample index to an index into `names`. Each scene has `repeat` consecutive samples."""
        if index >= len(self):
            raise IndexError(index)
        return index // self.settings.repeat

    def get_sample_name(self, index: int) -> str:
        """Returns the scene name, followed by the repetition index if `repeat` is above 1."""
        name = self.names[self.get_scene_index(index)]
        repeat = self.settings.repeat
        return f"{name}-{index % repeat}" if repeat > 1 else name

    def get_source_id(self, index: int) -> str:
        """Returns an ID that all samples derived from one source image share, across datasets."""
        root = getattr(self.settings, "root", [Path(self.name)])[-1]
        return hash_value([root.name, self.names[self.get_scene_index(index)]])[:12]

    def resize_for_scoring(self, pixels: np.ndarray) -> np.ndarray:
        """Resizes H×W×3 `pixels` according to the evaluation protocol."""
        return resize_for_scoring(pixels, self.scoring)

    def build_sample(self, index: int, images: list[np.ndarray]) -> Sample:
        """Builds a sample from `[lq]` or `[lq, gt]`, each H×W×3."""
        gt = images[1] if len(images) > 1 else None
        return Sample(
            self.get_sample_name(index), images[0], gt, aligned=self.settings.aligned, domain=self.domain
        )

    def open_file(self, index: int) -> ImageFile:
        """Returns the evaluated `lq` image as a file that `adanec remove` can process."""
        return Png(Png.encode_file(from_float(self[index].lq), Metadata()))

    @property
    def locations(self) -> list[str]:
        """The locations that its `CorruptDataError`s report."""
        return [self.name]

    def check_images(self, training: bool) -> None:
        """Raises `AdanecError` if the images are unusable. `training` requires ground truth."""
        raise NotImplementedError

    def compute_identity(self) -> tuple[dict[str, Any], list[str]]:
        """Returns what determines the samples: the settings except paths, and hashes of the images."""
        raise NotImplementedError

    def __getitem__(self, index: int) -> Sample:
        raise NotImplementedError

    def draw_sample(self, index: int, data_options: TrainingDataOptions, rng: Generator) -> Sample:
        """Returns an augmented training crop of sample `index`. All random values come from `rng`."""
        raise NotImplementedError


class FileDataset(ReflectionDataset):
    """A dataset in a directory or an LMDB, in one of the layouts of `layouts.LAYOUTS`."""

    settings: SetOptions

    def __init__(self, opt: dict[str, Any]) -> None:
        super().__init__(opt, SetOptions.model_validate(opt["set"]))
        self.images = ImageCollection(self.name, self.settings, self.split)
        self.collections = [self.images]
        self.names = [scene.name for scene in self.images.scenes]

    @property
    def locations(self) -> list[str]:
        return [str(collection.backend.root) for collection in self.collections]

    def get_scene(self, index: int) -> Scene:
        return self.images.scenes[self.get_scene_index(index)]

    def check_images(self, training: bool) -> None:
        for collection in self.collections:
            if mismatches := list(collection.find_size_mismatches()):
                raise collection.create_error(format_names(mismatches))

    def compute_identity(self) -> tuple[dict[str, Any], list[str]]:
        source_keys = {*SourceOptions.model_fields, "reflections"}
        settings = self.settings.model_dump(mode="json", exclude_defaults=True, exclude=source_keys)
        return settings, [collection.compute_digest() for collection in self.collections]


def read_layers(
    collection: ImageCollection, scene: Scene, short_side: int | None, cached: bool = True
) -> list[np.ndarray]:
    """Returns `[lq, gt]` for a pair or `[lq]` for an unpaired image, as H×W×3 arrays of one size.

    `short_side` allows decoding at a reduced size, and `cached` uses the cache of decoded images.
    """
    read_image = collection.read_cached if cached else collection.read_image
    layers = [read_image(scene.files[role], short_side) for role in (LQ_ROLE, GT_ROLE) if role in scene.files]
    # Only JPEG decodes at a reduced size, and a pair may mix formats.
    size = min(layer.shape[:2] for layer in layers)
    return [resize_image(layer, *size) for layer in layers]
