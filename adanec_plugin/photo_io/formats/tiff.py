"""TIFF, through tifffile. Pillow converts the CMYK, Lab, palette and subsampled YCbCr pages."""

import io
import math
import struct
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import tifffile
from PIL import TiffImagePlugin
from tifffile import COMPRESSION, DATATYPE, EXTRASAMPLE, PHOTOMETRIC, RESUNIT

from .. import exif
from ..metadata import COLOR_SPACE_DESCRIPTION, THUMBNAIL_DESCRIPTION, Metadata, MetadataFilter
from ..picture import Picture, apply_orientation, count_color_channels
from ..tone import ToneCurve, build_linear_tone, build_profile_tone, get_profile_color_space
from .base import (
    MAX_PICTURES,
    MAX_PIXELS,
    ImageFile,
    PictureTransform,
    convert_to_gray_or_rgb,
    validate_count,
    validate_size,
)

GRAY_PHOTOMETRICS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
CONVERTED_PHOTOMETRICS = (PHOTOMETRIC.SEPARATED, PHOTOMETRIC.CIELAB)
PILLOW_PHOTOMETRICS = (*CONVERTED_PHOTOMETRICS, PHOTOMETRIC.YCBCR, PHOTOMETRIC.PALETTE)
# A page with any other compression is written with Deflate.
PRESERVED_COMPRESSIONS = (
    COMPRESSION.NONE,
    COMPRESSION.LZW,
    COMPRESSION.PACKBITS,
    COMPRESSION.LZMA,
    COMPRESSION.ZSTD,
)

X_RESOLUTION_TAG = 282
SOFTWARE_TAG = 305
XMP_TAG = 700
IPTC_TAG = 33723
PHOTOSHOP_TAG = 34377
ICC_PROFILE_TAG = 34675
PHOTOSHOP_LAYERS_TAG = 37724
DNG_VERSION_TAG = 50706
# tifffile writes these pointer tags only if they are given by name.
POINTER_TAG_NAMES = {exif.EXIF_IFD: "ExifTag", exif.GPS_IFD: "GPSTag"}
# Tags that describe the layout of the input's pixels, and those that are written by name.
UNCOPIED_TAGS = {
    *range(254, 269),
    273,
    274,
    *range(277, 285),
    *range(288, 297),
    301,
    317,
    *range(320, 344),
    347,
    400,
    *range(512, 533),
    *range(32995, 32999),
    SOFTWARE_TAG,
    ICC_PROFILE_TAG,
    PHOTOSHOP_LAYERS_TAG,
    exif.INTEROPERABILITY_IFD,
    *POINTER_TAG_NAMES,
}
NON_EXIF_TAGS = (UNCOPIED_TAGS - {SOFTWARE_TAG}) | {XMP_TAG, IPTC_TAG, PHOTOSHOP_TAG}

# In a classic TIFF directory entry, the value follows the code, the type and the count.
VALUE_FIELD_OFFSET = 8
# A maker note may hold absolute offsets into itself, so it keeps its position if it ends within this limit.
MAX_RESERVED_OFFSET = 1 << 22
MAX_PADDED_TILE_SAMPLES = 1 << 26
MOVED_NOTE_DESCRIPTION = "whatever in a maker's note depends on its place in the file"


def is_picture(page: Any) -> bool:
    """Returns whether a page is a full-resolution image, not a preview or a mask."""
    return not (page.is_reduced or page.is_mask)


def read_orientation(page: Any) -> int:
    """Returns a page's orientation code from its tag, or else from its XMP as Pillow does, or else 1."""
    xmp = page.tags.valueof(XMP_TAG)
    xmp_orientation = Metadata(xmp=xmp if isinstance(xmp, bytes) else b"").orientation
    return int(page.tags.valueof(exif.ORIENTATION, xmp_orientation))


