"""Batch processing of files and directories. Overwriting is opt-in, and one failure does not stop a batch."""

import math
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ...utils.errors import AdanecError, format_names
from ...utils.files import hash_value
from ...utils.progress import track_progress
from ..control import check_strength
from .gallery import PREVIEW_TYPES, GalleryEntry
from .jobs import BatchModel, BatchProcessor, JobResult, describe_failure
from .manifest import OutputManifest
from .planning import Job, MaskSource, apply_format, find_photos, is_single_file_output, is_video, plan_jobs
from .report import DirectoryReport, has_report
from .summary import ImageSummary

if TYPE_CHECKING:
    from ..video.reading import VideoInfo

# Input path -> its description, or the reason why it cannot be read.
VideoInfos = dict[Path, "VideoInfo | Exception"]
VIDEO_EXTRA_HELP = "Videos need the `video` extra: pip install av."
# About half the rate that docs/performance.md gives for a pan.
VIDEO_PIXELS_PER_MINUTE = 1920 * 1080 * 5 * 60


@dataclass
class Outcome:
    """The result of `remove_files`."""

    # The output path of every input that succeeded.
    written: list[Path] = field(default_factory=list)
    # The paths in `written` that are copies, because the input was classified as reflection-free.
    clear: list[Path] = field(default_factory=list)
    # The paths in `written` that a previous run produced.
    earlier: list[Path] = field(default_factory=list)
    # Description of metadata that could not be preserved -> the inputs that had it.
    dropped: dict[str, list[Path]] = field(default_factory=dict)
    # Description of an attachment that was copied with its reflections -> the inputs that had it.
    uncleaned: dict[str, list[Path]] = field(default_factory=dict)
    # An error message for each input that has no output.
    failures: list[str] = field(default_factory=list)
    # Files in the input directories that are neither photos nor videos.
    ignored: list[Path] = field(default_factory=list)
    # Videos in the input directories that were left out, because PyAV is not installed.
    unread_videos: list[Path] = field(default_factory=list)
    # Files in the input directories that are outputs of earlier runs.
    skipped: list[Path] = field(default_factory=list)


def compute_domain_weights(
    model: BatchModel, input_paths: Sequence[Path], failures: list[str], short_side: int | None = None
) -> list[float]:
    """Returns the mean routing weights over `input_paths`, and appends error messages to `failures`."""
    image_weights = []
    for input_path in track_progress(input_paths, "Routing", len(input_paths)):
        try:
            image_weights.append(model.compute_mean_weights([input_path], short_side))
        except Exception as error:
            failures.append(describe_failure(input_path, error))
    if not image_weights:
        raise AdanecError(format_names(failures) or "There are no photos to route.")
    return np.mean(image_weights, 0).tolist()


def inspect_videos(paths: Sequence[Path], inputs: Sequence[Path], outcome: Outcome) -> VideoInfos:
    """Returns the videos among `paths` that get a job. It lists the others in `outcome`."""
    infos: VideoInfos = {}
    for path in paths:
        try:
            if not find_spec("av"):
                if path in inputs:
                    raise AdanecError(f"{path} is a video. {VIDEO_EXTRA_HELP}")
                outcome.unread_videos.append(path)
                continue
            from ..video.reading import inspect_video

            if info := inspect_video(path):
                infos[path] = info
            elif path in inputs:
                raise AdanecError(f"{path} has no video stream.")
            else:
                outcome.ignored.append(path)
        except (AdanecError, OSError) as error:
            infos[path] = error
    return infos


def announce_videos(photo_count: int, infos: VideoInfos, inputs: Sequence[Path]) -> None:
    """Prints on stderr how much work the videos add, before any starts."""
    videos = [info for info in infos.values() if not isinstance(info, Exception)]
    if not videos:
        return
    frame_count = sum(info.frame_count for info in videos)
    minutes = sum(info.frame_count * info.height * info.width for info in videos) / VIDEO_PIXELS_PER_MINUTE
    message = f"Photos: {photo_count}. Then videos: {len(videos)}, with {frame_count:,} frames, "
    message += f"which take about {math.ceil(minutes)} min with the starter on two cores."
    if any(path not in inputs for path in infos):
        message += " --no-videos leaves out those in directories."
    print(message, file=sys.stderr, flush=True)


def record_results(jobs: Sequence[Job], results: Sequence[JobResult], outcome: Outcome) -> None:
    """Adds the `results` of `jobs` to `outcome`."""
    for job, result in zip(jobs, results):
        if result.summary is None:
            outcome.failures.append(result.error_message)
            continue
        output_path = job.output_paths["clean"]
        outcome.written.append(output_path)
        if result.summary.clear:
            outcome.clear.append(output_path)
        if result.is_cached:
            outcome.earlier.append(output_path)
        for description in result.summary.dropped:
            outcome.dropped.setdefault(description, []).append(job.input_path)
        for description in result.summary.uncleaned:
            outcome.uncleaned.setdefault(description, []).append(job.input_path)


