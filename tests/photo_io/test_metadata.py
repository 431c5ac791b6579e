"""Which metadata is copied byte for byte from an input file to its output, and which is dropped."""

import io
import struct

import numpy as np
import pillow_heif
import pytest
import tifffile
from helpers import generate_photo
from PIL import Image, IptcImagePlugin, PngImagePlugin
from test_images import PIXELS, PROFILE, build_camera_exif, compute_mean_error

from adanec_plugin.photo_io.formats import Jpeg, Tiff
from adanec_plugin.photo_io.metadata import MetadataFilter
from adanec_plugin.photo_io.reading import open_image
from adanec_plugin.photo_io.writing import convert_format

pillow_heif.register_heif_opener()
XMP = b'<rdf:Description tiff:Orientation="6" exif:GPSLatitude="52,31N">%b</rdf:Description>'
CAPTION = b"\x1c\x02\x78\x00\x06A shop"
VIDEO = b"\0\0\0\x18ftypmp42 the video"


def encode_image(pixels=PIXELS, format_name="JPEG", **settings):
    Image.fromarray(pixels).save(file := io.BytesIO(), format_name, **settings)
    return file.getvalue()


def build_segment(marker, body):
    return bytes([0xFF, marker]) + struct.pack(">H", len(body) + 2) + body


def build_resource(resource_id, body):
    return b"8BIM" + struct.pack(">HHI", resource_id, 0, len(body)) + body + bytes(len(body) % 2)


def invert_pixels(data, **settings):
    """Return the file with inverted pixels, and the descriptions of the dropped records."""
    metadata_filter = MetadataFilter(**settings)
    result = open_image(data).rewrite_file(
        lambda picture: picture.convert_to_samples(~picture.pixels), metadata_filter
    )
    return result, list(metadata_filter.dropped)


def test_exif_is_unchanged_except_for_orientation_and_thumbnail():
    thumbnail = encode_image(PIXELS[::4, ::4].copy())
    note = b"a maker's note, with offsets"

    def build_exif_record(orientation, thumbnail_ifd_offset, thumbnail_data):
        # The GPS pointer has the wrong type and an out-of-range offset.
        root_tags = [(0x112, 3, 1, orientation), (0x8825, 2, 4, 0x7FFFFFFF), (0x927C, 7, len(note), 80)]
        thumbnail_tags = [(0x201, 4, 1, 80 + len(note)), (0x202, 4, 1, len(thumbnail_data))]
        tables = [
            struct.pack("<H", len(tags))
            + b"".join(struct.pack("<HHII", *tag) for tag in tags)
            + struct.pack("<I", next_offset)
            for tags, next_offset in ((root_tags, thumbnail_ifd_offset), (thumbnail_tags, 0))
        ]
        return b"Exif\0\0II*\0\x08\0\0\0" + b"".join(tables) + note + thumbnail_data

    result, dropped = invert_pixels(
        encode_image()[:2] + build_segment(0xE1, build_exif_record(6, 50, thumbnail)) + encode_image()[2:]
    )
    assert build_exif_record(1, 0, bytes(len(thumbnail))) in result and dropped == ["a thumbnail or preview"]
    assert Image.open(io.BytesIO(result)).size == (21, 34)


def test_jpeg_keeps_its_records_and_its_video():
    photoshop = build_segment(
        0xED, b"Photoshop 3.0\0" + build_resource(0x40C, encode_image()) + build_resource(0x404, CAPTION)
    )
    xmp = XMP % b"<xmp:Thumbnails>old picture</xmp:Thumbnails>"
    data = encode_image(
        comment=b"A remark", dpi=(600, 600), xmp=xmp, icc_profile=PROFILE, exif=build_camera_exif(6)
    )
    data = data[:20] + photoshop + data[20:]
    result = invert_pixels(data)[0]
    image = Image.open(io.BytesIO(result))
    assert image.info["comment"] == b"A remark"
    assert image.info["dpi"] == (600, 600)
    assert image.info["icc_profile"] == PROFILE
    assert IptcImagePlugin.getiptcinfo(image) == {(2, 120): b"A shop"} and result.count(b"\xff\xd8\xff") == 1
    assert image.info["xmp"] == (XMP % b"").replace(b'"6"', b'"1"')

    motion_photo = invert_pixels(data + VIDEO)[0]
    image = Image.open(io.BytesIO(motion_photo))
    assert motion_photo.endswith(b"\xff\xd9" + VIDEO) and image.getexif()[0x112] == 6
    assert compute_mean_error(image, ~np.asarray(Image.open(io.BytesIO(data)))) < 2
    assert "a maker's data behind the picture" in invert_pixels(data + b"unknown")[1]


@pytest.mark.parametrize("is_photo", [True, False])
def test_mpo_secondary_photo_is_transformed_and_gain_map_is_copied(is_photo):
    secondary = generate_photo(1, 11, 17) if is_photo else generate_photo(1, 11, 17)[..., 0].copy()
    data = encode_image(format_name="MPO", save_all=True, append_images=[Image.fromarray(secondary)])
    before, after = (Image.open(io.BytesIO(encoded)) for encoded in (data, invert_pixels(data)[0]))
    assert compute_mean_error(after, ~np.asarray(before)) <= 2
    before.seek(1)
    after.seek(1)
    if is_photo:
        assert compute_mean_error(after, ~np.asarray(before)) <= 2
    else:
        assert np.array_equal(after, before)


