"""HEIC, through pillow-heif, whose decoder applies the orientation."""

import io
from typing import Any

import numpy as np

from .. import exif
from ..metadata import Metadata, MetadataFilter
from ..picture import Picture
from ..tone import build_profile_tone, build_transfer_tone
from .avif import SRGB_LIKE_COLOR_CODES, UNSPECIFIED_CODE, find_attachments
from .base import ImageFile, PictureTransform, validate_count, validate_size

ENCODER_QUALITY = 90
LOSSLESS_QUALITY = -1
MODES_BY_CHANNEL_COUNT = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
# `info` keys that are not copied to the output. "thumbnails" is: it lists sizes, which are encoded again.
STALE_INFO_KEYS = {"depth_images", "aux", "exif", "xmp", "tiling", "chroma"}


def import_pillow_heif() -> Any:
    """Imports the optional dependency, or raises ValueError with the command that installs it."""
    try:
        import pillow_heif
    except ImportError:
        raise ValueError("HEIC needs the `heic` extra: pip install pillow-heif") from None
    return pillow_heif


def get_color_codes(info: dict[str, Any]) -> tuple[int, int]:
    """Returns the H.273 (primaries, transfer characteristics) in a pillow-heif image's `info`."""
    nclx = info.get("nclx_profile") or {}
    return nclx.get("color_primaries", UNSPECIFIED_CODE), nclx.get(
        "transfer_characteristics", UNSPECIFIED_CODE
    )


def decode_image(image: Any) -> Picture:
    """Decodes one `pillow_heif.HeifImage`."""
    validate_size(*image.size)
    samples = np.array(image)
    profile = image.info.get("icc_profile")
    _, transfer_code = get_color_codes(image.info)
    tone = build_profile_tone(profile) if profile else build_transfer_tone(transfer_code)
    picture = Picture.from_samples(samples, tone=tone)
    picture.premultiplied = image.premultiplied_alpha
    return picture


def add_picture(
    heif_file: Any, samples: np.ndarray, metadata: Metadata, premultiplied: bool = False
) -> dict[str, Any]:
    """Appends (H, W, C) `samples` to a `pillow_heif.HeifFile`, and returns the new image's `info`."""
    height, width, channel_count = samples.shape
    mode = MODES_BY_CHANNEL_COUNT[channel_count]
    if samples.dtype == np.uint16:
        mode = "I;16" if mode == "L" else f"{mode};16"
    if premultiplied:
        mode = mode.replace("A", "a")
    info = heif_file.add_frombytes(mode, (width, height), samples.tobytes()).info
    if metadata.exif:
        info["exif"] = exif.PREFIX + metadata.exif
    if metadata.xmp:
        info["xmp"] = metadata.xmp
    if metadata.profile:
        info["icc_profile"] = metadata.profile
    return info


def encode_heif(heif_file: Any, quality: int = ENCODER_QUALITY) -> bytes:
    """Encodes a `pillow_heif.HeifFile` without chroma subsampling."""
    buffer = io.BytesIO()
    heif_file.save(buffer, quality=quality, chroma=444)
    return buffer.getvalue()


class Heic(ImageFile):
    """A HEIC file with one or more images."""

    suffixes = (".heic", ".heif", ".hif")
    signature = rb"....ftyp(hei[cxms]|hev[cx]|mif1|msf1)"
    max_bit_depth = 10

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self.heif_file = import_pillow_heif().open_heif(data, convert_hdr_to_8bit=False)
        width, height = self.heif_file.size
        self.size = validate_size(height, width)
        self.count = validate_count(len(self.heif_file))
        self.metadata = Metadata.from_pillow_info(self.heif_file.info)
        self.has_nonportable_color = get_color_codes(self.heif_file.info) not in SRGB_LIKE_COLOR_CODES

    def decode_picture(self, short_side: int | None = None) -> Picture:
        return decode_image(self.heif_file[self.heif_file.primary_index])

    def get_bit_depth(self, picture: Picture) -> int:
        return self.heif_file.info["bit_depth"]

    def list_nonportable_records(self) -> list[str]:
        descriptions = find_attachments(self.data)
        if any(image.info.get("depth_images") for image in self.heif_file):
            descriptions.append("a depth map")
        for image in self.heif_file:
            for aux_type in image.info.get("aux", {}):
                descriptions.append(
                    "a gain map" if "gainmap" in aux_type else "a matte or other auxiliary image"
                )
        return descriptions

    def rewrite_file(self, transform: PictureTransform, metadata_filter: MetadataFilter) -> bytes:
        metadata_filter.record_dropped(*self.list_nonportable_records())
        skipped_keys = STALE_INFO_KEYS | {"metadata"} if metadata_filter.private else STALE_INFO_KEYS
        output_file = import_pillow_heif().HeifFile()
        for image in self.heif_file:
            source_info = dict(image.info)
            metadata = metadata_filter.filter_metadata(Metadata.from_pillow_info(source_info))
            samples = transform(decode_image(image))
            info = add_picture(output_file, samples, metadata, image.premultiplied_alpha)
            info.update({key: value for key, value in source_info.items() if key not in skipped_keys})
            nclx = source_info.get("nclx_profile")
            if nclx:
                for key in ("color_primaries", "transfer_characteristics", "matrix_coefficients"):
                    info[key] = nclx[key]
                nclx = nclx | {"full_range_flag": 1}
                info["nclx_profile"] = nclx
            if metadata_filter.masked:
                # Lossless encoding needs the identity matrix, which skips the conversion to YCbCr.
                info["matrix_coefficients"] = 0
                info["nclx_profile"] = nclx | {"matrix_coefficients": 0} if nclx else nclx
        return encode_heif(output_file, LOSSLESS_QUALITY if metadata_filter.masked else ENCODER_QUALITY)

    @classmethod
    def encode_file(cls, samples: np.ndarray, metadata: Metadata) -> bytes:
        heif_file = import_pillow_heif().HeifFile()
        add_picture(heif_file, samples, metadata)
        return encode_heif(heif_file)
