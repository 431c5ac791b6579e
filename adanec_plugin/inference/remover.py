"""The inference API: routing, expert fusion and residual upsampling for tensors, arrays and image files."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from inspect import getfullargspec
from itertools import batched
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..checkpoints.state_dicts import hash_weights
from ..config.package_paths import resolve_model_path
from ..ensemble.flips import average_flips
from ..ensemble.forward_pass import EnsemblePass
from ..ensemble.prediction import Prediction
from ..ensemble.resizing import compute_working_size, downsample_images, has_size, upsample_residual
from ..ensemble.router import Mode, average_weight_maps, drop_small_weights
from ..photo_io.reading import open_image
from ..utils.devices import Precision
from ..utils.errors import AdanecError, suggest_name
from ..utils.files import hash_value
from ..utils.version import __version__
from ..weights.model_file import load_model
from .arrays import (
    ImageInput,
    Layers,
    compute_reflection_layer,
    resize_to_tensor,
    resolve_file_source,
    upsample_residual_pixels,
    validate_batch,
    validate_pixels,
)
from .batching import PendingImage
from .control import check_short_side, check_strength, feather_mask
from .files.batch import Outcome, remove_files
from .files.processing import SeparateFunction, process_file
from .masks import read_mask
from .runner import EnsembleRunner, require_finite


class Remover(EnsembleRunner):
    """Removes reflections with a trained ensemble. `domains` names the K routing weights, in order."""

    def layers(
        self,
        image: ImageInput | PendingImage,
        *,
        native: bool = False,
        short_side: int | None = None,
        weights: Sequence[float] | None = None,
        skip_below: float = 0,
        force: bool = False,
        strength: float = 1,
        mask: ImageInput | None = None,
        self_ensemble: bool = False,
        reflection: bool = True,
    ) -> Layers:
        """Separates one image into its transmission and reflection layers.

        An image classified as reflection-free is returned unchanged, unless `force` or `mask` is set.

        Args:
            image: A path, bytes, a binary file object, a PIL image, an H×W×3 array or a 3×H×W tensor.
            native: Run the experts at the input's resolution. The router still runs at `short_side`.
            short_side: The short side of the networks' input, in pixels. The default is the model's.
            weights: Fixed weights to use instead of the router's, in the order of `domains`.
            skip_below: Experts with a weight below this are not run.
            force: Process the image even if it is classified as reflection-free.
            strength: Factor on the predicted residual, from 0 to 2.
            mask: An image with the aspect ratio of `image`. Pixels under its black regions are unchanged.
            self_ensemble: Average the outputs for the four flips of the image.
            reflection: False skips the reflection layer, which is then None.
        """
        pending_image = image if isinstance(image, PendingImage) else PendingImage(validate_pixels(image))
        pixels = pending_image.pixels
        residual_scale: np.ndarray | float = check_strength(strength)
        if mask is not None:
            residual_scale = residual_scale * feather_mask(read_mask(mask), *pixels.shape[:2])

        def route_pixels(image_pixels: np.ndarray, is_forced: bool) -> tuple[EnsemblePass, Tensor, bool]:
            ensemble_pass = pending_image.pop_pass() or self.start_pass(image_pixels, short_side)
            if weights is None:
                routing_weights = self.route_pass(ensemble_pass)
            else:
                routing_weights = self.build_fixed_weights(weights)
            looks_clean = not routing_weights[:, : len(ensemble_pass.experts)].any()
            if looks_clean and is_forced and weights is None:
                routing_weights = self.route_pass(ensemble_pass, force=True)
            if native:
                lq = resize_to_tensor(image_pixels, image_pixels.shape[:2])
                ensemble_pass = self.ensemble.run(lq.to(self.device))
            return ensemble_pass, drop_small_weights(routing_weights, skip_below), looks_clean

        def predict_flipped(axes: tuple[int, ...]) -> Prediction:
            flipped_pixels = np.flip(pixels, tuple(axis - 2 for axis in axes)).copy()
            return self.predict_within_budget(*route_pixels(flipped_pixels, is_forced=True)[:2])

        def compute_layers() -> Layers:
            ensemble_pass, routing_weights, looks_clean = route_pixels(pixels, force or mask is not None)
            weight_by_domain = dict(zip(self.domains, average_weight_maps(routing_weights)[0].tolist()))
            is_reflection_free = not routing_weights[:, : len(ensemble_pass.experts)].any()
            if is_reflection_free or not np.any(residual_scale):
                reflection_layer = np.zeros_like(pixels) if reflection else None
                return Layers(pixels, reflection_layer, weight_by_domain, is_reflection_free, looks_clean)
            prediction = self.predict_within_budget(ensemble_pass, routing_weights)
            if self_ensemble:
                prediction = average_flips(ensemble_pass.lq, prediction, predict_flipped)
            transmission = upsample_residual_pixels(
                pixels, ensemble_pass.lq, prediction.transmission.clamp(0, 1), residual_scale
            )
            reflection_layer = None
            if reflection:
                reflection_layer = compute_reflection_layer(pixels, transmission, prediction.reflection)
            return Layers(transmission, reflection_layer, weight_by_domain, looks_clean=looks_clean)

        return self.infer(compute_layers)

    def get_working_size(self, size: Sequence[int], short_side: int | None = None) -> tuple[int, ...]:
        """Returns the networks' input size for an image of `size`. `short_side` defaults to the model's."""
        check_short_side(short_side)
        return tuple(compute_working_size(size, short_side or self.short_side))

    def start_pass(self, pixels: np.ndarray, short_side: int | None) -> EnsemblePass:
        """Returns the pass for H×W×3 `pixels` downsampled to `short_side`, by default the model's."""
        lq = resize_to_tensor(pixels, self.get_working_size(pixels.shape[:2], short_side))
        return self.run_ensemble(lq.to(self.device), is_downsampled=short_side is None)

    def run_batched_passes(self, images: Sequence[PendingImage], short_side: int | None) -> None:
        """Sets the pass of each of `images` that can share a batch with another of its working size."""
        images_by_size: dict[tuple[int, ...], list[PendingImage]] = defaultdict(list)
        for image in images:
            images_by_size[self.get_working_size(image.pixels.shape[:2], short_side)].append(image)
        for size, group in images_by_size.items():
            for batch in batched(group, self.get_batch_size(len(group), size)):
                if len(batch) == 1:
                    break
                lq = torch.cat([resize_to_tensor(image.pixels, size) for image in batch]).to(self.device)
                for image, image_pass in zip(batch, self.run_batched_pass(lq, short_side is None)):
                    image.ensemble_pass = image_pass

    def check_settings(self, settings: dict[str, Any], other_keywords: Iterable[str] = ()) -> None:
        """Raises for an invalid value, or a key in neither `LAYERS_SETTINGS` nor `other_keywords`."""
        names = {*LAYERS_SETTINGS, *other_keywords}
        for name in settings.keys() - names:
            raise AdanecError(f"There is no keyword argument '{name}'. {suggest_name(name, names)}")
        check_strength(settings.get("strength", 1))
        check_short_side(settings.get("short_side"))
        if not isinstance(settings.get("skip_below", 0), Real):
            raise AdanecError(f"skip_below must be a number, not {settings['skip_below']!r}.")
        if settings.get("weights") is not None:
            self.ensemble.normalize_weights(settings["weights"])

    def remove(self, image: ImageInput, **settings: Any) -> Any:
        """Returns the transmission layer of `image`. `settings` are the keyword arguments of `layers`.

        A tensor gives a tensor of the same shape, dtype and device. Other inputs give an H×W×3 RGB array.
        """
        self.check_settings(settings)
        transmission = self.layers(image, **settings, reflection=False).transmission
        if isinstance(image, Tensor):
            return torch.tensor(transmission).permute(2, 0, 1).reshape(image.shape).to(image)
        if transmission is image or not transmission.flags.writeable:
            return transmission.copy()
        return transmission

    def remove_batch(
        self, photos: Tensor, *, strength: float = 1, force: bool = False, self_ensemble: bool = False
    ) -> Tensor:
        """Returns what `remove` gives for each of the N×3×H×W `photos`, but runs the networks on batches.

        The images stay on the device. The keyword arguments are as in `layers`.
        """
        images = validate_batch(photos, self.device)
        residual_scale = check_strength(strength)
        size = self.get_working_size(images.shape[2:])
        batch_size = self.get_batch_size(len(images), size)

        def predict_images(lq: Tensor) -> Prediction:
            ensemble_pass = self.run_ensemble(lq, is_downsampled=True)
            return self.predict_within_budget(ensemble_pass, self.route_pass(ensemble_pass, force))

        def compute_output(lq: Tensor) -> Tensor:
            small_lq = downsample_images(lq, size)
            prediction = predict_images(small_lq)
            if self_ensemble:
                prediction = average_flips(
                    small_lq, prediction, lambda axes: predict_images(small_lq.flip(axes))
                )
            output = prediction.transmission.clamp(0, 1)
            if not has_size(lq, size):
                output = upsample_residual(lq, small_lq, output).clamp(0, 1)
            return torch.lerp(lq, output, residual_scale).clamp(0, 1).to(photos)

        return torch.cat([self.infer(partial(compute_output, lq)) for lq in images.split(batch_size)])

    def bind_settings(self, **settings: Any) -> SeparateFunction:
        """Returns `layers` with `settings` bound, as a function of (pixels, reflection)."""
        return lambda pixels, reflection: self.layers(pixels, reflection=reflection, **settings)

    def remove_bytes(self, image: ImageInput, strip_private: bool = False, **settings: Any) -> bytes:
        """Returns the encoded output for the file `image`, in the same format and with its metadata."""
        self.check_settings(settings)
        if settings.get("mask") is not None:
            settings["mask"] = read_mask(settings["mask"])
        outputs, _ = process_file(
            open_image(resolve_file_source(image)),
            "The image",
            self.bind_settings(**settings),
            strip_private=strip_private,
            has_mask=settings.get("mask") is not None,
        )
        return outputs["clean"]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of everything that an output depends on, except the image and the settings of `layers`."""
        metadata = self.ensemble.metadata
        networks = [*map(vars, metadata.experts), metadata.router, hash_weights(self.ensemble)]
        return hash_value([*networks, self.use_interpolation, self.precision, __version__])

    def remove_files(
        self, inputs: Sequence[str | PathLike[str]], out: str | PathLike[str], **settings: Any
    ) -> Outcome:
        """Processes the files and directories `inputs` into `out`. `settings` are `adanec remove`'s flags."""
        paths = list(inputs) if isinstance(inputs, Iterable) and not isinstance(inputs, str) else [inputs]
        if not all(isinstance(path, str | PathLike) for path in (out, *paths)):
            raise AdanecError("Expected paths for inputs and out; `remove_bytes` takes a file's contents.")
        self.check_settings(settings, getfullargspec(remove_files).kwonlyargs)
        input_paths = [Path(path).expanduser() for path in paths]
        return remove_files(self, input_paths, Path(out).expanduser(), **settings)

    def compute_mean_weights(
        self, images: Sequence[ImageInput], short_side: int | None = None
    ) -> list[float]:
        """Returns the domain-level routing weights: the mean of the router's weights over `images`."""
        if not len(images):
            raise AdanecError("The mean routing weights need at least one image, but `images` is empty.")

        def route_pixels(pixels: np.ndarray) -> Tensor:
            return average_weight_maps(self.route_pass(self.start_pass(pixels, short_side)))

        image_weights = [self.infer(partial(route_pixels, validate_pixels(image))) for image in images]
        return torch.cat(image_weights).mean(0).tolist()

    def route(self, photos: Tensor) -> Tensor:
        """Returns the N×K routing weights for N×3×H×W `photos`."""
        lq = validate_batch(photos, self.device)
        weights = self.infer(lambda: self.route_pass(self.ensemble.run(lq)))
        return average_weight_maps(weights).to(photos.device)

    def __call__(self, photos: Tensor, weights: Sequence[float] | None = None) -> Tensor:
        """Maps N×3×H×W RGB `photos` in [0, 1] to their transmission, at native size and without tiling."""

        def compute_output(lq: Tensor) -> Tensor:
            ensemble_pass = self.run_ensemble(lq)
            if weights is None:
                routing_weights = ensemble_pass.compute_weights()
            else:
                routing_weights = self.build_fixed_weights(weights)
            output = self.combine_experts(ensemble_pass, routing_weights).transmission
            require_finite(output)
            return output.clamp(0, 1).to(photos)

        return self.infer(partial(compute_output, validate_batch(photos, self.device)))


LAYERS_SETTINGS = set(getfullargspec(Remover.layers).kwonlyargs) - {"reflection"}


def load(
    path: str | PathLike[str] | None = None,
    mode: Mode | None = None,
    device: str | torch.device | None = None,
    tuned: bool = True,
    precision: Precision = "auto",
    memory: float | None = None,
) -> Remover:
    """Loads the model file `path`, by default the starter model, on a GPU if there is one.

    The other arguments are those of `EnsembleRunner`.
    """
    return Remover(load_model(resolve_model_path(path or "starter")), mode, device, tuned, precision, memory)
