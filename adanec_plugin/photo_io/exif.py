"""In-place EXIF editing. No value moves, so maker notes keep their offsets and malformed tags survive."""

import re
import struct
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

PREFIX = b"Exif\0\0"

ORIENTATION = 0x112
MAKER_NOTE = 0x927C
PIXEL_WIDTH = 0xA002
PIXEL_HEIGHT = 0xA003
EXIF_IFD = 0x8769
GPS_IFD = 0x8825
INTEROPERABILITY_IFD = 0xA005
POINTER_TAGS = (EXIF_IFD, GPS_IFD, INTEROPERABILITY_IFD)
# (offset tag, length tag) of a thumbnail that is stored as a JPEG, or as one strip.
THUMBNAIL_TAGS = ((0x201, 0x202), (0x111, 0x117))
DISPLAY_TAGS = {
    ORIENTATION,
    0x11A,  # XResolution
    0x11B,  # YResolution
    0x128,  # ResolutionUnit
    0x13E,  # WhitePoint
    0x13F,  # PrimaryChromaticities
    EXIF_IFD,
    0xA001,  # ColorSpace
    0xA500,  # Gamma
    INTEROPERABILITY_IFD,
    0x1,  # InteroperabilityIndex
}

# TIFF field type -> bytes per value.
TYPE_SIZES = dict(enumerate((1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8, 4), 1))
LONG_TYPE = 4
ENTRY_BYTES = 12
JPEG_SIGNATURE = rb"\xff\xd8\xff[\xc0\xc4\xdb\xe0-\xef\xfe]"
EMBEDDED_JPEG = re.compile(JPEG_SIGNATURE + rb".*?(?:\xff\xd9|\Z)", re.DOTALL)

HEIF_BRANDS = rb"avi[fs]|hei[cxms]|mif1"
# The start of a JPEG, PNG, WebP, AVIF or HEIC file inside other data.
EMBEDDED_IMAGE = re.compile(
    JPEG_SIGNATURE + rb"|\x89PNG\r\n|RIFF....WEBP|ftyp(?:%b)" % HEIF_BRANDS, re.DOTALL
)

TagFilter = Callable[[int], bool]


class Entry(NamedTuple):
    """One entry of an image file directory (IFD). `value_slice` locates its value in the data."""

    tag: int
    field_type: int
    value_count: int
    value_slice: slice


class TagDirectories:
    """Parser for the image file directories (IFDs) of TIFF-structured data: TIFF, EXIF or MPF.

    An entry whose value lies outside `data` is treated as absent, and so is a directory at offset 0.
    """

    def __init__(self, data: bytes | bytearray) -> None:
        self.data = data
        self.byte_order: Literal["little", "big"] = "little" if data[:2] == b"II" else "big"
        self.struct_prefix: Literal["<", ">"] = "<" if self.byte_order == "little" else ">"
        self.first_offset = self.read_integer(slice(4, 8)) if data[:4] in (b"II*\0", b"MM\0*") else 0

    def read_integer(self, value_slice: slice) -> int:
        """Reads an unsigned integer in the data's byte order."""
        return int.from_bytes(self.data[value_slice], self.byte_order)

    def pack_values(self, struct_format: str, *values: object) -> bytes:
        """Calls `struct.pack` with the data's byte order."""
        return struct.pack(self.struct_prefix + struct_format, *values)

    def locate_next_offset(self, ifd_offset: int) -> slice:
        """Locate the field of this directory that holds the offset of the next one."""
        entry_count = self.read_integer(slice(ifd_offset, ifd_offset + 2))
        entries_end = ifd_offset + 2 + ENTRY_BYTES * entry_count
        return slice(entries_end, entries_end + 4)

    def iterate_entries(self, ifd_offset: int) -> Iterator[Entry]:
        """Yields the valid entries of the directory at `ifd_offset`."""
        if not ifd_offset:
            return
        entries_end = min(self.locate_next_offset(ifd_offset).start, len(self.data) - ENTRY_BYTES + 1)
        for entry_offset in range(ifd_offset + 2, entries_end, ENTRY_BYTES):
            tag, field_type, value_count, value_offset = struct.unpack_from(
                self.struct_prefix + "HHII", self.data, entry_offset
            )
            size = value_count * TYPE_SIZES.get(field_type, 0)
            if size <= 4:
                # The value is stored inline, instead of an offset.
                value_offset = entry_offset + 8
            if size and value_offset + size <= len(self.data):
                yield Entry(tag, field_type, value_count, slice(value_offset, value_offset + size))

    def get_value_slices(self, ifd_offset: int) -> dict[int, slice]:
        """Maps each tag of a directory to the slice that holds its value."""
        return {entry.tag: entry.value_slice for entry in self.iterate_entries(ifd_offset)}

    def get_integer_values(self, ifd_offset: int) -> dict[int, int]:
        """Maps each single-valued tag of a directory to its value, read as an integer."""
        return {
            entry.tag: self.read_integer(entry.value_slice)
            for entry in self.iterate_entries(ifd_offset)
            if entry.value_count == 1
        }

    def find_maker_note(self, ifd_offset: int) -> slice | None:
        """Locate the maker note of a directory, if it has one."""
        return self.get_value_slices(ifd_offset).get(MAKER_NOTE)

    def copy_directory(
        self,
        ifd_offset: int,
        target_offset: int,
        tag_filter: TagFilter = lambda _: True,
        pin_maker_note: bool = False,
        max_depth: int = 2,
    ) -> bytes:
        """Serializes a directory, its values and its subdirectories for another offset.

        Args:
            ifd_offset: Offset of the directory in `data`.
            target_offset: Offset at which the caller writes the result.
            tag_filter: Returns whether to copy a tag.
            pin_maker_note: Omit the maker note's value; the caller writes it at its original offset.
            max_depth: Levels of subdirectories to copy.
        """
        entries = {
            entry.tag: entry
            for entry in self.iterate_entries(ifd_offset)
            if tag_filter(entry.tag) and (max_depth or entry.tag not in POINTER_TAGS)
        }.values()
        if sum(entry.value_slice.stop - entry.value_slice.start for entry in entries) > len(self.data):
            raise ValueError("its EXIF is damaged")

        table = self.pack_values("H", len(entries))
        values = b""
        values_offset = target_offset + 6 + ENTRY_BYTES * len(entries)
        for tag, field_type, value_count, value_slice in entries:
            value = bytes(self.data[value_slice])
            value_offset = values_offset + len(values)
            if tag in POINTER_TAGS:
                value = self.copy_directory(
                    self.read_integer(value_slice), value_offset, tag_filter, pin_maker_note, max_depth - 1
                )
                field_type = LONG_TYPE
                value_count = 1
            if tag == MAKER_NOTE and pin_maker_note and len(value) > 4:
                value = self.pack_values("I", value_slice.start)
            elif len(value) > 4:
                # Values start at even offsets.
                values += value + bytes(len(value) % 2)
                value = self.pack_values("I", value_offset)
            table += self.pack_values("HHI4s", tag, field_type, value_count, value)
        return table + bytes(4) + values

    def build_record(self, tag_filter: TagFilter) -> bytes:
        """Builds a standalone EXIF record from the first directory; empty if `tag_filter` accepts no tag."""
        if not any(tag_filter(entry.tag) for entry in self.iterate_entries(self.first_offset)):
            return b""
        header = bytes(self.data[:4]) + self.pack_values("I", 8)
        return header + self.copy_directory(self.first_offset, 8, tag_filter)


