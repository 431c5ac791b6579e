"""`adanec figure`."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..config.data import ScoringDataOptions
from ..data.selection import SceneIndex, parse_name_list
from ..evaluation.directory_scoring import derive_row_names, read_ground_truth
from ..evaluation.figure import Box, FigureRow, build_panel, find_largest_error, render_figure
from ..evaluation.ground_truth import Reference, find_input_directory, list_references
from ..evaluation.main_table import format_scores
from ..evaluation.output_directory import OutputDirectory, read_scored_image
from ..metrics.builder import Metric, build_metrics, compute_scores
from ..photo_io.protocols import quantize_for_scoring
from ..utils.errors import AdanecError, format_names, raise_if_any, suggest_name
from ..utils.files import reject_existing, write_bytes
from ..utils.tables import escape_control_codes
from .score import parse_metrics

FORMATS = (".pdf", ".png")
DEFAULT_IMAGE_COUNT = 3
MAX_PANELS = 200


def select_references(references: Sequence[Reference], names: list[str] | None) -> list[Reference]:
    """Returns the scenes that `--images` names, in its order, or else a few that are evenly spaced."""
    if not names:
        indices = np.linspace(0, len(references) - 1, DEFAULT_IMAGE_COUNT).round().astype(int)
        return [references[index] for index in dict.fromkeys(indices)]
    reference_by_name = {reference.name: reference for reference in references}
    scene_index = SceneIndex({entry.name: [f"{entry.lq_name or entry.name}.png"] for entry in references})
    selected_references = []
    for name in parse_name_list(names):
        matches = {name} & reference_by_name.keys() or scene_index.find_scenes(name)
        if not matches:
            raise AdanecError(f"--images {name}: no such image. {suggest_name(name, reference_by_name)}")
        if len(matches) > 1:
            raise AdanecError(f"--images {name} is ambiguous: {format_names(sorted(matches))}.")
        selected_references.append(reference_by_name[matches.pop()])
    return selected_references


def build_row(
    reference: Reference,
    paths: Sequence[Path],
    box: Box | None,
    metrics: dict[str, Metric],
    scoring: ScoringDataOptions,
) -> FigureRow:
    """Scores the images at `paths`. By default, `box` is where the first of them has its largest error."""
    gt = read_ground_truth(reference, scoring)
    height, width = gt.shape[:2]
    if box and not (min(box) >= 0 and 0 < box[2] <= width - box[0] and 0 < box[3] <= height - box[1]):
        raise AdanecError(
            f"--crop {' '.join(map(str, box))} is not inside {reference.name}, which is {width}×{height}."
        )
    panels = []
    for path in paths:
        image, _ = read_scored_image(path, gt, scoring)
        box = box or find_largest_error(image, gt)
        scores = compute_scores(metrics, quantize_for_scoring(image, scoring), gt)
        panels.append(build_panel(image, gt, box, format_scores(scores, list(metrics))))
    assert box
    panels.append(build_panel(gt, gt, box, "/".join(metrics).upper()))
    return FigureRow(panels, (height, width), box)


def run_figure(args: Namespace) -> None:
    """Draws the directories `args.outputs` between the inputs and the ground truth."""
    if args.out.suffix and args.out.suffix.lower() not in FORMATS:
        raise AdanecError(f"-o {args.out} must end in .pdf or .png, or have no extension for both.")
    output_paths = [args.out] if args.out.suffix else [args.out.with_suffix(suffix) for suffix in FORMATS]
    for path in output_paths:
        reject_existing(path, args.overwrite)
    labels = args.labels or [name.removeprefix("./") for name in derive_row_names(args.outputs)]
    if len(labels) != len(args.outputs):
        raise AdanecError(
            f"--labels has {len(labels)} values, but there are {len(args.outputs)} directories."
        )
    references = select_references(list_references(args.truths, []), args.images)
    boxes = args.crop or [None]
    if len(boxes) not in (1, len(references)):
        raise AdanecError(f"--crop is given {len(boxes)} times, but there are {len(references)} images.")
    if len(references) * (len(labels) + 2) > MAX_PANELS:
        raise AdanecError(f"--images has {len(references)} values, which gives over {MAX_PANELS} panels.")

    directory_paths = list(args.outputs)
    has_dataset_inputs = not args.input and all(reference.lq_path for reference in references)
    if input_path := not has_dataset_inputs and (args.input or find_input_directory(args.truths)):
        directory_paths.insert(0, input_path)
    directories = [OutputDirectory(path) for path in directory_paths]
    names_by_directory = [
        [entry.find_output_name(directory) for entry in references] for directory in directories
    ]
    errors = (
        error for pair in zip(directories, names_by_directory) for error in pair[0].find_errors(pair[1])
    )
    raise_if_any(errors, "Images are missing:")
    columns = [
        list(map(directory.get_path, names)) for directory, names in zip(directories, names_by_directory)
    ]
    if has_dataset_inputs:
        columns.insert(0, [reference.lq_path for reference in references if reference.lq_path])
    if len(columns) > len(labels):
        labels = ["Input", *labels]
    source_paths = [
        *(path for column in columns for path in column),
        *(entry.gt_path for entry in references),
    ]
    if any(args.out.exists() and path and args.out.samefile(path) for path in source_paths):
        raise AdanecError(f"-o {args.out} is one of the images; choose another output file.")

    metrics = build_metrics(parse_metrics(args.metrics))
    scoring = ScoringDataOptions(protocol=args.protocol, short_side=args.short_side)
    rows = [
        build_row(reference, paths, boxes[index % len(boxes)], metrics, scoring)
        for index, (reference, *paths) in enumerate(zip(references, *columns))
    ]
    labels = [*map(escape_control_codes, labels), "Ground truth"]
    for path in output_paths:
        write_bytes(path, render_figure(rows, labels, path.suffix[1:].lower()))
    print(
        escape_control_codes(
            f"Wrote {format_names(output_paths)}: {format_names(entry.name for entry in references)}."
        )
    )
    if len(columns) == len(args.outputs):
        print("It has no column for the inputs; --input names their directory.")