def needs_pillow(page: Any) -> bool:
    """Returns whether Pillow must decode a page. tifffile's JPEG decoder converts YCbCr to RGB itself."""
    decodes_to_rgb = page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG
    return (
        page.photometric in PILLOW_PHOTOMETRICS and not decodes_to_rgb
    ) or page.compression == COMPRESSION.OJPEG


def validate_dimensions(page: Any) -> None:
    """Raises ValueError unless the sizes of a page and of its tiles are integers within the limits."""
    tile_shape = page.tilelength, page.tilewidth, page.tiledepth
    if not all(isinstance(size, int) for size in (*page.shaped, *tile_shape)):
        raise ValueError("its dimensions are damaged")
    validate_size(page.imagelength, page.imagewidth)
    # A decoder allocates a whole tile, however small the image is.
    if math.prod(tile_shape) * page.samplesperpixel > max(4 * page.size, MAX_PADDED_TILE_SAMPLES):
        raise ValueError(f"its tiles of {page.tilewidth}×{page.tilelength} are far larger than the image")


def validate_page(page: Any) -> None:
    """Raises ValueError if a page's size, color space or sample type is unsupported."""
    validate_dimensions(page)
    if (
        page.photometric not in (*GRAY_PHOTOMETRICS, PHOTOMETRIC.RGB, *PILLOW_PHOTOMETRICS)
        or page.imagedepth > 1
    ):
        raise ValueError(
            "its color space or image depth is unsupported; if it is a RAW file, develop it first"
        )
    if (
        page.dtype is None
        or page.dtype.kind not in "buf"
        or (page.dtype.kind == "u" and page.bitspersample > 16)
    ):
        raise ValueError("it has signed or 32-bit integer pixels; save it with 8 or 16 bits, or as floats")
    if page.size > 5 * MAX_PIXELS or not page.size:
        raise ValueError("it has no pixels, or too many channels")
    if needs_pillow(page) and (page.bitspersample > 8 or page.extrasamples):
        raise ValueError("it has CMYK, Lab or a palette with 16 bits or with transparency; save it as RGB")


def get_float_tone(colors: np.ndarray, profile: bytes) -> ToneCurve | None:
    """Builds the transfer function of (H, W, C) float `colors`: linear, unless `profile` is sRGB-like.

    The white level is the 99th percentile, or 1 if that is larger.
    """
    if not np.isfinite(colors).all():
        raise ValueError("some of its pixels are not finite")
    if profile and not build_profile_tone(profile) and colors.max() < 2:
        return None
    white_level = float(np.percentile(colors[::4, ::4].astype(np.float32), 99))
    return build_linear_tone(max(white_level, 1))


def validate_data_offsets(page: Any) -> None:
    """Raises ValueError if a strip or tile of a page ends after the file."""
    file_size = page.parent.filehandle.size
    if any(offset + length > file_size for offset, length in zip(page.dataoffsets, page.databytecounts)):
        raise ValueError("it is truncated")


def decode_mask(page: Any, orientation: int) -> np.ndarray:
    """Decodes a transparency mask to (H, W) booleans, made upright by the `orientation` of its image."""
    validate_dimensions(page)
    return apply_orientation(decode_samples(page), orientation)[..., 0] > 0


def decode_samples(page: Any) -> np.ndarray:
    """Decodes a page to (H, W, C) samples that span the full range of their dtype, with 0 as black."""
    validate_data_offsets(page)
    # tifffile's normalized shape is (planes, depth, H, W, interleaved channels).
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    samples = np.moveaxis(planes, 0, 2).reshape(*page.shaped[2:4], -1)
    if samples.dtype.kind != "f" and page.bitspersample not in (8, 16):
        bit_depths = np.atleast_1d(page.bitspersample)
        dtype = np.uint8 if bit_depths.max() < 8 else np.uint16
        samples = np.rint(samples * (np.iinfo(dtype).max / (2.0**bit_depths - 1))).astype(dtype)
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        max_value = 1 if samples.dtype.kind == "f" else np.iinfo(samples.dtype).max
        samples[..., 0] = max_value - samples[..., 0]
    return samples


