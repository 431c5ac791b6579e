"""Masks as editors and labeling tools save them."""

import io

import imagecodecs
import numpy as np
import pytest
from helpers import build_tiny_ensemble, generate_photo, save_image
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from adanec_plugin import AdanecError
from adanec_plugin.inference.masks import read_mask
from adanec_plugin.inference.remover import Remover

SELECTION = np.zeros((32, 48), bool)
SELECTION[8:24, 16:40] = True


def encode_mask(foreground, background, dtype=np.uint8):
    samples = np.where(SELECTION[..., None], foreground, background).astype(dtype)
    return bytes(imagecodecs.png_encode(samples))


@pytest.mark.parametrize(
    "mask",
    [
        encode_mask([1], [0]),
        encode_mask([255], [0], np.uint16),
        encode_mask([65535], [0], np.uint16),
        encode_mask([0, 255], [0, 0]),
        encode_mask([0, 0, 0, 255], [255, 255, 255, 0]),
        encode_mask([255, 0, 0, 128], [0, 0, 0, 0]),
        encode_mask([0, 0, 1, 255], [0, 0, 0, 255]),
        np.dstack([generate_photo(0, 32, 48), SELECTION * np.uint8(255)]),
        SELECTION,
        np.where(SELECTION[..., None], [0, 0, 0, 255], 0).astype(np.uint8),
    ],
    ids=range(10),
)
def test_every_encoding_gives_the_same_selection(mask):
    assert np.array_equal(read_mask(mask), SELECTION)


@given(st.tuples(*[st.integers(0, 255)] * 3).filter(any))
def test_any_single_color_selects_fully(color):
    assert np.array_equal(read_mask(encode_mask(color, [0, 0, 0])), SELECTION)


def test_a_gradient_stays_partial_and_jpeg_noise_is_ignored():
    gradient = np.tile(np.arange(256, dtype=np.uint8), (4, 1))
    assert np.allclose(read_mask(gradient), gradient / 255, atol=1e-6)
    Image.open(io.BytesIO(encode_mask([128, 0, 0], [0, 0, 0]))).save(file := io.BytesIO(), "JPEG")
    assert np.abs(read_mask(file.getvalue()) - SELECTION).mean() < 0.05


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (encode_mask([0], [0]), "selects no pixel"),
        (encode_mask([255, 0], [255, 0]), "selects no pixel"),
        (encode_mask([255, 0, 0], [255, 255, 255]), "ambiguous"),
    ],
    ids=["black", "transparent", "red on white"],
)
def test_an_empty_or_ambiguous_mask_is_named(tmp_path, mask, cause):
    (tmp_path / "glass.png").write_bytes(mask)
    path = save_image(tmp_path / "photo.png", generate_photo(0, 32, 48))
    outcome = Remover(build_tiny_ensemble()).remove_files(path, tmp_path / "out", mask=tmp_path / "glass.png")
    [failure] = outcome.failures
    assert "glass.png" in failure and cause in failure and not outcome.written


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"strenght": 1}, "keyword argument 'strenght'.*strength"), ({"short_side": 0}, "^short_side")],
)
def test_an_invalid_keyword_is_not_blamed_on_the_image(tmp_path, settings, message):
    path = save_image(tmp_path / "photo.png", generate_photo(0))
    model = Remover(build_tiny_ensemble())
    for call in (
        model.remove,
        model.remove_bytes,
        lambda *args, **kwargs: model.remove_files(*args, tmp_path / "out", **kwargs),
    ):
        with pytest.raises(AdanecError, match=message):
            call(path, **settings)
    assert not (tmp_path / "out").exists()
