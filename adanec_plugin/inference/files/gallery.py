"""The report of `adanec remove`: an HTML page with comparison sliders, its preview images, and a CSV file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from ...photo_io.formats.base import encode_with_pillow
from ...photo_io.metadata import Metadata
from ...photo_io.pixels import from_float, to_float
from ...utils.files import hash_value
from ...utils.tables import format_csv
from ...utils.templates import render_template
from .summary import ImageSummary

REPORT_FILE_NAMES = ("report.html", "report.csv")
PREVIEW_DIRECTORY = "report"
PREVIEW_TYPES = ("before", "after", "removed")
PREVIEW_LONG_SIDE = 960


@dataclass
class GalleryEntry(ImageSummary):
    """One input in the report.

    Attributes:
        name: The output's path relative to the output directory, with forward slashes.
        error_message: Empty unless the input failed.
        inputs_key: A hash of the inputs of the command that produced this entry.
    """

    name: str = ""
    error_message: str = ""
    inputs_key: str = ""

    @property
    def notes(self) -> list[str]:
        dropped = [f"dropped {description}" for description in self.dropped]
        return dropped + [f"did not clean {description}" for description in self.uncleaned]

    @property
    def status(self) -> str:
        if self.error_message:
            return "failed"
        return "untouched" if self.clear else "cleaned"

    def get_preview_name(self, preview_type: str) -> str:
        """Returns the URL of a preview, relative to the report."""
        return build_preview_name(Path(self.name), preview_type)


def build_preview_name(relative_path: Path, preview_type: str) -> str:
    """Returns a preview's path in the output directory. It is a hash, so it needs no URL escaping."""
    return f"{PREVIEW_DIRECTORY}/{hash_value(relative_path.as_posix())[:16]}-{preview_type}.jpg"


def encode_previews(pixels: np.ndarray, transmission: np.ndarray, icc_profile: bytes) -> dict[str, bytes]:
    """Returns preview type -> JPEG data, for the H×W×3 input `pixels` and its `transmission`."""
    scale = min(PREVIEW_LONG_SIDE / max(pixels.shape[:2]), 1)
    size = [max(round(side * scale), 1) for side in pixels.shape[1::-1]]
    before, after = (
        from_float(to_float(cv2.resize(image, size, interpolation=cv2.INTER_AREA)))
        for image in (pixels, transmission)
    )
    is_rgb_profile = icc_profile[16:20] == b"RGB "
    metadata = Metadata(profile=icc_profile if is_rgb_profile else b"")
    return {
        preview_type: encode_with_pillow(image, "JPEG", metadata, quality=88)
        for preview_type, image in zip(PREVIEW_TYPES, (before, after, cv2.subtract(before, after)))
    }


def render_gallery(entries: Sequence[GalleryEntry]) -> dict[str, str]:
    """Returns file name -> text, for each of `REPORT_FILE_NAMES`."""
    entries = sorted(entries, key=lambda entry: (entry.status, -entry.found, entry.name))
    domains = list(dict.fromkeys(domain for entry in entries for domain in entry.weights))
    weight_columns = [f"weight_{domain}" for domain in domains]
    header = ["photo", "status", "height", "width", "reflection", *weight_columns, "note"]
    rows = [
        [
            entry.name,
            entry.status,
            *(entry.size or ("", "")),
            None if entry.error_message else round(entry.found, 5),
            *(round(entry.weights[domain], 4) if domain in entry.weights else None for domain in domains),
            entry.error_message or "; ".join(entry.notes),
        ]
        for entry in entries
    ]
    entries_by_status = {
        status: [entry for entry in entries if entry.status == status]
        for status in ("cleaned", "untouched", "failed")
    }
    html = render_template("inference/files/gallery.html", **entries_by_status)
    return dict(zip(REPORT_FILE_NAMES, [html, format_csv([header, *rows])]))
