"""The ground truth of `score` and `figure`: a directory of images, or a dataset in any layout."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from posixpath import commonpath, dirname, splitext

from ..data.file_backends import DirectoryBackend
from ..data.layouts import FILE_NAME_LAYOUTS, GT_ROLE, LAYOUTS, LQ_ROLE, Roles, assign_roles
from ..photo_io.listing import normalize_unicode
from ..utils.errors import AdanecError, format_names, raise_if_any
from .output_directory import OutputDirectory

# The name of a public test set -> the pattern of its directory, in lowercase without separators.
PUBLIC_SET_PATTERNS = {
    "solid": r"solid(object)?s?(dataset)?",
    "postcard": r"postcards?(dataset)?",
    "wild": r"wild(scene)?s?(dataset)?",
    "real20": r"real20(420)?",
    "nature20": r"nature(20)?",
}


@dataclass
class Reference:
    """The files of one scene. Without ground truth, it has only a name."""

    name: str
    subset: str
    gt_path: Path | None = None
    lq_path: Path | None = None
    # The path of the input in its dataset, without the extension. `adanec remove` keeps it.
    lq_name: str | None = None

    def find_output_name(self, directory: OutputDirectory) -> str:
        """Returns the name of this scene's output in `directory`: its input's if present, or else its own."""
        return self.lq_name if self.lq_name in directory.files else self.name


def find_public_set(path_parts: Sequence[str]) -> str | None:
    """Returns the public test set that the last matching one of `path_parts` is the directory of."""
    for part in reversed(path_parts):
        for name, pattern in PUBLIC_SET_PATTERNS.items():
            if re.fullmatch(pattern, re.sub(r"[\W_]", "", part.lower())):
                return name
    return None


def find_paired_layouts(files: Sequence[str], notes: list[str]) -> dict[str, Roles]:
    """Returns the layouts in which `files` have pairs. A bundle's subsets may differ in their layouts."""
    roles_by_layout = {}
    for layout in LAYOUTS:
        roles = assign_roles(files, layout)
        if not roles.get(GT_ROLE, {}).keys() & roles.get(LQ_ROLE, {}).keys():
            continue
        if layout in FILE_NAME_LAYOUTS:
            # Ordinary photos can match these by chance, but then most files beside them do not.
            directories = {dirname(group[0]) for group in roles[GT_ROLE].values()}
            matched_count = sum(len(scenes) for scenes in roles.values())
            if 3 * matched_count <= 2 * sum(dirname(file) in directories for file in files):
                continue
        roles_by_layout[layout] = roles
    if {"nature_test", "nature_train"} <= roles_by_layout.keys():
        del roles_by_layout["nature_train"]
        notes.append("Nature's training pairs are not scored.")
    return roles_by_layout


def list_dataset_references(root: Path, layout: str, roles: Roles, notes: list[str]) -> Iterator[Reference]:
    """Yields the scenes with ground truth of one `layout` under `root`."""
    duplicates = [" and ".join(group) for scenes in roles.values() for group in scenes.values() if group[1:]]
    if duplicates:
        raise AdanecError(f"In {root}, these files share a name: {format_names(duplicates)}.")
    if unpaired_names := sorted(roles[LQ_ROLE].keys() - roles[GT_ROLE].keys()):
        notes.append(
            f"These inputs have no ground truth, and are not scored: {format_names(unpaired_names)}."
        )
    root_parts = Path(os.path.abspath(root)).parts
    for name, [gt_file] in sorted(roles[GT_ROLE].items()):
        if layout in FILE_NAME_LAYOUTS:
            # SIR²'s scenes are at any depth below the directory of their subset.
            subset = find_public_set([*root_parts[-2:], *gt_file.split("/")[:-1]]) or root_parts[-1]
        else:
            # The scene's name lacks only the directory of the role, whose parent is the subset.
            directories = commonpath([dirname(name), gt_file])
            subset = directories or root_parts[-1]
            subset = find_public_set(subset.split("/")[-1:]) or subset
        reference = Reference(name, subset, root / gt_file)
        for lq_file in roles[LQ_ROLE].get(name, ()):
            reference.lq_path = root / lq_file
            reference.lq_name = normalize_unicode(splitext(lq_file)[0])
        yield reference


def find_input_directory(gt_path: Path) -> Path | None:
    """Returns the sibling of `gt_path` that a layout pairs with it, such as `blended`."""
    gt_path = Path(os.path.abspath(gt_path))
    siblings = [f"{path.name}/image.png" for path in gt_path.parent.iterdir() if path.is_dir()]
    for layout in LAYOUTS:
        roles = assign_roles(siblings, layout)
        if f"{gt_path.name}/image.png" in roles.get(GT_ROLE, {}).get("image", ()) and LQ_ROLE in roles:
            return (gt_path.parent / roles[LQ_ROLE]["image"][0]).parent
    return None


def list_references(root: Path, notes: list[str]) -> list[Reference]:
    """Returns the scenes under `root`, sorted within each subset. It adds to `notes` what it leaves out."""
    roles_by_layout = find_paired_layouts(DirectoryBackend(root).list_files(), notes)
    references = [
        reference
        for layout, roles in roles_by_layout.items()
        for reference in list_dataset_references(root, layout, roles, notes)
    ]
    if len({reference.name for reference in references}) < len(references):
        raise AdanecError(
            f"{root} has scenes of the same name in the layouts {format_names(roles_by_layout)}; "
            "name the directory of one ground truth."
        )
    if references:
        return references
    directory = OutputDirectory(root)
    raise_if_any(directory.find_errors(directory.files), "")
    subset = Path(os.path.abspath(root)).name
    return [Reference(name, subset, directory.get_path(name)) for name in directory.files]


def find_output_errors(directory: OutputDirectory, references: Sequence[Reference]) -> Iterator[str]:
    """Yields the errors in matching the images of `directory` to `references`."""
    names = [reference.find_output_name(directory) for reference in references]
    # The output for a dataset's whole tree also has cleaned copies of its other layers.
    is_dataset = any(reference.lq_path for reference in references)
    return directory.find_errors(names, reject_unexpected=not is_dataset)