def keep_display_tags(exif: bytes) -> bytes:
    """Removes all tags but `DISPLAY_TAGS`. Cameras declare Adobe RGB in those and nowhere else."""
    return TagDirectories(exif).build_record(lambda tag: tag in DISPLAY_TAGS)


def read_orientation(exif: bytes) -> int | None:
    """Returns the value of the orientation tag, or None if it is absent."""
    directories = TagDirectories(exif.removeprefix(PREFIX))
    return directories.get_integer_values(directories.first_offset).get(ORIENTATION)


def is_transposed(orientation: int) -> bool:
    """Returns whether an EXIF orientation swaps height and width."""
    return orientation in (5, 6, 7, 8)


def reset_orientation(exif: bytes) -> bytes:
    """Sets the orientation to 1, and swaps the pixel dimensions if the image was stored transposed."""
    data = bytearray(exif)
    directories = TagDirectories(data)
    root_values = directories.get_integer_values(directories.first_offset)
    if ORIENTATION not in root_values:
        return bytes(data)

    updates = [(directories.get_value_slices(directories.first_offset)[ORIENTATION], 1)]
    exif_offset = root_values.get(EXIF_IFD, 0)
    exif_values = directories.get_integer_values(exif_offset)
    if is_transposed(root_values[ORIENTATION]) and {PIXEL_WIDTH, PIXEL_HEIGHT} <= exif_values.keys():
        exif_slices = directories.get_value_slices(exif_offset)
        updates.append((exif_slices[PIXEL_WIDTH], exif_values[PIXEL_HEIGHT]))
        updates.append((exif_slices[PIXEL_HEIGHT], exif_values[PIXEL_WIDTH]))
    for value_slice, value in updates:
        size = value_slice.stop - value_slice.start
        data[value_slice] = (value % 256**size).to_bytes(size, directories.byte_order)
    return bytes(data)


def zero_embedded_jpegs(data: bytes | bytearray) -> bytes:
    """Overwrite every embedded JPEG with zeros, which preserves all offsets."""
    return EMBEDDED_JPEG.sub(lambda match: bytes(len(match[0])), data)


def remove_thumbnails(exif: bytes) -> bytes:
    """Unlink the thumbnail directory and zero every embedded image, including those in a maker note."""
    data = bytearray(zero_embedded_jpegs(exif))
    directories = TagDirectories(data)
    link_slice = directories.locate_next_offset(directories.first_offset)
    if directories.first_offset and link_slice.stop <= len(data):
        thumbnail_values = directories.get_integer_values(directories.read_integer(link_slice))
        for offset_tag, length_tag in THUMBNAIL_TAGS:
            start = thumbnail_values.get(offset_tag, 0)
            end = start + thumbnail_values.get(length_tag, 0)
            if start >= link_slice.stop:
                data[start:end] = bytes(len(data[start:end]))
        data[link_slice] = bytes(4)
    return bytes(data)
