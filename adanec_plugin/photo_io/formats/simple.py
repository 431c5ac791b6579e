"""WebP and BMP: single 8-bit images, whose records Pillow passes through as bytes."""

import io
from typing import ClassVar

import cv2
import numpy as np
from PIL import BmpImagePlugin, Image, WebPImagePlugin
from PIL.ImageFile import ImageFile as PillowImageFile

from ..metadata import Metadata
from ..picture import Picture
from ..pixels import from_float, to_float
from ..tone import build_profile_tone
from .base import ImageFile, convert_to_gray_or_rgb, encode_with_pillow, validate_size


class PillowFormat(ImageFile):
    """Base class of the single-image formats whose header is parsed by `pillow_class`."""

    pillow_class: ClassVar[type[PillowImageFile]]

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self.image = self.pillow_class(io.BytesIO(data))
        if getattr(self.image, "is_animated", False):
            raise ValueError("it is an animation")
        self.metadata = Metadata.from_pillow_info(self.image.info)
        self.size = validate_size(self.image.height, self.image.width, self.metadata.orientation)

    def decode_picture(self, short_side: int | None = None) -> Picture:
        samples = convert_to_gray_or_rgb(self.image)
        return Picture.from_samples(
            samples, self.metadata.orientation, build_profile_tone(self.metadata.profile)
        )


class Webp(PillowFormat):
    """A WebP still image, always written losslessly."""

    suffixes = (".webp",)
    signature = rb"RIFF....WEBP"
    pillow_class = WebPImagePlugin.WebPImageFile

    @classmethod
    def encode_file(cls, samples: np.ndarray, metadata: Metadata) -> bytes:
        return encode_with_pillow(samples, "WEBP", metadata, lossless=True, exact=True, method=0, quality=25)


class Bmp(PillowFormat):
    """A BMP image, written without EXIF, XMP or an ICC profile."""

    suffixes = (".bmp",)
    signature = rb"BM"
    pillow_class = BmpImagePlugin.BmpImageFile

    def decode_picture(self, short_side: int | None = None) -> Picture:
        image = self.pillow_class(io.BytesIO(self.data))
        _, _, offset, arguments = image.tile[0]
        if isinstance(arguments, tuple) and arguments[0] == "BGRX":
            # The fourth byte is formally unused, but FFmpeg stores alpha there. Other writers store zeros.
            rgba = Image.frombytes("RGBA", image.size, self.data[offset:], "raw", "BGRA", *arguments[1:])
            if rgba.getchannel("A").getbbox():
                return Picture.from_samples(np.asarray(rgba))
        return super().decode_picture()

    @classmethod
    def encode_file(cls, samples: np.ndarray, metadata: Metadata) -> bytes:
        if samples.shape[2] in (2, 4):
            # Pillow would write a header version for which readers ignore the alpha channel.
            bgra_indices = [0, 0, 0, 1] if samples.shape[2] == 2 else [2, 1, 0, 3]
            return cv2.imencode(".bmp", from_float(to_float(samples[..., bgra_indices])))[1].tobytes()
        return encode_with_pillow(samples, "BMP", metadata)
