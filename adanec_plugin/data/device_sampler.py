"""`datasets.train.on_device`: stores the images on the training device, and crops and blends them there."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..config.data import TrainingDataOptions
from ..photo_io.pixels import from_float, limit_short_side, to_float
from ..utils.devices import copy_to_device, seed_device
from ..utils.random_streams import create_rng
from .base_dataset import FileDataset, read_layers
from .batched_synthesis import (
    ImagePairs,
    get_coordinates,
    sample_color_gain,
    sample_flags,
    sample_log_uniform,
    sample_uniform,
)
from .collection import ImageCollection, Scene
from .mixture_dataset import ReflectionMixtureDataset
from .samples import Batch
from .synthesis import GAMMA
from .synthetic_dataset import SyntheticReflectionDataset

# Longer images are cropped to this aspect ratio, because all images of a set share one padded tensor.
MAX_ASPECT_RATIO = 1.6
# In radians.
MAX_ROTATION = 0.1


class DeviceImages:
    """The images of one collection, as a zero-padded N×C×H×W uint8 tensor. C is 6 for pairs, else 3."""

    def __init__(self, collection: ImageCollection, short_side: int, device: torch.device) -> None:
        def read_scene(scene: Scene) -> np.ndarray:
            layers = read_layers(collection, scene, short_side, cached=False)
            pixels = np.dstack(
                [from_float(to_float(limit_short_side(layer, short_side))) for layer in layers]
            )
            max_side = int(MAX_ASPECT_RATIO * min(pixels.shape[:2]))
            top, left = (max(side - max_side, 0) // 2 for side in pixels.shape[:2])
            return pixels[top : top + max_side, left : left + max_side]

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            images = list(pool.map(read_scene, collection.scenes))
        shapes = np.array([image.shape for image in images])
        height, width, channels = shapes.max(0).tolist()
        self.sizes = torch.tensor(shapes[:, :2], dtype=torch.float32, device=device)
        pixels = np.zeros((len(images), channels, height, width), np.uint8)
        for target, image in zip(pixels, images):
            target[:, : image.shape[0], : image.shape[1]] = image.transpose(2, 0, 1)
        self.pixels = torch.from_numpy(pixels).to(device)

    def sample_crops(self, indices: Tensor, data_options: TrainingDataOptions) -> ImagePairs:
        """Returns an N×3×crop×crop random crop of the images at `indices`, with rotation and color jitter."""
        images = self.pixels[indices].float() / 255
        height, width = self.sizes[indices].view(-1, 2, 1, 1).split(1, 1)
        half_side = (
            0.5
            * data_options.crop
            * torch.minimum(height, width)
            / sample_uniform(images, *data_options.short_side)
        )
        angle = sample_uniform(images, -MAX_ROTATION, MAX_ROTATION) * sample_flags(images, 0.5)
        x, y = get_coordinates(data_options.crop, data_options.crop, images.device)
        x = torch.where(sample_flags(images, 0.5 if data_options.flip else 0), -x, x)
        if data_options.use_rot:
            y = torch.where(sample_flags(images, 0.5), -y, y)
            angle = angle + math.pi / 2 * sample_flags(images, 0.5)
        offsets = x * angle.cos() - y * angle.sin(), x * angle.sin() + y * angle.cos()
        grid = []
        for offset, side, padded_side in zip(offsets, (width, height), (images.shape[3], images.shape[2])):
            center = half_side + (side - 2 * half_side) * sample_uniform(images, 0, 1)
            position = (center + half_side * offset).abs()
            # Reflect at the unpadded image's border, and keep the bicubic kernel out of the padding.
            position = torch.minimum(side - (side - position).abs(), side - 1.5)
            grid.append(2 * position[:, 0] / padded_side - 1)
        crops = F.grid_sample(images, torch.stack(grid, 3), "bicubic", "border", False).clamp(0, 1)
        if jitter := data_options.colour_jitter:
            exposure = 2 ** (jitter / GAMMA * sample_uniform(crops, -1, 0.5))
            gain = (exposure * sample_color_gain(crops, 0.07 * jitter)).repeat(1, crops.shape[1] // 3, 1, 1)
            gamma = sample_log_uniform(crops, 1 / (1 + 0.3 * jitter), 1 + 0.3 * jitter)
            crops = (gain * crops**gamma).clamp(max=1)
        return ImagePairs(crops[:, :3], crops[:, -3:])


class DeviceSampler:
    """Builds the batches of a mixture on `device`. A batch depends only on the seed and on its position."""

    def __init__(self, mixture: ReflectionMixtureDataset, device: torch.device) -> None:
        self.mixture = mixture
        self.device = device
        # Set name -> (transmission images, reflection sources).
        self.images: dict[str, tuple[DeviceImages, DeviceImages]] = {}
        images_by_files: dict[tuple, DeviceImages] = {}
        for name, dataset in mixture.sets.items():
            assert isinstance(dataset, FileDataset)
            device_images = []
            for collection in dataset.collections:
                key = (collection.backend.root, *collection.list_files())
                if key not in images_by_files:
                    images_by_files[key] = DeviceImages(collection, mixture.data.short_side[1], device)
                device_images.append(images_by_files[key])
            self.images[name] = device_images[0], device_images[-1]

    def sample_pairs(self, dataset: FileDataset, indices: Sequence[int]) -> ImagePairs:
        """Returns training pairs for the samples at `indices`, and blends them if `dataset` is synthetic."""
        base_images, source_images = self.images[dataset.name]
        scene_indices = copy_to_device([dataset.get_scene_index(index) for index in indices], self.device)
        pairs = base_images.sample_crops(scene_indices, self.mixture.data)
        if not isinstance(dataset, SyntheticReflectionDataset):
            return pairs
        source_indices = torch.randint(len(source_images.pixels), (len(indices),), device=self.device)
        source = source_images.sample_crops(source_indices, self.mixture.data)
        return dataset.synthesize_batch(pairs, source)

    def build_batch(self, position: int, entries: Sequence[tuple[str, int]]) -> Batch:
        """Returns the samples of the (set name, index) `entries` that start at `position`, grouped by set."""
        seed_device(self.device, int(create_rng(self.mixture.seed, "batch", position).integers(2**62)))
        entries = sorted(entries)
        pairs_by_set = []
        for name, group in groupby(entries, key=lambda entry: entry[0]):
            dataset = self.mixture.sets[name]
            assert isinstance(dataset, FileDataset)
            pairs_by_set.append(self.sample_pairs(dataset, [index for _, index in group]))
        # Quantize to 8 bits like real images, or the network could identify synthetic ones by precision.
        lq, gt = ((torch.cat(layers).clamp(0, 1) * 255).round() / 255 for layers in zip(*pairs_by_set))
        datasets = [self.mixture.sets[name] for name, _ in entries]
        return Batch(
            names=[f"{name}/{self.mixture.sets[name].get_sample_name(index)}" for name, index in entries],
            domains=[dataset.domain for dataset in datasets],
            aligned=[dataset.settings.aligned for dataset in datasets],
            synthetic=[False] * len(entries),
            photos=lq.contiguous(memory_format=torch.channels_last),
            truths=gt.contiguous(memory_format=torch.channels_last),
            reflections=gt.new_zeros(()).expand_as(gt),
            alphas=gt.new_ones(len(entries), 1, 1, 1),
        )
