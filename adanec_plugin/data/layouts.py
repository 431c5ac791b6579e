"""The file naming conventions of public datasets. A layout maps a file to its role and its scene name."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from posixpath import splitext

from ..photo_io.listing import normalize_unicode
from ..utils.errors import AdanecError, format_names

# The roles of a file: the input (`lq`), the ground truth (`gt`) and the reflection layer.
LQ_ROLE = "photo"
GT_ROLE = "truth"
REFLECTION_ROLE = "reflection"
# Role -> scene name -> files.
Roles = dict[str, dict[str, list[str]]]
# File path without extension -> (role, scene name), or None if the layout does not match it.
LayoutParser = Callable[[str], tuple[str, str] | None]


def build_layout_parser(pattern: str, **roles: str) -> LayoutParser:
    """Builds the parser of one layout.

    Args:
        pattern: A regular expression with three groups. The second is `({})` and matches a key of `roles`.
            The first and the third form the scene name.
        roles: Lowercase path component -> role.
    """
    expression = re.compile(pattern.format("|".join(roles)), re.IGNORECASE | re.DOTALL)

    def parse_stem(stem: str) -> tuple[str, str] | None:
        match = expression.fullmatch(stem)
        if not match:
            return None
        scene_name = (match[1] + match[3]).lstrip("/").rstrip("/-") or "scene"
        return roles[match[2].lower()], scene_name

    return parse_stem


DIRECTORY_PATTERN = r"(|.*/)({})/(.+)"
LAYOUTS: dict[str, LayoutParser] = {
    "layers": build_layout_parser(
        DIRECTORY_PATTERN,
        blended=LQ_ROLE,
        transmission_layer=GT_ROLE,
        reflection_layer=REFLECTION_ROLE,
        reflection=REFLECTION_ROLE,
    ),
    "input_gt": build_layout_parser(DIRECTORY_PATTERN, input=LQ_ROLE, gt=GT_ROLE, target=GT_ROLE),
    "lq_gt": build_layout_parser(DIRECTORY_PATTERN, lq=LQ_ROLE, gt=GT_ROLE),
    "nature_train": build_layout_parser(DIRECTORY_PATTERN, natural_i=LQ_ROLE, natural_t=GT_ROLE),
    "nature_test": build_layout_parser(DIRECTORY_PATTERN, testb=LQ_ROLE, testa1=GT_ROLE),
    "pools": build_layout_parser(DIRECTORY_PATTERN, traina1=GT_ROLE, traina2=REFLECTION_ROLE),
    "sir2": build_layout_parser(r"(|.*[/-])({})(?:-|$)([^/]*)", m=LQ_ROLE, g=GT_ROLE, r=REFLECTION_ROLE),
    "ceilnet": build_layout_parser(r"(.+)-({})()", input=LQ_ROLE, label1=GT_ROLE, label2=REFLECTION_ROLE),
    "photos": lambda stem: (LQ_ROLE, stem),
}
# The layouts that a file's own name selects, and that ordinary photos can therefore match by chance.
FILE_NAME_LAYOUTS = ("sir2", "ceilnet")


def assign_roles(files: Sequence[str], layout: str) -> Roles:
    """Groups `files` by role and scene name. Files that do not match `layout` are omitted."""
    roles: Roles = defaultdict(lambda: defaultdict(list))
    for file in files:
        if parsed := LAYOUTS[layout](normalize_unicode(splitext(file)[0])):
            role, scene_name = parsed
            roles[role][scene_name].append(file)
    return {role: dict(scenes) for role, scenes in roles.items()}


def detect_layout(files: Sequence[str], accepted: Sequence[str]) -> tuple[str, Roles]:
    """Returns the first matching layout of `accepted` or, if that is empty, the only matching layout."""
    candidates = {layout: assign_roles(files, layout) for layout in accepted or LAYOUTS}
    matching = [name for name, roles in candidates.items() if GT_ROLE in roles and len(roles) > 1]
    if len(matching) > 1 and not accepted:
        raise AdanecError(f"it contains several layouts ({format_names(matching)}); choose one with `layout`")
    if not matching and "photos" not in candidates:
        raise AdanecError(
            f"it has none of the layouts {format_names(accepted)}, which docs/data.md describes"
        )
    layout = matching[0] if matching else "photos"
    if layout in FILE_NAME_LAYOUTS and not accepted:
        reject_coincidental_match(files, layout, candidates[layout])
    return layout, candidates[layout]


def reject_coincidental_match(files: Sequence[str], layout: str, roles: Roles) -> None:
    """Raises if a third or more of `files` do not match `layout`, as among photos such as `shirt-m.jpg`."""
    matched_files = sorted(file for scenes in roles.values() for group in scenes.values() for file in group)
    if 3 * len(matched_files) <= 2 * len(files):
        raise AdanecError(
            f"only {len(matched_files)} of its {len(files)} images are named like pairs "
            f"({format_names(matched_files)}); set `layout` to {layout} or photos"
        )


def find_parallel_directories(names: Sequence[str]) -> list[str]:
    """Returns the top-level directories of `names` if there are two or three, with identical listings."""
    contents = defaultdict(set)
    for name in names:
        directory, _, relative_name = name.partition("/")
        contents[directory].add(relative_name)
    first, *others = contents.values()
    if len(contents) in (2, 3) and first != {""} and all(other == first for other in others):
        return list(contents)
    return []
