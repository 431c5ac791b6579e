"""Round trips of the image files that cameras, phones and editors write."""

import io
import struct
import zlib

import cv2
import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from helpers import generate_photo
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, ImageOps

from adanec_plugin import AdanecError
from adanec_plugin.photo_io.metadata import MetadataFilter
from adanec_plugin.photo_io.pixels import from_float, to_float
from adanec_plugin.photo_io.reading import open_image, read_image_size, read_picture

pillow_heif.register_heif_opener()
PIXELS = generate_photo(0, 21, 34)
PIXELS_16_BIT = PIXELS.astype(np.uint16) * 256 + generate_photo(1, 21, 34)
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def build_camera_exif(orientation):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: orientation, ExifTags.Base.Model: "Camera"})
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.DateTimeOriginal: "2020:01:02 03:04:05"}
    return exif


def orient_with_pillow(pixels, orientation):
    planes = [Image.fromarray(pixels[..., channel].copy()) for channel in range(pixels.shape[2])]
    for plane in planes:
        plane.getexif()[ExifTags.Base.Orientation] = orientation
    return np.dstack([ImageOps.exif_transpose(plane) for plane in planes])


def copy_pixels(picture):
    return picture.convert_to_samples(picture.pixels.copy())


def write_copy(path):
    copy_path = path.with_stem("copy")
    copy_path.write_bytes(open_image(path).rewrite_file(copy_pixels, MetadataFilter()))
    return copy_path


def compute_mean_error(actual, expected):
    return np.abs(np.asarray(actual, float) - np.asarray(expected, float)).mean()


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "heic", "avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_copies_are_upright_and_keep_their_metadata(tmp_path, suffix, orientation):
    path = tmp_path / f"a.{suffix}"
    settings = {"quality": 100, "subsampling": "4:4:4", "chroma": 444, "lossless": True}
    Image.fromarray(PIXELS).save(
        path,
        exif=build_camera_exif(orientation).tobytes(),
        icc_profile=PROFILE,
        **({} if suffix == "tif" else settings),
    )
    expected = orient_with_pillow(PIXELS, orientation)
    assert read_image_size(path, path) == expected.shape[:2]
    with Image.open(write_copy(path)) as copy:
        exif = copy.getexif()
        assert exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] == "2020:01:02 03:04:05"
        assert exif[ExifTags.Base.Model] == "Camera" and exif.get(ExifTags.Base.Orientation, 1) == 1
        assert copy.info["icc_profile"] == PROFILE
        tolerance = 2.5 if suffix in ("jpg", "heic", "avif") else 0
        assert compute_mean_error(copy, expected) <= tolerance


