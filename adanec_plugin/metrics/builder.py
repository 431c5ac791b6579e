"""Building of metrics from options or flags: the reflection metrics, or any in BasicSR's METRIC_REGISTRY."""

import math
from collections.abc import Mapping, Sequence
from inspect import Parameter
from typing import Any

import numpy as np

from ..photo_io.pixels import from_float
from ..registry import METRICS
from ..utils.errors import AdanecError, format_names, suggest_name
from ..utils.extensions import get_extension_source
from .reflection import REFLECTION_METRICS, compute_metrics

REFLECTION_PREFIX = "calculate_reflection_"
BASICSR_PREFIX = "calculate_"
NIQE_BLOCK_SIDE = 96
LOWER_IS_BETTER = {"lmse", "lpips", "dists", "niqe"}
# Keys that result summaries store next to the metrics, and that a metric therefore cannot be named.
RESERVED_METRIC_NAMES = {
    "name",
    "sets",
    "notes",
    "gain",
    "gain_over",
    "images",
    "size",
    "weights",
    "verdict",
    "protocol",
    "quoted",
    "published_images",
    "better",
}


def resolve_metric_name(metric_type: str) -> str:
    """Returns the registry name for `metric_type`, which may omit the prefix or be in uppercase."""
    for name in (metric_type, metric_type.lower()):
        for prefix in (REFLECTION_PREFIX, "", BASICSR_PREFIX):
            if prefix + name in METRICS:
                return prefix + name
    known_names = {name.removeprefix(REFLECTION_PREFIX) for name in METRICS.basicsr_registry.keys()}  # noqa: SIM118
    raise AdanecError(
        f"There is no metric '{metric_type}'. {suggest_name(metric_type, known_names)} "
        "Load a custom metric with --import."
    )


class Metric:
    """A registered metric function with its options, called on (H, W, 3) RGB images in [0, 1].

    PSNR, SSIM, LMSE and NCC get unrounded images. Any other function gets uint8 BGR, as in BasicSR.

    Args:
        opt: A metric's type, or a mapping of `type`, optionally `name` and `better` ("higher" or "lower"),
            and the function's keyword arguments.
        device: The run's device, for LPIPS and DISTS.
    """

    def __init__(self, opt: str | Mapping[str, Any], device: Any = None) -> None:
        self.kwargs: dict[str, Any] = {"type": opt} if isinstance(opt, str) else dict(opt)
        metric_type = str(self.kwargs.pop("type", None))
        registry_name = resolve_metric_name(metric_type)
        is_reflection_metric = registry_name.startswith(REFLECTION_PREFIX)
        self.function = METRICS.get(registry_name)
        self.short_name = registry_name.removeprefix(REFLECTION_PREFIX)
        self.name = str(self.kwargs.pop("name", metric_type.lower() if is_reflection_metric else metric_type))

        default_better = (
            "lower" if self.short_name.removeprefix(BASICSR_PREFIX) in LOWER_IS_BETTER else "higher"
        )
        # Tables rank a user's metric only if its direction is stated.
        self.has_direction = "better" in self.kwargs or not get_extension_source(self.function)
        better = self.kwargs.pop("better", default_better)
        if better not in ("lower", "higher"):
            raise AdanecError(f"Metric '{self.name}': `better` must be higher or lower, not '{better}'.")
        self.lower_is_better = better == "lower"

        parameters = METRICS.get_parameters(registry_name)
        unknown_keys = self.kwargs.keys() - parameters.keys()
        if is_reflection_metric and unknown_keys:
            raise AdanecError(f"Metric '{self.name}' has no option {format_names(sorted(unknown_keys))}.")
        if is_reflection_metric and "device" in parameters:
            self.kwargs.setdefault("device", device)
        if "crop_border" in parameters:
            self.kwargs.setdefault("crop_border", 0)
        self.takes_img_keyword = "img" in parameters
        self.takes_img2_keyword = "img2" in parameters or any(
            parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
        )
        free_parameters = [
            parameter
            for parameter in parameters.values()
            if parameter.kind is not parameter.VAR_KEYWORD and parameter.name not in self.kwargs
        ]
        defaults = [parameter.default for parameter in free_parameters]
        # False for a no-reference metric, which requires only one image.
        self.needs_reference = is_reflection_metric or defaults.count(Parameter.empty) != 1
        has_optional_reference = (
            self.takes_img2_keyword if self.takes_img_keyword else defaults[1:2] == [None]
        )
        self.takes_reference = self.needs_reference or has_optional_reference

    def __call__(self, output: np.ndarray, gt: np.ndarray | None) -> float:
        """Scores `output`. `gt` may be None unless `needs_reference`."""
        if self.short_name in REFLECTION_METRICS and gt is not None:
            return compute_metrics(output, gt, [self.short_name])[self.short_name]
        images = [output]
        if gt is not None and self.takes_reference:
            images.append(gt)
        images = [np.ascontiguousarray(from_float(image)[..., ::-1]) for image in images]
        if (
            self.short_name == "calculate_niqe"
            and math.prod(side // NIQE_BLOCK_SIDE for side in output.shape[:2]) < 2
        ):
            raise AdanecError(
                f"The metric '{self.name}' needs two squares of {NIQE_BLOCK_SIDE} pixels, but the "
                f"image is {output.shape[1]}×{output.shape[0]}."
            )
        try:
            if self.takes_img_keyword:
                result = self.function(**dict(zip(("img", "img2"), images)), **self.kwargs)
            else:
                result = self.function(*images, **self.kwargs)
        except (TypeError, ValueError, AssertionError, RuntimeError, KeyError) as error:
            raise AdanecError(f"The metric '{self.name}' failed: {error}") from error
        score = float(np.asarray(result).item())
        if math.isnan(score):
            raise AdanecError(f"The metric '{self.name}' returned NaN.")
        return score


def build_metrics(metric_opts: Sequence[str | Mapping[str, Any]], device: Any = None) -> dict[str, Metric]:
    """Builds a `Metric` from each of `metric_opts`, keyed by its name, which must be unique."""
    metrics = [Metric(opt, device) for opt in metric_opts]
    names = [metric.name for metric in metrics]
    conflicts = {name for name in names if names.count(name) > 1 or name in RESERVED_METRIC_NAMES}
    if conflicts:
        raise AdanecError(
            f"Duplicate or reserved metric names: {format_names(sorted(conflicts))}. Set another `name`."
        )
    return dict(zip(names, metrics))


def get_directions(metrics: Mapping[str, Metric]) -> dict[str, str]:
    """Returns name -> which score is better, "higher" or "lower", for the `metrics` where that is known."""
    return {
        name: "lower" if metric.lower_is_better else "higher"
        for name, metric in metrics.items()
        if metric.has_direction
    }


def compute_scores(
    metrics: Mapping[str, Metric], output: np.ndarray, gt: np.ndarray | None
) -> dict[str, float]:
    """Evaluates `metrics` on H×W×3 RGB `output` and `gt` in [0, 1]; without `gt`, those that need none."""
    if gt is None:
        return {name: metric(output, None) for name, metric in metrics.items() if not metric.needs_reference}
    # PSNR, SSIM, LMSE and NCC are computed in one call, to share one scaled copy of the images.
    shared_names = {metric.short_name for metric in metrics.values()} & REFLECTION_METRICS.keys()
    shared_scores = compute_metrics(output, gt, shared_names) if shared_names else {}
    return {
        name: shared_scores[metric.short_name] if metric.short_name in shared_scores else metric(output, gt)
        for name, metric in metrics.items()
    }
