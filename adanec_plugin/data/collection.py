"""Lists the image files of one dataset, matches them by name, and filters and validates them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from cachetools import LRUCache

from ..config.data import SourceOptions
from ..photo_io.reading import read_image_size, read_picture
from ..utils.errors import AdanecError, CorruptDataError, format_names
from .file_backends import LmdbBackend, open_backend
from .layouts import GT_ROLE, LQ_ROLE, REFLECTION_ROLE, detect_layout
from .selection import select_scenes, select_split

CACHE_BYTES = 256 << 20
DECODED_CACHE: LRUCache = LRUCache(CACHE_BYTES, lambda pixels: pixels.nbytes)


@dataclass(frozen=True)
class Scene:
    """The files that share one name, such as an `lq` image and its `gt`."""

    name: str
    # Role -> file name, relative to the root of the backend.
    files: dict[str, str]


class ImageCollection:
    """The selected scenes of one directory or LMDB.

    Args:
        label: The dataset name for error messages.
        source: The root, the layout and the selection options.
        splits: Further fractional ranges, applied in order after `source.split`.
    """

    def __init__(self, label: str, source: SourceOptions, *splits: tuple[float, float]) -> None:
        self.label = label
        backends = [open_backend(root) for root in source.root if root.is_dir()]
        if not backends:
            roots = " or ".join(map(str, source.root))
            raise AdanecError(f"Set '{label}' is missing: nothing at {roots}. {source.origin}".strip())
        self.backend = backends[0]
        # Unique per instance, so that the cache never returns images of files that were replaced earlier.
        self.cache_token = object()
        try:
            if isinstance(self.backend, LmdbBackend) and len(backends) > 1:
                changed_files = self.backend.find_differences(backends[1])
                if changed_files:
                    raise AdanecError(
                        f"{backends[1].root} has changed since it was packed "
                        f"({format_names(changed_files)}); pack it again"
                    )
            self.collect_scenes(source, [source.split, *splits])
        except AdanecError as error:
            raise self.create_error(str(error).rstrip(".")) from None

    def create_error(self, reason: str) -> AdanecError:
        """Returns an error that prefixes `reason` with the dataset name and root."""
        return AdanecError(f"Set '{self.label}' at {self.backend.root}: {reason}.")

    def collect_scenes(self, source: SourceOptions, splits: list[tuple[float, float]]) -> None:
        """Sets `layout`, `scenes`, `pool` (unpaired reflection sources) and `unused` (files with no role)."""
        all_files = self.backend.list_files()
        if not all_files:
            raise AdanecError("it is empty")
        self.layout, roles = detect_layout(all_files, source.layout)
        matched_files = {file for scenes in roles.values() for files in scenes.values() for file in files}
        self.unused = [file for file in all_files if file not in matched_files]
        # IBCLN pairs its two source pools at random, so their file names need not match.
        pool = roles.pop(REFLECTION_ROLE) if self.layout == "pools" else {}
        self.pool = [file for files in pool.values() for file in files]

        files_by_scene: dict[str, list[str]] = {}
        for scenes in roles.values():
            for name, files in scenes.items():
                files_by_scene.setdefault(name, []).extend(files)
        names = select_scenes(files_by_scene, source)
        for split in splits:
            names = select_split(names, split)
        if not names:
            raise AdanecError("`names`, `exclude` and `split` select no images")

        file_groups = (scenes.get(name, []) for scenes in roles.values() for name in names)
        duplicates = [" and ".join(files) for files in file_groups if len(files) > 1]
        if duplicates:
            raise AdanecError(f"these files share a name: {format_names(duplicates)}")
        self.scenes = [
            Scene(name, {role: scenes[name][0] for role, scenes in roles.items() if name in scenes})
            for name in names
        ]
        required_roles = (
            [role for role in (LQ_ROLE, GT_ROLE) if role in roles] if LQ_ROLE in roles else list(roles)
        )
        missing_file_errors = [
            f"{next(iter(scene.files.values()))} has no {role}"
            for scene in self.scenes
            for role in required_roles
            if role not in scene.files
        ]
        if missing_file_errors:
            raise AdanecError(format_names(missing_file_errors))

    def has_role(self, role: str) -> bool:
        """Returns whether every scene has a file with `role`."""
        return all(role in scene.files for scene in self.scenes)

    def list_files(self) -> list[str]:
        """Returns the files of the selected scenes and of the reflection pool."""
        return [*(file for scene in self.scenes for file in scene.files.values()), *self.pool]

    def compute_digest(self) -> str:
        """Hashes the names and contents of the selected files."""
        return self.backend.hash_files(self.list_files())

    def read_size(self, file: str) -> tuple[int, int]:
        """Returns (height, width) from the header of `file`."""
        return read_image_size(self.backend.get_source(file), self.backend.root / file)

    def find_size_mismatches(self) -> Iterator[str]:
        """Yields a message for each pair whose sizes differ, and for each unreadable header."""
        if not (self.has_role(LQ_ROLE) and self.has_role(GT_ROLE)):
            return
        for scene in self.scenes:
            try:
                lq_height, lq_width = self.read_size(scene.files[LQ_ROLE])
                gt_height, gt_width = self.read_size(scene.files[GT_ROLE])
            except AdanecError as error:
                yield str(error).rstrip(".")
                continue
            if (lq_height, lq_width) != (gt_height, gt_width):
                yield (
                    f"{scene.files[LQ_ROLE]} is {lq_width}×{lq_height} but its truth is "
                    f"{gt_width}×{gt_height}"
                )

    def read_image(self, file: str, short_side: int | None = None) -> np.ndarray:
        """Decodes `file` to H×W×3 pixels. `short_side` allows decoding at a reduced size."""
        try:
            return read_picture(self.backend.get_source(file), self.backend.root / file, short_side).pixels
        except AdanecError as error:
            raise CorruptDataError(str(error), str(self.backend.root)) from None

    def read_cached(self, file: str, short_side: int | None) -> np.ndarray:
        """Calls `read_image` through an LRU cache, because training reads the same files repeatedly."""
        key = self.cache_token, file, short_side
        pixels = DECODED_CACHE.get(key)
        if pixels is None:
            pixels = self.read_image(file, short_side)
            if pixels.nbytes < CACHE_BYTES:
                DECODED_CACHE[key] = pixels
        return pixels
