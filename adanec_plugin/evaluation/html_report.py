"""The self-contained report.html of a test."""

import base64
from typing import Any

import numpy as np

from ..photo_io.formats import Jpeg
from ..photo_io.metadata import Metadata
from ..photo_io.pixels import from_float, limit_short_side
from ..utils.tables import Table
from ..utils.templates import render_template
from .main_table import get_row_label
from .records import Results

THUMBNAIL_SHORT_SIDE = 256


def encode_thumbnail(image: np.ndarray) -> str:
    """Returns a JPEG thumbnail of the H×W×3 float `image`, as a data URL."""
    jpeg = Jpeg.encode_file(limit_short_side(from_float(image), THUMBNAIL_SHORT_SIDE), Metadata())
    return "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()


def render_report(results: Results, tables: list[Table], summary: dict[str, Any]) -> str:
    """Returns HTML with the verdict and notes of `summary`, the `tables`, and the thumbnails of `results`."""
    return render_template(
        "evaluation/report.html", results=results, tables=tables, summary=summary, get_row_label=get_row_label
    )
