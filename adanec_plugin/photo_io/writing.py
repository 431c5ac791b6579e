"""Writing of new image files, and conversion of an edited image to another format."""

from pathlib import Path

import numpy as np

from ..utils.errors import AdanecError, format_names
from ..utils.files import write_bytes
from .formats import FORMATS_BY_SUFFIX, Bmp, ImageFile
from .formats.base import PictureTransform
from .metadata import Metadata, MetadataFilter
from .pixels import from_float


def get_format(path: Path) -> type[ImageFile]:
    """Returns the format for the suffix of `path`."""
    format_class = FORMATS_BY_SUFFIX.get(path.suffix.lower())
    if format_class is None:
        raise AdanecError(f"{path} must end in one of {format_names(FORMATS_BY_SUFFIX, 20)}.")
    return format_class


def convert_format(
    image_file: ImageFile,
    format_class: type[ImageFile],
    transform: PictureTransform,
    metadata_filter: MetadataFilter,
) -> bytes:
    """Applies `transform` to the image in `image_file`, and encodes the result as `format_class`.

    Raises:
        ValueError: The conversion would lose further images, extra channels or the color space.
    """
    picture = image_file.decode_picture()
    metadata = metadata_filter.filter_metadata(image_file.get_portable_metadata())
    extra_channels = picture.samples[..., picture.color_count :]
    loses_color_space = (
        image_file.has_nonportable_color
        or picture.needs_conversion
        or (format_class is Bmp and metadata.profile)
    )
    if image_file.count > 1 or loses_color_space or extra_channels.shape[2] > 1:
        format_name = format_class.__name__.upper()
        raise ValueError(
            f"as {format_name} it would lose images, channels or its color space; keep its format"
        )

    nonportable_records = image_file.list_nonportable_records()
    if not metadata_filter.private:
        metadata_filter.record_dropped(*nonportable_records)
    if format_class is Bmp and (metadata.exif or metadata.xmp):
        metadata_filter.record_dropped("EXIF and XMP")

    if image_file.get_bit_depth(picture) > format_class.max_bit_depth:
        metadata_filter.record_dropped(f"the bit depth beyond {format_class.max_bit_depth} bits")

    samples = transform(picture)
    is_opaque = (extra_channels == np.iinfo(extra_channels.dtype).max).all()
    if is_opaque:
        samples = np.ascontiguousarray(samples[..., : picture.color_count])
    return format_class.encode_file(samples, metadata)


def verify_output(data: bytes, format_class: type[ImageFile], size: tuple[int, int], count: int) -> None:
    """Raises ValueError unless `data` opens with `count` images, and the first has the upright `size`."""
    try:
        output_file = format_class(data)
        output_file.verify_structure()
    except Exception as error:
        raise ValueError(f"its output would not open ({error})") from error
    if (output_file.size, output_file.count) != (size, count):
        raise ValueError(
            f"its output would have {output_file.count} images of {output_file.size} pixels, "
            f"not {count} of {size}"
        )


def write_image(path: Path, pixels: np.ndarray) -> None:
    """Writes (H, W, 3) RGB `pixels`, uint8 or floats in [0, 1], in the format of the suffix of `path`."""
    samples = from_float(pixels) if pixels.dtype.kind == "f" else pixels
    write_bytes(path, get_format(path).encode_file(samples, Metadata()))
