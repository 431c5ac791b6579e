"""Tiled inference: runs an ensemble on overlapping tiles and blends them linearly."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ensemble.forward_pass import EnsemblePass
from ..ensemble.prediction import Prediction
from ..priors.base_prior import Prior
from ..priors.cache import PriorConsumer
from ..utils.errors import AdanecError
from .tile_statistics import SharedStatistics

TILE_OVERLAP = 128
# Tiles start at multiples of this, so that their pooling windows align with those of the whole image.
TILE_ALIGNMENT = 32
MIN_TILE_SIDE = 2 * TILE_OVERLAP
# The input pixels per cell of a global prior's feature maps within a tile.
GLOBAL_FEATURE_STRIDE = 16
MAX_PASSES = 4
# A PSNR of 48 dB between consecutive passes.
CONVERGENCE_MSE = 10**-4.8
# A PSNR of 45 dB between overlapping tiles.
MAX_SEAM_MSE = 10**-4.5
# (ensemble_pass, routing weights) -> the prediction by output fusion or network interpolation.
CombineFunction = Callable[[EnsemblePass, Tensor], Prediction]


def compute_spans(length: int, tile_side: int) -> list[tuple[slice, Tensor]]:
    """Splits an axis into tiles, as (slice, 1D blend weights). The weights sum to 1 at every position."""
    if length <= tile_side:
        return [(slice(0, length), torch.ones(length))]
    max_stride = (tile_side - TILE_OVERLAP) // TILE_ALIGNMENT * TILE_ALIGNMENT
    tile_count = math.ceil((length - TILE_OVERLAP) / max_stride)
    stride = math.ceil((length - TILE_OVERLAP) / tile_count / TILE_ALIGNMENT) * TILE_ALIGNMENT
    stride = max(stride, TILE_OVERLAP)
    # The border of a tile has padding artifacts, so its weight is 0.
    ramp = torch.linspace(-0.25, 1.25, TILE_OVERLAP).clamp(0, 1)
    spans = []
    for start in range(0, length - TILE_OVERLAP, stride):
        stop = min(start + stride + TILE_OVERLAP, length)
        blend_weights = torch.ones(stop - start)
        if start > 0:
            blend_weights[:TILE_OVERLAP] = ramp
        if stop < length:
            blend_weights[-TILE_OVERLAP:] = 1 - ramp
        spans.append((slice(start, stop), blend_weights))
    return spans


def compute_cell_centers(span: slice, stride: int) -> Tensor:
    """Returns the center coordinates of the equal cells, of at most `stride` pixels, that cover `span`."""
    length = span.stop - span.start
    cell_count = math.ceil(length / stride)
    return span.start + (torch.arange(cell_count) + 0.5) * (length / cell_count)


def crop_maps(maps: Tensor, size: Sequence[int], rows: slice, columns: slice, stride: int = 1) -> Tensor:
    """Returns the window (`rows`, `columns`) of 1×C×h×w `maps` as if upsampled to `size`, at `stride`."""
    grid_y, grid_x = (
        compute_cell_centers(span, stride) * 2 / length - 1 for span, length in zip((rows, columns), size)
    )
    grid = torch.stack(torch.meshgrid(grid_x, grid_y, indexing="xy"), 2)[None].to(maps.device)
    return F.grid_sample(maps.float(), grid, padding_mode="border", align_corners=False)


class TilePass(EnsemblePass):
    """The pass for the window (`rows`, `columns`) of `image_pass`.

    Global priors, and experts that run at a lower resolution, still process the whole image.
    """

    def __init__(self, image_pass: EnsemblePass, rows: slice, columns: slice) -> None:
        lq = image_pass.lq[..., rows, columns]
        super().__init__(lq, image_pass.experts, image_pass.router, image_pass.scales)
        self.image_pass = image_pass
        self.origin = rows.start, columns.start
        for index, (expert, scale) in enumerate(zip(self.experts, self.scales)):
            if scale:
                prediction = image_pass.get_prediction(index)
                self.predictions[index] = prediction.map_layers(lambda layer: layer[..., rows, columns])
                continue
            for taps in expert.priors.values():
                if taps.prior.is_global:
                    # This fills the cache before `SharedStatistics` is active, which would record its means.
                    image_pass.get_features(taps.prior, expert, image_pass.pad_input(expert))

    def get_features(
        self, prior: Prior, network: PriorConsumer, lq: Tensor, short_side: int | None = None
    ) -> Mapping[int, Tensor]:
        if not prior.is_global:
            return super().get_features(prior, network, lq, short_side)
        image = self.image_pass.pad_input(network)
        rows, columns = (slice(start, start + side) for start, side in zip(self.origin, lq.shape[2:]))
        return {
            layer: crop_maps(feature_map, image.shape[2:], rows, columns, GLOBAL_FEATURE_STRIDE)
            for layer, feature_map in self.image_pass.get_features(prior, network, image).items()
        }


@dataclass
class TileAccumulator:
    """The weighted sum of the tile predictions for one image."""

    # 1×6×H×W: the transmission channels, then the reflection channels.
    layers: Tensor
    # H×W: the sum of the blend weights so far.
    coverage: Tensor
    has_reflection: bool = False
    # The weighted squared error between each tile and the previous tiles that it overlaps, and its weight.
    seam_squared_error: float = 0
    seam_weight: float = 1e-9

    def add_tile(
        self, prediction: Prediction, lq: Tensor, rows: slice, columns: slice, blend_weights: Tensor
    ) -> None:
        """Adds `prediction` for the 1×3×h×w tile `lq` at (`rows`, `columns`), with h×w `blend_weights`."""
        coverage = self.coverage[rows, columns]
        overlap_weights = blend_weights * coverage
        previous_transmission = self.layers[:, :3, rows, columns] / coverage.clamp(min=1e-6)
        squared_error = (previous_transmission - prediction.transmission).square().mean(1)
        self.seam_squared_error += float((overlap_weights * squared_error).sum())
        self.seam_weight += float(overlap_weights.sum())
        self.layers[..., rows, columns] += blend_weights * torch.cat(
            [prediction.transmission, prediction.get_reflection(lq)], 1
        )
        self.coverage[rows, columns] += blend_weights
        self.has_reflection |= prediction.reflection is not None


def run_tile_pass(
    combine_experts: CombineFunction,
    ensemble_pass: EnsemblePass,
    weights: Tensor,
    tile_side: int,
    statistics: SharedStatistics,
) -> TileAccumulator:
    """Predicts every tile once under the routing `weights`, and updates `statistics` for the next pass."""
    lq = ensemble_pass.lq
    size = lq.shape[2:]
    accumulator = TileAccumulator(layers=lq.new_zeros(1, 6, *size), coverage=lq.new_zeros(size))
    row_spans, column_spans = (compute_spans(length, tile_side) for length in size)
    for (rows, row_weights), (columns, column_weights) in product(row_spans, column_spans):
        tile_pass = TilePass(ensemble_pass, rows, columns)
        blend_weights = torch.outer(row_weights, column_weights).to(lq.device)
        tile_weights = weights
        if weights.ndim == 4:
            # Every tile must run the same experts, so that their statistics have the same call order.
            is_active = weights.flatten(2).any(2)[..., None, None]
            tile_weights = crop_maps(weights, size, rows, columns) + 1e-30 * is_active
        statistics.start_tile(blend_weights[None, None])
        with statistics:
            prediction = combine_experts(tile_pass, tile_weights)
        accumulator.add_tile(prediction, tile_pass.lq, rows, columns, blend_weights)
    statistics.finish_pass()
    return accumulator


def predict_tiled(
    combine_experts: CombineFunction, ensemble_pass: EnsemblePass, weights: Tensor, max_pixels: int
) -> Prediction:
    """Computes `combine_experts(ensemble_pass, weights)` for one image, in tiles of at most `max_pixels`.

    Passes repeat until the shared statistics converge. Overlapping tiles must then agree to `MAX_SEAM_MSE`.
    """
    size = ensemble_pass.lq.shape[2:]
    tile_side = max(math.isqrt(max_pixels), max_pixels // min(size))
    if tile_side >= MIN_TILE_SIDE:
        statistics = SharedStatistics()
        previous_transmission = None
        for _ in range(MAX_PASSES):
            accumulator = run_tile_pass(combine_experts, ensemble_pass, weights, tile_side, statistics)
            transmission = accumulator.layers[:, :3]
            if not transmission.sum().isfinite():
                # The caller reports it.
                return Prediction(transmission)
            pass_mse = math.inf
            if previous_transmission is not None:
                pass_mse = float(F.mse_loss(transmission, previous_transmission))
            if not statistics.pooled_means or pass_mse < CONVERGENCE_MSE:
                if accumulator.seam_squared_error / accumulator.seam_weight > MAX_SEAM_MSE:
                    break
                reflection = accumulator.layers[:, 3:] if accumulator.has_reflection else None
                return Prediction(transmission, reflection)
            previous_transmission = transmission.clone()
    max_short_side = int(min(size) * math.sqrt(0.9 * max_pixels / size.numel()))
    raise AdanecError(
        f"At {size[1]}×{size[0]} this model does not fit in memory, and tiled inference would change "
        f"the output. --short-side {max(max_short_side, 1)} fits."
    )
