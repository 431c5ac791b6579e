"""AVIF. Pillow supports its metadata but only 8 bits; imagecodecs supports any bit depth but no EXIF."""

import math
import re
import struct
from fractions import Fraction
from typing import Any

import numpy as np
from PIL import AvifImagePlugin

from ..metadata import VIDEO_DESCRIPTION, Metadata, MetadataFilter
from ..picture import Picture
from ..tone import build_profile_tone, build_transfer_tone
from .base import PictureTransform, encode_with_pillow, validate_size
from .boxes import find_box, read_primary_properties
from .simple import PillowFormat

ENCODER_QUALITY = 97
ENCODER_SPEED = 8
# Color codes are H.273's (primaries, transfer characteristics).
NCLX_COLOR_CODES = re.compile(rb"(?<=colrnclx)\0(.)\0(.)", re.DOTALL)
UNSPECIFIED_CODE = 2
SRGB_LIKE_COLOR_CODES = {(1, 13), (2, 2), (1, 1), (2, 13), (1, 2)}
# Flags in the third byte of the av1C box.
HIGH_BIT_DEPTH_FLAG = 0x40
TWELVE_BIT_FLAG = 0x20
ATTACHMENT_DESCRIPTIONS = {
    b"tmap": "a gain map",
    b"auxiliary:depth": "a depth map",
    b"mpvd": VIDEO_DESCRIPTION,
}


def locate_clean_aperture(clap: bytes | None, height: int, width: int) -> tuple[slice, slice]:
    """Returns the displayed rows and columns of a stored image, from the body of its `clap` box, if any."""
    if clap is None:
        return slice(0, height), slice(0, width)
    values = struct.unpack(">4IiIiI", clap)
    if not all(values[1::2]):
        raise ValueError("its crop (the clap box) has a zero denominator")
    # The offsets are those of the aperture's center from the image's center.
    crop_width, crop_height, x_offset, y_offset = map(Fraction, values[::2], values[1::2])
    slices = []
    for side, length, offset in (height, crop_height, y_offset), (width, crop_width, x_offset):
        start = math.floor(offset + (side - length) / 2)
        stop = start + round(length)
        if not 0 <= start < stop <= side:
            raise ValueError("its crop (the clap box) is outside the image")
        slices.append(slice(start, stop))
    return slices[0], slices[1]


def find_attachments(data: bytes) -> list[str]:
    """Describes the attachments of an AVIF or HEIC file, which no available encoder can write."""
    header = bytes(find_box(data, b"meta"))
    return [
        description
        for signature, description in ATTACHMENT_DESCRIPTIONS.items()
        if signature in header or re.search(signature + rb"....ftyp", data, re.DOTALL)
    ]


class Avif(PillowFormat):
    """An AVIF still image of 8, 10 or 12 bits."""

    suffixes = (".avif",)
    signature = rb"....ftyp(avi[fs]|mif1.{4,20}avif)"
    pillow_class = AvifImagePlugin.AvifImageFile

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        clap = read_primary_properties(data).get(b"clap")
        self.aperture = locate_clean_aperture(clap, self.image.height, self.image.width)
        height, width = (axis.stop - axis.start for axis in self.aperture)
        self.size = validate_size(height, width, self.metadata.orientation)
        header = bytes(find_box(data, b"meta"))
        nclx_match = NCLX_COLOR_CODES.search(header)
        self.primaries_code = nclx_match[1][0] if nclx_match else UNSPECIFIED_CODE
        self.transfer_code = nclx_match[2][0] if nclx_match else UNSPECIFIED_CODE
        self.has_nonportable_color = (self.primaries_code, self.transfer_code) not in SRGB_LIKE_COLOR_CODES
        flags = header.partition(b"av1C")[2][2]
        if flags & HIGH_BIT_DEPTH_FLAG:
            self.bit_depth = 12 if flags & TWELVE_BIT_FLAG else 10
        else:
            self.bit_depth = 8

    def decode_picture(self, short_side: int | None = None) -> Picture:
        import imagecodecs

        samples = imagecodecs.avif_decode(self.data)[self.aperture]
        if self.bit_depth > 8:
            # Bit replication expands the samples to the full 16-bit range.
            samples = samples << (16 - self.bit_depth) | samples >> (2 * self.bit_depth - 16)
        profile = self.metadata.profile
        tone = build_profile_tone(profile) if profile else build_transfer_tone(self.transfer_code)
        return Picture.from_samples(samples, self.metadata.orientation, tone)

    def get_bit_depth(self, picture: Picture) -> int:
        return self.bit_depth

    def list_nonportable_records(self) -> list[str]:
        return find_attachments(self.data)

    def rewrite_file(self, transform: PictureTransform, metadata_filter: MetadataFilter) -> bytes:
        import imagecodecs

        metadata_filter.record_dropped(*self.list_nonportable_records())
        quality = 100 if metadata_filter.masked else ENCODER_QUALITY
        metadata = metadata_filter.filter_metadata(self.metadata)
        if self.bit_depth == 8:
            encoded = self.encode_file(transform(self.decode_picture()), metadata, quality)
            color_codes = bytes([0, self.primaries_code, 0, self.transfer_code])
            return NCLX_COLOR_CODES.sub(lambda _: color_codes, encoded, count=1)

        if metadata.exif or metadata.xmp:
            metadata_filter.record_dropped("the EXIF and XMP of an AVIF of over 8 bits")
        samples = transform(self.decode_picture()) >> (16 - self.bit_depth)
        settings: dict[str, Any] = {
            "bitspersample": self.bit_depth,
            "primaries": self.primaries_code,
            "transfer": self.transfer_code,
            "iccprofile": metadata.profile or None,
        }
        return bytes(imagecodecs.avif_encode(samples, quality, speed=ENCODER_SPEED, **settings))

    @classmethod
    def encode_file(cls, samples: np.ndarray, metadata: Metadata, quality: int = ENCODER_QUALITY) -> bytes:
        subsampling = "4:4:4" if samples.shape[2] > 1 else "4:0:0"
        return encode_with_pillow(
            samples, "AVIF", metadata, quality=quality, speed=ENCODER_SPEED, subsampling=subsampling
        )
