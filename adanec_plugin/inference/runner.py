"""Runs an ensemble on tensors: its device, precision, CUDA graphs, combination mode and memory budget."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from ..acceleration import accelerate
from ..acceleration.cuda_graphs import GraphCache, supports_graphs
from ..acceleration.memory import allocate_like
from ..acceleration.precision import keep_sensitive_in_float32
from ..ensemble.ensemble import Ensemble
from ..ensemble.expert import Expert
from ..ensemble.forward_pass import EnsemblePass
from ..ensemble.interpolation import find_interpolation_error, interpolate_experts, require_interpolation
from ..ensemble.prediction import Prediction, concatenate_predictions
from ..ensemble.resizing import downsample_images
from ..ensemble.router import Mode
from ..utils.devices import Precision, enter_inference_mode, resolve_device, resolve_precision
from ..utils.errors import AdanecError
from .memory_budget import MAX_UNMEASURED_PIXELS, get_free_bytes, measure_bytes_per_pixel
from .tiling import predict_tiled

# The router cannot be tiled, so larger inputs, such as panoramas, are downsampled to this size for it.
MAX_ROUTED_PIXELS = 4 * MAX_UNMEASURED_PIXELS


class NonFiniteOutput(AdanecError):
    """The model's output contains NaN or infinity."""


def require_finite(output: Tensor) -> None:
    """Raises NonFiniteOutput if the model's `output` contains NaN or infinity."""
    if not output.sum(dtype=torch.float32).isfinite():
        raise NonFiniteOutput("The model's output is not finite.")


