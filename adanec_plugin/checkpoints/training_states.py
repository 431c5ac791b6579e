"""Lists the training states of a run, which are named `<iteration>.state` as in BasicSR."""

from pathlib import Path


def list_state_paths(directory: Path) -> list[Path]:
    """Returns the training states in `directory`, in ascending order of iteration."""
    paths = (path for path in directory.glob("*.state") if path.stem.isdecimal())
    return sorted(paths, key=lambda path: int(path.stem))
