"""JPEG and MPO. libjpeg encodes the image data; the metadata segments are copied as bytes."""

import copy
import io
import re
import struct
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
from PIL import Image, JpegImagePlugin

from .. import exif
from ..metadata import COLOR_SPACE_DESCRIPTION, THUMBNAIL_DESCRIPTION, Metadata, MetadataFilter
from ..picture import Picture, undo_orientation
from ..tone import build_profile_tone
from .base import (
    ImageFile,
    PictureTransform,
    convert_to_gray_or_rgb,
    encode_with_pillow,
    validate_count,
    validate_size,
)
from .jpeg_recoding import reencode_jpeg
from .jpeg_segments import (
    APP0,
    APP1,
    APP2,
    APP11,
    APP13,
    COMMENT,
    START_OF_IMAGE,
    Segment,
    extract_coded_data,
    find_image_end,
    list_late_metadata,
    parse_header,
    remove_late_metadata,
)
from .jpeg_trailer import MAP_DESCRIPTION, filter_trailer

ENCODER_QUALITY = 97
MAX_SEGMENT_BYTES = 65533

# The identifiers at the start of a segment's body.
JFIF_PREFIX = b"JFIF\0"
XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"
EXTENDED_XMP_PREFIX = b"http://ns.adobe.com/xmp/extension/\0"
ICC_PREFIX = b"ICC_PROFILE\0"
MPF_PREFIX = b"MPF\0"
PHOTOSHOP_PREFIX = b"Photoshop 3.0\0"
KNOWN_PREFIXES = (
    JFIF_PREFIX,
    exif.PREFIX,
    XMP_PREFIX,
    EXTENDED_XMP_PREFIX,
    ICC_PREFIX,
    MPF_PREFIX,
    PHOTOSHOP_PREFIX,
)

# The Multi-Picture Format (MPF) index has one entry per image: its flags with its class, size and offset.
MPF_ENTRIES_TAG = 0xB002
MPF_ENTRY_BYTES = 16
PREVIEW_CLASS = 1
MULTI_FRAME_CLASS = 2

# XMP that refers to coordinates in the stored orientation, or to data after the image.
POSITIONAL_XMP = re.compile(rb"GDepth:|mwg-rs:|MPRI:|Container:|MicroVideo|MotionPhoto")
GAIN_OR_DEPTH_MAP = re.compile(
    rb"hdrgm:|HDRGainMap|hdrgainmap|urn:iso:std:iso:ts:21496|apdi:|depthData:|GDepth:"
)