def build_entry(job: Job, result: JobResult, inputs_key: str, directories: Sequence[Path]) -> GalleryEntry:
    """Returns the report's row for `job`, with the input's directory and `directories` removed from paths."""
    name = job.relative_path.as_posix()
    message = result.error_message.replace(str(job.input_path), name)
    for prefix in sorted(
        (f"{path}{os.sep}" for path in directories if path.is_absolute()), key=len, reverse=True
    ):
        message = message.replace(prefix, "")
    summary = result.summary or ImageSummary()
    return GalleryEntry(**vars(summary), name=name, error_message=message, inputs_key=inputs_key)


def remove_files(
    model: BatchModel,
    inputs: Sequence[Path],
    output_path: Path,
    *,
    overwrite: bool = False,
    domain: bool = False,
    reflection: bool = False,
    compare: bool = False,
    save_weights: bool = False,
    report: bool = False,
    strip_private: bool = False,
    mask: str | os.PathLike[str] | None = None,
    format: str | None = None,
    videos: bool = True,
    **settings: Any,
) -> Outcome:
    """Removes reflections from photo and video files.

    Args:
        model: The `Remover`.
        inputs: Files, and directories to search recursively.
        output_path: The output directory, or the output file for a single input.
        overwrite: Replace existing outputs.
        domain: Use the mean routing weights of all inputs for every image.
        reflection: Also write the reflection layers.
        compare: Also write each input and its output side by side.
        save_weights: Also write the routing weights as JSON.
        report: Also write report.html, its previews and report.csv. An existing report is always updated.
        strip_private: Keep only the metadata needed to display an image.
        mask: One mask file for all inputs, or a directory with a mask for each.
        format: The file extension to convert every photo to, such as "png".
        videos: Also clean the videos in directories.
        **settings: Keyword arguments of `Remover.layers`.
    """
    if not isinstance(mask, str | os.PathLike | None):
        raise AdanecError(f"mask must be the path of a file or a directory, not a {type(mask).__name__}.")
    outcome = Outcome()
    mask_source = MaskSource(Path(mask).expanduser() if mask else None)
    settings["strength"] = check_strength(settings.get("strength", 1))
    output_flags = {"reflection": reflection, "compare": compare, "weights": save_weights}
    extra_types = [output_type for output_type, is_enabled in output_flags.items() if is_enabled]
    is_single_file = bool(inputs) and is_single_file_output(inputs, output_path)
    if is_single_file:
        photos = [(inputs[0], Path(output_path.name))]
        output_directory = output_path.parent
    else:
        photos = list(
            find_photos(
                inputs,
                outcome.ignored,
                outcome.failures,
                [output_path, mask_source.path],
                outcome.skipped,
                videos,
            )
        )
        output_directory = output_path
    if format is not None:
        photos = apply_format(photos, format, is_single_file)
    video_infos = inspect_videos([path for path, _ in photos if is_video(path)], inputs, outcome)
    photos = [(path, name) for path, name in photos if not is_video(path) or path in video_infos]
    report = report or has_report(output_directory)
    if report:
        extra_types += PREVIEW_TYPES
    jobs = plan_jobs(photos, output_directory, extra_types, mask_source.files)
    if not jobs:
        hint = f" {VIDEO_EXTRA_HELP}" if outcome.unread_videos else ""
        raise AdanecError(f"There are no photos in {format_names(inputs)}.{hint}")
    photo_jobs = [job for job in jobs if job.input_path not in video_infos]
    video_jobs = [job for job in jobs if job.input_path in video_infos]
    jobs = photo_jobs + video_jobs

    if domain:
        # A file that fails here fails again in its job, which reports it.
        settings["weights"] = compute_domain_weights(
            model, [job.input_path for job in photo_jobs], failures=[], short_side=settings.get("short_side")
        )
    elif settings.get("weights") is not None:
        settings["weights"] = [float(weight) for weight in settings["weights"]]

    manifest = OutputManifest(None if is_single_file and not report else output_directory, overwrite)
    processor = BatchProcessor(model, manifest, mask_source, settings, strip_private)
    if report:
        directory_report = DirectoryReport(output_directory, overwrite)
        directory_report.prepare_files()
    announce_videos(len(photo_jobs), video_infos, inputs)
    results = processor.run_jobs(photo_jobs)
    results += [processor.try_video_job(job, video_infos[job.input_path]) for job in video_jobs]
    if report:
        inputs_key = hash_value([str(path.resolve()) for path in inputs])
        directories = [output_directory, *([mask_source.path.parent] if mask_source.path else [])]
        entries = [build_entry(job, result, inputs_key, directories) for job, result in zip(jobs, results)]
        directory_report.merge_entries(entries, [job.input_path for job in jobs])
    record_results(jobs, results, outcome)
    return outcome
