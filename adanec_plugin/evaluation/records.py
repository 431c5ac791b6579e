"""The per-image results of a test, as stored in images.json, and their means and confidence intervals."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from ..config.data import ScoringDataOptions

BOOTSTRAP_RESAMPLE_COUNT = 2000


@dataclass
class ImageResult:
    """The results of all rows for one image."""

    name: str
    # Height and width, as scored.
    size: list[int]
    # The routing weights, in the order of `Results.choices`.
    weights: list[float]
    # Row -> metric -> value. Without ground truth, it has only no-reference metrics.
    scores: dict[str, dict[str, float]]
    # Row -> a JPEG thumbnail, as a data URL.
    pictures: dict[str, str] = field(default_factory=dict)
    # The ID of the source photo, if several images are synthesized from the same one.
    photo: str | None = None
    # The rows whose outputs were resized to match the ground truth.
    resized: list[str] = field(default_factory=list)


@dataclass
class SetResult:
    """The results for one dataset."""

    # Describes the resolution at which the images were scored, such as "native".
    size: str
    images: list[ImageResult]
    protocol: str = "unrecorded"


def build_set_result(images: list[ImageResult], scoring: ScoringDataOptions) -> SetResult:
    """Returns the `SetResult` for `images`, with a description of how `scoring` resized them."""
    size = "native"
    if scoring.side and any(min(image.size) >= scoring.side - 1 for image in images):
        size = f"short side {scoring.side}, {scoring.method}"
    if scoring.protocol == "multiple32":
        size += " in multiples of 32"
    return SetResult(size, images, scoring.name)


@dataclass
class Results:
    """The results of one test on all of its datasets."""

    name: str
    # The names of the routing weights, in order.
    choices: list[str]
    sets: dict[str, SetResult]
    notes: list[str]
    # The row that PSNR gains are relative to. The default is "joint" if present, otherwise "input".
    baseline: str | None = None
    # True if the tables include published scores.
    quotes: bool = False
    # True if the weights come from a trained router.
    routed: bool = False
    # Metric -> which score is better, "higher" or "lower". Tables rank only these metrics.
    better: dict[str, str] = field(default_factory=dict)


def list_shared_rows(image_sets: Sequence[Sequence[ImageResult]]) -> list[str]:
    """Returns the rows that every one of `image_sets` has."""
    return [row for row in image_sets[0][0].scores if all(row in images[0].scores for images in image_sets)]


def bootstrap_gains(
    image_sets: Sequence[Sequence[ImageResult]], rows: list[str], baseline: str
) -> dict[str, dict[str, float]]:
    """Computes the mean PSNR gain of each of `rows` over `baseline`, with a 95% paired bootstrap interval.

    The resampling unit is a source photo with all images synthesized from it. Source photos are stratified
    by the datasets that they appear in.

    Returns:
        Row -> {"mean", "low", "high"}, in dB.
    """
    # Source photo -> (dataset index, gain of each row) for each of its images.
    gains_by_source: dict[object, list[tuple[int, list[float]]]] = defaultdict(list)
    for set_index, images in enumerate(image_sets):
        for image in images:
            gains = [image.scores[row]["psnr"] - image.scores[baseline]["psnr"] for row in rows]
            # An image without a source ID is its own unit.
            gains_by_source[image.photo or object()].append((set_index, gains))
    strata = defaultdict(list)
    for entries in gains_by_source.values():
        set_indices, image_gains = zip(*entries)
        strata[set_indices].append(np.sum(image_gains, 0))

    rng = np.random.default_rng(0)
    observed_total = np.zeros(len(rows))
    resampled_totals = np.zeros((BOOTSTRAP_RESAMPLE_COUNT, len(rows)))
    for source_gains in map(np.array, strata.values()):
        observed_total += source_gains.sum(0)
        source_count = len(source_gains)
        for resampled_total in resampled_totals:
            sampled_indices = rng.integers(source_count, size=source_count)
            resampled_total += np.bincount(sampled_indices, minlength=source_count) @ source_gains
    image_count = sum(map(len, image_sets))
    lower_bounds, upper_bounds = np.percentile(resampled_totals / image_count, [2.5, 97.5], axis=0)
    return {
        row: {"mean": total / image_count, "low": low, "high": high}
        for row, total, low, high in zip(rows, observed_total, lower_bounds, upper_bounds)
    }


def compute_means(image_sets: Sequence[Sequence[ImageResult]], baseline: str | None) -> dict[str, Any]:
    """Returns metric -> row -> mean over the images of `image_sets`, plus "gain" and "gain_over".

    A metric's mean covers the sets that have that metric, and only the rows that all of those have.
    """
    sets_by_metric = defaultdict(list)
    for images in image_sets:
        for metric in next(iter(images[0].scores.values()), ()):
            sets_by_metric[metric].append(images)
    means: dict[str, Any] = {
        metric: {
            row: fmean(image.scores[row][metric] for images in sets for image in images)
            for row in list_shared_rows(sets)
        }
        for metric, sets in sets_by_metric.items()
    }
    rows = list(means.get("psnr", ()))
    if baseline := next((row for row in (baseline, "joint", "input") if row in rows), None):
        means["gain_over"] = baseline
        means["gain"] = bootstrap_gains(sets_by_metric["psnr"], rows, baseline)
    return means


def summarize_results(results: Results) -> dict[str, Any]:
    """Returns the overall means of `results`, with those of each dataset under "sets"."""
    set_summaries = {}
    resized_rows = []
    for name, result in results.sets.items():
        mean_weights = np.mean([image.weights for image in result.images], 0).tolist()
        set_summaries[name] = {
            "images": len(result.images),
            "size": result.size,
            "protocol": result.protocol,
            "weights": dict(zip(results.choices, mean_weights)),
            **compute_means([result.images], results.baseline),
        }
        resized_rows += [row for image in result.images for row in image.resized]
    overall_means = compute_means([result.images for result in results.sets.values()], results.baseline)
    notes = results.notes + [
        f"'{row}' was resized after it was made, which no paper does." for row in dict.fromkeys(resized_rows)
    ]
    return {"name": results.name, **overall_means, "sets": set_summaries, "notes": notes}