class Jpeg(ImageFile):
    """A JPEG file, with any secondary images in its MPF index and any trailer, such as a video."""

    suffixes = (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo")
    signature = rb"\xff\xd8\xff"

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        header, _ = parse_header(data)
        self.metadata_segments = [segment for segment in header if segment.is_metadata]
        self.image = self.open_with_pillow()
        # Each part of the profile starts with its sequence number and the part count.
        profile = b"".join(part[2:] for part in sorted(self.get_segment_bodies(APP2, ICC_PREFIX)))
        self.cmyk_profile = profile if self.image.mode == "CMYK" else b""
        self.metadata = Metadata(
            exif=next(iter(self.get_segment_bodies(APP1, exif.PREFIX)), b""),
            xmp=next(iter(self.get_segment_bodies(APP1, XMP_PREFIX)), b""),
            profile=b"" if self.cmyk_profile else profile,
            dpi=self.image.info.get("dpi"),
        )
        self.size = validate_size(self.image.height, self.image.width, self.metadata.orientation)

    def get_segment_bodies(self, marker: int, prefix: bytes) -> list[bytes]:
        """Returns the bodies, without `prefix`, of the metadata segments with this `marker` and `prefix`."""
        segments = select_segments(self.metadata_segments, marker, prefix)
        return [segment.body.removeprefix(prefix) for segment in segments]

    def open_with_pillow(self) -> JpegImagePlugin.JpegImageFile:
        """Opens the image without any metadata but JFIF, so that a malformed record cannot break Pillow."""
        jfif_segments = select_segments(self.metadata_segments, APP0, JFIF_PREFIX)
        jfif = bytes(jfif_segments[0]) if jfif_segments else b""
        return JpegImagePlugin.JpegImageFile(
            io.BytesIO(START_OF_IMAGE + jfif + extract_coded_data(self.data))
        )

    def decode_picture(self, short_side: int | None = None, orientation: int | None = None) -> Picture:
        """Decodes the primary image. `orientation` overrides the one in its metadata."""
        image = self.open_with_pillow()
        if short_side:
            image.draft(None, (short_side, short_side))
        tone = build_profile_tone(self.metadata.profile)
        samples = convert_to_gray_or_rgb(image, self.cmyk_profile)
        return Picture.from_samples(samples, orientation or self.metadata.orientation, tone)

    def find_secondary_images(self) -> tuple[list[tuple[int, bytes]], int]:
        """Returns (MPF class, data) of each secondary image, and the offset at which the last image ends."""
        secondary_images = []
        primary_end = find_image_end(self.data)
        last_end = primary_end
        for segment in select_segments(self.metadata_segments, APP2, MPF_PREFIX):
            index, index_offset = parse_mpf_index(segment)
            entries = index.get_value_slices(index.first_offset).get(MPF_ENTRIES_TAG, slice(0, 0))
            # The first entry is the primary image.
            entry_offsets = range(entries.start, entries.stop - MPF_ENTRY_BYTES + 1, MPF_ENTRY_BYTES)[1:]
            for entry_offset in entry_offsets:
                flags, size, offset = struct.unpack_from(
                    index.struct_prefix + "III", index.data, entry_offset
                )
                start = index_offset + offset
                image_data = self.data[start : start + size] if start >= last_end else b""
                # An editor may have kept the index but removed its images.
                if len(image_data) != size or not image_data.startswith(START_OF_IMAGE):
                    return [], primary_end
                secondary_images.append((flags >> 16 & 0xFF, image_data))
                last_end = start + size
        validate_count(len(secondary_images))
        return secondary_images, last_end

    def is_secondary_photo(self, mpf_class: int, image_data: bytes) -> bool:
        """Distinguishes a photo from a gain or depth map. Many writers leave `mpf_class` undefined."""
        secondary = Jpeg(image_data)
        if mpf_class == MULTI_FRAME_CLASS:
            return True
        if secondary.image.mode != self.image.mode:
            return False
        return not any(GAIN_OR_DEPTH_MAP.search(segment.body) for segment in secondary.metadata_segments)

    @cached_property
    def count(self) -> int:  # type: ignore[override]
        secondary_images, _ = self.find_secondary_images()
        return 1 + sum(
            mpf_class != PREVIEW_CLASS and self.is_secondary_photo(mpf_class, image_data)
            for mpf_class, image_data in secondary_images
        )

    def verify_structure(self) -> None:
        if not self.data.endswith(b"\xff\xd9", 0, find_image_end(self.data)):
            raise ValueError("it is truncated")

    def list_nonportable_records(self) -> list[str]:
        secondary_images, trailer_offset = self.find_secondary_images()
        has_map_image = any(mpf_class != PREVIEW_CLASS for mpf_class, _ in secondary_images)
        descriptions = []
        if any(segment.marker == COMMENT for segment in self.metadata_segments):
            descriptions.append("a comment")
        if self.get_segment_bodies(APP13, PHOTOSHOP_PREFIX):
            descriptions.append("IPTC")
        if has_map_image or self.get_segment_bodies(APP1, EXTENDED_XMP_PREFIX):
            descriptions.append(MAP_DESCRIPTION)
        trailer_filter = MetadataFilter()
        filter_trailer(self.data[trailer_offset:], self.metadata.xmp, trailer_filter)
        descriptions += [*trailer_filter.uncleaned, *trailer_filter.dropped]
        if self.image.mode == "CMYK":
            descriptions.append(COLOR_SPACE_DESCRIPTION)
        return descriptions

    def filter_segments(
        self, metadata_filter: MetadataFilter, reset_orientation: bool, keep_mpf_index: bool
    ) -> Iterator[Segment]:
        """Yields the metadata segments for the output file, in their original order."""
        unknown_segments = [
            segment
            for segment in self.metadata_segments
            if not segment.body.startswith(KNOWN_PREFIXES) and segment.marker != COMMENT
        ]
        # A manufacturer's preview may span several segments with the same marker.
        preview_markers = {
            segment.marker
            for segment in unknown_segments
            if exif.EMBEDDED_IMAGE.search(segment.body) or segment.body.startswith(b"JFXX")
        }
        # Each part of extended XMP starts with 40 bytes: a GUID, the total length and the part's offset.
        extended_xmp = b"".join(body[40:] for body in self.get_segment_bodies(APP1, EXTENDED_XMP_PREFIX))
        resources = metadata_filter.filter_photoshop(
            b"".join(self.get_segment_bodies(APP13, PHOTOSHOP_PREFIX))
        )
        for segment in self.metadata_segments:
            marker, body, _ = segment
            if marker == APP0 and body.startswith(JFIF_PREFIX):
                # 12 bytes of header, 2 of thumbnail size, then the thumbnail.
                if len(body) > 14:
                    metadata_filter.record_dropped(THUMBNAIL_DESCRIPTION)
                yield Segment(marker, body[:12] + bytes(2))
            elif marker == APP2 and body.startswith(ICC_PREFIX):
                if not self.cmyk_profile:
                    yield segment
            elif marker == APP2 and body.startswith(MPF_PREFIX):
                if keep_mpf_index:
                    yield segment
            elif body.startswith(exif.PREFIX):
                if record := metadata_filter.filter_exif(body, reset_orientation):
                    yield Segment(marker, exif.PREFIX + record)
            elif metadata_filter.private:
                continue
            elif body.startswith(EXTENDED_XMP_PREFIX) and b"GImage:Data" in extended_xmp:
                metadata_filter.record_dropped(
                    "the unedited picture in its XMP, and any depth map beside that"
                )
            elif body.startswith(XMP_PREFIX):
                yield Segment(marker, metadata_filter.filter_xmp(body, reset_orientation))
            elif body.startswith(PHOTOSHOP_PREFIX):
                # All the resources are written at the position of the first such segment.
                part_size = MAX_SEGMENT_BYTES - len(PHOTOSHOP_PREFIX)
                for start in range(0, len(resources), part_size):
                    yield Segment(marker, PHOTOSHOP_PREFIX + resources[start : start + part_size])
                resources = b""
            elif body.startswith(b"JP") and marker == APP11:
                metadata_filter.record_dropped("content credentials, which sign the old pixels")
            elif marker in preview_markers and segment in unknown_segments:
                metadata_filter.record_dropped(THUMBNAIL_DESCRIPTION)
            else:
                yield segment
        for segment in [] if metadata_filter.private else list_late_metadata(self.data):
            if segment.marker == COMMENT:
                yield segment
            else:
                metadata_filter.record_dropped("a record between the JPEG's scans")

    def rewrite_single_image(
        self,
        transform: PictureTransform,
        metadata_filter: MetadataFilter,
        orientation: int,
        allow_rotation: bool,
        keep_mpf_index: bool,
    ) -> bytes:
        """Rewrites this image without its secondary images and its trailer.

        Args:
            transform: Computes the new samples from the upright picture.
            metadata_filter: Filters the metadata segments.
            orientation: EXIF orientation of the file's primary image.
            allow_rotation: Whether the output may be stored upright, with orientation 1.
            keep_mpf_index: Whether to copy the MPF segment.
        """
        picture = self.decode_picture(orientation=orientation)
        samples = transform(picture)
        is_cmyk = self.image.mode == "CMYK"
        if is_cmyk:
            metadata_filter.record_dropped(COLOR_SPACE_DESCRIPTION)
        # Unchanged pixels keep their coded data, and therefore their exact values.
        reuse_coded_data = samples is picture.samples and not is_cmyk
        reuse_block_grid = metadata_filter.masked and not is_cmyk
        store_upright = allow_rotation and not (reuse_coded_data or reuse_block_grid)

        segments = list(self.filter_segments(metadata_filter, store_upright, keep_mpf_index))
        has_exif_orientation = bool(exif.read_orientation(self.metadata.exif))
        if metadata_filter.private and not store_upright and orientation != 1 and not has_exif_orientation:
            # The orientation was in the XMP, which is dropped.
            display_exif = Image.Exif()
            display_exif.load(exif.keep_display_tags(self.metadata.exif))
            display_exif[exif.ORIENTATION] = orientation
            segments = [segment for segment in segments if not segment.body.startswith(exif.PREFIX)]
            segments.append(Segment(APP1, display_exif.tobytes()))

        if reuse_coded_data:
            encoded = remove_late_metadata(self.data)
        elif reuse_block_grid:
            old_samples = undo_orientation(picture.samples, orientation)
            encoded = reencode_jpeg(
                self.open_with_pillow(), old_samples, undo_orientation(samples, orientation)
            )
        elif store_upright:
            encoded = self.encode_file(samples, Metadata())
        else:
            encoded = self.encode_file(undo_orientation(samples, orientation), Metadata())
        return b"".join([START_OF_IMAGE, *map(bytes, segments), extract_coded_data(encoded)])

    def remove_directory_entries(self, entries: list[bytes]) -> "Jpeg":
        """Returns a copy of this file without `entries` in its XMP segments."""
        edited_file = copy.copy(self)
        edited_file.metadata_segments = []
        for segment in self.metadata_segments:
            if segment.body.startswith(XMP_PREFIX):
                for entry in entries:
                    segment = segment._replace(body=segment.body.replace(entry, b""))
            edited_file.metadata_segments.append(segment)
        return edited_file

    def rewrite_file(self, transform: PictureTransform, metadata_filter: MetadataFilter) -> bytes:
        secondary_images, trailer_offset = self.find_secondary_images()
        trailer, dropped_entries = filter_trailer(
            self.data[trailer_offset:], self.metadata.xmp, metadata_filter
        )
        is_photo_flags = [
            mpf_class == PREVIEW_CLASS or self.is_secondary_photo(mpf_class, image_data)
            for mpf_class, image_data in secondary_images
        ]
        keep_secondary_images = any(
            mpf_class != PREVIEW_CLASS and (is_photo or not metadata_filter.private)
            for (mpf_class, _), is_photo in zip(secondary_images, is_photo_flags)
        )
        if not keep_secondary_images:
            if not all(is_photo_flags):
                metadata_filter.record_dropped(MAP_DESCRIPTION)
            if any(is_photo_flags):
                metadata_filter.record_dropped(THUMBNAIL_DESCRIPTION)
            secondary_images = []
        elif not all(is_photo_flags):
            metadata_filter.record_uncleaned(MAP_DESCRIPTION)

        # Maps, regions and video refer to the stored orientation, so it is preserved if there are any.
        allow_rotation = not (secondary_images or trailer or POSITIONAL_XMP.search(self.metadata.xmp))
        orientation = self.metadata.orientation
        outputs = [
            self.remove_directory_entries(dropped_entries).rewrite_single_image(
                transform, metadata_filter, orientation, allow_rotation, keep_secondary_images
            )
        ]
        for (_, image_data), is_photo in zip(secondary_images, is_photo_flags):
            if is_photo or metadata_filter.private:
                image_transform = transform if is_photo else lambda picture: picture.samples
                image_data = Jpeg(image_data).rewrite_single_image(
                    image_transform, metadata_filter, orientation, allow_rotation=False, keep_mpf_index=True
                )
            outputs.append(image_data)
        return b"".join([update_mpf_index(outputs), *outputs[1:], trailer])

    @classmethod
    def encode_file(cls, samples: np.ndarray, metadata: Metadata) -> bytes:
        if samples.shape[2] in (2, 4):
            raise ValueError("JPEG cannot store its transparency")
        if metadata.exif:
            metadata = replace(metadata, exif=exif.PREFIX + metadata.exif)
        return encode_with_pillow(samples, "JPEG", metadata, quality=ENCODER_QUALITY, subsampling=0)


def select_segments(segments: list[Segment], marker: int, prefix: bytes) -> list[Segment]:
    """Returns the `segments` with this `marker` whose body starts with `prefix`."""
    return [segment for segment in segments if segment.marker == marker and segment.body.startswith(prefix)]


def parse_mpf_index(segment: Segment) -> tuple[exif.TagDirectories, int]:
    """Returns an MPF segment's index and its offset in the file, which image offsets are relative to."""
    return exif.TagDirectories(segment.body[len(MPF_PREFIX) :]), segment.body_offset + len(MPF_PREFIX)


def update_mpf_index(images: list[bytes]) -> bytes:
    """Returns the first of the encoded `images`, with the sizes and offsets of all in its MPF index."""
    primary = bytearray(images[0])
    header, _ = parse_header(images[0])
    for segment in select_segments(header, APP2, MPF_PREFIX):
        index, index_offset = parse_mpf_index(segment)
        entries_offset = index_offset + index.get_value_slices(index.first_offset)[MPF_ENTRIES_TAG].start
        image_start = 0
        for size_offset, image_data in zip(range(entries_offset + 4, len(primary), MPF_ENTRY_BYTES), images):
            # The primary image's offset is 0 by definition.
            relative_start = image_start - index_offset if image_start else 0
            primary[size_offset : size_offset + 8] = index.pack_values("II", len(image_data), relative_start)
            image_start += len(image_data)
    return bytes(primary)
