"""For `adanec data check`: dataset statistics, unreadable files, and a preview of training samples."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image, ImageDraw
from tqdm import tqdm

from ..photo_io.pixels import from_float, resize_image
from ..utils.errors import AdanecError
from .collection import ImageCollection
from .layouts import GT_ROLE, LQ_ROLE, REFLECTION_ROLE
from .samples import Sample

INSPECTION_COLUMNS = ["Set", "Layout", "Scenes", "Holds", "Short side", "Other images"]
THUMBNAIL_SIZE = 160
CAPTION_HEIGHT = 16


def inspect_collection(collection: ImageCollection) -> tuple[list[str], list[str]]:
    """Returns a table row for `INSPECTION_COLUMNS`, and the error messages of unreadable files."""

    def read_short_side(file: str) -> int | str:
        try:
            # Decode the file, because its header does not reveal truncation.
            collection.read_image(file, 64)
            return min(collection.read_size(file))
        except AdanecError as error:
            return str(error)

    files = collection.list_files()
    with ThreadPoolExecutor(4) as pool:
        pending = pool.map(read_short_side, files)
        results = list(tqdm(pending, collection.label, len(files), leave=False, disable=None))
    short_sides = [result for result in results if isinstance(result, int)] or [0]
    errors = [result for result in results if isinstance(result, str)]
    roles = [
        role
        for role in (LQ_ROLE, GT_ROLE, REFLECTION_ROLE)
        if collection.has_role(role) or (role == REFLECTION_ROLE and collection.pool)
    ]
    row = [
        collection.label,
        collection.layout,
        str(len(collection.scenes)),
        ", ".join(roles),
        f"{min(short_sides)}–{max(short_sides)}",
        str(len(collection.unused)),
    ]
    return row, errors


def draw_contact_sheet(samples_by_set: Mapping[str, Sequence[Sample]]) -> np.ndarray:
    """Returns an H×W×3 uint8 image with one row per set, which shows each `lq` above its `gt`."""
    row_height = CAPTION_HEIGHT + 2 * THUMBNAIL_SIZE
    sheet = Image.new(
        "RGB",
        (THUMBNAIL_SIZE * max(map(len, samples_by_set.values())), row_height * len(samples_by_set)),
        "white",
    )
    for row, (name, samples) in enumerate(samples_by_set.items()):
        ImageDraw.Draw(sheet).text((2, row * row_height + 2), name, "black")
        for column, sample in enumerate(samples):
            layers = [
                resize_image(from_float(image), THUMBNAIL_SIZE, THUMBNAIL_SIZE)
                for image in (sample.lq, sample.gt)
                if image is not None
            ]
            sheet.paste(
                Image.fromarray(np.vstack(layers)),
                (column * THUMBNAIL_SIZE, row * row_height + CAPTION_HEIGHT),
            )
    return np.asarray(sheet)
