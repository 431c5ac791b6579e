"""The record of an output directory's files and their inputs, by which a command recognizes its outputs."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...utils.errors import AdanecError
from ...utils.files import hash_file, publish_file, write_bytes

MANIFEST_NAME = ".adanec-results"


class OutputManifest:
    """An append-only file, safe for concurrent commands, with a JSON line [digest, key, summary] per output.

    `digest` is the hash of the output's contents, and `key` the hash of its input, model and settings.

    Args:
        output_directory: The directory that contains the manifest. With None, nothing is recorded.
        overwrite: Replace existing outputs.
    """

    def __init__(self, output_directory: Path | None, overwrite: bool) -> None:
        self.path = output_directory / MANIFEST_NAME if output_directory else None
        self.overwrite = overwrite
        # Digest -> key -> summary.
        self.entries: dict[str, dict[str, Any]] = {}
        if self.path and self.path.is_file():
            for line in self.path.read_bytes().splitlines():
                # A crash may have truncated a line.
                with suppress(ValueError, TypeError):
                    digest, key, summary = json.loads(line)
                    self.entries.setdefault(digest, {})[key] = summary

    def lists_file(self, path: Path) -> bool:
        """Returns whether the contents of the file at `path` are those of a recorded output."""
        with suppress(OSError):
            return path.is_file() and hash_file(path) in self.entries
        return False

    def find_summary(self, output_path: Path, key: str) -> Any:
        """Returns the summary recorded for `output_path` under `key`, or None if it has to be written.

        Raises AdanecError if the file is recorded only under other keys.
        """
        if self.overwrite or not output_path.exists():
            return None
        summary_by_key = self.entries.get(hash_file(output_path), {})
        if summary_by_key and key not in summary_by_key:
            raise AdanecError(
                f"{output_path} is the result of another photo, model or setting; "
                "pass --overwrite to replace it."
            )
        return summary_by_key.get(key)

    def record_output(self, output_path: Path, digest: str, key: str, summary: Any) -> bool:
        """Records an output before it is written. Returns False if `output_path` need not be written."""
        # The entry is written first, so that a crash never leaves an output without one.
        if self.path:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab", buffering=0) as file:
                file.write(b"\n" + json.dumps([digest, key, summary]).encode())
        return self.overwrite or not (output_path.is_file() and hash_file(output_path) == digest)

    def write_output(
        self, output_path: Path, data: bytes, key: str, summary: Any, input_paths: Sequence[Path]
    ) -> None:
        """Records `data` and writes it to `output_path`, with no more permissions than `input_paths`."""
        if self.record_output(output_path, hashlib.sha256(data).hexdigest(), key, summary):
            write_bytes(output_path, data, input_paths, self.overwrite)

    def publish_output(self, output_path: Path, partial_path: Path, key: str, summary: Any) -> None:
        """Records the finished file at `partial_path`, and names it `output_path`."""
        if self.record_output(output_path, hash_file(partial_path), key, summary):
            publish_file(partial_path, output_path, self.overwrite)