def write_page(
    writer: Any, samples: np.ndarray, color_count: int, extra_types: list[Any], **settings: Any
) -> None:
    """Writes (H, W, C) `samples` as a page. `extra_types` has an EXTRASAMPLE value per non-color channel."""
    photometric = "rgb" if color_count == 3 else "minisblack"
    if samples.shape[2] == 1:
        samples = samples[..., 0]
    else:
        settings |= {"planarconfig": "contig", "extrasamples": extra_types or None}
    writer.write(samples, photometric=photometric, metadata=None, maxworkers=1, **settings)


def append_directories(
    buffer: io.BytesIO,
    source: exif.TagDirectories,
    pointers_per_page: list[dict[int, int]],
    tag_filter: exif.TagFilter = lambda _: True,
) -> bytes:
    """Appends each page's EXIF and GPS directories to a TIFF file, and returns its contents.

    Args:
        buffer: The written file, with placeholders from `build_pointer_tags`.
        source: The data to copy the directories from.
        pointers_per_page: For each page, pointer tag -> the directory's offset in `source`.
        tag_filter: Returns whether to copy a tag.
    """
    buffer.seek(0)
    with tifffile.TiffFile(buffer) as output_file:
        for page, pointers in zip(output_file.pages, pointers_per_page):
            for code, source_offset in pointers.items():
                pad_to_even_length(buffer)
                target_offset = buffer.tell()
                note = source.find_maker_note(source_offset)
                pin_maker_note = note is not None and note.stop <= MAX_RESERVED_OFFSET
                buffer.write(source.copy_directory(source_offset, target_offset, tag_filter, pin_maker_note))
                # `TiffTag.overwrite` would write at the placeholder offset, which is the first directory.
                buffer.seek(page.tags[code].offset + VALUE_FIELD_OFFSET)  # type: ignore[union-attr]
                buffer.write(struct.pack(f"{output_file.byteorder}I", target_offset))
    return buffer.getvalue()


def pad_to_even_length(buffer: io.BytesIO) -> None:
    """Seek to the end of `buffer` and pad it, because a TIFF directory starts at an even offset."""
    length = buffer.seek(0, io.SEEK_END)
    buffer.write(bytes(length % 2))


def reserve_maker_notes(buffer: io.BytesIO, source: exif.TagDirectories, ifd_offsets: Iterable[int]) -> bool:
    """Writes the maker notes of the directories at `ifd_offsets` after the header, at their original offsets.

    Returns:
        Whether all of them end within `MAX_RESERVED_OFFSET`.
    """
    notes = [note for ifd_offset in ifd_offsets if (note := source.find_maker_note(ifd_offset))]
    for note in notes:
        if 8 <= note.start < note.stop <= MAX_RESERVED_OFFSET:
            buffer.seek(note.start)
            buffer.write(exif.zero_embedded_jpegs(source.data[note]))
    pad_to_even_length(buffer)
    return all(note.stop <= MAX_RESERVED_OFFSET for note in notes)


def build_extratag(code: int, datatype: int, count: int, value: bytes, byte_order: str) -> tuple:
    """Builds a tifffile `extratags` entry from a tag's raw `value`."""
    if datatype in (DATATYPE.RATIONAL, DATATYPE.SRATIONAL):
        # From raw bytes, tifffile would count each numerator and denominator as one value.
        integer_format = "I" if datatype == DATATYPE.RATIONAL else "i"
        return code, datatype, count, struct.unpack(f"{byte_order}{2 * count}{integer_format}", value)
    return code, datatype, count, value


def build_pointer_tags(pointers: dict[int, int]) -> list[tuple]:
    """Builds tifffile `extratags` for `pointers`. The placeholder value, 8, is the lowest valid offset."""
    return [(POINTER_TAG_NAMES[code], "I", 1, 8) for code in pointers]


