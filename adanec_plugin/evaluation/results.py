"""Writes and prints the results of a test in every format, and pools several tests into one."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import TypeAdapter

from ..config.options import PoolStage
from ..metrics.reflection import REFLECTION_METRICS
from ..utils.errors import AdanecError, format_names
from ..utils.files import read_text, write_json, write_text
from ..utils.tables import escape_control_codes, format_csv
from .html_report import render_report
from .main_table import build_score_tables, build_weight_tables, list_metrics
from .published_scores import PUBLISHED_IMAGE_COUNTS, find_published_scores
from .records import ImageResult, Results, SetResult, summarize_results
from .verdict import build_verdict

RESULT_FILE_NAMES = ("images.json", "images.csv", "summary.csv", "summary.tex", "report.html", "summary.json")
GAIN_COLUMNS = ("gain_over", "gain", "gain_low", "gain_high")


def build_image_rows(results: Results, metrics: list[str]) -> Iterator[list[object]]:
    """Yields the header of images.csv, then a line for each image and method."""
    weight_columns = [f"weight_{name}" for name in results.choices]
    yield ["set", "image", "height", "width", "row", *metrics, *weight_columns, "protocol"]
    for set_name, result in results.sets.items():
        for image in result.images:
            # An image without ground truth still gets one line, for its weights.
            for row, scores in (image.scores or {"": {}}).items():
                values = [scores.get(metric) for metric in metrics]
                yield [set_name, image.name, *image.size, row, *values, *image.weights, result.protocol]


def build_summary_rows(summary: dict[str, Any], metrics: list[str]) -> Iterator[list[object]]:
    """Yields the header of summary.csv, then a line for each dataset and method."""
    yield ["set", "size", "row", *metrics, *GAIN_COLUMNS, "protocol", "images"]
    empty_gain = [None] * len(GAIN_COLUMNS)
    for set_name, means in [*summary["sets"].items(), ("average", summary)]:
        size = means.get("size")
        protocol = means.get("protocol")
        image_count = means.get("images")
        rows = dict.fromkeys(row for metric in metrics for row in means.get(metric, ()))
        for row in rows:
            values = [means.get(metric, {}).get(row) for metric in metrics]
            gain = (
                [means["gain_over"], *means["gain"][row].values()]
                if row in means.get("gain", ())
                else empty_gain
            )
            yield [set_name, size, row, *values, *gain, protocol, image_count]
        for method, scores in means.get("quoted", {}).items():
            values = [scores.get(metric) for metric in metrics]
            yield [set_name, size, f"{method} (quoted)", *values, *empty_gain, protocol, image_count]


def build_full_summary(results: Results) -> dict[str, Any]:
    """Returns the contents of summary.json: the verdict, the means and any published scores."""
    summary: dict[str, Any] = {"verdict": build_verdict(results)} | summarize_results(results)
    summary["better"] = results.better
    for set_name in results.sets.keys() & PUBLISHED_IMAGE_COUNTS.keys():
        summary["sets"][set_name]["published_images"] = PUBLISHED_IMAGE_COUNTS[set_name]
    if results.quotes:
        for set_name, result in results.sets.items():
            published_scores = dict(find_published_scores(set_name, result))
            summary["sets"][set_name]["quoted"] = published_scores
            if not published_scores:
                summary["notes"].append(
                    f"No published score is for {set_name} with these images and this protocol."
                )
    return summary


def write_results(results: Results, output_directory: Path) -> None:
    """Writes `results` to each of `RESULT_FILE_NAMES` in `output_directory`."""
    summary = build_full_summary(results)
    tables = build_score_tables(summary) + build_weight_tables(summary)
    metrics = list(dict.fromkeys([*REFLECTION_METRICS, *list_metrics(summary)]))
    write_json(output_directory / "images.json", asdict(results))
    write_text(output_directory / "images.csv", format_csv(build_image_rows(results, metrics)))
    write_text(output_directory / "summary.csv", format_csv(build_summary_rows(summary, metrics)))
    write_text(output_directory / "summary.tex", "\n".join(table.format_latex() for table in tables))
    write_text(output_directory / "report.html", render_report(results, tables, summary))
    write_json(output_directory / "summary.json", summary)


def print_summary(summary: dict[str, Any], all_tables: bool = False) -> None:
    """Prints the verdict, tables and notes. Only the first score table is printed, unless `all_tables`."""
    for line in summary.get("verdict", ()):
        print(escape_control_codes(line))
    score_tables = build_score_tables(summary)
    if not all_tables:
        score_tables = score_tables[:1]
    for table in score_tables + build_weight_tables(summary):
        table.print_table()
    for line in summary["notes"]:
        print(escape_control_codes(line))


def print_results(output_directory: Path) -> None:
    """Prints the summary.json in `output_directory`."""
    print_summary(json.loads(read_text(output_directory / "summary.json")))
    print(f"Results are in {output_directory}")


def average_results(repeats: list[ImageResult]) -> ImageResult:
    """Averages the scores and weights of `repeats`, the results of several tests for the same image."""
    scores = {
        row: {metric: fmean(image.scores[row][metric] for image in repeats) for metric in row_scores}
        for row, row_scores in repeats[0].scores.items()
    }
    weights = [fmean(column) for column in zip(*(image.weights for image in repeats))]
    return replace(repeats[0], scores=scores, weights=weights)


def pool_results(stage: PoolStage) -> None:
    """Merges the results of the tests in `stage.pool`, writes them to `stage.directory` and prints them."""
    if (stage.directory / "run.json").exists():
        raise AdanecError(f"{stage.directory} contains a test's results; choose another `name` for the pool.")
    paths = [stage.directory.parent / name / "images.json" for name in stage.pool]
    missing_paths = [path for path in paths if not path.is_file()]
    if missing_paths:
        raise AdanecError(f"There are no results to pool at {format_names(missing_paths)}.")
    test_results = [TypeAdapter(Results).validate_json(read_text(path)) for path in paths]

    # Dataset name -> image name -> its result in each test.
    repeats_by_set: dict[str, dict[str, list[ImageResult]]] = defaultdict(lambda: defaultdict(list))
    # Dataset name -> its distinct combinations of size, protocol, experts, rows and metrics.
    scoring_by_set = defaultdict(set)
    # The tests of different datasets may have different experts, as the folds of a leave-one-out study do.
    choices = list(dict.fromkeys(name for results in test_results for name in results.choices))
    for results in test_results:
        for set_name, result in results.sets.items():
            metrics_by_row = {row: list(row_scores) for row, row_scores in result.images[0].scores.items()}
            scoring_by_set[set_name].add(
                (result.size, result.protocol, repr([results.choices, metrics_by_row]))
            )
            for image in result.images:
                weight_by_choice = dict(zip(results.choices, image.weights))
                weights = [weight_by_choice.get(name, 0) for name in choices]
                repeats_by_set[set_name][image.name].append(replace(image, weights=weights))
    test_names = format_names(stage.pool)
    if any(len(combinations) > 1 for combinations in scoring_by_set.values()):
        raise AdanecError(
            f"{test_names} differ in their rows, metrics, experts or sizes, so they cannot be pooled."
        )

    sets = {}
    for set_name, repeats_by_image in repeats_by_set.items():
        [(size, protocol, _)] = scoring_by_set[set_name]
        images = [average_results(repeats) for repeats in repeats_by_image.values()]
        sets[set_name] = SetResult(size, images, protocol)
    pooled_results = replace(
        test_results[0], name=stage.name, choices=choices, sets=sets, notes=[f"Pooled from {test_names}."]
    )
    write_results(pooled_results, stage.directory)
    print_results(stage.directory)
