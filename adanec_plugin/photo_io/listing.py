"""Listing the image files in directory trees."""

import os
import unicodedata
from pathlib import Path

from ..utils.errors import AdanecError
from .formats import FORMATS_BY_SUFFIX


def is_system_file(name: str) -> bool:
    """Returns whether `name` is hidden, or is created by an operating system or a NAS."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")


def list_files(directory: Path, failures: list[str] | None = None) -> list[Path]:
    """Lists the files under `directory` recursively, except system files, as sorted relative paths.

    An unreadable directory adds a message to `failures`, or raises `AdanecError` if `failures` is None.
    """

    def handle_error(error: OSError) -> None:
        message = f"Cannot list {error.filename}: {error.strerror}."
        if failures is None:
            raise AdanecError(message)
        failures.append(message)

    paths = []
    for parent, subdirectories, file_names in os.walk(directory, onerror=handle_error, followlinks=True):
        relative_parent = Path(parent).relative_to(directory)
        # A symbolic link to an ancestor would be a cycle.
        ancestors = {(directory / path).resolve() for path in (relative_parent, *relative_parent.parents)}
        subdirectories[:] = [
            name
            for name in subdirectories
            if not is_system_file(name) and Path(parent, name).resolve() not in ancestors
        ]
        paths += [relative_parent / name for name in file_names if not is_system_file(name)]
    return sorted(paths)


def has_image_suffix(path: Path) -> bool:
    """Returns whether the suffix of `path`, in any case, belongs to a supported format."""
    return path.suffix.lower() in FORMATS_BY_SUFFIX


def normalize_unicode(name: str) -> str:
    """Converts `name` to NFC: macOS stores accented letters decomposed, and editors write them composed."""
    return unicodedata.normalize("NFC", name)
