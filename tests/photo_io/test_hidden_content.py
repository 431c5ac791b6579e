"""What an input hides stays hidden, and what an output loses or leaves uncleaned is named."""

import io
import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
from helpers import generate_photo
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from test_images import PROFILE, insert_chunk
from test_metadata import build_segment, encode_image

from adanec_plugin import AdanecError
from adanec_plugin.inference.arrays import Layers
from adanec_plugin.inference.files.processing import process_file
from adanec_plugin.photo_io.formats import FORMATS_BY_SUFFIX, Jpeg, Png, Tiff
from adanec_plugin.photo_io.reading import open_image, read_picture

PIXELS = generate_photo(0, 32, 48)
ORIGINAL = encode_image(generate_photo(1), exif=b"Exif\0\0II*\0\x08\0\0\0" + bytes(6) + encode_image(PIXELS))
DEPTH_MAP = encode_image(PIXELS[..., 0].copy())
VIDEO = b"\0\0\0\x10ftypmp42\0\0\0\0" + b"\0\0\0\x10mdat\xff\xd8\xff\xe0data"


def process_bytes(data, suffix=None, is_unchanged=False, **settings):
    """Returns the output for `data` with its pixels inverted or unchanged, and its summary."""

    def separate_layers(pixels, reflection):
        return Layers(pixels if is_unchanged else ~pixels, None, {})

    output_format = FORMATS_BY_SUFFIX.get(suffix)
    outputs, summary = process_file(
        open_image(data), "photo", separate_layers, output_format=output_format, **settings
    )
    return outputs["clean"], summary


def encode_tiff(samples=PIXELS, **settings):
    tifffile.imwrite(file := io.BytesIO(), samples, **settings)
    return file.getvalue()


@pytest.mark.parametrize("settings", [{"byteorder": "<"}, {"byteorder": ">"}, {"bigtiff": True}])
def test_tiff_rationals_keep_their_counts_and_values(settings):
    tags = [(318, 5, 2, (3127, 10000, 329, 1000)), (37380, 10, 1, (-2, 3))]
    output, _ = process_bytes(encode_tiff(extratags=tags, **settings))
    page = tifffile.TiffFile(io.BytesIO(output)).pages[0]
    assert [
        (code, page.tags[code].dtype, page.tags[code].count, page.tags[code].value) for code, *_ in tags
    ] == tags


def test_rationals_survive_a_conversion_to_tiff():
    exif = Image.Exif()
    exif[318] = (0.25, 0.5)
    output, _ = process_bytes(encode_image(PIXELS, exif=exif), ".tif")
    assert Image.open(io.BytesIO(output)).getexif()[318] == (0.25, 0.5)


def test_a_tiff_keeps_its_transparency_mask():
    mask = PIXELS[..., 0] > np.median(PIXELS[..., 0])
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        writer.write(PIXELS, extratags=[(274, "H", 1, 8)])
        writer.write(mask, photometric="mask", subfiletype=4)
    _, mask_page = tifffile.TiffFile(io.BytesIO(process_bytes(file.getvalue())[0])).pages
    assert mask_page.is_mask and np.array_equal(mask_page.asarray(), np.rot90(mask))
    outputs, _ = process_file(
        open_image(file.getvalue()),
        "photo",
        lambda pixels, _: Layers(~pixels, None, {}),
        ("clean", "compare"),
    )
    assert (read_picture(outputs["compare"]).pixels[:, :32][~np.rot90(mask)] == 255).all()
    with pytest.raises(AdanecError, match="transparency mask"):
        process_bytes(file.getvalue(), ".png")


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_a_tiff_is_rotated_by_its_xmp_if_it_has_no_orientation_tag(mode):
    image = Image.fromarray(PIXELS).convert(mode)
    image.save(file := io.BytesIO(), "TIFF", tiffinfo={700: b'<rdf:Description tiff:Orientation="8"/>'})
    output, _ = process_bytes(file.getvalue())
    assert np.array_equal(Image.open(io.BytesIO(output)), np.rot90(~PIXELS))


@pytest.mark.parametrize(("code", "value"), [(322, 1 << 31), (323, 1 << 31), (256, (1 << 31, 1 << 31))])
def test_damaged_tiff_dimensions_are_rejected_before_any_allocation(code, value):
    file = io.BytesIO(encode_tiff(tile=(16, 16), compression="zlib"))
    tifffile.TiffFile(file).pages[0].tags[code].overwrite(value)
    with pytest.raises(AdanecError, match=r"far larger|dimensions are damaged"):
        process_bytes(file.getvalue())


