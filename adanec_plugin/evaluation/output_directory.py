"""Directories of precomputed outputs, which are matched to their inputs by file name."""

from collections.abc import Container, Iterable, Iterator
from pathlib import Path

import numpy as np

from ..config.data import ScoringDataOptions
from ..data.file_backends import DirectoryBackend
from ..data.layouts import LQ_ROLE, assign_roles
from ..photo_io.pixels import to_float
from ..photo_io.protocols import resize_for_scoring
from ..photo_io.reading import read_picture
from ..utils.errors import AdanecError, format_names

# The subdirectories that `adanec remove` may write next to its main outputs.
EXTRA_OUTPUT_PREFIXES = ("reflection/", "compare/", "weights/", "report/")


class OutputDirectory:
    """The images in a directory, indexed by name without extension.

    Args:
        path: The directory.
        expected_names: If given, images under `EXTRA_OUTPUT_PREFIXES` are ignored unless they are listed.
    """

    def __init__(self, path: Path, expected_names: Container[str] | None = None) -> None:
        files_by_name = assign_roles(DirectoryBackend(path).list_files(), "photos").get(LQ_ROLE, {})
        self.path = path
        self.files = {
            name: files
            for name, files in files_by_name.items()
            if expected_names is None or name in expected_names or not name.startswith(EXTRA_OUTPUT_PREFIXES)
        }
        if not self.files:
            raise AdanecError(f"There are no images in {path}.")

    def find_errors(self, expected_names: Iterable[str], reject_unexpected: bool = False) -> Iterator[str]:
        """Yields error messages for duplicate names, missing names and, optionally, unexpected names."""
        expected_names = set(expected_names)
        duplicates = [
            " and ".join(files)
            for name, files in self.files.items()
            if len(files) > 1 and name in expected_names
        ]
        if duplicates:
            yield f"In {self.path}, these files share a name: {format_names(duplicates)}."
        missing_names = sorted(expected_names - self.files.keys())
        if missing_names:
            yield f"In {self.path}, these have no output of the same name: {format_names(missing_names)}."
            if len(missing_names) == len(expected_names):
                yield f"{self.path} has other names instead, such as {next(iter(self.files))}."
        if reject_unexpected:
            unexpected = [files[0] for name, files in self.files.items() if name not in expected_names]
            if unexpected:
                yield f"In {self.path}, these have no truth of the same name: {format_names(unexpected)}."

    def get_path(self, name: str) -> Path:
        """Returns the file of the image `name`."""
        return self.path / self.files[name][0]


def read_scored_image(
    path: Path, gt: np.ndarray | None, scoring: ScoringDataOptions
) -> tuple[np.ndarray, bool]:
    """Returns the image at `path` as floats of the shape of any `gt`, and whether `scoring` resized it."""
    pixels = read_picture(path).pixels
    output = pixels if gt is not None and pixels.shape == gt.shape else resize_for_scoring(pixels, scoring)
    if gt is not None and output.shape != gt.shape:
        output_size, gt_size = (f"{image.shape[1]}×{image.shape[0]}" for image in (pixels, gt))
        raise AdanecError(f"{path} is {output_size} but its truth is {gt_size}.")
    return to_float(output), output is not pixels