class Tiff(ImageFile):
    """A classic TIFF or BigTIFF file with one or more pages."""

    suffixes = (".tif", ".tiff")
    signature = rb"II[*+]\0|MM\0[*+]"
    max_bit_depth = 16

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self.tiff_file = tifffile.TiffFile(
            io.BytesIO(data), _multifile=False, is_lsm=False, is_scanimage=False
        )
        self.pages: list[Any] = list(islice(self.tiff_file.pages, MAX_PICTURES + 1))
        if not self.pages:
            raise ValueError("it is truncated or damaged")
        validate_count(len(self.pages))
        self.count = sum(map(is_picture, self.pages))
        first_page = self.pages[0]
        is_raw = DNG_VERSION_TAG in first_page.tags or data[8:10] == b"CR"
        if is_raw or not is_picture(first_page):
            raise ValueError("its first image is only a preview, as in a RAW file; develop it first")
        validate_page(first_page)
        self.size = validate_size(first_page.imagelength, first_page.imagewidth, read_orientation(first_page))
        self.metadata = self.read_page_metadata(first_page)
        # This parser finds no directories in a BigTIFF.
        self.directories = exif.TagDirectories(data)

    def verify_structure(self) -> None:
        for page in self.pages:
            validate_data_offsets(page)

    def get_bit_depth(self, picture: Picture) -> int:
        return int(np.max(self.pages[0].bitspersample))

    def get_portable_metadata(self) -> Metadata:
        if any(page.is_mask for page in self.pages):
            raise ValueError("it would lose its transparency mask; keep its format")
        record = self.directories.build_record(
            lambda tag: tag not in NON_EXIF_TAGS or tag in exif.POINTER_TAGS
        )
        return replace(self.metadata, exif=record)

    def list_nonportable_records(self) -> list[str]:
        descriptions = []
        if IPTC_TAG in self.pages[0].tags:
            descriptions.append("IPTC")
        if self.pages[0].photometric in CONVERTED_PHOTOMETRICS:
            descriptions.append(COLOR_SPACE_DESCRIPTION)
        if self.directories.find_maker_note(self.get_exif_offset(self.directories.first_offset)):
            descriptions.append(MOVED_NOTE_DESCRIPTION)
        return descriptions

    def get_exif_offset(self, page_offset: int) -> int:
        """Returns the offset of the EXIF directory of the page at `page_offset`, or 0 if it has none."""
        return self.directories.get_integer_values(page_offset).get(exif.EXIF_IFD, 0)

    def read_tag_bytes(self, page: Any, code: int) -> bytes:
        """Returns the raw value of a page's tag; empty if it is absent."""
        tag = page.tags.get(code)
        return self.data[tag.valueoffset : tag.valueoffset + tag.valuebytecount] if tag else b""

    def read_page_metadata(self, page: Any) -> Metadata:
        """Reads a page's XMP, its resolution, and its ICC profile if that is RGB or gray."""
        profile = self.read_tag_bytes(page, ICC_PROFILE_TAG)
        if get_profile_color_space(profile) not in (b"RGB ", b"GRAY"):
            profile = b""
        has_dpi = X_RESOLUTION_TAG in page.tags and page.resolutionunit != RESUNIT.NONE
        dpi = page.get_resolution("inch") if has_dpi else None
        return Metadata(xmp=self.read_tag_bytes(page, XMP_TAG), profile=profile, dpi=dpi)

    def decode_page(self, page: Any) -> Picture:
        """Validates and decodes one page."""
        validate_page(page)
        profile = self.read_page_metadata(page).profile
        if needs_pillow(page):
            image = TiffImagePlugin.TiffImageFile(io.BytesIO(self.data))
            image.seek(page.index)
            # Pillow applies the orientation.
            samples = convert_to_gray_or_rgb(image, self.read_tag_bytes(page, ICC_PROFILE_TAG))
            return Picture.from_samples(samples, tone=build_profile_tone(profile))

        samples = apply_orientation(decode_samples(page), read_orientation(page))
        color_count = 1 if page.photometric in GRAY_PHOTOMETRICS else 3
        if samples.shape[2] < color_count:
            raise ValueError(f"it has {samples.shape[2]} channels, but its color space needs {color_count}")
        if samples.dtype.kind == "f":
            tone = get_float_tone(samples[..., :color_count], profile)
        else:
            tone = build_profile_tone(profile)
        premultiplied = page.extrasamples[:1] == (EXTRASAMPLE.ASSOCALPHA,)
        is_unspecified = page.extrasamples[:1] == (EXTRASAMPLE.UNSPECIFIED,)
        return Picture(samples, color_count, tone, premultiplied, is_unspecified)

    def decode_picture(self, short_side: int | None = None) -> Picture:
        return self.decode_page(self.pages[0])

    def copy_tags(self, page: Any, metadata_filter: MetadataFilter) -> Iterator[tuple]:
        """Yields a page's metadata tags as tifffile `extratags`: (code, type, count, value)."""
        if metadata_filter.private:
            return
        for tag in page.tags:
            if tag.code in UNCOPIED_TAGS:
                continue
            value = self.read_tag_bytes(page, tag.code)
            if tag.code in (XMP_TAG, PHOTOSHOP_TAG):
                filter_record = (
                    metadata_filter.filter_xmp if tag.code == XMP_TAG else metadata_filter.filter_photoshop
                )
                if record := filter_record(value):
                    yield tag.code, "B", len(record), record
            elif tag.dtype in (DATATYPE.IFD, DATATYPE.IFD8) or len(value) != tag.valuebytecount:
                metadata_filter.record_dropped(f"the tag {tag.code}")
            elif tag.count:
                yield build_extratag(tag.code, tag.dtype, tag.count, value, self.tiff_file.byteorder)

    def read_pointers(self, page: Any, metadata_filter: MetadataFilter) -> dict[int, int]:
        """Returns pointer tag -> offset for the EXIF and GPS directories of `page` that are to be copied."""
        if not self.directories.first_offset:
            if any(code in page.tags for code in POINTER_TAG_NAMES):
                metadata_filter.record_dropped("a BigTIFF's EXIF")
            return {}
        values = self.directories.get_integer_values(page.offset)
        if metadata_filter.private:
            values.pop(exif.GPS_IFD, None)
        return {code: values[code] for code in POINTER_TAG_NAMES if values.get(code)}

    def build_write_settings(self, page: Any, samples: np.ndarray, private: bool) -> dict[str, Any]:
        """Builds `TiffWriter.write` arguments that keep a page's compression, profile and resolution."""
        compression = (
            page.compression if page.compression in PRESERVED_COMPRESSIONS else COMPRESSION.ADOBE_DEFLATE
        )
        supports_predictor = compression not in (COMPRESSION.NONE, COMPRESSION.PACKBITS)
        software = b"" if private else self.read_tag_bytes(page, SOFTWARE_TAG).rstrip(b"\0")
        resolution = page.resolution
        if exif.is_transposed(read_orientation(page)):
            resolution = resolution[::-1]
        settings = {
            "compression": compression,
            "predictor": supports_predictor and samples.dtype.kind == "u",
            "iccprofile": self.read_page_metadata(page).profile or None,
            "software": software or False,
            "subfiletype": page.subfiletype,
        }
        if X_RESOLUTION_TAG in page.tags:
            settings |= {"resolution": resolution, "resolutionunit": page.resolutionunit}
        return settings

    def rewrite_file(self, transform: PictureTransform, metadata_filter: MetadataFilter) -> bytes:
        if any(page.is_reduced or page.subifds for page in self.pages):
            metadata_filter.record_dropped(THUMBNAIL_DESCRIPTION)
        if any(page.photometric in CONVERTED_PHOTOMETRICS for page in self.pages):
            metadata_filter.record_dropped(COLOR_SPACE_DESCRIPTION)
        if any(PHOTOSHOP_LAYERS_TAG in page.tags for page in self.pages):
            metadata_filter.record_dropped("Photoshop's layers")

        private = metadata_filter.private
        buffer = io.BytesIO()
        pointers_per_page: list[dict[int, int]] = []
        with tifffile.TiffWriter(
            buffer, byteorder=self.tiff_file.byteorder, bigtiff=self.tiff_file.is_bigtiff
        ) as writer:
            if self.directories.first_offset and not private:
                exif_offsets = [self.get_exif_offset(page.offset) for page in self.pages]
                if not reserve_maker_notes(buffer, self.directories, exif_offsets):
                    metadata_filter.record_dropped(MOVED_NOTE_DESCRIPTION)
            orientation = 1
            for page in self.pages:
                if page.is_reduced:
                    continue
                if page.is_mask:
                    mask = decode_mask(page, orientation)
                    writer.write(
                        mask, photometric="mask", subfiletype=page.subfiletype, metadata=None, software=False
                    )
                    pointers_per_page.append({})
                    continue
                orientation = read_orientation(page)
                picture = self.decode_page(page)
                for next_page in self.pages[page.index + 1 : page.index + 2]:
                    if next_page.is_mask and next_page.shaped[2:4] == page.shaped[2:4]:
                        picture.transparency_mask = decode_mask(next_page, orientation)
                samples = transform(picture)
                tags = list(self.copy_tags(page, metadata_filter))
                pointers = self.read_pointers(page, metadata_filter)
                pointers_per_page.append(pointers)
                settings = self.build_write_settings(page, samples, private)
                settings["extratags"] = tags + build_pointer_tags(pointers)
                # Readers interpret an undeclared fourth channel as alpha.
                extra_count = samples.shape[2] - picture.color_count
                extra_types = [*page.extrasamples, EXTRASAMPLE.UNASSALPHA] + [
                    EXTRASAMPLE.UNSPECIFIED
                ] * extra_count
                write_page(writer, samples, picture.color_count, extra_types[:extra_count], **settings)
        return append_directories(
            buffer, self.directories, pointers_per_page, lambda tag: tag in exif.DISPLAY_TAGS or not private
        )

    @classmethod
    def encode_file(cls, samples: np.ndarray, metadata: Metadata) -> bytes:
        source = exif.TagDirectories(metadata.exif)
        tags: list[tuple] = [
            build_extratag(
                entry.tag,
                entry.field_type,
                entry.value_count,
                metadata.exif[entry.value_slice],
                source.struct_prefix,
            )
            for entry in source.iterate_entries(source.first_offset)
            if entry.tag not in NON_EXIF_TAGS and entry.tag != SOFTWARE_TAG
        ]
        if metadata.xmp:
            tags.append((XMP_TAG, "B", len(metadata.xmp), metadata.xmp))
        root_values = source.get_integer_values(source.first_offset)
        pointers = {code: offset for code, offset in root_values.items() if code in POINTER_TAG_NAMES}
        settings = {
            "compression": "zlib",
            "extratags": tags + build_pointer_tags(pointers),
            "iccprofile": metadata.profile or None,
            "resolution": metadata.dpi,
            "software": False,
        }
        color_count = count_color_channels(samples)
        extra_types = [EXTRASAMPLE.UNASSALPHA] * (samples.shape[2] - color_count)
        buffer = io.BytesIO()
        with tifffile.TiffWriter(buffer, byteorder=source.struct_prefix) as writer:
            reserve_maker_notes(buffer, source, [pointers.get(exif.EXIF_IFD, 0)])
            write_page(writer, samples, color_count, extra_types, **settings)
        return append_directories(buffer, source, [pointers])
