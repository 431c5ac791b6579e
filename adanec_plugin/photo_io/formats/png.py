"""PNG. libpng encodes the pixel chunks; the other chunks are copied as bytes."""

import struct
import zlib
from collections.abc import Iterator

import numpy as np

from .. import exif
from ..metadata import THUMBNAIL_DESCRIPTION, Metadata, MetadataFilter
from ..picture import Picture
from ..pixels import from_float
from ..tone import ToneCurve, build_gamma_tone, build_profile_tone, build_transfer_tone
from .base import ImageFile, PictureTransform, validate_size

SIGNATURE = b"\x89PNG\r\n\x1a\n"
PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
# These describe the input's palette, bit depth or compression, so they are invalid after re-encoding.
STALE_CHUNKS = (b"bKGD", b"sBIT", b"hIST", b"sPLT", b"iDOT")
DISPLAY_CHUNKS = (b"iCCP", b"sRGB", b"gAMA", b"cHRM", b"cICP", b"mDCV", b"mDCv", b"cLLI", b"cLLi", b"pHYs")
TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
XMP_KEYWORD = b"XML:com.adobe.xmp"
RAW_PROFILE_KEYWORD = b"Raw profile type "
# The bodies of gAMA, cHRM (white point and primaries) and the start of cICP, for sRGB.
SRGB_GAMMA = struct.pack(">I", 45455)
SRGB_CHROMATICITIES = struct.pack(">8I", 31270, 32900, 64000, 33000, 30000, 60000, 15000, 6000)
SRGB_COLOR_CODES = bytes([1, 13])
MAX_DECOMPRESSED_BYTES = 64 << 20
INCHES_PER_METER = 1 / 0.0254

# (type, body)
Chunk = tuple[bytes, bytes]


def compute_crc(chunk_type: bytes, body: bytes) -> bytes:
    """Returns the four checksum bytes of a chunk."""
    return zlib.crc32(body, zlib.crc32(chunk_type)).to_bytes(4)


def iterate_chunks(data: bytes, verify_crc: bool = False) -> Iterator[Chunk]:
    """Yields the chunks of a PNG file up to IEND. `verify_crc` applies to the pixel chunks only."""
    offset = len(SIGNATURE)
    chunk_type = b""
    while chunk_type != b"IEND" and offset + 12 <= len(data):
        length, chunk_type = struct.unpack_from(">I4s", data, offset)
        body = data[offset + 8 : offset + 8 + length]
        offset += 12 + length
        if (
            verify_crc
            and chunk_type in PIXEL_CHUNKS
            and compute_crc(chunk_type, body) != data[offset - 4 : offset]
        ):
            raise ValueError("it is truncated or damaged")
        yield chunk_type, body


def serialize_chunks(chunks: list[Chunk]) -> bytes:
    """Returns the PNG file that consists of `chunks`."""
    parts = [SIGNATURE]
    for chunk_type, body in chunks:
        parts += [len(body).to_bytes(4), chunk_type, body, compute_crc(chunk_type, body)]
    return b"".join(parts)


def decompress_record(data: bytes) -> bytes:
    """Decompresses a zlib stream of at most `MAX_DECOMPRESSED_BYTES`. A damaged one is treated as empty."""
    decompressor = zlib.decompressobj()
    try:
        record = decompressor.decompress(data, MAX_DECOMPRESSED_BYTES)
    except zlib.error:
        return b""
    if decompressor.unconsumed_tail:
        raise ValueError(f"a metadata record exceeds the limit of {MAX_DECOMPRESSED_BYTES >> 20} MB")
    return record


