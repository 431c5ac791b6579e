"""`Remover` and `adanec remove`: inputs, outputs, residual upsampling, tiling and masks."""

import io
import json
import os

import cv2
import numpy as np
import pytest
import torch
from helpers import build_tiny_ensemble, generate_photo, run_adanec, save_image
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import adanec_plugin
from adanec_plugin import AdanecError
from adanec_plugin.inference import tiling
from adanec_plugin.inference.arrays import upsample_residual_pixels
from adanec_plugin.inference.remover import Remover
from adanec_plugin.inference.tile_statistics import SharedStatistics
from adanec_plugin.metrics import compute_metrics
from adanec_plugin.photo_io.pixels import from_batch, from_float, resize_image, to_batch, to_float
from adanec_plugin.photo_io.reading import read_picture
from adanec_plugin.weights.model_file import save_model


@pytest.fixture
def model_path(tmp_path):
    path = tmp_path / "model.safetensors"
    save_model(build_tiny_ensemble("CompactUNet", short_side=40), path)
    return path


def run_remove(model_path, *arguments):
    return run_adanec("remove", *arguments, "--model", model_path)


def test_directory_structure_file_names_and_extra_outputs(tmp_path, model_path):
    names = ["a.JPG", "sub/фото 1.png", "sub/deeper/wrong.jpg", "bare"]
    for name, image_format in zip(names, ["JPEG", "PNG", "PNG", "JPEG"]):
        save_image(tmp_path / "in" / name, generate_photo(name, 61, 83), format=image_format)
    (tmp_path / "in/notes.txt").write_text("not a photo")
    output_directory = tmp_path / "in/out"
    flags = ["--reflection", "--compare", "--save-weights", "--overwrite"]
    for _ in range(2):
        assert run_remove(model_path, tmp_path / "in", "-o", output_directory, *flags) == 0
    assert sum(path.is_file() for path in output_directory.rglob("*")) == 17
    input_pixels, output_pixels, reflection = (
        read_picture(directory / names[1]).pixels
        for directory in (tmp_path / "in", output_directory, output_directory / "reflection")
    )
    assert np.array_equal(output_pixels, adanec_plugin.load(model_path).remove(input_pixels))
    assert not np.array_equal(output_pixels, input_pixels)
    assert np.array_equal(reflection, cv2.subtract(input_pixels, output_pixels))
    assert np.array_equal(
        Image.open(output_directory / "compare" / names[1]), np.hstack([input_pixels, output_pixels])
    )
    assert sum(json.loads((output_directory / "weights/a.JPG.json").read_text()).values()) == pytest.approx(1)


