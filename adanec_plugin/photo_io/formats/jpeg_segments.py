"""Splitting of a JPEG into marker segments. Their bodies are not parsed here."""

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

START_OF_IMAGE = b"\xff\xd8"

# The second byte of a marker.
END_OF_IMAGE = 0xD9
START_OF_SCAN = 0xDA
APP0 = 0xE0
APP1 = 0xE1
APP2 = 0xE2
APP11 = 0xEB
APP13 = 0xED
APP14 = 0xEE
COMMENT = 0xFE
ADOBE_BODY_BYTES = 12
MARKER_PATTERN = re.compile(rb"\xff([^\x00\x01\xd0-\xd8\xff])")


class Segment(NamedTuple):
    """A marker segment. `body_offset` is the position of `body` in the file that it was read from."""

    marker: int
    body: bytes
    body_offset: int = 0

    @property
    def is_metadata(self) -> bool:
        """False if the decoder needs this segment. That includes Adobe's APP14, the color transform."""
        is_color_transform = self.marker == APP14 and self.body.startswith(b"Adobe")
        return self.marker >= APP0 and not is_color_transform

    def __bytes__(self) -> bytes:
        return bytes([0xFF, self.marker]) + (len(self.body) + 2).to_bytes(2) + self.body


def iterate_segments(data: bytes) -> Iterator[Segment]:
    """Yields the segments that follow the start-of-image marker, skipping entropy-coded data."""
    offset = len(START_OF_IMAGE)
    while match := MARKER_PATTERN.search(data, offset):
        marker = match[1][0]
        offset = match.end()
        body_length = 0
        if marker != END_OF_IMAGE:
            # The length field counts its own two bytes.
            body_length = max(int.from_bytes(data[offset : offset + 2]) - 2, 0)
            offset += 2
        yield Segment(marker, data[offset : offset + body_length], offset)
        offset += body_length


def parse_header(data: bytes) -> tuple[list[Segment], int]:
    """Returns the segments before the first scan, and the offset of that scan's marker."""
    header: list[Segment] = []
    for segment in iterate_segments(data):
        if segment.marker == START_OF_SCAN:
            return header, segment.body_offset - 4
        header.append(segment)
    raise ValueError("it is truncated or damaged")


def find_image_end(data: bytes) -> int:
    """Returns the offset after the first end-of-image marker, or the length of `data` if there is none."""
    for segment in iterate_segments(data):
        if segment.marker == END_OF_IMAGE:
            return segment.body_offset
    return len(data)


def extract_coded_data(data: bytes) -> bytes:
    """Returns `data` without its start-of-image marker and the metadata segments of its header."""
    header, scan_offset = parse_header(data)
    parts = [
        bytes(Segment(APP14, segment.body[:ADOBE_BODY_BYTES]) if segment.marker == APP14 else segment)
        for segment in header
        if not segment.is_metadata
    ]
    return b"".join([*parts, data[scan_offset:]])


def list_late_metadata(data: bytes) -> list[Segment]:
    """Returns the comments and application segments between the first scan and the end of the image."""
    _, scan_offset = parse_header(data)
    segments = takewhile(lambda segment: segment.marker != END_OF_IMAGE, iterate_segments(data))
    return [segment for segment in segments if segment.marker >= APP0 and segment.body_offset > scan_offset]


def remove_late_metadata(data: bytes) -> bytes:
    """Returns the first image in `data`, without the segments of `list_late_metadata`."""
    parts = []
    offset = 0
    for segment in list_late_metadata(data):
        parts.append(data[offset : segment.body_offset - 4])
        offset = segment.body_offset + len(segment.body)
    # Decoders accept a file whose end-of-image marker is missing.
    end_marker = bytes([0xFF, END_OF_IMAGE])
    return b"".join([*parts, data[offset : find_image_end(data)].removesuffix(end_marker), end_marker])
