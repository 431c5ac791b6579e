"""Scores directories of outputs against a ground-truth directory, as `adanec test` scores its rows."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import numpy as np

from ..config.data import ScoringDataOptions
from ..config.testing import MetricOptions
from ..metrics.builder import build_metrics, compute_scores, get_directions
from ..metrics.reflection import REFLECTION_METRICS
from ..photo_io.protocols import quantize_for_scoring
from ..utils.errors import AdanecError, raise_if_any
from ..utils.progress import track_progress
from .ground_truth import Reference, find_output_errors, list_references
from .html_report import encode_thumbnail
from .main_table import get_row_label
from .output_directory import OutputDirectory, read_scored_image
from .records import ImageResult, Results, build_set_result

NATIVE_SCORING = ScoringDataOptions(short_side="native")


def derive_row_names(directories: Sequence[Path]) -> list[str]:
    """Name each of `directories` by the fewest trailing path components that make all names unique."""
    path_parts = [Path(os.path.abspath(directory)).parts for directory in directories]
    for length in range(1, max(map(len, path_parts)) + 1):
        names = ["/".join(parts[-length:]) for parts in path_parts]
        if len(set(names)) == len(names):
            # The prefix keeps a directory named like a built-in row from getting that row's label.
            return [name if name in ("input", get_row_label(name)) else f"./{name}" for name in names]
    raise AdanecError("An output directory is given twice.")


def read_ground_truth(reference: Reference, scoring: ScoringDataOptions) -> np.ndarray:
    """Returns the H×W×3 float ground truth of `reference`, at the size that `scoring` sets."""
    assert reference.gt_path
    return read_scored_image(reference.gt_path, None, scoring)[0]


def score_directories(
    output_paths: Sequence[Path],
    gt_path: Path | None,
    metric_names: Sequence[MetricOptions] = tuple(REFLECTION_METRICS),
    scoring: ScoringDataOptions = NATIVE_SCORING,
    set_name: str | None = None,
    thumbnail_count: int = 0,
) -> Results:
    """Scores each output against the ground truth of its scene.

    Args:
        output_paths: One directory for each row. The first is the baseline for PSNR gains.
        gt_path: A directory of ground-truth images, a dataset in any layout, or None for no ground truth.
        metric_names: The metrics to compute.
        scoring: The resizing and quantization protocol.
        set_name: The public dataset whose published scores are quoted, if any. Subsets keep their names.
        thumbnail_count: The number of evenly spaced images that get thumbnails in the report.
    """
    metrics = build_metrics(metric_names)
    notes: list[str] = []
    if gt_path:
        references = list_references(gt_path, notes)
    elif names := [name for name, metric in metrics.items() if metric.needs_reference]:
        raise AdanecError(f"--metrics {' '.join(names)} needs TRUTH_DIR; niqe needs none.")
    else:
        references = [Reference(name, "images") for name in OutputDirectory(output_paths[0], ()).files]
    expected_names = {
        name for reference in references for name in (reference.name, reference.lq_name) if name
    }
    directory_by_row = {
        row: OutputDirectory(path, expected_names)
        for row, path in zip(derive_row_names(output_paths), output_paths)
    }
    errors = (
        error
        for directory in directory_by_row.values()
        for error in find_output_errors(directory, references)
    )
    raise_if_any(errors, "The directories differ:")
    thumbnail_indices = set(np.linspace(0, len(references) - 1, thumbnail_count).round())

    def score_image(index: int, reference: Reference) -> ImageResult:
        gt = read_ground_truth(reference, scoring) if reference.gt_path else None
        result = ImageResult(reference.name, [], weights=[], scores={})
        for row, directory in directory_by_row.items():
            path = directory.get_path(reference.find_output_name(directory))
            output, was_resized = read_scored_image(path, gt, scoring)
            result.size = list(output.shape[:2])
            if was_resized:
                result.resized.append(row)
            try:
                result.scores[row] = compute_scores(metrics, quantize_for_scoring(output, scoring), gt)
            except AdanecError as error:
                raise AdanecError(f"{path}: {error}") from None
            if index in thumbnail_indices:
                result.pictures[row] = encode_thumbnail(output)
        if gt is not None and index in thumbnail_indices:
            result.pictures["truth"] = encode_thumbnail(gt)
        return result

    images_by_set: dict[str, list[ImageResult]] = {}
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
        images = track_progress(pool.map(score_image, count(), references), "Scoring", len(references))
        for image, reference in zip(images, references):
            images_by_set.setdefault(reference.subset, []).append(image)
    if set_name and len(images_by_set) == 1:
        images_by_set = {set_name: images_by_set.popitem()[1]}
    return Results(
        "Comparison",
        choices=[],
        sets={name: build_set_result(images, scoring) for name, images in images_by_set.items()},
        notes=notes,
        baseline=next(iter(directory_by_row)),
        quotes=bool(set_name),
        better=get_directions(metrics),
    )