def test_previews_and_comparisons_hide_transparent_pixels():
    samples = np.dstack([PIXELS, np.full((32, 48), 255, np.uint8)])
    samples[:, :32] = (255, 0, 255, 0)
    outputs, _ = process_file(
        open_image(encode_image(samples, "PNG")),
        "photo",
        lambda pixels, _: Layers(pixels // 2, None, {}),
        output_types=("clean", "compare", "before", "after", "removed"),
    )
    for name, expected in ("compare", 255), ("before", 255), ("after", 255), ("removed", 0):
        assert (read_picture(outputs[name]).pixels[:, :8] == expected).all()


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "WEBP", "AVIF"])
def test_an_original_of_any_format_is_dropped_and_named(format_name):
    original = encode_image(generate_photo(1), format_name)
    jpeg, png = encode_image(PIXELS), encode_image(PIXELS, "PNG")
    for data in (
        jpeg + original,
        jpeg + original + VIDEO,
        jpeg[:2] + build_segment(0xE5, original) + jpeg[2:],
        insert_chunk(png, b"prVw", original),
    ):
        output, summary = process_bytes(data)
        assert original[-100:] not in output and summary.dropped
    assert process_bytes(jpeg + original, ".png")[1].dropped


def test_strip_private_drops_a_comment_that_resembles_a_profile():
    data = encode_image(PIXELS, comment=b"ICC_PROFILE\0High Street")
    assert b"High Street" not in process_bytes(data, is_unchanged=True, strip_private=True)[0]


def build_container(items, as_elements=False):
    """Returns a JPEG whose XMP directory lists `items`, each of them (MIME type, semantic, data)."""
    entries = ""
    for mime_type, semantic, data in [("image/jpeg", "Primary", b""), *items]:
        fields = {"Mime": mime_type, "Semantic": semantic, "Length": len(data)}
        if as_elements:
            item = "".join(f"<Item:{key}>{value}</Item:{key}>" for key, value in fields.items())
        else:
            item = "<Container:Item " + " ".join(f'Item:{k}="{v}"' for k, v in fields.items()) + "/>"
        entries += f'<rdf:li rdf:parseType="Resource">\n{item}\n</rdf:li>'
    xmp = f"<Container:Directory><rdf:Seq>{entries}</rdf:Seq></Container:Directory>"
    return encode_image(PIXELS, xmp=xmp.encode()) + b"".join(data for *_, data in items)


ITEMS = [
    ("image/jpeg", "Original", ORIGINAL),
    ("image/jpeg", "Depth", DEPTH_MAP),
    ("video/mp4", "MotionPhoto", VIDEO),
]


@given(st.lists(st.sampled_from(ITEMS), unique=True, min_size=1), st.booleans())
def test_a_container_loses_its_uncleaned_original_only(items, as_elements):
    output, summary = process_bytes(build_container(items, as_elements))
    kept_items = [item for item in items if item[1] != "Original"]
    expected = build_container(kept_items, as_elements)
    assert Image.open(io.BytesIO(output)).info["xmp"] == Image.open(io.BytesIO(expected)).info["xmp"]
    assert output.endswith(b"\xff\xd9" + b"".join(data for *_, data in kept_items))
    assert ORIGINAL[-200:] not in output
    assert len(summary.uncleaned) == len(kept_items)
    assert len(summary.dropped) == len(items) - len(kept_items)


@pytest.mark.parametrize("trailer", [ORIGINAL + VIDEO, VIDEO + b"\0\0\x01\x0a name" + ORIGINAL])
def test_an_unlisted_image_beside_a_video_is_erased(trailer):
    output, summary = process_bytes(encode_image(PIXELS) + trailer)
    assert output.endswith(trailer.replace(ORIGINAL, bytes(len(ORIGINAL))))
    assert summary.uncleaned == ["a motion photo's video"]
    assert summary.dropped == ["an uncleaned image after the JPEG"]


@pytest.mark.parametrize("marker", [0xFE, 0xE5, 0xEE])
@pytest.mark.parametrize("next_marker", [b"\xff\xdb", b"\xff\xda", b"\xff\xd9"])
def test_strip_private_removes_text_at_any_offset_of_a_jpeg(marker, next_marker):
    clean_data = encode_image(PIXELS, progressive=True)
    before, _, after = clean_data.rpartition(next_marker)
    data = before + build_segment(marker, b"1 High Street") + next_marker + after
    output, _ = process_bytes(data, is_unchanged=True, strip_private=True)
    assert output == clean_data
    output, summary = process_bytes(data)
    assert (b"High Street" in output) != bool(summary.dropped)


