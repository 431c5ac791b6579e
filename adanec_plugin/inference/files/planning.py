"""Finds a command's input images and masks, and assigns output paths that never collide with an input."""

import mimetypes
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from ...photo_io.formats import FORMATS_BY_SUFFIX
from ...photo_io.listing import has_image_suffix, list_files, normalize_unicode
from ...photo_io.reading import HEADER_BYTES, detect_format
from ...photo_io.writing import get_format
from ...utils.errors import AdanecError, format_names, raise_if_any
from ...utils.files import hash_file
from ..masks import read_mask
from .gallery import PREVIEW_TYPES, build_preview_name
from .manifest import MANIFEST_NAME, OutputManifest

# Video file extension -> FFmpeg's name of the container.
VIDEO_CONTAINERS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska", ".webm": "webm"}
UNSUPPORTED_OUTPUT_SUFFIXES = (".gif", ".jxl", ".exr", ".dng", ".jp2", ".psd")


@dataclass
class Job:
    """One input file and its outputs."""

    input_path: Path
    # The path of the "clean" output, relative to the output directory.
    relative_path: Path
    # Output type ("clean", "reflection", "compare", "weights" or a preview type) -> path.
    output_paths: dict[str, Path]

    @property
    def changes_suffix(self) -> bool:
        return self.relative_path.suffix.lower() != self.input_path.suffix.lower()


def is_video(path: Path) -> bool:
    """Returns whether `path` has the extension of a video."""
    return path.suffix.lower() in VIDEO_CONTAINERS


def is_photo(path: Path) -> bool:
    """Returns whether `path` has an image extension or, if it has no extension, an image header."""
    if path.suffix or not path.is_file():
        return has_image_suffix(path)
    with suppress(OSError), path.open("rb") as file:
        return bool(detect_format(file.read(HEADER_BYTES)))
    return False


def find_photos(
    inputs: Sequence[Path],
    ignored: list[Path],
    failures: list[str],
    excluded: Sequence[Path | None] = (),
    skipped: list[Path] | None = None,
    includes_videos: bool = False,
) -> Iterator[tuple[Path, Path]]:
    """Yields (input path, relative output path) for each image.

    Args:
        inputs: Files, and directories to search recursively.
        ignored: Receives the files in those directories that are not images.
        failures: Receives the error messages from listing the directories.
        excluded: Files and subdirectories to skip inside those directories.
        skipped: Receives the outputs of earlier runs that were found in subdirectories, and are not yielded.
        includes_videos: Also yield the videos in those directories.
    """
    for input_path in inputs:
        if not input_path.is_dir():
            yield input_path, Path(input_path.name)
            continue
        relative_paths = list_files(input_path, failures)
        root = input_path.resolve()
        excluded_paths = {path.resolve() for path in excluded if path and root in path.resolve().parents}
        subdirectories = {parent for path in relative_paths for parent in path.parents[:-1]}
        skipped_directories = {
            directory for directory in subdirectories if (input_path / directory).resolve() in excluded_paths
        }
        manifests = {
            directory: OutputManifest(input_path / directory, overwrite=False)
            for directory in subdirectories - skipped_directories
            if (input_path / directory / MANIFEST_NAME).exists()
        }
        for relative_path in relative_paths:
            if skipped_directories.intersection(relative_path.parents):
                continue
            if root / relative_path in excluded_paths:
                continue
            path = input_path / relative_path
            if any(manifests[parent].lists_file(path) for parent in manifests.keys() & relative_path.parents):
                if skipped is not None:
                    skipped.append(path)
            elif is_photo(path) or (includes_videos and is_video(path)):
                yield path, relative_path
            else:
                ignored.append(path)


def get_file_id(path: Path) -> tuple[int, int] | None:
    """Returns (device, inode), which is equal across links and letter case, or None if `stat` fails."""
    with suppress(OSError):
        stat_result = path.stat()
        return stat_result.st_dev, stat_result.st_ino
    return None


def is_single_file_output(inputs: Sequence[Path], output_path: Path) -> bool:
    """Returns whether `output_path` names an image or a video. If it does, `inputs` must be a single file."""
    if output_path.is_dir():
        return False
    if len(inputs) == 1 and is_video(inputs[0]) and not inputs[0].is_dir():
        if is_video(output_path):
            return True
        if (mimetypes.guess_type(output_path.name)[0] or "").startswith(("image/", "video/")):
            raise AdanecError(
                f"{inputs[0]} is a video, so -o {output_path} must end in {format_names(VIDEO_CONTAINERS)}."
            )
    if not (has_image_suffix(output_path) or output_path.suffix.lower() in UNSUPPORTED_OUTPUT_SUFFIXES):
        return False
    # Raises for a format that cannot be written.
    get_format(output_path)
    if len(inputs) > 1 or inputs[0].is_dir():
        raise AdanecError(
            f"The output {output_path} has an image extension, but there are several inputs; "
            "pass a directory."
        )
    return True