def test_domain_flag_uses_mean_routing_weights(tmp_path, model_path):
    paths = [save_image(tmp_path / f"in/{i}.png", generate_photo(i) // (i + 1)) for i in range(3)]
    assert (
        run_remove(
            model_path, tmp_path / "in", "-o", tmp_path / "out", "--domain", "--save-weights", "--mode", "ni"
        )
        == 0
    )
    image_weights = [list(adanec_plugin.load(model_path).layers(path).weights.values()) for path in paths]
    actual = json.loads((tmp_path / "out/weights/2.png.json").read_text())
    assert list(actual.values()) == pytest.approx(np.mean(image_weights, 0), abs=1e-6)
    assert image_weights[0] != image_weights[2]


def test_inputs_and_existing_files_are_not_overwritten(tmp_path, model_path, capsys):
    first = save_image(tmp_path / "a/x.png", generate_photo(0))
    second = save_image(tmp_path / "b/x.png", generate_photo(1))
    original = first.read_bytes()
    (tmp_path / "link").symlink_to(tmp_path / "a")
    (tmp_path / "hard").mkdir()
    os.link(first, tmp_path / "hard/x.png")
    for directory in ("a", "link", "hard"):
        assert run_remove(model_path, first, "-o", tmp_path / directory, "--overwrite") == 1
        assert "is an input" in capsys.readouterr().err
        assert first.read_bytes() == original
    assert run_remove(model_path, first, second, "-o", tmp_path / "out") == 1
    assert "would both be written" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
    assert run_remove(model_path, second, "-o", tmp_path / "a") == 1
    assert "--overwrite" in capsys.readouterr().err
    assert first.read_bytes() == original


def test_invalid_files_are_reported_and_the_rest_processed(tmp_path, model_path, capsys):
    jpeg = save_image(tmp_path / "in/z.jpg", generate_photo(0, 99, 99)).read_bytes()
    for name, data in ("cut.jpg", jpeg[: len(jpeg) * 2 // 3]), ("empty.png", b""), ("text.tif", b"words"):
        (tmp_path / "in" / name).write_bytes(data)
    assert run_remove(model_path, tmp_path / "in", tmp_path / "absent.jpg", "-o", tmp_path / "out") == 1
    message = capsys.readouterr().err
    assert all(name in message for name in ("cut.jpg", "empty.png", "text.tif", "absent.jpg"))
    assert [path.name for path in (tmp_path / "out").glob("[!.]*")] == ["z.jpg"]


@given(
    st.integers(1, 120),
    st.integers(1, 120),
    st.sampled_from([np.uint8, np.uint16, np.float32]),
    st.booleans(),
    st.sampled_from(["IBCLN", "CompactUNet"]),
)
def test_layers_have_the_inputs_size_and_type(height, width, dtype, native, backbone):
    pixels = from_float(to_float(generate_photo(0, height, width)), dtype)
    layers = Remover(build_tiny_ensemble(backbone, experts=2, short_side=16)).layers(pixels, native=native)
    assert all(x.shape == pixels.shape and x.dtype == dtype for x in (layers.transmission, layers.reflection))


def test_inputs_with_wrong_shape_type_or_range_are_rejected(model_path):
    remover = adanec_plugin.load(model_path)
    for call, value in (
        (remover.remove, generate_photo(0).astype(float)),
        (remover.remove, generate_photo(0)[..., 0]),
        (remover, to_batch(generate_photo(0)) * 255),
        (remover, generate_photo(0)),
    ):
        with pytest.raises(AdanecError, match="Expected"):
            call(value)


def test_residual_upsampling_preserves_detail_without_halos():
    gt = np.full((240, 360, 3), 0.2, np.float32)
    gt[:, :120] = to_float(generate_photo(1, 240, 120))
    reflected = gt.copy()
    reflected[63:170, 207:301] += 0.5
    pixels = from_float(reflected)
    lq = to_float(resize_image(pixels, 40, 60))
    output = resize_image(gt, 40, 60)
    error = np.abs(to_float(upsample_residual_pixels(pixels, to_batch(lq), to_batch(output))) - gt)
    bilinear_error = np.abs(reflected + cv2.resize(output - lq, (360, 240)) - gt)
    assert error[:, :100].max() < 0.01
    assert error[:, 150:].max() < bilinear_error[:, 150:].max() / 4
    assert np.array_equal(upsample_residual_pixels(pixels, to_batch(lq), to_batch(lq)), pixels)


@given(st.integers(1, 9000), st.integers(tiling.MIN_TILE_SIDE, 2000))
def test_tile_blend_weights_sum_to_one(length, tile_side):
    total = torch.zeros(length)
    for span, blend_weights in tiling.compute_spans(length, tile_side):
        total[span] += blend_weights
        assert len(blend_weights) <= tile_side
    assert np.allclose(total, 1)


def run_tiled(remover, pixels, tile_pixels):
    remover.memory = remover.bytes_per_pixel * tile_pixels / 1e9
    return remover.layers(pixels, native=True, skip_below=0.2)


@pytest.mark.parametrize(
    ("backbone", "router"),
    [("IBCLN", "LocalRouter"), ("ERRNet", "RTAW"), ("CompactUNet", "RTAW"), ("RAGNet", "RTAW")],
)
def test_tiled_output_matches_untiled_output_or_raises(backbone, router):
    remover = Remover(build_tiny_ensemble(backbone, router, experts=2, short_side=32))
    pixels = to_float(generate_photo(0, 64, 1100)) * np.linspace(0.1, 1, 1100, dtype=np.float32)[:, None]
    untiled = remover.layers(pixels, native=True, skip_below=0.2)
    if backbone == "RAGNet":
        with pytest.raises(AdanecError, match=r"--short-side 36 fits"):
            run_tiled(remover, pixels, 64 * 400)
        assert remover.remove(pixels, short_side=36).shape == pixels.shape
        return
    tiled = run_tiled(remover, pixels, 64 * 400)
    for actual, expected in (
        (tiled.transmission, untiled.transmission),
        (tiled.reflection, untiled.reflection),
    ):
        assert compute_metrics(actual, expected, ["psnr"])["psnr"] > 50
    assert untiled.transmission.std() > 0.01


def test_shared_statistics_converge_to_whole_image_statistics():
    network = torch.nn.Sequential(torch.nn.GroupNorm(2, 4), torch.nn.ReLU(), torch.nn.GroupNorm(4, 4))
    image = torch.rand(1, 4, 8, 16) * torch.arange(16)
    statistics = SharedStatistics()
    for _ in range(5):
        halves = []
        for half in image.chunk(2, 3):
            statistics.start_tile(torch.ones(1, 1, 8, 8))
            with statistics, torch.no_grad():
                halves.append(network(half))
        statistics.finish_pass()
    assert torch.allclose(torch.cat(halves, 3), network(image), atol=1e-5)


def test_strength_and_masks(tmp_path, model_path):
    remover = adanec_plugin.load(model_path)
    pixels = generate_photo(0, 90, 120)
    full_output = remover.remove(pixels).astype(float)
    assert np.array_equal(remover.remove(pixels, strength=0), pixels)
    assert np.abs(full_output - pixels).mean() > 2
    for strength in 0.5, 1.5:
        expected = (pixels + strength * (full_output - pixels)).clip(0, 255)
        assert np.abs(remover.remove(pixels, strength=strength) - expected).max() <= 1.3
    mask = np.zeros((45, 60), np.uint8)
    mask[:, :30] = 255
    save_image(tmp_path / "masks/A.jpg", mask)
    for name in "ab":
        save_image(tmp_path / f"in/{name}.png", pixels)
    outcome = remover.remove_files(tmp_path / "in", tmp_path / "out", mask=tmp_path / "masks")
    actual = read_picture(*outcome.written).pixels
    assert np.array_equal(actual[:, 60:], pixels[:, 60:])
    assert np.abs(actual[:, :55] - full_output[:, :55]).max() <= 1
    assert (
        np.abs(actual[:, 59].astype(int) - pixels[:, 59]).mean()
        < np.abs(full_output - pixels)[:, 59].mean() / 2
    )
    assert "b.png needs one mask" in outcome.failures[0]
    line_mask = np.zeros((90, 120), np.uint8)
    line_mask[:, 30] = 1
    assert np.abs(remover.remove(pixels, mask=line_mask)[:, 30] - full_output[:, 30]).max() <= 1
    for settings, message in (
        ({"mask": mask.T}, "does not match the aspect ratio"),
        ({"strength": 3}, "from 0 to 2"),
    ):
        with pytest.raises(AdanecError, match=message):
            remover.remove(pixels, **settings)


def test_every_input_type_gives_the_same_output(tmp_path, model_path):
    remover = adanec_plugin.load(model_path)
    path = save_image(tmp_path / "a.png", generate_photo(0), dpi=(300, 300))
    expected = remover.remove(path)
    tensor = torch.from_numpy(generate_photo(0)).permute(2, 0, 1)
    with path.open("rb") as file:
        for image in path.read_bytes(), file, Image.open(path), Image.open(path).convert("RGBA"):
            assert np.array_equal(remover.remove(image), expected)
    assert np.array_equal(remover.remove(tensor).permute(1, 2, 0), expected)
    assert np.abs(from_batch(remover.remove(tensor[None] / 255)) * 255 - expected).max() < 2
    result = Image.open(io.BytesIO(remover.remove_bytes(path.read_bytes())))
    assert np.array_equal(result, expected)
    assert round(result.info["dpi"][0]) == 300
    for invalid_input in None, 3, [path], io.StringIO("text"), b"text", tensor[0]:
        with pytest.raises(AdanecError):
            remover.remove(invalid_input)


@pytest.mark.parametrize("width", [1000, 2100])
def test_tiles_share_the_features_of_a_global_prior(width):
    """At a width above 1024, DINOv2's feature maps are coarser than those of a tile."""
    remover = Remover(build_tiny_ensemble("PriorUNet", experts=1, short_side=32), device=None)
    pixels = to_float(generate_photo(0, 64, width)) * np.linspace(0.1, 1, width, dtype=np.float32)[:, None]
    expected = remover.remove(pixels, native=True)
    remover.memory = remover.bytes_per_pixel * 64 * 400 / 1e9
    input_widths = []

    def record_input(_, inputs):
        input_widths.append(inputs[0].shape[3])
        # A spatial mean within the prior must not become one of the tiles' shared statistics.
        inputs[0].mean((2, 3))

    [prior] = remover.ensemble.priors
    prior.register_forward_pre_hook(record_input)
    actual = remover.remove(pixels, native=True)
    assert input_widths == [width]
    assert 50 < compute_metrics(actual, expected, ["psnr"])["psnr"] < np.inf