def test_strip_private_restores_a_missing_end_marker():
    data = encode_image(PIXELS)[:-2] + bytes(16)
    assert process_bytes(data, is_unchanged=True, strip_private=True)[0] == data + b"\xff\xd9"


def test_strip_private_keeps_an_orientation_from_xmp():
    exif = Image.Exif()
    exif[0x110] = "Camera"
    data = encode_image(PIXELS, exif=exif, xmp=b'<rdf:Description tiff:Orientation="6"/>')
    output, _ = process_bytes(data, is_unchanged=True, strip_private=True)
    assert dict(Image.open(io.BytesIO(output)).getexif()) == {0x112: 6}


def add_clean_aperture(data, width, height, x_offset, y_offset):
    """Replaces the `colr` box, of an ICC profile of 28 bytes, by a `clap` box of the same size."""
    start = data.index(b"colrprof")
    body = struct.pack(">4IiIiI", width, 1, height, 1, x_offset, 1, y_offset, 1)
    return data[:start] + b"clap" + body + data[start + 36 :]


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("suffix", [".avif", ".png"])
def test_an_avif_stays_cropped(orientation, suffix):
    exif = Image.Exif()
    exif[0x112] = orientation
    data = encode_image(PIXELS, "AVIF", quality=100, subsampling="4:4:4", icc_profile=bytes(28), exif=exif)
    # The property must be marked as essential.
    associations = data.index(b"ipma") + 15
    count = data[associations - 1]
    essential = bytes(index | 0x80 for index in data[associations : associations + count])
    data = data[:associations] + essential + data[associations + count :]
    output, _ = process_bytes(add_clean_aperture(data, 20, 16, -6, 4), suffix)
    expected = np.rot90(~PIXELS[12:28, 8:28], -1 if orientation == 6 else 0)
    actual = np.asarray(Image.open(io.BytesIO(output)))
    assert actual.shape == expected.shape and np.abs(actual - expected.astype(int)).mean() < 3


def test_a_ten_bit_avif_keeps_its_profile():
    data = bytes(imagecodecs.avif_encode(PIXELS * np.uint16(4), bitspersample=10, iccprofile=PROFILE))
    output, summary = process_bytes(data)
    assert Image.open(io.BytesIO(output)).info["icc_profile"] == PROFILE
    assert imagecodecs.avif_decode(output).max() > 255 and not summary.dropped


@pytest.mark.parametrize(
    ("suffix", "bit_depth"),
    [(".jpg", 8), (".webp", 8), (".avif", 8), (".bmp", 8), (".heic", 10), (".tif", None)],
)
def test_a_reduced_bit_depth_is_named(suffix, bit_depth):
    _, summary = process_bytes(bytes(imagecodecs.png_encode(PIXELS * np.uint16(257))), suffix)
    assert summary.dropped == ([f"the bit depth beyond {bit_depth} bits"] if bit_depth else [])
    assert not process_bytes(encode_image(PIXELS, "PNG"), suffix)[1].dropped


@pytest.mark.parametrize("has_alpha", [True, False])
def test_the_fourth_byte_of_a_bmp_is_alpha_unless_it_is_all_zero(has_alpha):
    alpha = PIXELS[..., 1] * np.uint8(has_alpha)
    header = b"BM" + struct.pack("<I4xIIiiHH24x", 54 + 4 * alpha.size, 54, 40, 48, 32, 1, 32)
    output, _ = process_bytes(header + np.dstack([PIXELS[..., ::-1], alpha])[::-1].tobytes())
    expected = np.dstack([~PIXELS, alpha]) if has_alpha else ~PIXELS
    assert np.array_equal(Image.open(io.BytesIO(output)), expected)


@pytest.mark.parametrize(("format_class", "format_name"), [(Jpeg, "JPEG"), (Png, "PNG"), (Tiff, "TIFF")])
def test_a_broken_output_is_a_failure(monkeypatch, format_class, format_name):
    data = encode_image(PIXELS, format_name)
    assert read_picture(process_bytes(data)[0]).pixels.shape == PIXELS.shape
    for output in data[:-20], data[:10], encode_image(PIXELS[:16], format_name):
        monkeypatch.setattr(format_class, "rewrite_file", lambda *_, output=output: output)
        with pytest.raises(AdanecError, match="its output would"):
            process_bytes(data)
