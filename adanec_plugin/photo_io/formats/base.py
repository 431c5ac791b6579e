"""The base class of the file formats, their size limits, and shared Pillow helpers."""

import io
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from PIL import Image, ImageCms

from ..exif import is_transposed
from ..metadata import Metadata, MetadataFilter
from ..picture import Picture
from ..pixels import from_float, to_float
from ..tone import get_profile_color_space

MAX_PIXELS = 250_000_000
MAX_PICTURES = 1000
# Maps a decoded picture to the (H, W, C) samples that replace it.
PictureTransform = Callable[[Picture], np.ndarray]


class ImageFile:
    """An image file with a parsed header. Unsupported or damaged contents raise ValueError with the reason.

    Attributes:
        suffixes: The format's file name suffixes, in lowercase.
        signature: A regular expression for the format's first bytes.
        size: Upright (height, width) of the primary image.
        metadata: Records of the primary image.
        count: Number of images that `rewrite_file` transforms.
        has_nonportable_color: Whether the color space is declared in a way that other formats cannot store.
        max_bit_depth: The most bits per sample that `encode_file` writes.
    """

    suffixes: ClassVar[tuple[str, ...]]
    signature: ClassVar[bytes]
    max_bit_depth: ClassVar[int] = 8

    size: tuple[int, int]
    metadata: Metadata
    count = 1
    has_nonportable_color = False

    def __init__(self, data: bytes) -> None:
        self.data = data

    def decode_picture(self, short_side: int | None = None) -> Picture:
        """Decodes the primary image. `short_side` allows a reduced scale with at least that short side."""
        raise NotImplementedError

    def rewrite_file(self, transform: PictureTransform, metadata_filter: MetadataFilter) -> bytes:
        """Encodes the file again, with `transform` applied to every image and its records filtered."""
        return self.encode_file(
            transform(self.decode_picture()), metadata_filter.filter_metadata(self.metadata)
        )

    def verify_structure(self) -> None:
        """Raises ValueError if the pixel data is incomplete, as far as that shows without decoding it."""

    def get_bit_depth(self, picture: Picture) -> int:
        """Returns the bits per sample that the file stores for its decoded `picture`."""
        return 8 * picture.samples.itemsize

    def get_portable_metadata(self) -> Metadata:
        """Returns the records for a file of another format."""
        return self.metadata

    def list_nonportable_records(self) -> list[str]:
        """Describes the contents, besides `metadata`, that a conversion to another format drops."""
        return []

    @classmethod
    def encode_file(cls, samples: np.ndarray, metadata: Metadata) -> bytes:
        """Encodes a new file from (H, W, C) gray or RGB `samples`, with or without alpha."""
        raise NotImplementedError


def validate_size(height: int, width: int, orientation: int = 1) -> tuple[int, int]:
    """Checks a stored size against `MAX_PIXELS`, and returns the upright (height, width)."""
    if height * width > MAX_PIXELS:
        raise ValueError(f"it has more than {MAX_PIXELS // 10**6} megapixels, which is the limit")
    return (width, height) if is_transposed(orientation) else (height, width)


def validate_count(picture_count: int) -> int:
    """Checks `picture_count` against `MAX_PICTURES`, and returns it."""
    if picture_count > MAX_PICTURES:
        raise ValueError(f"it has more than {MAX_PICTURES} images, which is the limit")
    return picture_count


def convert_to_gray_or_rgb(image: Image.Image, profile: bytes = b"") -> np.ndarray:
    """Returns 8-bit gray or RGB samples, with alpha if `image` has transparency.

    Lab is converted to sRGB, and so is CMYK, through `profile` if that is a CMYK ICC profile.
    """
    has_cmyk_profile = image.mode == "CMYK" and get_profile_color_space(profile).upper() == b"CMYK"
    if has_cmyk_profile or image.mode == "LAB":
        source_profile: Any = io.BytesIO(profile) if has_cmyk_profile else ImageCms.createProfile("LAB")
        srgb_profile = ImageCms.createProfile("sRGB")
        return np.asarray(ImageCms.profileToProfile(image, source_profile, srgb_profile, outputMode="RGB"))
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        mode += "A"
    return np.asarray(image if image.mode == mode else image.convert(mode))


def encode_with_pillow(samples: np.ndarray, format_name: str, metadata: Metadata, **settings: Any) -> bytes:
    """Encodes (H, W, C) `samples` at 8 bits. `format_name` and `settings` are passed to `Image.save`."""
    if samples.dtype != np.uint8:
        samples = from_float(to_float(samples))
    image = Image.fromarray(samples[..., 0] if samples.shape[2] == 1 else samples)
    buffer = io.BytesIO()
    image.save(buffer, format_name, **(metadata.to_pillow_info() | settings))
    return buffer.getvalue()
