"""Samples and batches. The `aligned` and `synthetic` flags are per sample."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..utils.tensors import select_samples


@dataclass
class Sample:
    """One sample. `lq`, `gt` and `reflection` are H×W×3 floats in [0, 1]."""

    name: str
    lq: np.ndarray
    gt: np.ndarray | None = None
    # `reflection` and `alpha`, the transmittance of the glass, are known for synthetic samples only.
    reflection: np.ndarray | None = None
    alpha: float = 1.0
    aligned: bool = True
    domain: str = ""


@dataclass
class Batch:
    """N samples. The flags are lists, so that selecting samples by them needs no GPU synchronization.

    `photos` (lq), `truths` (gt) and `reflections` are N×3×H×W, and `alphas` is N×1×1×1.
    """

    names: list[str]
    domains: list[str]
    aligned: list[bool]
    synthetic: list[bool]
    photos: Tensor
    truths: Tensor
    reflections: Tensor
    alphas: Tensor
    # Each of `photos` as it was before `to`, which can be read without synchronizing with the GPU.
    host_photos: list[Tensor] | None = None

    @classmethod
    def from_samples(cls, samples: Sequence[Sample]) -> Self:
        """Collates `samples` of one size. A missing `gt` or `reflection` becomes zeros."""

        def stack_images(images: list[np.ndarray | None]) -> Tensor:
            arrays = [np.zeros_like(samples[0].lq) if image is None else image for image in images]
            return torch.from_numpy(np.ascontiguousarray(np.stack(arrays), np.float32)).permute(0, 3, 1, 2)

        return cls(
            [sample.name for sample in samples],
            [sample.domain for sample in samples],
            [sample.aligned for sample in samples],
            [sample.reflection is not None for sample in samples],
            stack_images([sample.lq for sample in samples]),
            stack_images([sample.gt for sample in samples]),
            stack_images([sample.reflection for sample in samples]),
            torch.tensor([sample.alpha for sample in samples]).view(-1, 1, 1, 1),
        )

    def __len__(self) -> int:
        return len(self.names)

    def get_tensors(self) -> dict[str, Tensor]:
        """Returns the tensor fields by name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def pin_memory(self) -> Self:
        pinned = {name: value.pin_memory() for name, value in self.get_tensors().items()}
        return replace(self, **pinned)  # type: ignore[arg-type]

    def to(self, device: torch.device) -> Self:
        moved = {name: value.to(device, non_blocking=True) for name, value in self.get_tensors().items()}
        return replace(self, **moved, host_photos=list(self.photos))  # type: ignore[arg-type]

    def split_evenly(self, count: int) -> list[Self]:
        """Splits the batch into `count` consecutive batches of equal size."""
        size = len(self) // count
        return [self.select_samples(range(start, start + size)) for start in range(0, len(self), size)]

    def select_samples(self, indices: Sequence[int]) -> Self:
        """Returns a batch of the samples at `indices`."""

        def select_values(values: Any) -> Any:
            if isinstance(values, Tensor):
                return select_samples(values, indices)
            return values and [values[index] for index in indices]

        return type(self)(*map(select_values, vars(self).values()))
