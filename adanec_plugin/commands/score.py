"""`adanec score`."""

import json
from argparse import Namespace
from typing import Any

from ..config.data import ScoringDataOptions
from ..config.testing import MetricOptions
from ..config.yaml_reading import parse_yaml
from ..evaluation.directory_scoring import score_directories
from ..evaluation.main_table import describe_image_count, format_score, list_metrics
from ..evaluation.records import Results
from ..evaluation.results import RESULT_FILE_NAMES, build_full_summary, print_summary, write_results
from ..metrics.reflection import REFLECTION_METRICS
from ..utils.files import reject_existing
from ..utils.tables import Table, escape_control_codes


def parse_metrics(texts: list[str]) -> list[MetricOptions]:
    """Returns the values of `--metrics`: names, or YAML mappings such as `{type: mae, better: lower}`."""
    return [parse_yaml(text, "--metrics") if text.lstrip().startswith("{") else text for text in texts]


def collect_image_scores(results: Results) -> dict[str, dict[str, dict[str, float]]]:
    """Returns image name -> row -> metric -> score, over all subsets."""
    return {image.name: image.scores for result in results.sets.values() for image in result.images}


def print_image_scores(results: Results, as_json: bool) -> None:
    """Prints the scores of a single output directory: by subset if there are several, and else by image."""
    summary = build_full_summary(results)
    metrics = list_metrics(summary)

    def get_means(values: dict[str, Any]) -> dict[str, float]:
        return {metric: values[metric][results.baseline] for metric in metrics}

    set_summaries = summary["sets"]
    images = {name: scores[str(results.baseline)] for name, scores in collect_image_scores(results).items()}
    first_set = next(iter(results.sets.values()))
    if as_json:
        sets = {
            name: get_means(values) | {key: values.get(key) for key in ("images", "published_images", "size")}
            for name, values in set_summaries.items()
        }
        details = {"size": first_set.size, "protocol": first_set.protocol, "sets": sets, "images": images}
        print(json.dumps(get_means(summary) | details | {"notes": summary["notes"]}, indent=1))
        return
    if len(set_summaries) > 1:
        header = ["", "Images", "In the papers"]
        named_scores = [
            ([name, str(values["images"]), str(values.get("published_images", ""))], get_means(values))
            for name, values in set_summaries.items()
        ]
        published_counts = [values.get("published_images") for values in set_summaries.values()]
        published_total = str(sum(published_counts)) if all(published_counts) else ""
        named_scores.append((["Mean over images", str(len(images)), published_total], get_means(summary)))
    else:
        header = [""]
        [set_summary] = set_summaries.values()
        named_scores = [([name], scores) for name, scores in images.items()]
        named_scores.append(([f"Mean of {describe_image_count(set_summary)}"], get_means(summary)))
    rows = [
        [*cells, *(format_score(scores[name], name) for name in metrics)] for cells, scores in named_scores
    ]
    title = f"Protocol {first_set.protocol} ({first_set.size})"
    Table(title, [*header, *map(str.upper, metrics)], rows).print_table()
    for note in summary["notes"]:
        print(escape_control_codes(note))


def run_score(args: Namespace) -> None:
    """Scores `args.directories` against the last of them, unless there is no ground truth."""
    if args.out:
        for name in RESULT_FILE_NAMES:
            reject_existing(args.out / name, args.overwrite)
    outputs = list(args.directories)
    gt_path = outputs.pop() if len(outputs) > 1 and not args.no_truth else None
    metrics = parse_metrics(args.metrics or (list(REFLECTION_METRICS) if gt_path else ["niqe"]))
    scoring = ScoringDataOptions(protocol=args.protocol, short_side=args.short_side)
    picture_count = args.pictures if args.out else 0
    results = score_directories(outputs, gt_path, metrics, scoring, args.quote, picture_count)
    if args.out:
        write_results(results, args.out)
    if len(outputs) == 1 and not args.quote:
        print_image_scores(results, args.json)
    elif args.json:
        print(json.dumps(build_full_summary(results) | {"images": collect_image_scores(results)}, indent=1))
    else:
        print_summary(build_full_summary(results), all_tables=True)