class EnsembleRunner:
    """The tensor-level part of `Remover`.

    Args:
        ensemble: The experts and their router. It is frozen and moved to `device` in place.
        mode: "of" for output fusion, "ni" for network interpolation, or None for the model's default.
        device: The device to run on. None selects a GPU if there is one.
        tuned: False keeps PyTorch's kernels instead of the accelerated layers.
        precision: "float32", "float16" or "bfloat16". "auto" is float16 on a CUDA device, and else float32.
        memory: The networks' memory budget in gigabytes. The default is 80% of the device's free memory.
    """

    def __init__(
        self,
        ensemble: Ensemble,
        mode: Mode | None = None,
        device: str | torch.device | None = "cpu",
        tuned: bool = True,
        precision: Precision = "auto",
        memory: float | None = None,
    ) -> None:
        if mode not in (None, "of", "ni"):
            raise AdanecError(f"mode must be 'of' or 'ni', not '{mode}'.")
        if memory is not None and not memory > 0:
            raise AdanecError(f"memory must be above 0 gigabytes, not {memory}.")
        if mode == "ni":
            require_interpolation(ensemble)
        elif mode is None and ensemble.router.default_mode == "ni" and not find_interpolation_error(ensemble):
            mode = "ni"
        self.device = resolve_device(device)
        self.precision = resolve_precision(self.device, precision)
        self.memory = memory
        ensemble.eval().requires_grad_(False)
        self.ensemble = accelerate(ensemble, self.device) if tuned else ensemble.to(self.device)
        if self.precision == "bfloat16":
            keep_sensitive_in_float32(ensemble)
        self.use_interpolation = mode == "ni" and len(ensemble.experts) > 1
        self.domains = ensemble.choices
        self.short_side = ensemble.metadata.short_side
        # On a CPU, one image saturates the cores, and an output stays independent of the other images.
        self.is_batching_enabled = self.device.type == "cuda"
        # Caches the most recently interpolated network, by its weights.
        self.merged: dict[tuple[float, ...], Expert] = {}
        can_use_graphs = tuned and not (memory or self.use_interpolation) and supports_graphs(ensemble)
        self.graphs = GraphCache(self.run_all_networks) if can_use_graphs else None

    def infer[Result](self, compute: Callable[[], Result]) -> Result:
        """Calls `compute` in inference mode, and again in float32 if its output overflows in float16."""
        try:
            with enter_inference_mode(self.device, self.precision):
                return compute()
        except NonFiniteOutput:
            if self.precision != "float16":
                raise
        with enter_inference_mode(self.device, "float32"):
            return compute()

    def run_all_networks(self, lq: Tensor, is_downsampled: bool) -> tuple[Tensor, list[tuple]]:
        """Returns the router's logits for `lq`, and each expert's transmission and reflection."""
        ensemble_pass = self.ensemble.run(lq, is_downsampled)
        predictions = ensemble_pass.get_predictions()
        return ensemble_pass.logits, [(layers.transmission, layers.reflection) for layers in predictions]

    def run_ensemble(self, lq: Tensor, is_downsampled: bool = False) -> EnsemblePass:
        """Starts the pass for `lq`. If a CUDA graph exists for its shape, the pass is already computed."""
        ensemble_pass = self.ensemble.run(lq, is_downsampled)
        if self.graphs and (outputs := self.graphs.replay(lq, is_downsampled)):
            ensemble_pass.logits, expert_layers = outputs
            ensemble_pass.predictions.update(enumerate(Prediction(*layers) for layers in expert_layers))
        return ensemble_pass

    def route_pass(self, ensemble_pass: EnsemblePass, force: bool = False) -> Tensor:
        """Returns the routing weights, from a downsampled input if it exceeds `MAX_ROUTED_PIXELS`."""
        lq = ensemble_pass.lq
        pixel_count = lq[0, 0].numel()
        if pixel_count > MAX_ROUTED_PIXELS:
            scale = (MAX_ROUTED_PIXELS / pixel_count) ** 0.5
            size = [max(int(side * scale), 1) for side in lq.shape[2:]]
            ensemble_pass = self.ensemble.run(downsample_images(lq, size))
        weights = ensemble_pass.compute_weights(force)
        require_finite(weights)
        return weights

    def build_fixed_weights(self, weights: Sequence[float]) -> Tensor:
        """Validates and normalizes `weights`, and returns them as a 1×K tensor."""
        return torch.tensor([self.ensemble.normalize_weights(weights)], device=self.device)

    def combine_experts(self, ensemble_pass: EnsemblePass, weights: Tensor) -> Prediction:
        """Predicts by output fusion (OF) or network interpolation (NI), with N×K or 1×K `weights`."""
        if not self.use_interpolation:
            return ensemble_pass.fuse_outputs(weights)
        if len(weights) > 1:
            # Each image has a network of its own. The priors have run on the whole batch, for the router.
            image_passes = ensemble_pass.split_images()
            return concatenate_predictions(list(map(self.combine_experts, image_passes, weights.split(1))))
        weight_values = tuple(weights[0].tolist())
        net_g = self.merged.get(weight_values)
        if net_g is None:
            self.merged.clear()
            net_g = interpolate_experts(self.ensemble.experts, weight_values, allocate_like)
            self.merged[weight_values] = net_g
        return ensemble_pass.predict_interpolated(net_g, weight_values)

    @cached_property
    def bytes_per_pixel(self) -> float:
        """The peak memory, in bytes per input pixel, of running all experts."""

        def run_all_experts(lq: Tensor) -> None:
            ensemble_pass = self.ensemble.run(lq)
            ensemble_pass.fuse_outputs(lq.new_ones(1, len(ensemble_pass.experts)))

        return measure_bytes_per_pixel(run_all_experts, self.device)

    def get_max_pixels(self, pixel_count: int) -> int:
        """Returns how many pixels, up to `pixel_count`, fit in the memory budget in one forward pass."""
        if self.memory is None and pixel_count <= MAX_UNMEASURED_PIXELS:
            return pixel_count
        budget_bytes = self.memory * 1e9 if self.memory else 0.8 * get_free_bytes(self.device)
        return min(pixel_count, int(budget_bytes / self.bytes_per_pixel))

    def get_batch_size(self, image_count: int, size: Sequence[int]) -> int:
        """Returns how many of `image_count` images of `size` fit in the memory budget, but at least 1."""
        pixel_count = size[0] * size[1]
        if image_count == 1 or pixel_count > MAX_ROUTED_PIXELS:
            return 1
        return max(self.get_max_pixels(image_count * pixel_count) // pixel_count, 1)

    def run_batched_pass(self, lq: Tensor, is_downsampled: bool) -> list[EnsemblePass]:
        """Runs the priors and the router on N×3×H×W `lq`, and returns a pass for each image.

        The experts run too, except under network interpolation, which builds a network for each image.
        """
        with enter_inference_mode(self.device, self.precision):
            batch_pass = self.ensemble.run(lq, is_downsampled)
            batch_pass.compute_weights()
            if not self.use_interpolation:
                batch_pass.get_predictions()
            return batch_pass.split_images()

    def predict_within_budget(self, ensemble_pass: EnsemblePass, weights: Tensor) -> Prediction:
        """Runs `combine_experts`, in tiles if one image exceeds the memory budget. Returns finite float32."""
        pixel_count = ensemble_pass.lq[0, 0].numel()
        is_computed = len(ensemble_pass.predictions) == len(ensemble_pass.experts)
        if not is_computed and (max_pixels := self.get_max_pixels(pixel_count)) < pixel_count:
            prediction = predict_tiled(self.combine_experts, ensemble_pass, weights, max_pixels)
        else:
            prediction = self.combine_experts(ensemble_pass, weights)
        require_finite(prediction.transmission)
        if prediction.reflection is not None:
            require_finite(prediction.reflection)
        return prediction.map_layers(Tensor.float)
