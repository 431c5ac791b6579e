"""Filters scenes by the options `names`, `exclude` and `split`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from posixpath import splitext

from ..config.data import SourceOptions
from ..photo_io.formats import FORMATS_BY_SUFFIX
from ..photo_io.listing import normalize_unicode
from ..utils.errors import AdanecError, format_names
from ..utils.files import hash_value, read_text

# An `exclude` list that contains this line may name images that the dataset does not have.
ALLOW_MISSING_MARKER = "# Absent names are expected."


def read_name_lines(names: Path | list[str]) -> list[str]:
    """Returns the stripped lines of the file `names`, or `names` itself if it is a list."""
    if not isinstance(names, Path):
        return names
    if not names.is_file():
        raise AdanecError(f"its name list {names} is missing (set that option to null to disable it)")
    return [line.strip() for line in read_text(names).splitlines()]


def parse_name_list(names: Path | list[str]) -> list[str]:
    """Returns normalized scene names. Accepts extensions, quotes, backslashes, comments and blank lines."""
    scene_names = []
    for line in read_name_lines(names):
        if isinstance(names, Path) and line.startswith("#"):
            continue
        name = normalize_unicode(line.strip().strip("\"'").replace("\\", "/").removeprefix("./").rstrip("/"))
        if name:
            stem, suffix = splitext(name)
            scene_names.append(stem if suffix.lower() in FORMATS_BY_SUFFIX else name)
    return scene_names


def select_split(names: Sequence[str], split: tuple[float, float]) -> list[str]:
    """Returns the fractional range `split` of a deterministic shuffle of `names`."""
    if split == (0, 1):
        return list(names)
    shuffled = sorted(names, key=hash_value)
    return sorted(shuffled[round(split[0] * len(names)) : round(split[1] * len(names))])


def iterate_path_suffixes(path: str) -> Iterator[str]:
    """Yields "a/b/c", "b/c" and "c" for the path "a/b/c"."""
    parts = path.split("/")
    return ("/".join(parts[start:]) for start in range(len(parts)))


class SceneIndex:
    """Resolves an entry of a name list to scenes. `files` maps each scene name to its files."""

    def __init__(self, files: Mapping[str, Sequence[str]]) -> None:
        # Lookup tables in order of precedence. The keys of all but the first are case-folded.
        self.by_name_suffix = defaultdict[str, set[str]](set)
        self.by_path_suffix = defaultdict[str, set[str]](set)
        self.by_directory = defaultdict[str, set[str]](set)
        self.by_full_path = defaultdict[str, set[str]](set)
        for name, scene_files in files.items():
            stems = [normalize_unicode(splitext(file)[0]) for file in scene_files]
            for suffix in iterate_path_suffixes(name):
                self.by_name_suffix[suffix].add(name)
            for path in (name, *stems):
                for suffix in iterate_path_suffixes(path):
                    self.by_path_suffix[suffix.casefold()].add(name)
            for directory in PurePosixPath(name.casefold()).parents[:-1]:
                for suffix in iterate_path_suffixes(directory.as_posix()):
                    self.by_directory[suffix].add(name)
            for stem in stems:
                self.by_full_path[stem.casefold()].add(name)

    def find_scenes(self, entry: str) -> set[str]:
        """Returns the scene names from the first lookup table that contains `entry`."""
        folded_entry = entry.casefold()
        candidates = [
            self.by_name_suffix.get(entry),
            self.by_path_suffix.get(folded_entry),
            self.by_directory.get(folded_entry),
            # The entry may be a path that starts above the dataset root.
            *(self.by_full_path.get(suffix) for suffix in iterate_path_suffixes(folded_entry)),
        ]
        return next(filter(None, candidates), set())


def select_scenes(files: Mapping[str, Sequence[str]], source: SourceOptions) -> list[str]:
    """Returns the sorted keys of `files` that `source.names` includes and `source.exclude` does not."""
    if source.names is None and not source.exclude:
        return sorted(files)
    scene_index = SceneIndex(files)

    def resolve_names(option: str, names: Path | list[str]) -> set[str]:
        matches = {name: scene_index.find_scenes(name) for name in parse_name_list(names)}
        missing = [name for name in matches if not matches[name]]
        if missing and not (option == "exclude" and ALLOW_MISSING_MARKER in read_name_lines(names)):
            raise AdanecError(f"`{option}` lists images that it lacks: {format_names(missing)}")
        return set().union(*matches.values())

    included = set(files) if source.names is None else resolve_names("names", source.names)
    return sorted(included - resolve_names("exclude", source.exclude or []))
