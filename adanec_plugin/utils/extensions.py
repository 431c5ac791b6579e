"""Importing of user extensions, named by `--import` or by an entry point, but never by a data file."""

import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from .errors import AdanecError
from .files import hash_value

ENTRY_POINT_GROUP = "adanec_plugin"
# Module name -> the name of the file that it was imported from.
MODULE_FILE_NAMES: dict[str, str] = {}
# The arguments of `import_extension` so far, for DataLoader workers that are not forked.
IMPORTED_EXTENSIONS: list[str] = []


def import_file(path: Path) -> None:
    """Imports the Python file at the absolute `path`, unless it is imported already."""
    if not path.is_file():
        raise AdanecError(f"--import: there is no file at {path}.")
    for name in (path.stem, *MODULE_FILE_NAMES):
        if getattr(sys.modules.get(name), "__file__", None) == str(path):
            return
    # This lets the file import its sibling modules, and lets DataLoader workers import it again.
    sys.path.append(str(path.parent))
    # The module is named after its file only if that name resolves to this file.
    is_stem_available = "." not in path.stem and path.stem not in sys.modules
    stem_spec = find_spec(path.stem) if is_stem_available else None
    if stem_spec and stem_spec.origin == str(path):
        name = path.stem
    else:
        name = f"imported_{hash_value(str(path))[:8]}"
    spec = spec_from_file_location(name, path)
    assert spec and spec.loader
    MODULE_FILE_NAMES[name] = path.name
    module = sys.modules.setdefault(name, module_from_spec(spec))
    spec.loader.exec_module(module)


def import_extension(name: str) -> None:
    """Imports `name`: the path of a Python file or of a package directory, or a module name."""
    IMPORTED_EXTENSIONS.append(name)
    path = Path(name).expanduser().resolve()
    if path.suffix == ".py":
        return import_file(path)
    if (path / "__init__.py").is_file():
        sys.path.append(str(path.parent))
        name = path.name
    elif not all(part.isidentifier() for part in name.split(".")):
        raise AdanecError(f"--import takes a .py file, a package or a module name, not '{name}'.")
    sys.path.append(str(Path.cwd()))
    try:
        import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise AdanecError(f"--import: there is no module '{name}'; install it, or pass its path.") from None


@cache
def import_installed_extensions() -> None:
    """Loads the entry points in `ENTRY_POINT_GROUP`, once per process."""
    from importlib.metadata import entry_points

    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry_point.load()
        except Exception as error:
            raise AdanecError(
                f"The installed extension '{entry_point.name}' fails to import: {error!r}."
            ) from error


def get_extension_source(definition: Any) -> str | None:
    """Returns the `--import` argument that provides a class or function; None if it needs no import."""
    name = definition.__module__
    if name.partition(".")[0] in ("adanec_plugin", "basicsr", "torch"):
        return None
    if name == "__main__":
        return Path(getattr(sys.modules.get(name), "__file__", None) or "its_file.py").name
    return MODULE_FILE_NAMES.get(name, name)
