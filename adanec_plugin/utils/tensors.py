"""Operations on (N, C, H, W) batches that priors, experts and losses share."""

from collections.abc import Sequence

import torch
from torch import Tensor

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def pad_to_multiple(images: Tensor, multiple: int, min_side: int) -> Tensor:
    """Pads the bottom and right of (N, C, H, W) `images` to multiples of `multiple`, of at least `min_side`.

    The padding is a reflection, followed by copies of its last line if the image is too small for that.
    The result has channels-last layout.
    """
    for axis in (2, 3):
        side = images.shape[axis]
        padded_side = (torch.sym_max(side, min_side) + multiple - 1) // multiple * multiple
        if torch.compiler.is_exporting() or padded_side != side:
            indices = torch.arange(padded_side, device=images.device)
            images = images.index_select(axis, torch.minimum(indices, 2 * side - 2 - indices).clamp(min=0))
    return images.contiguous(memory_format=torch.channels_last)


def select_samples(tensor: Tensor, indices: Sequence[int]) -> Tensor:
    """Returns `tensor[indices]` for ascending `indices`, without copying an index tensor to the device."""
    if len(indices) == len(tensor):
        return tensor
    return torch.cat([tensor[index : index + 1] for index in indices])


def normalize_imagenet(images: Tensor) -> Tensor:
    """Normalizes (N, 3, H, W) RGB `images` in [0, 1] by ImageNet's statistics, in channels-last layout."""
    channels = [
        (channel - mean) / std for channel, mean, std in zip(images.unbind(1), IMAGENET_MEAN, IMAGENET_STD)
    ]
    return torch.stack(channels, 3).permute(0, 3, 1, 2)
