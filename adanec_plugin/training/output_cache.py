"""The disk cache of expert outputs (`train.store`), which later epochs, seeds and ablations reuse.

A key is a hash of the input pixels and of everything else that the expert's output depends on, so a change of
data, options or weights never hits a stale entry. LMDB's transactions keep the cache valid if interrupted.
"""

import hashlib
import shutil
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import lmdb
import numpy as np
import torch
from torch import Tensor

from ..utils.errors import AdanecError

UINT16_MAX = 65535
# The memory map uses address space, which may be limited, so it starts small and grows with the file.
MAP_SIZE_INCREMENT = 1 << 26


@cache
def open_environment(path: Path, inode: int) -> lmdb.Environment:
    """Opens the LMDB at `path`, memoized by `path` and `inode`: a process cannot open one LMDB twice."""
    return lmdb.open(str(path), map_size=MAP_SIZE_INCREMENT, readahead=False, metasync=False)


def encode_layers(layers: Tensor) -> bytes:
    """Quantizes `layers` (C, H, W) to 16 bits over their range, after a float32 minimum and scale."""
    minimum, maximum = (float(value) for value in layers.aminmax())
    scale = (maximum - minimum) / UINT16_MAX or 1
    quantized = ((layers.permute(1, 2, 0) - minimum) / scale).round().nan_to_num().cpu().numpy()
    return np.array([minimum, scale], "<f4").tobytes() + quantized.astype("<u2").tobytes()


def decode_layers(entry: bytes, crop_size: int) -> Tensor:
    """Inverts `encode_layers`, and returns a tensor of shape (C, crop_size, crop_size)."""
    minimum, scale = np.frombuffer(entry, "<f4", 2)
    values = np.frombuffer(entry, "<u2", offset=8).astype(np.float32) * scale + minimum
    return torch.from_numpy(values).view(crop_size, crop_size, -1).permute(2, 0, 1)


class OutputCache:
    """An LMDB of encoded expert outputs.

    Args:
        path: The LMDB's directory, which is created if it is missing.
        fingerprints: For each expert, a string that identifies its weights and kernel settings.
    """

    def __init__(self, path: Path, fingerprints: list[str]) -> None:
        self.path = path
        self.fingerprints = fingerprints
        try:
            path.mkdir(parents=True, exist_ok=True)
            self.environment = open_environment(path.resolve(), path.stat().st_ino)
        except (OSError, lmdb.Error) as error:
            raise AdanecError(f"Cannot open train.store at {path}: {error}.") from None

    def get_file_size(self) -> int:
        """Returns the size of the LMDB's data file, in bytes."""
        return (self.path / "data.mdb").stat().st_size

    def check_disk_space(self, required_bytes: int) -> str:
        """Raises if the cache cannot grow to `required_bytes`. Otherwise returns a summary for the log."""
        used_bytes = self.get_file_size()
        free_bytes = shutil.disk_usage(self.path).free
        summary = (
            f"The store {self.path} needs up to {required_bytes / 1e9:.2f} GB; "
            f"it holds {used_bytes / 1e9:.2f} GB, and {free_bytes / 1e9:.1f} GB are free."
        )
        if required_bytes - used_bytes > free_bytes:
            raise AdanecError(f"{summary} Lower datasets.train.views.")
        return summary

    def compute_keys(self, lq: Tensor) -> list[bytes]:
        """Returns each expert's cache key for the image `lq` (3, H, W)."""
        digest = hashlib.sha256(lq.permute(1, 2, 0).contiguous().cpu().numpy().data).digest()
        return [hashlib.sha256(digest + fingerprint.encode()).digest() for fingerprint in self.fingerprints]

    def run_transaction(self, operation: Callable[[Any], Any], write: bool) -> Any:
        """Returns `operation(transaction)`. If the memory map is too small, grows it and retries."""
        while True:
            try:
                try:
                    with self.environment.begin(write=write) as transaction:
                        return operation(transaction)
                except (lmdb.MapFullError, lmdb.MapResizedError):
                    current_size = max(self.environment.info()["map_size"], self.get_file_size())
                    increment_count = current_size * 5 // 4 // MAP_SIZE_INCREMENT + 1
                    self.environment.set_mapsize(increment_count * MAP_SIZE_INCREMENT)
            except lmdb.Error as error:
                raise AdanecError(f"Cannot access train.store at {self.path}: {error}.") from None

    def read_entry(self, key: bytes) -> bytes | None:
        """Returns the entry for `key`, or None on a cache miss."""
        return self.run_transaction(lambda transaction: transaction.get(key), write=False)

    def write_entries(self, entries: Mapping[bytes, bytes]) -> None:
        """Writes all `entries` in one transaction."""
        self.run_transaction(lambda transaction: transaction.cursor().putmulti(entries.items()), write=True)