def apply_format(
    photos: Sequence[tuple[Path, Path]], extension: str, is_single_file: bool
) -> list[tuple[Path, Path]]:
    """Returns the pairs from `find_photos` with `extension` on the output path of every photo."""
    suffix = f".{str(extension).lower().removeprefix('.')}"
    if suffix not in FORMATS_BY_SUFFIX:
        raise AdanecError(f"--format {extension} is not one of {format_names(FORMATS_BY_SUFFIX, 20)}.")
    if not is_single_file:
        return [(path, name if is_video(path) else name.with_suffix(suffix)) for path, name in photos]
    if FORMATS_BY_SUFFIX.get(photos[0][1].suffix.lower()) is not FORMATS_BY_SUFFIX[suffix]:
        raise AdanecError(f"--format {extension} contradicts the output file {photos[0][1]}.")
    return list(photos)


def build_output_paths(
    relative_path: Path, output_directory: Path, extra_types: Sequence[str]
) -> dict[str, Path]:
    """Returns output type -> path, for "clean" and each of `extra_types`."""
    output_paths = {"clean": output_directory / relative_path}
    for output_type in extra_types:
        if output_type in PREVIEW_TYPES:
            output_paths[output_type] = output_directory / build_preview_name(relative_path, output_type)
        elif output_type == "weights":
            output_paths[output_type] = output_directory / output_type / f"{relative_path}.json"
        else:
            output_paths[output_type] = output_directory / output_type / relative_path
    return output_paths


def plan_jobs(
    photos: Sequence[tuple[Path, Path]],
    output_directory: Path,
    extra_types: Sequence[str],
    mask_paths: Sequence[Path],
) -> list[Job]:
    """Returns a job per pair from `find_photos`. Raises if an output is an input, a mask or duplicated."""
    jobs = [
        Job(input_path, relative_path, build_output_paths(relative_path, output_directory, extra_types))
        for input_path, relative_path in dict.fromkeys(photos)
    ]
    input_paths = [job.input_path for job in jobs]
    input_ids = {get_file_id(path) for path in (*input_paths, *mask_paths)} - {None}
    input_by_output: dict[Path, Path] = {}
    errors = []
    for job in jobs:
        for output_path in job.output_paths.values():
            if get_file_id(output_path) in input_ids:
                errors.append(f"{output_path} is an input, so it cannot be written; choose another output.")
            elif input_by_output.setdefault(output_path, job.input_path) != job.input_path:
                other_path = input_by_output[output_path]
                advice = "pass a directory that contains both, and its structure is preserved"
                if other_path.suffix != job.input_path.suffix:
                    advice = "rename one, or leave out --format"
                errors.append(
                    f"{other_path} and {job.input_path} would both be written to {output_path}; {advice}."
                )
    raise_if_any(errors[:8], "Nothing was written:")
    return jobs


class Mask:
    """The mask file at `path`, which is read on first use and then cached."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def digest(self) -> str:
        return hash_file(self.path)

    @cached_property
    def values(self) -> np.ndarray:
        """H×W floats in [0, 1]."""
        return read_mask(self.path)


class MaskSource:
    """Looks up the mask for each input.

    Args:
        path: One mask for all inputs, a directory of masks named like the inputs with any extension, or None.
    """

    def __init__(self, path: Path | None) -> None:
        if path and not path.exists():
            raise AdanecError(f"The mask path {path} does not exist.")
        self.path = path
        self.shared_mask = Mask(path) if path else None
        self.paths_by_name: dict[str, list[Path]] = {}
        if path and path.is_dir():
            for relative_path in filter(has_image_suffix, list_files(path)):
                name = self.normalize_name(relative_path.with_suffix(""))
                self.paths_by_name.setdefault(name, []).append(path / relative_path)

    @staticmethod
    def normalize_name(relative_path: Path) -> str:
        """Returns a lookup key that ignores letter case and Unicode normalization form."""
        return normalize_unicode(relative_path.as_posix()).casefold()

    @property
    def files(self) -> list[Path]:
        """`path` and all mask files under it."""
        if not self.path:
            return []
        return [self.path, *(path for paths in self.paths_by_name.values() for path in paths)]

    def find_mask(self, relative_path: Path) -> Mask | None:
        """Returns the mask for the input `relative_path`. A directory must contain exactly one."""
        if not (self.path and self.path.is_dir()):
            return self.shared_mask
        # For a.jpg, the mask a.jpg.png takes precedence over a.png.
        matches = self.paths_by_name.get(self.normalize_name(relative_path))
        if not matches:
            matches = self.paths_by_name.get(self.normalize_name(relative_path.with_suffix("")), [])
        if len(matches) != 1:
            raise AdanecError(
                f"{relative_path} needs one mask of the same name in {self.path}, "
                f"but has: {format_names(matches) or 'none'}."
            )
        return Mask(matches[0])
