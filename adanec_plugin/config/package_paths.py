"""The paths of the files that are distributed with the package."""

import os
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parents[1]
# The options files are inside an installed package, and next to the package in a source checkout.
OPTIONS_DIRECTORY = PACKAGE_DIRECTORY / "options"
if not OPTIONS_DIRECTORY.is_dir():
    OPTIONS_DIRECTORY = PACKAGE_DIRECTORY.parent / "options"
STARTER_PATH = PACKAGE_DIRECTORY / "weights" / "starter.safetensors"


def resolve_model_path(name: str | os.PathLike[str]) -> Path:
    """Returns the bundled model for `starter`, and otherwise the path `name` (such as `./starter`)."""
    return STARTER_PATH if name == "starter" else Path(name).expanduser()