def parse_record(chunk_type: bytes, body: bytes) -> tuple[str, bytes]:
    """Returns the name ("exif", "xmp", "profile", ...) and data of a chunk's record, or ("", b"")."""
    if chunk_type == b"eXIf":
        return "exif", body.removeprefix(exif.PREFIX)
    keyword, _, payload = body.partition(b"\0")
    if chunk_type == b"iCCP":
        return "profile", decompress_record(payload[1:])
    if chunk_type not in TEXT_CHUNKS or not keyword.startswith((XMP_KEYWORD, RAW_PROFILE_KEYWORD)):
        return "", b""

    if chunk_type == b"tEXt":
        text = payload
    elif chunk_type == b"zTXt":
        text = decompress_record(payload[1:])
    else:
        # iTXt: compression flag and method, language, translated keyword, text.
        text = payload[2:].split(b"\0", 2)[-1]
        if payload.startswith(b"\1"):
            text = decompress_record(text)
    if keyword == XMP_KEYWORD:
        return "xmp", text

    # ImageMagick writes records as text: name, length, hexadecimal data.
    try:
        name = keyword.removeprefix(RAW_PROFILE_KEYWORD).decode().lower()
        record = bytes.fromhex(text.split(None, 2)[2].decode())
    except (ValueError, IndexError):
        return "", b""
    if record.startswith(exif.PREFIX):
        return "exif", record.removeprefix(exif.PREFIX)
    return name, record


def encode_png(samples: np.ndarray, metadata_chunks: list[Chunk]) -> bytes:
    """Encodes (H, W, C) `samples`, floats at 16 bits, with `metadata_chunks` after the header."""
    import imagecodecs

    if samples.dtype.kind == "f":
        samples = from_float(samples, np.uint16)
    encoded = imagecodecs.png_encode(np.ascontiguousarray(samples), 1, filter=imagecodecs.PNG.FILTER.SUB)
    header, *data_chunks = (chunk for chunk in iterate_chunks(bytes(encoded)) if chunk[0] in PIXEL_CHUNKS)
    return serialize_chunks([header, *metadata_chunks, *data_chunks])


def build_metadata_chunks(metadata: Metadata) -> list[Chunk]:
    """Builds the chunks for the EXIF and XMP of `metadata`."""
    chunks = []
    if metadata.exif:
        chunks.append((b"eXIf", metadata.exif))
    if metadata.xmp:
        chunks.append((b"iTXt", XMP_KEYWORD + bytes(5) + metadata.xmp))
    return chunks


