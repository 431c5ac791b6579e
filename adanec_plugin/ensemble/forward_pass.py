"""The forward pass of an ensemble on one batch."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from operator import itemgetter

import torch
import torch.nn.functional as F
from torch import Tensor

from ..priors.base_prior import Features, Prior
from ..priors.cache import PriorConsumer
from ..utils.tensors import pad_to_multiple, select_samples
from .expert import Expert
from .prediction import Prediction, fuse_predictions
from .resizing import compute_working_size, downsample_images, has_size, upsample_residual
from .router import Router, average_weight_maps


class EnsemblePass:
    """Runs each network on demand and caches its result, so that it runs at most once.

    Args:
        lq: N×3×H×W RGB images in [0, 1].
        experts: The expert networks.
        router: Predicts the weights of `experts`.
        scales: The input short side of each expert, or None for the size of `lq`.
    """

    def __init__(
        self, lq: Tensor, experts: Sequence[Expert], router: Router, scales: Sequence[int | None]
    ) -> None:
        self.lq = lq
        self.experts = experts
        self.router = router
        self.scales = scales
        self.resized_inputs: dict[int | None, Tensor] = {None: lq}
        self.features: dict[tuple, Mapping[int, Tensor]] = {}
        # Expert index -> prediction. Callers may insert cached predictions.
        self.predictions: dict[int, Prediction] = {}

    def get_resized_input(self, short_side: int | None) -> Tensor:
        """Returns `lq`, downsampled to at most `short_side`."""
        if short_side not in self.resized_inputs:
            self.resized_inputs[short_side] = downsample_images(
                self.lq, compute_working_size(self.lq.shape[2:], short_side)
            )
        return self.resized_inputs[short_side]

    def get_required_layers(self, prior: Prior) -> set[int]:
        """Returns the layers of `prior` that any expert or the router uses."""
        all_taps = (taps for network in (*self.experts, self.router) for taps in network.priors.values())
        return {layer for taps in all_taps if taps.prior is prior for layer in taps.layers}

    def pad_input(self, network: PriorConsumer, short_side: int | None = None) -> Tensor:
        """Returns `lq` at `short_side`, padded for `network`."""
        return pad_to_multiple(
            self.get_resized_input(short_side), network.side_multiple, network.smallest_side
        )

    def get_features(
        self, prior: Prior, network: PriorConsumer, lq: Tensor, short_side: int | None = None
    ) -> Mapping[int, Tensor]:
        """Returns the feature maps of `prior` for `lq`, which is `pad_input(network, short_side)`."""
        # Under export, sizes are symbolic.
        is_exporting = torch.compiler.is_exporting()
        size_key = (network.side_multiple, network.smallest_side) if is_exporting else lq.shape[2:]
        key = (prior, short_side, size_key)
        if key not in self.features:
            with torch.set_grad_enabled(torch.is_grad_enabled() and prior.is_trainable):
                self.features[key] = prior(lq, self.get_required_layers(prior))
        return self.features[key]

    def prepare_inputs(
        self, network: PriorConsumer, short_side: int | None = None
    ) -> tuple[Tensor, Features]:
        """Returns `lq` at `short_side`, padded for `network`, and the prior features of that tensor."""
        lq = self.pad_input(network, short_side)
        features = {}
        for name, taps in network.priors.items():
            feature_maps = self.get_features(taps.prior, network, lq, short_side)
            features[name] = [feature_maps[layer] for layer in taps.layers]
        return lq, features

    def predict(
        self, expert: Expert, short_side: int | None = None, samples: Sequence[int] | None = None
    ) -> Prediction:
        """Runs `expert` at `short_side` on the batch, or on the indices `samples`. Returns H×W layers."""
        inputs, features = self.prepare_inputs(expert, short_side)
        resized_lq = self.get_resized_input(short_side)
        if samples is not None:
            inputs = select_samples(inputs, samples)
            features = {
                name: [select_samples(layer, samples) for layer in maps] for name, maps in features.items()
            }
        prediction = expert.predict(inputs, features).crop_layers(*resized_lq.shape[2:])
        if short_side is None or has_size(resized_lq, self.lq.shape[2:]):
            return prediction
        upsampled = prediction.map_layers(
            lambda layer: F.interpolate(layer, self.lq.shape[2:], mode="bilinear")
        )
        transmission = upsample_residual(self.lq, resized_lq, prediction.transmission.clamp(0, 1))
        return Prediction(transmission, upsampled.reflection)

    def predict_interpolated(self, network: Expert, weights: Sequence[float]) -> Prediction:
        """Runs the `network` that was interpolated by `weights`. An extra last weight blends in `lq`."""
        prediction = self.predict(network)
        if len(weights) == len(self.experts):
            return prediction
        fusion_weights = self.lq.new_tensor([[1 - weights[-1], weights[-1]]])
        return fuse_predictions(self.lq, [prediction, Prediction(self.lq)], fusion_weights)

    def get_prediction(self, index: int) -> Prediction:
        """Returns the prediction of expert `index`, or the unchanged `lq` for `len(experts)`."""
        if index == len(self.experts):
            return Prediction(self.lq)
        if index not in self.predictions:
            self.predictions[index] = self.predict(self.experts[index], self.scales[index])
        return self.predictions[index]

    def get_predictions(self) -> list[Prediction]:
        """Returns the prediction of every expert."""
        return [self.get_prediction(index) for index in range(len(self.experts))]

    def split_images(self) -> list["EnsemblePass"]:
        """Returns a pass for each image, with its part of the results that are cached so far."""
        image_passes = []
        for index in range(len(self.lq)):
            select_image = itemgetter(slice(index, index + 1))
            image_pass = EnsemblePass(select_image(self.lq), self.experts, self.router, self.scales)
            if "logits" in vars(self):
                image_pass.logits = select_image(self.logits)
            for key, feature_maps in self.features.items():
                image_pass.features[key] = {layer: select_image(x) for layer, x in feature_maps.items()}
            for expert_index, prediction in self.predictions.items():
                image_pass.predictions[expert_index] = prediction.map_layers(select_image)
            image_passes.append(image_pass)
        return image_passes

    @cached_property
    def logits(self) -> Tensor:
        """The router's N×choices or N×choices×h×w output, in float32."""
        outputs = []
        if self.router.reads_outputs:
            constraints = self.router.side_multiple, self.router.smallest_side
            outputs = [
                pad_to_multiple(prediction.transmission, *constraints)
                for prediction in self.get_predictions()
            ]
        lq, features = self.prepare_inputs(self.router)
        return self.router(lq, outputs, features).float()

    def compute_weights(self, force: bool = False) -> Tensor:
        """Returns the softmax of `logits`.

        If the input's weight exceeds `router.clear_above`, the image is classified as reflection-free and
        the input gets all the weight. With `force`, the experts get all the weight instead.
        """
        weights = self.logits.softmax(1)
        clean_threshold = self.router.clear_above
        if clean_threshold is None:
            return weights
        zeros = torch.zeros_like(weights[:, -1:])
        expert_weights = self.logits[:, :-1].softmax(1)
        if force:
            clean_weights = torch.cat([expert_weights, zeros], 1)
        else:
            clean_weights = torch.cat([expert_weights * 0, zeros + 1], 1)
        is_clean = average_weight_maps(weights)[:, -1] > clean_threshold
        return torch.where(is_clean.view(-1, *[1] * (weights.ndim - 1)), clean_weights, weights)

    def fuse_outputs(self, weights: Tensor | None = None) -> Prediction:
        """Applies output fusion with `weights`, by default the router's. Skips experts with zero weight."""
        weights = self.compute_weights() if weights is None else weights
        choices = list(range(weights.shape[1]))
        # In training with cached predictions, skipping saves nothing, and `any()` synchronizes the device.
        is_cached_training = torch.is_grad_enabled() and len(self.predictions) == len(self.experts)
        if not (is_cached_training or torch.compiler.is_exporting()):
            choices = [index for index in choices if weights[:, index].any()]
            weights = weights[:, choices]
        return fuse_predictions(self.lq, [self.get_prediction(index) for index in choices], weights)
