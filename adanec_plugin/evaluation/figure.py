"""A paper's comparison figure: for each image, the methods' outputs, enlarged crops and error maps."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import matplotlib
import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from ..photo_io.pixels import from_float, limit_short_side

# Lengths are in inches.
PANEL_WIDTH = 1.8
GAP = 0.04
TEXT_HEIGHT = 0.2
COLORBAR_HEIGHT = 0.5
# A taller image is drawn narrower than its panel.
MAX_ASPECT_RATIO = 1.5
DOTS_PER_INCH = 250
# A panel keeps this many pixels on its short side, so that memory does not grow with the photos' size.
PANEL_SHORT_SIDE = 512
# The default crop is enlarged by this factor.
MAGNIFICATION = 4
ERROR_PERCENTILE = 99
ERROR_COLORMAP = "magma"
STYLE: Any = {"font.size": 8, "pdf.fonttype": 42, "text.parse_math": False, "text.usetex": False}
# Left, top, width and height, in pixels.
Box = tuple[int, int, int, int]


@dataclass
class Panel:
    """One method's result for one image, reduced to the size at which it is drawn."""

    image: np.ndarray
    crop: np.ndarray
    # The mean absolute error of each pixel, from 0 to 255.
    error_map: np.ndarray
    caption: str


@dataclass
class FigureRow:
    """The panels of one image. The last one is its ground truth."""

    panels: list[Panel]
    # The height and width that `box` refers to.
    size: tuple[int, int]
    box: Box


def compute_error_map(image: np.ndarray, gt: np.ndarray) -> np.ndarray:
    """Returns the H×W mean absolute difference of two H×W×3 images in [0, 1], from 0 to 255."""
    return cv2.transform(cv2.absdiff(image, gt), np.full((1, 3), 85, np.float32))


def find_largest_error(image: np.ndarray, gt: np.ndarray) -> Box:
    """Returns the crop, of the images' aspect ratio, in which `image` differs most from `gt`."""
    height, width = (max(side // MAGNIFICATION, 1) for side in gt.shape[:2])
    means = cv2.blur(compute_error_map(image, gt), (width, height), anchor=(0, 0))
    means = means[: gt.shape[0] - height + 1, : gt.shape[1] - width + 1]
    top, left = np.unravel_index(means.argmax(), means.shape)
    return int(left), int(top), width, height


def build_panel(image: np.ndarray, gt: np.ndarray, box: Box, caption: str) -> Panel:
    """Builds the panel of the H×W×3 float `image`."""
    left, top, width, height = box
    small_image, small_crop = (
        limit_short_side(from_float(pixels), PANEL_SHORT_SIDE).copy()
        for pixels in (image, image[top : top + height, left : left + width])
    )
    error_map = cv2.resize(
        compute_error_map(image, gt), small_image.shape[1::-1], interpolation=cv2.INTER_AREA
    )
    return Panel(small_image, small_crop, error_map, caption)


def draw_figure(rows: Sequence[FigureRow], labels: Sequence[str]) -> Figure:
    """Lays out `rows` under one column for each of `labels`. All error maps share one color scale."""
    errors = np.concatenate([panel.error_map.ravel() for row in rows for panel in row.panels[:-1]])
    error_scale = Normalize(0, max(np.percentile(errors, ERROR_PERCENTILE), 1))
    heights = [
        [
            PANEL_WIDTH * min(ratio, MAX_ASPECT_RATIO)
            for ratio in (row.size[0] / row.size[1], row.box[3] / row.box[2])
        ]
        for row in rows
    ]
    total_height = TEXT_HEIGHT + COLORBAR_HEIGHT
    total_height += sum(2 * image + crop + 3 * GAP + TEXT_HEIGHT for image, crop in heights)
    total_width = len(labels) * (PANEL_WIDTH + GAP) + GAP
    figure = Figure((total_width, total_height))

    def add_axes(left: float, top: float, width: float, height: float) -> matplotlib.axes.Axes:
        bottom = 1 - (top + height) / total_height
        return figure.add_axes((left / total_width, bottom, width / total_width, height / total_height))

    def add_text(left: float, top: float, text: str) -> None:
        x, y = (left + PANEL_WIDTH / 2) / total_width, 1 - (top + TEXT_HEIGHT / 2) / total_height
        label = figure.text(x, y, text, ha="center", va="center")
        text_width = label.get_window_extent().width / figure.dpi
        label.set_fontsize(float(label.get_fontsize()) * min(PANEL_WIDTH / max(text_width, GAP), 1))

    for column, label in enumerate(labels):
        left = GAP + column * (PANEL_WIDTH + GAP)
        add_text(left, 0, label)
        top = TEXT_HEIGHT
        for row, (image_height, crop_height) in zip(rows, heights):
            panel = row.panels[column]
            image_axes = add_axes(left, top, PANEL_WIDTH, image_height)
            image_axes.imshow(panel.image, extent=(0, row.size[1], row.size[0], 0))
            image_axes.add_patch(Rectangle(row.box[:2], *row.box[2:], fill=False, color="red", linewidth=0.8))
            top += image_height + GAP
            add_axes(left, top, PANEL_WIDTH, crop_height).imshow(panel.crop, interpolation="nearest")
            top += crop_height + GAP
            if panel is not row.panels[-1]:
                error_axes = add_axes(left, top, PANEL_WIDTH, image_height)
                error_axes.imshow(panel.error_map, ERROR_COLORMAP, error_scale)
            top += image_height
            add_text(left, top, panel.caption)
            top += TEXT_HEIGHT + GAP
    for axes in figure.axes:
        axes.set_axis_off()
    colorbar_axes = add_axes(total_width / 4, top + GAP, total_width / 2, 2 * GAP)
    figure.colorbar(
        ScalarMappable(error_scale, ERROR_COLORMAP),
        colorbar_axes,
        orientation="horizontal",
        extend="max",
        label="Mean absolute error, of 255",
    )
    return figure


def render_figure(rows: Sequence[FigureRow], labels: Sequence[str], file_format: str) -> bytes:
    """Returns the figure as a file in `file_format`, such as "pdf"."""
    buffer = io.BytesIO()
    with matplotlib.rc_context(STYLE):
        draw_figure(rows, labels).savefig(buffer, format=file_format, dpi=DOTS_PER_INCH)
    return buffer.getvalue()