@pytest.mark.parametrize("orientation", [1, 3, 5, 6])
@pytest.mark.parametrize("channels", [3, 4])
def test_sixteen_bit_samples_are_preserved(tmp_path, orientation, channels):
    pixels = np.dstack([PIXELS_16_BIT, PIXELS_16_BIT[..., 0] // 2])[..., :channels]
    bgra_indices = [2, 1, 0, 3][:channels]
    exif = np.frombuffer(build_camera_exif(orientation).tobytes()[6:], np.uint8)
    cv2.imwriteWithMetadata(
        str(tmp_path / "a.png"), pixels[..., bgra_indices], [cv2.IMAGE_METADATA_EXIF], [exif]
    )
    tags = [(274, "H", 1, orientation), (272, "s", 0, "Camera")]
    tifffile.imwrite(
        tmp_path / "a.tif",
        pixels,
        photometric="rgb",
        extrasamples=["unassalpha"] * (channels - 3),
        extratags=tags,
        iccprofile=PROFILE,
    )
    expected = orient_with_pillow(pixels, orientation)
    assert np.array_equal(
        cv2.imread(str(write_copy(tmp_path / "a.png")), cv2.IMREAD_UNCHANGED)[..., bgra_indices], expected
    )
    assert np.array_equal(tifffile.imread(write_copy(tmp_path / "a.tif")), expected)
    for name in ("copy.png", "copy.tif"):
        assert Image.open(tmp_path / name).getexif()[ExifTags.Base.Model] == "Camera"
    assert Image.open(tmp_path / "copy.tif").info["icc_profile"] == PROFILE


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_sixteen_bit_gray(tmp_path, suffix):
    Image.fromarray(PIXELS_16_BIT[..., 0].copy()).save(path := tmp_path / f"a.{suffix}")
    assert np.array_equal(Image.open(write_copy(path)), PIXELS_16_BIT[..., 0])


def test_ten_bit_heic(tmp_path):
    pillow_heif.encode(
        "RGB;16", (34, 21), PIXELS_16_BIT.tobytes(), tmp_path / "a.heic", quality=100, chroma=444
    )
    copy = read_picture(write_copy(tmp_path / "a.heic")).pixels
    assert copy.dtype == np.uint16 and compute_mean_error(copy, PIXELS_16_BIT) < 700


@pytest.mark.parametrize(
    ("mode", "suffix", "expected_mode", "settings"),
    [
        ("L", "png", "L", {}),
        ("LA", "png", "LA", {}),
        ("RGBA", "png", "RGBA", {}),
        ("RGBA", "webp", "RGBA", {"lossless": True}),
        ("RGBA", "tif", "RGBA", {"compression": "tiff_lzw"}),
        ("P", "png", "RGB", {}),
        ("P", "png", "RGBA", {"transparency": 3}),
        ("1", "png", "L", {}),
        ("RGB", "bmp", "RGB", {}),
        ("P", "tif", "RGB", {}),
        ("CMYK", "tif", "RGB", {}),
        ("1", "tif", "L", {"compression": "group4"}),
        ("L", "jpg", "L", {}),
        ("CMYK", "jpg", "RGB", {}),
        ("RGB", "jpg", "RGB", {"progressive": True}),
    ],
)
def test_color_modes(tmp_path, mode, suffix, expected_mode, settings):
    image = Image.fromarray(PIXELS).convert(mode)
    if "A" in mode:
        image.putalpha(Image.fromarray(generate_photo(2, 21, 34)[..., 0].copy()))
    image.save(path := tmp_path / f"a.{suffix}", **settings)
    copy = Image.open(write_copy(path))
    assert copy.mode == expected_mode
    tolerance = 1.5 if suffix == "jpg" else 0
    assert compute_mean_error(copy, Image.open(path).convert(expected_mode)) <= tolerance


def test_an_oversized_image_is_rejected_from_its_header(tmp_path):
    Image.fromarray(PIXELS).save(path := tmp_path / "huge.bmp")
    data = bytearray(path.read_bytes())
    data[18:26] = (16000).to_bytes(4, "little") * 2
    path.write_bytes(data)
    with pytest.raises(AdanecError, match="more than 250 megapixels"):
        read_picture(path)


def test_a_raw_file_with_a_preview_is_rejected(tmp_path):
    tifffile.imwrite(tmp_path / "a.dng", PIXELS, subfiletype=1)
    with pytest.raises(AdanecError, match="preview"):
        read_picture(tmp_path / "a.dng")


def encode_tiff(samples, **settings):
    tifffile.imwrite(file := io.BytesIO(), samples, **settings)
    return file.getvalue()


def insert_chunk(png, chunk_type, body):
    """Insert a chunk after IHDR, which ends at offset 33."""
    crc = zlib.crc32(chunk_type + body)
    return png[:33] + struct.pack(">I", len(body)) + chunk_type + body + struct.pack(">I", crc) + png[33:]


def halve_pixels(data):
    def transform(picture):
        return picture.convert_to_samples(from_float(to_float(picture.pixels) / 2, picture.pixels.dtype))

    return open_image(data).rewrite_file(transform, MetadataFilter())


@hypothesis_settings(max_examples=150)
@given(
    st.sampled_from(["png", "tif", "planar", "webp"]),
    st.sampled_from([np.uint8, np.uint16, np.float32]),
    st.integers(1, 4),
    st.integers(1, 8),
    st.integers(1, 9),
    st.integers(5, 9),
    st.sampled_from([None, "lzw", "zlib"]),
)
def test_a_lossless_round_trip_only_applies_the_orientation(
    file_type, dtype, channels, orientation, height, width, compression
):
    dtype = {"webp": np.uint8, "png": np.uint16 if dtype == np.float32 else dtype}.get(file_type, dtype)
    if file_type == "webp" and channels < 3:
        channels += 2
    samples = from_float(np.random.default_rng(height).uniform(0, 0.99, (height, width, channels)), dtype)
    exif = build_camera_exif(orientation).tobytes()
    squeezed = samples[..., 0] if channels == 1 else samples
    if file_type == "png":
        data = insert_chunk(imagecodecs.png_encode(squeezed), b"eXIf", exif[6:])
        decode = imagecodecs.png_decode
    elif file_type == "webp":
        Image.fromarray(squeezed).save(file := io.BytesIO(), "WEBP", lossless=True, exact=True, exif=exif)
        data = file.getvalue()
        decode = imagecodecs.webp_decode
    else:
        planar = file_type == "planar" and channels > 1
        layout = {
            "planarconfig": "separate" if planar else "contig",
            "photometric": "rgb" if channels > 2 else 1,
        }
        extras = {
            "extrasamples": ["unassalpha"] if channels in (2, 4) else [],
            "extratags": [(274, "H", 1, orientation)],
        }
        data = encode_tiff(
            np.moveaxis(samples, 2, 0) if planar else squeezed, compression=compression, **layout, **extras
        )
        decode = imagecodecs.tiff_decode
    image_file = open_image(data)
    expected = orient_with_pillow(samples, orientation)
    assert image_file.size == expected.shape[:2]
    result = image_file.rewrite_file(copy_pixels, MetadataFilter())
    actual = decode(result).reshape(expected.shape)
    assert actual.dtype == dtype and np.array_equal(actual, expected)
    assert np.array_equal(read_picture(result).samples, expected)
    if file_type in ("tif", "planar"):
        assert (tifffile.TiffFile(io.BytesIO(result)).pages[0].compression == 1) == (compression is None)


def test_tiff_extra_channels_and_inverted_gray():
    half_alpha = np.full((21, 34), 32768, np.uint16)
    unspecified_extra = encode_tiff(
        np.dstack([PIXELS_16_BIT, half_alpha // 9]), extrasamples=["unspecified"], photometric="rgb"
    )
    premultiplied = encode_tiff(
        np.dstack([PIXELS_16_BIT // 2, half_alpha]), extrasamples=["assocalpha"], photometric="rgb"
    )
    inverted = encode_tiff(65535 - PIXELS_16_BIT[..., 0], photometric="miniswhite")
    for data, expected in (
        (unspecified_extra, PIXELS_16_BIT),
        (premultiplied, PIXELS_16_BIT),
        (inverted, PIXELS_16_BIT[..., [0, 0, 0]]),
    ):
        assert compute_mean_error(to_float(read_picture(data).pixels), to_float(expected)) < 1e-4
        [before], [after] = (tifffile.TiffFile(io.BytesIO(tiff)).pages for tiff in (data, halve_pixels(data)))
        assert after.extrasamples == before.extrasamples
        if data is inverted:
            assert (
                after.photometric == 1 and compute_mean_error(after.asarray(), PIXELS_16_BIT[..., 0] / 2) < 1
            )
        else:
            assert compute_mean_error(after.asarray(), before.asarray() * [0.5, 0.5, 0.5, 1]) < 1


@pytest.mark.parametrize("case", ["float", "gAMA", "PQ", "HLG"])
def test_transfer_functions_are_decoded_to_srgb_and_preserved_on_write(case):
    """The columns are 18% gray and diffuse white, at BT.2408's PQ and HLG levels, and a highlight."""
    values = np.array([{"PQ": [0.4108, 0.5807, 0.75], "HLG": [0.378, 0.75, 0.9]}.get(case, [0.18, 1, 1])] * 9)
    chunks = {
        "gAMA": (b"gAMA", (100_000).to_bytes(4)),
        "PQ": (b"cICP", b"\x09\x10\0\1"),
        "HLG": (b"cICP", b"\x09\x12\0\1"),
    }
    if case == "float":
        data = encode_tiff(values.astype(np.float32), photometric="minisblack")
    else:
        data = insert_chunk(imagecodecs.png_encode(from_float(values, np.uint16)), *chunks[case])
        assert b"".join(chunks[case]) in halve_pixels(data)
    assert read_picture(data).pixels[0, :, 0] == pytest.approx([0.461, 1, 1], abs=0.003)
    after = read_picture(halve_pixels(data))
    assert after.pixels[0, :2, 0] == pytest.approx([0.231, 0.5], abs=0.006)
    assert case in ("float", "gAMA") or after.pixels[0, 2, 0] == pytest.approx(1)


def test_heic_and_avif_keep_their_color_codes_bit_depth_and_images():
    codes = {"color_primaries": 9, "transfer_characteristics": 16}
    heif_file = pillow_heif.from_bytes("RGB;16", (34, 21), PIXELS_16_BIT.tobytes())
    heif_file.add_frombytes("RGB", (34, 21), PIXELS.tobytes())
    heif_file.save(file := io.BytesIO(), quality=100, chroma=444, matrix_coefficients=9, **codes)
    first, second = pillow_heif.open_heif(halve_pixels(file.getvalue()), convert_hdr_to_8bit=False)
    assert first.info["nclx_profile"].items() >= codes.items() and first.info["bit_depth"] == 10
    assert compute_mean_error(second, PIXELS / 2) < 2.5
    for samples, bits in (PIXELS, 8), (PIXELS_16_BIT >> 6, 10):
        data = imagecodecs.avif_encode(samples, 100, bitspersample=bits, primaries=12, transfer=13)
        result = halve_pixels(data)
        assert b"nclx\0\x0c\0\x0d" in result
        assert compute_mean_error(imagecodecs.avif_decode(result), samples / 2) < 2**bits / 100


@pytest.mark.parametrize(
    ("samples", "reason"),
    [(PIXELS_16_BIT.astype(np.int32), "32-bit"), (np.full((4, 5, 3), np.nan, np.float32), "not finite")],
)
def test_unsupported_samples_are_rejected_with_the_file_name(samples, reason):
    with pytest.raises(AdanecError, match=f"odd.tif.*{reason}"):
        read_picture(encode_tiff(samples, photometric="rgb"), "odd.tif")
