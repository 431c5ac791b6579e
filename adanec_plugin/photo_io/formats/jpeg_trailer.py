"""The data after a JPEG's last image: a motion photo's video, and the items of an XMP container directory."""

import re

from ..exif import EMBEDDED_IMAGE, HEIF_BRANDS
from ..metadata import VIDEO_DESCRIPTION, MetadataFilter
from .boxes import iterate_boxes

MAP_DESCRIPTION = "a gain or depth map"
ORIGINAL_DESCRIPTION = "an uncleaned image after the JPEG"
LIST_ENTRY = re.compile(rb"<rdf:li\b(?:(?!</?rdf:li\b).)*+</rdf:li>", re.DOTALL)
MAP_NAME = re.compile(rb"gain|depth|confidence|matte|segmentation", re.IGNORECASE)
JPEG_START = b"\xff\xd8\xff"
VIDEO_BRAND = re.compile(rb"ftyp(?!%b)" % HEIF_BRANDS)


def read_item_field(entry: bytes, name: bytes) -> bytes:
    """Returns the field `name` of a directory `entry`, written as an attribute or an element, or b""."""
    match = re.search(rb"""Item:%b\s*(?:=\s*["']|>)([^"'<]*)""" % name, entry)
    return match[1].strip() if match else b""


def erase_images(data: bytes, metadata_filter: MetadataFilter) -> bytes:
    """Overwrites `data` with zeros from its first image on, which preserves all offsets.

    If the last image is a JPEG, the data after it is kept: it may be a maker's index of the video.
    """
    matches = list(EMBEDDED_IMAGE.finditer(data))
    if not matches:
        return data
    metadata_filter.record_dropped(ORIGINAL_DESCRIPTION)
    start = matches[0].start()
    end_marker_offset = data.rfind(b"\xff\xd9", matches[-1].start())
    has_known_end = end_marker_offset >= 0 and matches[-1][0].startswith(JPEG_START)
    end = end_marker_offset + 2 if has_known_end else len(data)
    return data[:start] + bytes(end - start) + data[end:]


def filter_unlisted_data(data: bytes, metadata_filter: MetadataFilter) -> bytes:
    """Keeps `data` if it contains a video, without any images around that video. Otherwise drops it."""
    # The type of the video's first box follows its four bytes of size.
    match = VIDEO_BRAND.search(data, 4)
    video_start = match.start() - 4 if match else -1
    if video_start >= 0 and not metadata_filter.private:
        metadata_filter.record_uncleaned(VIDEO_DESCRIPTION)
        video_end = video_start
        for box_type, _, box_end in iterate_boxes(memoryview(data)[video_start:]):
            if not box_type.isalnum() or (box_type == b"ftyp" and video_end > video_start):
                break
            video_end = video_start + box_end
        before, after = (
            erase_images(part, metadata_filter) for part in (data[:video_start], data[video_end:])
        )
        return before + data[video_start:video_end] + after
    if video_start >= 0:
        metadata_filter.record_dropped(VIDEO_DESCRIPTION)
    elif data.strip(b"\0\xff\r\n"):
        metadata_filter.record_dropped("a maker's data behind the picture")
    return b""


def filter_trailer(trailer: bytes, xmp: bytes, metadata_filter: MetadataFilter) -> tuple[bytes, list[bytes]]:
    """Keeps the videos and maps in `trailer`, unless `metadata_filter.private`, and drops any other image.

    Returns:
        The new trailer, and the entries of the directory in `xmp` whose items were dropped.
    """
    entries = [
        entry for entry in LIST_ENTRY.findall(xmp) if b"Item:" in entry and not metadata_filter.private
    ]
    kept_items = []
    dropped_entries = []
    end = len(trailer)
    # The first entry is the primary image. The others follow it in order, and the last ends with the file.
    for entry in reversed(entries[1:]):
        fields = [read_item_field(entry, name) for name in (b"Length", b"Padding")]
        length = sum(int(field) for field in fields if field.isdigit())
        item = trailer[end - length : end]
        mime_type = read_item_field(entry, b"Mime")
        if length > end or (item and mime_type == b"image/jpeg" and not item.startswith(JPEG_START)):
            # This item is a secondary image in the MPF index, or an editor has removed it.
            break
        end -= length
        if mime_type.startswith(b"video/"):
            kept_items.append(filter_unlisted_data(item, metadata_filter) or bytes(length))
        elif MAP_NAME.search(read_item_field(entry, b"Semantic") + read_item_field(entry, b"DataURI")):
            metadata_filter.record_uncleaned(MAP_DESCRIPTION)
            kept_items.append(item)
        elif item:
            metadata_filter.record_dropped(ORIGINAL_DESCRIPTION)
            dropped_entries.append(entry)
    unlisted_data = filter_unlisted_data(trailer[:end], metadata_filter)
    if kept_items and not unlisted_data:
        # The primary image's `Padding` counts these bytes.
        unlisted_data = bytes(end)
    return b"".join([unlisted_data, *reversed(kept_items)]), dropped_entries
