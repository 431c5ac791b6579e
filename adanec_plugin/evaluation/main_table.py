"""Builds the paper's main table and the table of routing weights from a results summary."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from ..metrics.builder import RESERVED_METRIC_NAMES
from ..utils.tables import Table

ROW_LABELS = {
    "input": "Input",
    "joint": "Joint",
    "network": "Network",
    "avg": "Equal weights",
    "of": "OF, image level",
    "of_domain": "OF, domain level",
    "of_fixed": "OF, fixed weights",
    "of_skip": "OF, skipping",
    "ni": "NI, image level",
    "ni_domain": "NI, domain level",
    "ni_fixed": "NI, fixed weights",
    "oracle": "Best weights in hindsight",
    "remove": "As `adanec remove` writes it",
    "truth": "Truth",
}
METRIC_DECIMALS = {"psnr": 2, "ssim": 3, "lmse": 4, "ncc": 3}


def get_row_label(row: str) -> str:
    """Returns the display label for the row name `row`."""
    if row.startswith("expert_"):
        return f"Expert: {row.removeprefix('expert_')}"
    return ROW_LABELS.get(row, row)


def list_metrics(summary: dict[str, Any]) -> list[str]:
    """Returns the names of the metrics in `summary`, with PSNR, SSIM, LMSE and NCC first."""
    names = [
        key for key, value in summary.items() if isinstance(value, dict) and key not in RESERVED_METRIC_NAMES
    ]
    return [name for name in dict.fromkeys([*METRIC_DECIMALS, *names]) if name in names]


def format_score(score: float, metric: str) -> str:
    """Returns `score` with the usual number of decimals for `metric`."""
    return f"{score:.{METRIC_DECIMALS.get(metric, 4)}f}"


def format_scores(scores: dict[str, float], metrics: list[str]) -> str:
    """Returns one table cell: the `scores` of `metrics`, joined by slashes, or "" if it has none of them."""
    if scores.keys().isdisjoint(metrics):
        return ""
    return "/".join(format_score(scores[metric], metric) if metric in scores else "-" for metric in metrics)


def describe_image_count(set_summary: dict[str, Any]) -> str:
    """Returns the number of scored images, followed by the papers' number if that differs."""
    count = set_summary["images"]
    published_count = set_summary.get("published_images", count)
    return str(count) if count == published_count else f"{count}; papers: {published_count}"


def rank_scores(
    scores_by_row: list[dict[str, float]], metrics: list[str], better: dict[str, str]
) -> Iterator[tuple[int, int, int]]:
    """Yields (row index, metric index, rank) for one column. Scores that print alike share a rank."""
    for metric_index, metric in enumerate(metrics):
        values = {
            row_index: float(format_score(scores[metric], metric))
            for row_index, scores in enumerate(scores_by_row)
            if metric in scores and metric in better
        }
        ranking = sorted(set(values.values()), reverse=better.get(metric) == "higher")
        for row_index, value in values.items() if len(values) > 1 else ():
            yield row_index, metric_index, ranking.index(value)


def describe_protocols(set_summaries: dict[str, Any]) -> str:
    """Describe the protocol and image size of the datasets. Datasets are named only if these differ."""
    names_by_description: dict[str, list[str]] = {}
    for name, set_summary in set_summaries.items():
        description = f"protocol {set_summary.get('protocol')}: {set_summary['size']}"
        names_by_description.setdefault(description, []).append(name)
    if len(names_by_description) == 1:
        return next(iter(names_by_description))
    return "; ".join(
        f"{description} for {', '.join(names)}" for description, names in names_by_description.items()
    )


def build_main_table(summary: dict[str, Any], metrics: list[str]) -> Table:
    """Builds a table of `metrics` with a row for each method and a column for each dataset in `summary`."""
    set_summaries = {
        name: values for name, values in summary["sets"].items() if not values.keys().isdisjoint(metrics)
    }
    header = [
        "",
        *(f"{name} ({describe_image_count(values)})" for name, values in set_summaries.items()),
        "Average",
    ]
    columns = [*set_summaries.values(), summary]
    row_names: list[str] = []
    for column in columns:
        # A row that earlier datasets lack follows its predecessor in this one.
        position = 0
        for row in next(column[metric] for metric in metrics if metric in column):
            if row not in row_names:
                row_names.insert(position, row)
            position = row_names.index(row) + 1
    # For each row and column: metric -> score.
    scores_by_row = [
        [
            {metric: column[metric][row] for metric in metrics if row in column.get(metric, ())}
            for column in columns
        ]
        for row in row_names
    ]
    quoted_columns = [column.get("quoted", {}) for column in columns]
    quoted_methods = dict.fromkeys(
        method for column in quoted_columns for method in column if set(metrics) <= set(column[method])
    )
    scores_by_row += [[column.get(method, {}) for column in quoted_columns] for method in quoted_methods]
    labels = [*map(get_row_label, row_names), *(f"{method} (quoted)" for method in quoted_methods)]
    rows = [
        [label, *(format_scores(scores, metrics) for scores in row_scores)]
        for label, row_scores in zip(labels, scores_by_row)
    ]
    if "psnr" in metrics and "gain" in summary:
        header.append(f"dB over {summary['gain_over']} [95%]")
        for cells, row in zip_longest(rows, row_names):
            gain = summary["gain"].get(row)
            cells.append("{mean:+.2f} [{low:+.2f}, {high:+.2f}]".format(**gain) if gain else "")

    # The oracle has seen the ground truth, so it does not compete.
    if "oracle" in row_names:
        scores_by_row[row_names.index("oracle")] = [{}] * len(columns)
    ranks = {
        (row_index, column_index, metric_index): rank
        for column_index, column in enumerate(zip(*scores_by_row), 1)
        for row_index, metric_index, rank in rank_scores(list(column), metrics, summary.get("better", {}))
    }
    return Table(f"{'/'.join(metrics).upper()} ({describe_protocols(set_summaries)})", header, rows, ranks)


def build_score_tables(summary: dict[str, Any]) -> list[Table]:
    """Builds one main table for each pair of metrics in `summary`."""
    metrics = list_metrics(summary)
    return [build_main_table(summary, metrics[start : start + 2]) for start in range(0, len(metrics), 2)]


def build_weight_tables(summary: dict[str, Any]) -> list[Table]:
    """Builds the table of mean routing weights per dataset. The list is empty for a single network."""
    set_summaries = summary["sets"]
    domains = list(next(iter(set_summaries.values()))["weights"])
    if len(domains) <= 1:
        return []
    rows = [
        [name, *(f"{weight:.3f}" for weight in values["weights"].values())]
        for name, values in set_summaries.items()
    ]
    return [Table("Mean router weights", ["", *domains], rows)]
