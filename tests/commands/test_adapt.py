"""The starter model, and adapting a model to one's own pairs."""

import numpy as np
from helpers import build_tiny_ensemble, generate_photo, run_adanec, save_image
from safetensors.torch import load_file
from skimage import data

import adanec_plugin
from adanec_plugin.config.package_paths import STARTER_PATH
from adanec_plugin.data.synthesis import apply_ceil_blend
from adanec_plugin.metrics import compute_metrics
from adanec_plugin.photo_io.pixels import from_float, resize_image, to_float
from adanec_plugin.photo_io.reading import read_picture
from adanec_plugin.weights.model_file import save_model


def compute_psnr(first, second):
    return compute_metrics(to_float(first), to_float(second), ["psnr"])["psnr"]


def test_the_starter_helps_and_copies_what_has_no_reflection(tmp_path, capsys):
    scene, other = (to_float(resize_image(image, 300, 300)) for image in (data.astronaut(), data.coffee()))
    blend = save_image(tmp_path / "in/blend.png", from_float(apply_ceil_blend(scene, other, 4).lq))
    clear = [
        save_image(tmp_path / f"in/{name}.jpg", getattr(data, name)())
        for name in ("astronaut", "coffee", "chelsea")
    ]
    assert run_adanec("remove", tmp_path / "in", "-o", tmp_path / "out") == 0
    assert "Cleaned 1 of 4" in (summary := capsys.readouterr().out) and "pixels of 3 unchanged" in summary
    assert (
        compute_psnr(read_picture(tmp_path / "out/blend.png").pixels, scene)
        > compute_psnr(read_picture(blend).pixels, scene) + 5
    )
    assert all((tmp_path / "out" / path.name).read_bytes() == path.read_bytes() for path in clear)
    assert run_adanec("remove", clear[0], "-o", tmp_path / "forced.jpg", "--force", "--model", "starter") == 0
    assert (tmp_path / "forced.jpg").read_bytes() != clear[0].read_bytes()
    assert STARTER_PATH.stat().st_size < 40e6
    assert all(".adapters." in key for key in load_file(STARTER_PATH) if key.startswith("priors"))


def test_the_starter_interpolates_and_merges(tmp_path):
    photo = resize_image(data.coffee(), 96, 128)
    assert run_adanec("merge", "starter", "-o", tmp_path / "one", "--weights", 0, 1, 1) == 0
    expected = adanec_plugin.load(mode="ni").remove(photo, weights=[0, 1, 1, 0])
    assert np.array_equal(adanec_plugin.load(tmp_path / "one").remove(photo), expected)
    assert not np.array_equal(expected, photo)


def write_domain(directory, image, gains):
    for index in range(10):
        scene = resize_image(image[20 * index :, 15 * index :], 64, 64)
        save_image(directory / f"gt/{index}.png", scene)
        save_image(directory / f"input/{index}.png", (scene * gains + 40).astype(np.uint8))
    return [read_picture(directory / role / "0.png").pixels for role in ("input", "gt")]


def test_adapting_twice_helps_each_domain_and_forgets_nothing(tmp_path, capsys):
    save_model(build_tiny_ensemble("CompactUNet", experts=2, short_side=64), tmp_path / "old")
    pairs = {
        "shop": write_domain(tmp_path / "shop", data.coffee(), [0.4, 0.8, 0.5]),
        "car": write_domain(tmp_path / "car", data.astronaut(), [0.8, 0.5, 0.3]),
    }
    for source, name in ("old", "shop"), ("shop.model", "car"):
        assert (
            run_adanec(
                "adapt",
                tmp_path / name,
                "--model",
                tmp_path / source,
                "-o",
                tmp_path / f"{name}.model",
                "--steps",
                200,
            )
            == 0
        )
        assert f"'{name}' got 2 of these 2.\nIt gains" in capsys.readouterr().out
    old, new = (adanec_plugin.load(tmp_path / name) for name in ("old", "car.model"))
    assert new.domains == ["a", "b", "shop", "car"] and not list(tmp_path.glob(".*"))
    for name, (blend, gt) in pairs.items():
        layers = new.layers(blend)
        assert (
            layers.weights[name] > 0.9
            and compute_psnr(layers.transmission, gt) > compute_psnr(old.remove(blend), gt) + 0.5
        )
    unrelated_photo = resize_image(data.rocket(), 64, 96)
    assert compute_psnr(new.remove(unrelated_photo), old.remove(unrelated_photo)) > 50


def test_adapt_says_what_it_needs(tmp_path, capsys):
    save_image(tmp_path / "photos/a.png", generate_photo(0))
    write_domain(tmp_path / "pairs", data.coffee(), 0.5)
    for arguments, message in (
        ([tmp_path / "photos"], "needs pairs"),
        ([tmp_path / "pairs", "--name", "ceil"], "is taken"),
    ):
        assert (
            run_adanec("adapt", *arguments, "-o", tmp_path / "model") == 1
            and message in capsys.readouterr().err
        )
