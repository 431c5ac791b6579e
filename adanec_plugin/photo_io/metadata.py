"""Filtering of EXIF, XMP and Photoshop records for an edited image. Records are handled as raw bytes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from . import exif

XMP_ORIENTATION = re.compile(rb"""(tiff:Orientation\s*(?:=\s*["']|>)\s*)([1-8])""")
XMP_THUMBNAILS = re.compile(
    rb"""<((?:xmp|xap):(?:Thumbnails|PageInfo)|GImage:Data)\b.*?(</\1>|\Z)|GImage:Data\s*=\s*(["']).*?(\3|\Z)""",
    re.DOTALL,
)
PHOTOSHOP_THUMBNAIL_IDS = (0x409, 0x40C)
# Photoshop's copies of EXIF and XMP, which may hold a thumbnail and the original orientation.
PHOTOSHOP_COPY_IDS = (0x422, 0x423, 0x424)
THUMBNAIL_DESCRIPTION = "a thumbnail or preview"
VIDEO_DESCRIPTION = "a motion photo's video"
COLOR_SPACE_DESCRIPTION = "the CMYK or Lab color space, which became RGB"


@dataclass
class Metadata:
    """The format-independent records of an image. `profile` is its ICC profile."""

    exif: bytes = b""
    xmp: bytes = b""
    profile: bytes = b""
    dpi: tuple[float, float] | None = None

    @classmethod
    def from_pillow_info(cls, info: Mapping[Any, Any]) -> "Metadata":
        """Reads the records from a Pillow image's `info`."""
        return cls(
            exif=info.get("exif") or b"",
            xmp=info.get("xmp") or b"",
            profile=info.get("icc_profile") or b"",
            dpi=info.get("dpi"),
        )

    def to_pillow_info(self) -> dict[str, Any]:
        """Returns the non-empty records under the keys of a Pillow image's `info`."""
        info = {"exif": self.exif, "xmp": self.xmp, "icc_profile": self.profile, "dpi": self.dpi}
        return {key: value for key, value in info.items() if value}

    @property
    def orientation(self) -> int:
        """The orientation code from EXIF, or else from XMP, or else 1."""
        xmp_match = XMP_ORIENTATION.search(self.xmp)
        return exif.read_orientation(self.exif) or (int(xmp_match[2]) if xmp_match else 1)


@dataclass
class MetadataFilter:
    """Filters an input file's records for its output file, and collects what was dropped.

    Attributes:
        private: Keep only the records that are needed to display the image.
        masked: Only part of the image changes, so a lossy format should preserve the other pixels.
        dropped: Descriptions of the dropped records, as an ordered set.
        uncleaned: Descriptions of the attachments that were copied without cleaning, as an ordered set.
    """

    private: bool = False
    masked: bool = False
    dropped: dict[str, None] = field(default_factory=dict)
    uncleaned: dict[str, None] = field(default_factory=dict)

    def record_dropped(self, *descriptions: str) -> None:
        """Adds `descriptions` to `dropped`."""
        self.dropped.update(dict.fromkeys(descriptions))

    def record_uncleaned(self, description: str) -> None:
        """Adds `description` to `uncleaned`."""
        self.uncleaned[description] = None

    def filter_exif(self, record: bytes, reset_orientation: bool = True) -> bytes:
        """Removes the thumbnails from an EXIF record or, if `private`, all but the display tags."""
        record = record.removeprefix(exif.PREFIX)
        if self.private:
            filtered = exif.keep_display_tags(record)
        else:
            filtered = exif.remove_thumbnails(record)
            if filtered != record:
                self.record_dropped(THUMBNAIL_DESCRIPTION)
        return exif.reset_orientation(filtered) if reset_orientation else filtered

    def filter_xmp(self, packet: bytes, reset_orientation: bool = True) -> bytes:
        """Removes the thumbnails from an XMP packet or, if `private`, the whole packet."""
        if self.private:
            return b""
        filtered = XMP_THUMBNAILS.sub(b"", packet)
        if filtered != packet:
            self.record_dropped(THUMBNAIL_DESCRIPTION)
        return XMP_ORIENTATION.sub(rb"\g<1>1", filtered) if reset_orientation else filtered

    def filter_photoshop(self, resources: bytes) -> bytes:
        """Removes thumbnails and EXIF or XMP copies from Photoshop's image resources, which include IPTC."""
        if self.private:
            return b""
        kept_resources = []
        offset = 0
        while resources[offset : offset + 4] == b"8BIM" and len(resources) > offset + 6:
            resource_id = int.from_bytes(resources[offset + 4 : offset + 6])
            # The name, a Pascal string, and the data are both padded to an even length.
            size_offset = offset + 6 + (resources[offset + 6] + 2) // 2 * 2
            size = int.from_bytes(resources[size_offset : size_offset + 4])
            end = size_offset + 4 + (size + 1) // 2 * 2
            if resource_id in PHOTOSHOP_THUMBNAIL_IDS:
                self.record_dropped(THUMBNAIL_DESCRIPTION)
            elif resource_id not in PHOTOSHOP_COPY_IDS:
                kept_resources.append(resources[offset:end])
            offset = end
        return b"".join([*kept_resources, resources[offset:]])

    def filter_metadata(self, metadata: Metadata) -> Metadata:
        """Filters the EXIF and XMP of `metadata` for an image that is written upright."""
        return Metadata(
            self.filter_exif(metadata.exif), self.filter_xmp(metadata.xmp), metadata.profile, metadata.dpi
        )