class Png(ImageFile):
    """A PNG still image of up to 16 bits."""

    suffixes = (".png",)
    signature = SIGNATURE
    max_bit_depth = 16

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self.chunks = list(iterate_chunks(data))
        self.chunk_bodies = dict(self.chunks)
        if b"IHDR" not in self.chunk_bodies or b"IDAT" not in self.chunk_bodies:
            raise ValueError("it is truncated or damaged")
        frame_count = int.from_bytes(self.chunk_bodies.get(b"acTL", b"")[:4])
        if frame_count > 1:
            raise ValueError("it is an animation")

        records = dict(parse_record(*chunk) for chunk in self.chunks if chunk[0] not in PIXEL_CHUNKS)
        self.metadata = Metadata(
            records.get("exif", b""), records.get("xmp", b""), records.get("profile", b"")
        )
        # The last byte of pHYs is 1 if its unit is the meter.
        if self.chunk_bodies.get(b"pHYs", b"")[8:] == b"\1":
            x_density, y_density = struct.unpack_from(">II", self.chunk_bodies[b"pHYs"])
            self.metadata.dpi = (x_density / INCHES_PER_METER, y_density / INCHES_PER_METER)
        width, height = struct.unpack_from(">II", self.chunk_bodies[b"IHDR"])
        self.size = validate_size(height, width, self.metadata.orientation)

        self.has_nonportable_color = not self.chunk_bodies.get(b"cICP", SRGB_COLOR_CODES).startswith(
            SRGB_COLOR_CODES
        )
        if not (self.metadata.profile or b"sRGB" in self.chunk_bodies):
            self.has_nonportable_color |= not self.has_srgb_colorimetry()

    def verify_structure(self) -> None:
        *_, (last_type, _) = iterate_chunks(self.data, verify_crc=True)
        if last_type != b"IEND":
            raise ValueError("it is truncated")

    def has_srgb_colorimetry(self) -> bool:
        """Returns whether gAMA and cHRM are absent or within 2% of sRGB's values."""
        actual = self.chunk_bodies.get(b"gAMA", SRGB_GAMMA)[:4] + self.chunk_bodies.get(
            b"cHRM", SRGB_CHROMATICITIES
        )
        expected = SRGB_GAMMA + SRGB_CHROMATICITIES
        if len(actual) != len(expected):
            return False
        return np.allclose(np.frombuffer(actual, ">u4"), np.frombuffer(expected, ">u4"), rtol=0.02)

    def list_nonportable_records(self) -> list[str]:
        has_plain_text = any(
            chunk_type in TEXT_CHUNKS and not parse_record(chunk_type, body)[0]
            for chunk_type, body in self.chunks
        )
        return ["a PNG's text"] if has_plain_text else []

    def get_tone(self) -> ToneCurve | None:
        """Builds the transfer function, by the standard's order of precedence: cICP, iCCP, sRGB, gAMA."""
        cicp = self.chunk_bodies.get(b"cICP", b"")
        if len(cicp) == 4:
            _, transfer_code, _, is_full_range = cicp
            if not is_full_range:
                raise ValueError("its cICP chunk declares narrow-range values; save it with the full range")
            return build_transfer_tone(transfer_code)
        if self.metadata.profile or b"sRGB" in self.chunk_bodies:
            return build_profile_tone(self.metadata.profile)
        return build_gamma_tone(100_000 / (int.from_bytes(self.chunk_bodies.get(b"gAMA", b"")) or 45_455))

    def decode_picture(self, short_side: int | None = None) -> Picture:
        import imagecodecs

        pixel_chunks = [
            chunk for chunk in iterate_chunks(self.data, verify_crc=True) if chunk[0] in PIXEL_CHUNKS
        ]
        samples = imagecodecs.png_decode(serialize_chunks(pixel_chunks))
        return Picture.from_samples(samples, self.metadata.orientation, self.get_tone())

    def rewrite_file(self, transform: PictureTransform, metadata_filter: MetadataFilter) -> bytes:
        output_chunks = build_metadata_chunks(metadata_filter.filter_metadata(self.metadata))
        for chunk_type, body in self.chunks:
            if chunk_type in PIXEL_CHUNKS or chunk_type in STALE_CHUNKS:
                continue
            record_name, record = parse_record(chunk_type, body)
            if chunk_type == b"pHYs" and exif.is_transposed(self.metadata.orientation):
                body = body[4:8] + body[:4] + body[8:]
            if chunk_type == b"iCCP" and metadata_filter.private:
                # The profile's name is free text.
                body = b"ICC\0" + body.partition(b"\0")[2]
            if chunk_type in DISPLAY_CHUNKS:
                output_chunks.append((chunk_type, body))
            elif (
                metadata_filter.private or record_name in ("exif", "xmp") or chunk_type in (b"acTL", b"fcTL")
            ):
                continue
            elif exif.EMBEDDED_IMAGE.search(record or body):
                metadata_filter.record_dropped(THUMBNAIL_DESCRIPTION)
            # A lowercase last letter marks a chunk as safe to copy after an edit.
            elif chunk_type[3:].islower() or chunk_type == b"tIME":
                output_chunks.append((chunk_type, body))
            else:
                metadata_filter.record_dropped(f"the chunk {chunk_type!r}".replace(" b'", " '"))
        return encode_png(transform(self.decode_picture()), output_chunks)

    @classmethod
    def encode_file(cls, samples: np.ndarray, metadata: Metadata) -> bytes:
        chunks = []
        if metadata.profile:
            chunks.append((b"iCCP", b"ICC\0\0" + zlib.compress(metadata.profile)))
        if metadata.dpi:
            densities = [round(dpi * INCHES_PER_METER) for dpi in metadata.dpi]
            chunks.append((b"pHYs", struct.pack(">IIB", *densities, 1)))
        return encode_png(samples, chunks + build_metadata_chunks(metadata))
