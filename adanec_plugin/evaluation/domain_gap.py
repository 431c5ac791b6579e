"""The domain classifier's accuracy and confusion matrix."""

from pathlib import Path

from ..utils.files import write_json, write_text
from ..utils.tables import Table, format_csv


def write_domain_gap(
    output_directory: Path, confusion: dict[str, dict[str, int]], gt_domains: dict[str, str]
) -> None:
    """Writes domain_gap.csv and domain_gap.json, and prints the confusion matrix.

    Args:
        output_directory: The directory for both files.
        confusion: Dataset name -> predicted domain -> image count.
        gt_domains: Dataset name -> true domain. A dataset whose domain is not a class has no accuracy.
    """
    correct_counts = {
        name: counts[gt_domains[name]] for name, counts in confusion.items() if gt_domains[name] in counts
    }
    image_counts = {name: sum(confusion[name].values()) for name in correct_counts}
    accuracy = {name: correct_counts[name] / image_counts[name] for name in correct_counts}
    title = "Images of each set, by guessed domain"
    overall_accuracy = None
    if correct_counts:
        overall_accuracy = sum(correct_counts.values()) / sum(image_counts.values())
        title += f"; {overall_accuracy:.1%} right"
    header = ["set", *next(iter(confusion.values())), "accuracy"]
    rows = [[name, *counts.values(), accuracy.get(name)] for name, counts in confusion.items()]
    write_text(output_directory / "domain_gap.csv", format_csv([header, *rows]))
    summary = {"overall": overall_accuracy, "accuracy": accuracy, "confusion": confusion}
    write_json(output_directory / "domain_gap.json", summary)
    cells = [[*map(str, row[:-1]), "" if row[-1] is None else f"{row[-1]:.1%}"] for row in rows]
    Table(title, header, cells).print_table()
