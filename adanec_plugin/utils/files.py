"""Atomic file writes, text reading and SHA-256 hashes."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .errors import AdanecError

PARTIAL_SUFFIX = ".partial"


def restrict_permissions(source_paths: Sequence[Path], descriptor: int) -> None:
    """Limit an open file's group and world permissions to those that all `source_paths` grant."""
    target_stat = os.fstat(descriptor)
    shared_mode = 0o066
    for source_stat in map(Path.stat, source_paths):
        shared_mode &= source_stat.st_mode & (0o066 if source_stat.st_gid == target_stat.st_gid else 0o006)
    # Some file systems, such as that of a camera's memory card, have no permissions.
    with suppress(OSError, AttributeError):
        os.fchmod(descriptor, target_stat.st_mode & (0o600 | shared_mode))


def link_exclusively(temporary_path: Path, path: Path) -> None:
    """Creates `path` from `temporary_path`. Raise FileExistsError if it exists, even under a race."""
    try:
        os.link(temporary_path, path)
    except FileExistsError:
        raise
    except OSError:
        # The file system has no hard links, so an exclusive create reserves the name.
        path.touch(exist_ok=False)
        temporary_path.replace(path)


@contextmanager
def create_partial_file(path: Path, permission_sources: Sequence[Path] = ()) -> Iterator[Path]:
    """Yields an empty, hidden file beside `path`, and deletes it unless `publish_file` has renamed it.

    Its group and world permissions do not exceed those of any of `permission_sources`.
    """
    partial_path = path.with_name(f".{os.urandom(6).hex()}{PARTIAL_SUFFIX}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial_path.open("wb") as file:
            if permission_sources:
                restrict_permissions(permission_sources, file.fileno())
        yield partial_path
    finally:
        partial_path.unlink(missing_ok=True)


def publish_file(partial_path: Path, path: Path, overwrite: bool) -> None:
    """Syncs `partial_path` to disk and names it `path`, which must not exist unless `overwrite`."""
    with partial_path.open("r+b") as file:
        os.fsync(file.fileno())
    if overwrite:
        partial_path.replace(path)
        return
    try:
        link_exclusively(partial_path, path)
    except FileExistsError:
        reject_existing(path, overwrite)
        raise


def write_bytes(
    path: Path, data: bytes | memoryview, permission_sources: Sequence[Path] = (), overwrite: bool = True
) -> None:
    """Writes `data` atomically: `path` appears only when it is complete and synced to disk.

    Args:
        path: The file to write. Missing parent directories are created.
        data: Its contents.
        permission_sources: Files whose group and world permissions the new file must not exceed.
        overwrite: If False, an existing `path` raises `AdanecError`.
    """
    try:
        with create_partial_file(path, permission_sources) as partial_path:
            partial_path.write_bytes(data)
            publish_file(partial_path, path, overwrite)
    except OSError as error:
        raise AdanecError(f"Cannot write {path}: {error.strerror or error}.") from error


def write_text(path: Path, text: str) -> None:
    """Writes `text` atomically as UTF-8, with lone surrogates escaped."""
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    """Writes `value` atomically as indented JSON."""
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False) + "\n")


def read_text(path: Path) -> str:
    """Reads a UTF-8 file, with or without a byte order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise AdanecError(f"{path} is not UTF-8 text; save it as UTF-8.") from None


def reject_existing(path: Path, overwrite: bool) -> None:
    """Raises `AdanecError` if `path` exists and `overwrite` is False."""
    if path.exists() and not overwrite:
        raise AdanecError(f"{path} exists; pass --overwrite to replace it.")


def hash_file(path: Path) -> str:
    """Returns the SHA-256 hex digest of a file's contents."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_value(value: Any) -> str:
    """Returns the SHA-256 hex digest of `value` as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
