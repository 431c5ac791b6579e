"""The report of an output directory. Every command that writes there merges its rows into it."""

import json
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from fasteners import InterProcessLock
from pydantic import TypeAdapter

from ...photo_io.listing import list_files
from ...utils.errors import AdanecError
from ...utils.files import reject_existing, write_bytes
from .gallery import (
    PREVIEW_DIRECTORY,
    PREVIEW_TYPES,
    REPORT_FILE_NAMES,
    GalleryEntry,
    build_preview_name,
    render_gallery,
)
from .manifest import OutputManifest

ROWS_NAME = ".adanec-report"
PREVIEW_PATTERN = re.compile(rf"[0-9a-f]{{16}}-({'|'.join(PREVIEW_TYPES)})\.jpg")
# File locks do not exclude the threads of one process.
THREAD_LOCK = threading.Lock()


def has_report(directory: Path) -> bool:
    """Returns whether `directory` has a report, which every command must then keep current."""
    return (directory / ROWS_NAME).is_file() and any(
        (directory / name).is_file() for name in REPORT_FILE_NAMES
    )


class DirectoryReport:
    """The report files of `directory`. `overwrite` allows replacing files that are not this report's."""

    def __init__(self, directory: Path, overwrite: bool) -> None:
        self.directory = directory
        self.overwrite = overwrite
        self.rows_path = directory / ROWS_NAME

    @contextmanager
    def lock_files(self) -> Iterator[None]:
        """Excludes other commands and threads from the report."""
        with THREAD_LOCK, InterProcessLock(self.directory / f"{ROWS_NAME}.lock"):
            yield

    def read_entries(self) -> dict[str, GalleryEntry]:
        """Returns the stored rows by relative path."""
        if not self.rows_path.is_file():
            return {}
        try:
            entries = TypeAdapter(list[GalleryEntry]).validate_python(json.loads(self.rows_path.read_bytes()))
        except ValueError:
            if self.overwrite:
                return {}
            raise AdanecError(
                f"{self.rows_path} is damaged; pass --overwrite to start a new report."
            ) from None
        return {entry.name: entry for entry in entries}

    def delete_stale_previews(self) -> None:
        """Deletes the previews whose output file no longer exists."""
        # A concurrent command writes an output before its previews, so the previews are listed first.
        paths = [
            path
            for path in (self.directory / PREVIEW_DIRECTORY).glob("*")
            if PREVIEW_PATTERN.fullmatch(path.name)
        ]
        current_paths = {
            self.directory / build_preview_name(relative_path, preview_type)
            for relative_path in (list_files(self.directory, []) if paths else [])
            for preview_type in PREVIEW_TYPES
        }
        for path in set(paths) - current_paths:
            path.unlink(missing_ok=True)

    def prepare_files(self) -> None:
        """Raises if the report would replace a file whose rows cannot be kept. Call it before any job."""
        with self.lock_files():
            if not has_report(self.directory):
                # The report was deleted, so its rows have not been kept current.
                self.rows_path.unlink(missing_ok=True)
            self.read_entries()
            manifest = OutputManifest(self.directory, self.overwrite)
            for path in (self.directory / name for name in REPORT_FILE_NAMES):
                is_mergeable = self.rows_path.is_file() and manifest.lists_file(path)
                reject_existing(path, self.overwrite or is_mergeable)
            self.delete_stale_previews()

    def merge_entries(self, new_entries: Sequence[GalleryEntry], input_paths: Sequence[Path]) -> None:
        """Adds or replaces `new_entries`, and writes the report, no more readable than `input_paths`."""
        input_keys = {entry.inputs_key for entry in new_entries}
        with self.lock_files():
            entries = {
                name: entry
                for name, entry in self.read_entries().items()
                # A failure is listed until the same inputs are processed again.
                if (
                    entry.inputs_key not in input_keys
                    if entry.error_message
                    else (self.directory / name).exists()
                )
            }
            for entry in new_entries:
                # A failed job leaves an earlier output as it is, so that output keeps its row.
                previous_entry = entries.get(entry.name)
                if not (entry.error_message and previous_entry and not previous_entry.error_message):
                    entries[entry.name] = entry
            permission_sources = [path for path in (*input_paths, self.rows_path) if path.exists()]
            rows = json.dumps([asdict(entry) for entry in entries.values()])
            write_bytes(self.rows_path, rows.encode(), permission_sources)
            manifest = OutputManifest(self.directory, overwrite=True)
            for name, text in render_gallery(list(entries.values())).items():
                data = text.encode(errors="backslashreplace")
                manifest.write_output(self.directory / name, data, name, True, permission_sources)
            self.delete_stale_previews()
