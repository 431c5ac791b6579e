"""`MultiScaleConv` in one pass over the output, instead of several passes per feature map."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..archs.arch_util import MultiScaleConv
from .conditions import is_cpu_inference
from .linear import apply_linear
from .memory import allocate_tensor, as_float32

STRIP_FLOATS = 1 << 20


def compute_interpolation_weights(input_size: int, output_size: int, mode: str) -> tuple[Tensor, Tensor]:
    """Returns the input indices and weights of a 1D resize, each `output_size` × (1 if nearest, else 2)."""
    coordinates = torch.arange(input_size, dtype=torch.float32)
    mode_1d = "linear" if mode == "bilinear" else mode
    positions = F.interpolate(coordinates[None, None], output_size, mode=mode_1d)[0, 0]
    lower = positions.int()
    if mode == "nearest":
        return lower[:, None], torch.ones(output_size, 1)
    upper = (lower + 1).clamp(max=input_size - 1)
    fraction = positions.frac()
    return torch.stack([lower, upper], 1), torch.stack([1 - fraction, fraction], 1)


class FastMultiScaleConv(MultiScaleConv):
    """Computes each output pixel as a weighted sum of a few rows of one table, with `embedding_bag`."""

    def forward(self, maps: Sequence[Tensor], largest_index: int) -> Tensor:  # type: ignore[override]
        if len(maps) == 1 or not is_cpu_inference(maps[largest_index]):
            return super().forward(maps, largest_index)
        batch_size, _, height, width = maps[largest_index].shape
        output = allocate_tensor(batch_size, height, width, self.out_channels)
        for index, image_output in enumerate(output):
            self.convolve_image([as_float32(x[index]).permute(1, 2, 0) for x in maps], image_output)
        return output.permute(0, 3, 1, 2)

    def convolve_image(self, maps: list[Tensor], output: Tensor) -> None:
        """Writes the convolution of one image's h×w×C `maps` to H×W×out_channels `output`."""
        height, width, out_channels = output.shape
        kernels = self.weight.flatten(1).split([x.shape[2] for x in maps], 1)
        pairs = [(x, kernel.contiguous()) for x, kernel in zip(maps, kernels)]
        full_size_pairs = [(x, kernel) for x, kernel in pairs if x.shape[:2] == (height, width)]
        resized_pairs = [(x, kernel) for x, kernel in pairs if x.shape[:2] != (height, width)]

        # Row 0 of the table is the bias. The others are the convolved pixels of the maps to resize.
        table = allocate_tensor(1 + sum(x.shape[0] * x.shape[1] for x, _ in resized_pairs), out_channels)
        table[0] = 0 if self.bias is None else self.bias
        indices = [torch.zeros(height, width, 1).int()]
        weights = [torch.ones(height, width, 1)]
        start = 1
        for x, kernel in resized_pairs:
            pixel_count = x.shape[0] * x.shape[1]
            table[start : start + pixel_count] = apply_linear(x.flatten(0, 1), kernel)
            rows, row_weights = compute_interpolation_weights(x.shape[0], height, self.mode)
            columns, column_weights = compute_interpolation_weights(x.shape[1], width, self.mode)
            indices.append((start + rows[:, None, :, None] * x.shape[1] + columns[:, None]).flatten(2))
            weights.append((row_weights[:, None, :, None] * column_weights[:, None]).flatten(2))
            start += pixel_count

        strip_height = max(STRIP_FLOATS // (width * out_channels), 1)
        for top in range(0, height, strip_height):
            strip = slice(top, top + strip_height)
            strip_indices = torch.cat([index[strip] for index in indices], 2).flatten(0, 1)
            strip_weights = torch.cat([weight[strip] for weight in weights], 2).flatten(0, 1)
            total = F.embedding_bag(strip_indices, table, mode="sum", per_sample_weights=strip_weights)
            strip_output = output[strip].view(-1, out_channels)
            for x, kernel in full_size_pairs:
                total = torch.add(total, apply_linear(x[strip].flatten(0, 1), kernel), out=strip_output)
