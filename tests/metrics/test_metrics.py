import json
from functools import partial

import numpy as np
import pytest
import torch
from helpers import generate_photo, run_adanec, save_image
from hypothesis import given
from hypothesis import strategies as st
from reference.plain_metrics import plain_metrics

from adanec_plugin.metrics import compute_metrics
from adanec_plugin.metrics.builder import Metric
from adanec_plugin.photo_io.pixels import to_batch, to_float


@given(st.integers(20, 130), st.integers(20, 330), st.floats(0.02, 0.6), st.integers(0, 99))
def test_metrics_match_the_reference_implementation(height, width, noise, seed):
    gt = generate_photo(seed, height, width) / np.float32(255)
    output = gt + np.random.default_rng(seed).normal(0, noise, gt.shape).astype(np.float32)
    assert compute_metrics(output, gt) == pytest.approx(
        plain_metrics(output.clip(0, 1) * 255.0, gt * 255.0), rel=2e-4
    )


@pytest.mark.parametrize("gt", [generate_photo(0) / 255, np.zeros((30, 30, 3)), np.ones((30, 30, 3))])
def test_identical_images_have_finite_scores(gt):
    assert compute_metrics(gt, gt) == pytest.approx({"psnr": 60, "ssim": 1, "lmse": 0, "ncc": 1})


def test_score_matches_by_name_and_keeps_means_finite(tmp_path, capsys):
    for name, shift in ("a", 0), ("b", 10):
        save_image(tmp_path / f"out/{name}.PNG", generate_photo(name) // 2 + shift)
        save_image(tmp_path / f"gt/{name}.bmp", generate_photo(name) // 2)
    (tmp_path / "out/._a.PNG").write_text("AppleDouble metadata")
    assert run_adanec("score", tmp_path / "out", tmp_path / "gt", "--json") == 0
    assert json.loads(capsys.readouterr().out)["psnr"] == pytest.approx((60 + 20 * np.log10(25.5)) / 2)
    assert run_adanec("score", tmp_path / "out", tmp_path / "gt") == 0
    assert "44.07" in capsys.readouterr().out

    save_image(tmp_path / "out/b.PNG", generate_photo("b", 30, 31))
    assert run_adanec("score", tmp_path / "out", tmp_path / "gt") == 1
    assert "b.PNG is 31×30 but its truth is 64×48" in capsys.readouterr().err
    save_image(tmp_path / "gt/unpaired.png", generate_photo(1))
    assert run_adanec("score", tmp_path / "out", tmp_path / "gt") == 1
    assert "unpaired" in capsys.readouterr().err


def test_basicsr_metrics_get_rounded_bgr():
    from basicsr.metrics import calculate_psnr

    output = generate_photo(0)
    gt = generate_photo(1)
    metric = Metric({"type": "calculate_psnr", "crop_border": 2, "test_y_channel": True})
    expected = calculate_psnr(output[..., ::-1], gt[..., ::-1], 2, test_y_channel=True)
    assert metric(to_float(output) + 1e-3, to_float(gt)) == pytest.approx(expected)
    assert Metric("niqe").lower_is_better and not metric.lower_is_better


def test_lpips_and_dists_match_torchmetrics(monkeypatch):
    """The backbones have random weights, because the pretrained ones need a download."""
    import torchvision
    from torchmetrics.functional import image

    def create_backbone_factory(backbone_constructor):
        def build_backbone(**_):
            torch.manual_seed(0)
            with torch.device("meta"):
                network = backbone_constructor()
            for layer in network.features.to_empty(device="cpu"):
                if hasattr(layer, "reset_parameters"):
                    layer.reset_parameters()
            return network

        return build_backbone

    monkeypatch.setattr(torchvision.models, "alexnet", create_backbone_factory(torchvision.models.alexnet))
    monkeypatch.setattr(image.dists, "vgg16", create_backbone_factory(torchvision.models.vgg16))
    output = to_float(generate_photo(0))
    gt = to_float(generate_photo(1))
    actual = {name: Metric(name)(output, gt) for name in ("lpips", "dists")}
    # The expected values come from TorchMetrics' own files, read by PyTorch's unrestricted loader.
    monkeypatch.setattr(torch, "load", partial(torch.load, map_location="cpu", weights_only=False))
    expected = {
        "lpips": image.learned_perceptual_image_patch_similarity(
            to_batch(output), to_batch(gt), normalize=True
        ),
        "dists": image.deep_image_structure_and_texture_similarity(to_batch(output), to_batch(gt)),
    }
    for name, value in expected.items():
        assert actual[name] == pytest.approx(value.item(), rel=1e-4) and value > 0