def test_png_keeps_its_text_and_a_large_xmp():
    texts = PngImagePlugin.PngInfo()
    texts.add_text("Author", "Somebody", zip=True)
    texts.add_itxt("XML:com.adobe.xmp", "x" * 2_000_000, zip=True)
    result = invert_pixels(encode_image(format_name="PNG", pnginfo=texts, dpi=(600, 600)))[0]
    assert b"x" * 2_000_000 in result
    image = Image.open(io.BytesIO(result))
    assert image.text["Author"] == "Somebody" and round(image.info["dpi"][0]) == 600


def test_every_page_of_a_tiff_is_transformed_and_keeps_its_tags():
    with tifffile.TiffWriter(file := io.BytesIO(), byteorder=">") as writer:
        for index in range(3):
            tags = [(33723, "B", len(CAPTION), CAPTION), (315, "s", 0, f"Artist {index}")]
            writer.write(
                generate_photo(index),
                photometric="rgb",
                extratags=tags,
                resolution=(600, 600),
                subfiletype=index == 1,
            )
    result, dropped = invert_pixels(file.getvalue())
    pages = tifffile.TiffFile(io.BytesIO(result)).pages
    assert len(pages) == 2 and dropped == ["a thumbnail or preview"]
    for index, page in zip((0, 2), pages):
        assert np.array_equal(page.asarray(), ~generate_photo(index)) and page.resolution == (600, 600)
        assert page.tags[315].value == f"Artist {index}" and page.tags[33723].value == CAPTION


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF"])
def test_private_filter_keeps_only_display_metadata(format_name):
    exif = build_camera_exif(6)
    exif[0x8825] = {18: "secret datum"}
    data = encode_image(
        format_name=format_name,
        exif=exif.tobytes(),
        xmp=XMP % b"secret",
        comment=b"secret",
        icc_profile=PROFILE,
    )
    if format_name == "JPEG":
        data += VIDEO
    assert b"secret datum" in invert_pixels(data)[0]
    result = invert_pixels(data, private=True)[0]
    image = Image.open(io.BytesIO(result))
    assert not any(word in result for word in (b"secret", b"Camera", b"the video"))
    assert image.size == (21, 34) and image.info["icc_profile"] == PROFILE


@pytest.mark.parametrize("subsampling", [0, 1, 2])
def test_a_masked_jpeg_keeps_its_unchanged_pixels(subsampling):
    def halve_left_columns(picture):
        return np.concatenate([picture.samples[:, :40] // 2, picture.samples[:, 40:]], 1)

    data = encode_image(generate_photo(0, 96, 160), quality=85, subsampling=subsampling)
    result = open_image(data).rewrite_file(halve_left_columns, MetadataFilter(masked=True))
    before, after = (np.asarray(Image.open(io.BytesIO(encoded))) for encoded in (data, result))
    assert (
        np.array_equal(after[:, 50:], before[:, 50:])
        and compute_mean_error(after[:, :32], before[:, :32] // 2) < 4
    )


def test_private_filter_keeps_the_adobe_rgb_tags():
    exif = build_camera_exif(1)
    exif[0x8769] = {0xA001: 65535, 0xA005: {1: "R03"}, 0xA431: "secret"}
    result = invert_pixels(encode_image(exif=exif), private=True)[0]
    output_exif = Image.open(io.BytesIO(result)).getexif()
    assert output_exif.get_ifd(0x8769)[0xA001] == 65535
    assert output_exif.get_ifd(0xA005)[1] == "R03"
    assert b"secret" not in result


def test_conversion_to_tiff_keeps_the_maker_note_offset_and_reports_dropped_records():
    def get_samples(picture):
        return picture.samples

    exif = build_camera_exif(1)
    exif[0x8769] = {0x927C: b"a maker's note"}
    image_file = open_image(encode_image(exif=exif, comment=b"A remark") + VIDEO)
    metadata_filter = MetadataFilter()
    tiff = convert_format(image_file, Tiff, get_samples, metadata_filter)
    assert list(metadata_filter.dropped) == ["a comment", "a motion photo's video"]
    for result in tiff, invert_pixels(tiff)[0]:
        assert result.index(b"a maker's note") == image_file.metadata.exif.index(b"a maker's note")
        assert Image.open(io.BytesIO(result)).getexif().get_ifd(0x8769)[0x927C] == b"a maker's note"
    jpeg = convert_format(open_image(tiff), Jpeg, get_samples, MetadataFilter())
    assert Image.open(io.BytesIO(jpeg)).getexif()[272] == "Camera"


def test_a_masked_heic_is_lossless():
    data = encode_image(format_name="HEIF")
    result = open_image(data).rewrite_file(lambda picture: picture.samples, MetadataFilter(masked=True))
    assert np.array_equal(*(Image.open(io.BytesIO(encoded)) for encoded in (data, result)))
