"""Pairs that are synthesized from reflection-free images."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.random import Generator

from ..config.data import TrainingDataOptions
from ..photo_io.pixels import from_batch, resize_image, to_batch, to_float
from ..registry import BATCHED_SYNTHESES, DATASETS, SYNTHESES
from ..utils.errors import AdanecError, suggest_name
from ..utils.random_streams import create_rng
from .base_dataset import FileDataset, read_layers
from .batched_synthesis import ImagePairs
from .collection import ImageCollection
from .layouts import GT_ROLE, LQ_ROLE, REFLECTION_ROLE
from .physical_synthesis import extract_reflection
from .samples import Sample
from .transforms import augment_images

MAX_ATTEMPTS = 200


@DATASETS.register
class SyntheticReflectionDataset(FileDataset):
    """Synthesizes pairs on demand. An evaluation sample is seeded by the set name and its index.

    Args:
        opt: Dataset options from `build_dataset_options`. `opt["set"]` follows `SetOptions`, and its
            `synthesis` names an entry of `SYNTHESES` or `BATCHED_SYNTHESES`.
    """

    def __init__(self, opt: dict[str, Any]) -> None:
        super().__init__(opt)
        name = str(self.settings.synthesis)
        source = self.settings.reflections
        self.is_batched = name in BATCHED_SYNTHESES
        if not self.is_batched and name not in SYNTHESES:
            registered_names = [*SYNTHESES.entries, *BATCHED_SYNTHESES.entries]
            raise AdanecError(
                f"Set '{self.name}': unknown synthesis '{name}'. {suggest_name(name, registered_names)} "
                "Use --import to load a custom synthesis."
            )
        self.supports_device_sampling = self.is_batched and not self.images.pool
        if self.is_batched and self.settings.centre_crop:
            raise self.images.create_error(f"the batched synthesis '{name}' does not support centre_crop")
        self.blend_function: Callable[..., Any] = (
            BATCHED_SYNTHESES.get(name) if self.is_batched else SYNTHESES.get(name)
        )
        if "clear_share" in inspect.signature(self.blend_function).parameters:
            self.blend_function = partial(self.blend_function, clear_share=self.settings.clear_share)
        needs_pairs = name in ("cut", "blend_transplant")
        if needs_pairs != bool(source) and (needs_pairs or not self.is_batched):
            requirement = "requires" if needs_pairs else "does not accept"
            raise self.images.create_error(f"synthesis '{name}' {requirement} the option `reflections`")
        self.reflection_sources = ImageCollection(f"{self.name}.reflections", source) if source else None
        if self.reflection_sources:
            self.collections.append(self.reflection_sources)
            if needs_pairs and not (
                self.reflection_sources.has_role(LQ_ROLE) and self.reflection_sources.has_role(GT_ROLE)
            ):
                raise self.reflection_sources.create_error(
                    f"synthesis '{name}' requires pairs with ground truth"
                )

    def synthesize_batch(self, base: ImagePairs, source: ImagePairs) -> ImagePairs:
        """Applies the set's batched synthesis and its `glass` color."""
        lq, gt = self.blend_function(base, source, self.settings.blur)
        if self.settings.glass:
            lq = torch.stack([channel * gain for channel, gain in zip(lq.unbind(1), self.settings.glass)], 1)
        return ImagePairs(lq.clamp(0, 1), gt)

    def synthesize_single(
        self, index: int, rng: Generator, data_options: TrainingDataOptions | None
    ) -> Sample:
        """Runs a batched synthesis on one sample, for evaluation or in a data loader worker."""
        short_side = data_options.short_side[1] if data_options else None
        sources = self.collections[-1]
        base = read_layers(self.images, self.get_scene(index), short_side)
        source = read_layers(sources, sources.scenes[rng.integers(len(sources.scenes))], short_side)
        if data_options:
            base = augment_images(base, data_options, rng, data_options.stretch_synthetic)
            source = augment_images(source, data_options, rng, data_options.stretch_synthetic)
        else:
            base = [self.resize_for_scoring(layer) for layer in base]
            source = [resize_image(layer, *base[0].shape[:2]) for layer in source]
        inputs = [ImagePairs(to_batch(layers[0]), to_batch(layers[-1])) for layers in (base, source)]
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(int(rng.integers(2**62)))
            pairs = self.synthesize_batch(*inputs)
        return self.build_sample(index, [from_batch(layer) for layer in pairs])

    def read_source(self, file: str, short_side: int | None) -> np.ndarray:
        """Decodes `file` to H×W×3 pixels, and applies the option `centre_crop`."""
        crop_size = self.settings.centre_crop
        pixels = self.images.read_cached(file, None if crop_size else short_side)
        if crop_size:
            crop_size = min(crop_size, *pixels.shape[:2])
            top, left = ((side - crop_size) // 2 for side in pixels.shape[:2])
            return pixels[top : top + crop_size, left : left + crop_size]
        return pixels

    def read_sources(
        self, index: int, rng: Generator, short_side: int | None
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """Returns the transmission, and either one reflection source or a real `[lq, gt]` pair."""
        files = self.get_scene(index).files
        transmission = self.read_source(files.get(GT_ROLE) or files[LQ_ROLE], short_side)
        if pairs := self.reflection_sources:
            pair = pairs.scenes[rng.integers(len(pairs.scenes))]
            return transmission, read_layers(pairs, pair, short_side)
        if self.images.pool:
            source_file = self.images.pool[rng.integers(len(self.images.pool))]
        elif REFLECTION_ROLE in files:
            source_file = files[REFLECTION_ROLE]
        else:
            scenes = self.images.scenes
            offset = 1 + rng.integers(max(len(scenes) - 1, 1))
            source_files = scenes[(index // self.settings.repeat + offset) % len(scenes)].files
            source_file = source_files.get(GT_ROLE) or source_files[LQ_ROLE]
        return transmission, [self.read_source(source_file, short_side)]

    def synthesize_sample(
        self, index: int, rng: Generator, data_options: TrainingDataOptions | None
    ) -> Sample:
        """Returns a training crop or, if `data_options` is None, a whole image for evaluation."""
        if self.is_batched:
            return self.synthesize_single(index, rng, data_options)
        short_side = data_options.short_side[1] if data_options else None
        attempt_index = index
        for _ in range(MAX_ATTEMPTS):
            transmission, sources = self.read_sources(attempt_index, rng, short_side)
            if data_options:
                stretch = data_options.stretch_synthetic
                [transmission] = augment_images([transmission], data_options, rng, stretch)
                sources = augment_images(sources, data_options, rng, stretch)
            else:
                transmission = to_float(self.resize_for_scoring(transmission))
                sources = [to_float(resize_image(pixels, *transmission.shape[:2])) for pixels in sources]
            source = extract_reflection(*sources) if self.reflection_sources else sources[0]
            if blend := self.blend_function(transmission, source, rng, self.settings.blur):
                name = self.get_sample_name(attempt_index if data_options else index)
                gt = transmission if blend.gt is None else blend.gt
                lq = blend.lq
                if self.settings.glass:
                    lq = lq * np.array(self.settings.glass, np.float32)
                return Sample(name, lq, gt, blend.reflection, blend.alpha, domain=self.domain)
            attempt_index = int(rng.integers(len(self)))
        raise self.images.create_error(f"{MAX_ATTEMPTS} consecutive image pairs were too dark to blend")

    def __getitem__(self, index: int) -> Sample:
        return self.synthesize_sample(index, create_rng(self.name, index), None)

    def draw_sample(self, index: int, data_options: TrainingDataOptions, rng: Generator) -> Sample:
        return self.synthesize_sample(index, rng, data_options)
