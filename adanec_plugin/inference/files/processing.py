"""Processing of one image file: decoding, layer separation, and encoding of its outputs."""

import json
import math
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

import cv2
import numpy as np

from ...photo_io.formats import ImageFile
from ...photo_io.formats.base import PictureTransform
from ...photo_io.metadata import Metadata, MetadataFilter
from ...photo_io.picture import Picture
from ...photo_io.pixels import from_float, limit_short_side, to_float
from ...photo_io.reading import read_picture, wrap_decoder_errors
from ...photo_io.writing import convert_format, verify_output
from ...utils.errors import AdanecError, is_out_of_memory
from ..arrays import Layers
from .gallery import PREVIEW_TYPES, encode_previews
from .summary import ImageSummary

COMPARISON_SHORT_SIDE = 1024
# (H×W×3 RGB pixels, whether to compute the reflection layer) -> their layers.
SeparateFunction = Callable[[np.ndarray, bool], Layers]


class UnchangedImage(AdanecError):
    """Aborts the re-encoding of a file that is to be copied byte for byte."""


def compute_residual_rms(pixels: np.ndarray, transmission: np.ndarray) -> float:
    """Returns the root mean square difference of two H×W×3 images, estimated on a subsampled grid."""
    stride = max(min(pixels.shape[:2]) // 256, 1)
    lq, output = (
        to_float(np.ascontiguousarray(image[::stride, ::stride])) for image in (pixels, transmission)
    )
    return math.sqrt(cv2.norm(lq, output, cv2.NORM_L2SQR) / lq.size)


def get_color_profile(file: ImageFile, picture: Picture) -> bytes:
    """Returns the ICC profile that describes `picture.pixels`, or b"" if there is none."""
    return b"" if picture.tone else file.metadata.profile


def encode_comparison(
    file: ImageFile, output_format: type[ImageFile], picture: Picture, transmission: np.ndarray
) -> bytes:
    """Encodes `picture` and its H×W×3 `transmission` side by side in `output_format`."""
    halves = [
        from_float(to_float(limit_short_side(picture.composite_on_white(image), COMPARISON_SHORT_SIDE)))
        for image in (picture.pixels, transmission)
    ]
    # Comparison images are meant for sharing, so they contain no camera or GPS metadata.
    return output_format.encode_file(
        np.ascontiguousarray(np.hstack(halves)[..., : picture.color_count]),
        Metadata(profile=get_color_profile(file, picture)),
    )


def process_file(
    file: ImageFile,
    display_name: object,
    separate_layers: SeparateFunction,
    output_types: Collection[str] = ("clean",),
    output_format: type[ImageFile] | None = None,
    strip_private: bool = False,
    has_mask: bool = False,
) -> tuple[Mapping[str, bytes], ImageSummary]:
    """Removes the reflections from every picture in `file`, and encodes the outputs.

    Args:
        file: The input file.
        display_name: Identifies the file in error messages.
        separate_layers: Runs the model on one picture.
        output_types: The outputs to encode, as in `Job.output_paths`.
        output_format: The format of the output images. The default is that of `file`.
        strip_private: Keep only the metadata needed to display the image.
        has_mask: Only part of the image changes, so a lossy format should preserve the rest.

    Returns:
        Output type -> encoded data, and the file's summary.
    """
    outputs: dict[str, bytes] = {}
    summary = ImageSummary()
    metadata_filter = MetadataFilter(strip_private, has_mask)
    output_format = output_format or type(file)
    is_same_format = output_format is type(file)
    can_copy_input = is_same_format and not strip_private
    reflections: list[Any] = []
    is_file_unchanged = True

    def remove_reflection(picture: Picture) -> np.ndarray:
        nonlocal is_file_unchanged
        try:
            layers = separate_layers(picture.pixels, "reflection" in output_types)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            reason = error if isinstance(error, AdanecError) else f"the model failed on it: {error!r}"
            raise AdanecError(f"{display_name}: {reason}") from error
        transmission = layers.transmission
        is_picture_unchanged = transmission is picture.pixels
        is_file_unchanged = is_file_unchanged and is_picture_unchanged
        summary.clear = summary.clear and layers.clear
        is_main_picture = not reflections
        if is_main_picture:
            summary.size = list(transmission.shape[:2])
            summary.weights = layers.weights
            summary.found = compute_residual_rms(picture.pixels, transmission)
            if PREVIEW_TYPES[0] in output_types:
                icc_profile = get_color_profile(file, picture)
                before, after = map(picture.composite_on_white, (picture.pixels, transmission))
                outputs.update(encode_previews(before, after, icc_profile))
            if "compare" in output_types:
                outputs["compare"] = encode_comparison(file, output_format, picture, transmission)
            outputs["weights"] = (json.dumps(layers.weights, indent=1) + "\n").encode()
        reflections.append(layers.reflection)
        if is_picture_unchanged and can_copy_input and file.count == 1:
            raise UnchangedImage
        return picture.convert_to_samples(transmission)

    def encode_output(transform: PictureTransform, metadata_filter: MetadataFilter) -> bytes:
        if is_same_format:
            data = file.rewrite_file(transform, metadata_filter)
        else:
            data = convert_format(file, output_format, transform, metadata_filter)
        verify_output(data, output_format, file.size, file.count)
        return data

    with wrap_decoder_errors(display_name, "read" if is_same_format else "converted"):
        with suppress(UnchangedImage):
            outputs["clean"] = encode_output(remove_reflection, metadata_filter)
        if is_file_unchanged and can_copy_input:
            outputs["clean"] = file.data
        else:
            summary.dropped = list(metadata_filter.dropped)
            summary.uncleaned = list(metadata_filter.uncleaned)
        if "reflection" in output_types:
            outputs["reflection"] = encode_output(
                lambda picture: picture.convert_to_samples(reflections.pop(0)), MetadataFilter(private=True)
            )
    return outputs, summary


def compute_written_pixels(file: ImageFile, separate_layers: SeparateFunction) -> np.ndarray:
    """Returns the decoded H×W×3 pixels of the output that `adanec remove` writes for `file`."""
    outputs, _ = process_file(file, "The photo", separate_layers)
    return read_picture(outputs["clean"]).pixels
