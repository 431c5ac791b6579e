"""Whole-image statistics for a network that processes one tile at a time.

Spatial means and normalization statistics are recorded on every tile and pooled. The next pass uses the
pooled values instead of the per-tile ones. Repeated passes approach the network's result on the whole image.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

MEAN_FUNCTIONS = (torch.mean, Tensor.mean)


class SharedStatistics(TorchFunctionMode):
    """A context in which spatial means, global average pooling and group norm use pooled statistics."""

    def __init__(self) -> None:
        super().__init__()
        # Both lists are in the network's call order. These are the means of the previous pass.
        self.pooled_means: list[Tensor] = []
        # (Weighted sum, total weight) of the current pass.
        self.running_sums: list[tuple[Tensor, Tensor]] = []

    def start_tile(self, blend_weights: Tensor) -> None:
        """Starts a tile whose pixels are weighted by the 1×1×H×W map `blend_weights`."""
        self.blend_weights = blend_weights
        self.call_index = 0

    def finish_pass(self) -> None:
        """Pools the sums of this pass into the means that the next pass uses."""
        self.pooled_means = [weighted_sum / total_weight for weighted_sum, total_weight in self.running_sums]
        self.running_sums = []

    def compute_mean(self, values: Tensor) -> Tensor:
        """Records the mean of N×C×H×W `values`. Return the N×C×1×1 pooled mean, or the tile's in pass 1."""
        pixel_weights = F.interpolate(self.blend_weights, values.shape[2:], mode="area")[0, 0]
        tile_weight = self.blend_weights.sum()
        # The weights of a large tile are subnormal in float16.
        with torch.autocast(values.device.type, enabled=False):
            tile_mean = torch.einsum("nchw,hw->nc", values.float(), pixel_weights / pixel_weights.sum())
        tile_mean = tile_mean[..., None, None].float()
        index = self.call_index
        self.call_index += 1
        if index == len(self.running_sums):
            self.running_sums.append((tile_mean * 0, tile_weight * 0))
        weighted_sum, total_weight = self.running_sums[index]
        self.running_sums[index] = (weighted_sum + tile_mean * tile_weight, total_weight + tile_weight)
        mean = self.pooled_means[index] if self.pooled_means else tile_mean
        return mean.to(values.dtype)

    def apply_group_norm(
        self, x: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> Tensor:
        """Computes `F.group_norm` of N×C×H×W `x` with the pooled mean and variance."""

        def average_groups(means: Tensor) -> Tensor:
            return means.unflatten(1, (num_groups, -1)).mean(2).repeat_interleave(x.shape[1] // num_groups, 1)

        centered = x.float() - average_groups(self.compute_mean(x.float()))
        variance = average_groups(self.compute_mean(centered.square()))
        x = centered * (variance + eps).rsqrt()
        if weight is not None:
            x = x * weight[:, None, None]
        if bias is not None:
            x = x + bias[:, None, None]
        return x

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (args and isinstance(args[0], Tensor) and args[0].ndim == 4):
            return function(*args, **kwargs)
        if function in MEAN_FUNCTIONS:
            dims = args[1] if len(args) > 1 else kwargs.get("dim")
            if isinstance(dims, tuple | list) and {dim % 4 for dim in dims} == {2, 3}:
                keepdim = args[2] if len(args) > 2 else kwargs.get("keepdim")
                mean = self.compute_mean(args[0])
                return mean if keepdim else mean.flatten(1)
        elif function is F.adaptive_avg_pool2d:
            output_size = args[1] if len(args) > 1 else kwargs.get("output_size")
            if output_size in (1, (1, 1), [1, 1]):
                return self.compute_mean(args[0])
        elif function is F.group_norm:
            return self.apply_group_norm(*args, **kwargs)
        return function(*args, **kwargs)
