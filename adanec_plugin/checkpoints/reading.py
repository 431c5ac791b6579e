"""Reads PyTorch and safetensors checkpoints without running code."""

import pickle
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from ..utils.errors import AdanecError
from .legacy_format import read_legacy_checkpoint


def reject_lfs_pointer(path: Path) -> None:
    """Raises AdanecError if `path` is a Git LFS pointer file."""
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise AdanecError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`.")


def is_safetensors(path: Path) -> bool:
    """Returns whether `path` starts with a safetensors header. Rejects a Git LFS pointer."""
    reject_lfs_pointer(path)
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def read_pytorch_file(path: Path) -> Any:
    """Reads a `torch.save` file. A zip file is memory-mapped, so unused optimizer state is never read."""
    with path.open("rb") as file:
        is_zip = file.read(4) == b"PK\x03\x04"
    if not is_zip:
        return read_legacy_checkpoint(path)
    return torch.serialization.load(path, "cpu", weights_only=True, mmap=True)


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Reads a PyTorch or safetensors file of tensors and plain values onto the CPU."""
    try:
        with warnings.catch_warnings(action="ignore"):
            contents = load_file(path) if is_safetensors(path) else read_pytorch_file(path)
    except pickle.UnpicklingError as error:
        reason = re.search(r"(?i)unsupported .{1,120}", str(error))
        raise AdanecError(
            f"{path} is not a checkpoint of plain tensors ({reason[0] if reason else 'unsupported'}); "
            "other objects are refused, as they can run code."
        ) from None
    except FileNotFoundError:
        raise AdanecError(f"{path} does not exist.") from None
    except (RuntimeError, EOFError, OSError, LookupError, ValueError, SafetensorError):
        raise AdanecError(f"{path} is damaged, or is not a checkpoint.") from None
    if not isinstance(contents, dict):
        raise AdanecError(
            f"{path} contains no named tensors: expected a dict, got {type(contents).__name__}."
        )
    return contents
