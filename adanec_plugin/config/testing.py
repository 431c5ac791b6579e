"""The options under `val` and `test`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from .base import Fraction, ModelPaths, Name, Section, TypedOptions, Weight, ensure_list

Row = Literal[
    "input", "joint", "experts", "avg", "of", "of_domain", "ni", "ni_domain", "fixed", "oracle", "remove"
]
# A name, or BasicSR's form: `type` and its arguments, with an optional `name` and `better`.
MetricOptions = str | TypedOptions


def normalize_metric_entries(metrics: Any) -> Any:
    """Returns `metrics` as a list. Also accepts BasicSR's mapping of name -> options."""
    is_named_block = (
        isinstance(metrics, dict)
        and "type" not in metrics
        and all(isinstance(options, dict) for options in metrics.values())
    )
    if is_named_block:
        return [{"name": name, **options} for name, options in metrics.items()]
    return ensure_list(metrics)


class ValidationOptions(Section):
    """`val`."""

    val_freq: PositiveInt = 5000
    """Iterations between validations."""
    metric: MetricOptions | Annotated[list[MetricOptions], Field(min_length=1)] = "psnr"
    """One or more metrics, as in `test.metrics`. The mean of the first over all validation images selects
    `models/best.safetensors`."""
    save_img: bool = False
    """Write the outputs as PNG under `visualization/`, in validation and in tests."""


class TestOptions(Section):
    """`test`."""

    model: ModelPaths
    """One or more model files or published checkpoints."""
    joint: ModelPaths | None = None
    """The joint network to compare with."""
    others: dict[Name, ModelPaths] = {}
    """Row name → another model (shared experts run once), or a directory of a method's output images, with
    one subdirectory per set if there are several sets."""
    rows: list[Row] | None = None
    """The rows of the results table. Defaults to all applicable rows except `remove`, which evaluates the
    files that `adanec remove` writes."""
    weights: list[Weight] | None = None
    """One fixed weight per expert, for the rows `of_fixed` and `ni_fixed`."""
    skip_below: Fraction | None = None
    """Adds the row `of_skip`: output fusion without the experts whose weight is below this threshold."""
    metrics: Annotated[
        list[MetricOptions], BeforeValidator(normalize_metric_entries), Field(min_length=1)
    ] = [
        "psnr",
        "ssim",
        "lmse",
        "ncc",
    ]
    """The metrics to compute. Also accepts `lpips`, `dists` and any metric in BasicSR's registry, by name or
    with its options. A set without ground truth gets those that need none, such as `niqe`."""
    self_ensemble: bool = False
    """Average each model's outputs over the flips of the input."""
    quote: bool = False
    """Add published scores as rows, if the set and its protocol match the publication."""
    pictures: NonNegativeInt = 3
    """The number of images per set to show in report.html."""
