"""What a challenge entry needs: the self-ensemble, one output format, and the model's cost."""

import json

import numpy as np
import pytest
import torch
from helpers import build_tiny_ensemble, generate_photo, run_adanec, save_image

from adanec_plugin.ensemble.ensemble import Ensemble, EnsembleMetadata, ExpertMetadata
from adanec_plugin.ensemble.expert import build_expert
from adanec_plugin.inference.remover import Remover
from adanec_plugin.metrics import compute_metrics
from adanec_plugin.photo_io.reading import read_picture
from adanec_plugin.weights.model_file import save_model

FLIPS = (), (0,), (1,), (0, 1)


@pytest.mark.parametrize("mode", ["of", "ni"])
def test_the_self_ensemble_is_the_mean_over_flips(mode):
    model = Remover(build_tiny_ensemble(), mode)
    photo = generate_photo(0).astype(np.float32) / 255
    expected = np.mean([np.flip(model.remove(np.flip(photo, axes)), axes) for axes in FLIPS], 0)
    assert np.abs(model.remove(photo) - expected).max() > 1e-3
    assert np.allclose(model.remove(photo, self_ensemble=True), expected, atol=1e-6)
    batch = model.remove_batch(torch.tensor(photo).permute(2, 0, 1)[None], self_ensemble=True)
    assert np.allclose(batch[0].permute(1, 2, 0), expected, atol=1e-6)


def test_a_test_scores_the_self_ensemble(project, data, tmp_path):
    save_model(build_tiny_ensemble(), tmp_path / "model.safetensors")
    model_override = f"test={{model: {tmp_path / 'model.safetensors'}, joint: null}}"
    project.run("test", "test", "--self-ensemble", model_override, "datasets:test_ceil=null")
    image = json.loads((tmp_path / "results/test/images.json").read_text())["sets"]["real"]["images"][0]
    lq, gt = (
        read_picture(data / f"unaligned/{role}/a.png").pixels / 255
        for role in ("blended", "transmission_layer")
    )
    output = Remover(build_tiny_ensemble()).remove(lq, self_ensemble=True)
    assert image["scores"]["of"]["psnr"] == pytest.approx(compute_metrics(output, gt)["psnr"], abs=1e-3)


def test_format_refuses_unknown_extensions_and_colliding_names(tmp_path, capsys):
    save_model(build_tiny_ensemble(), tmp_path / "model.safetensors")
    for name in "a.jpg", "a.png":
        save_image(tmp_path / "in" / name, generate_photo(name))
    arguments = "remove", tmp_path / "in", "-o", tmp_path / "out", "--model", tmp_path / "model.safetensors"
    for extension, message in ("gif", "--format gif is not one of"), ("PNG", "leave out --format"):
        assert run_adanec(*arguments, "--format", extension) == 1
        assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_profile_counts_a_network_of_known_cost(tmp_path, capsys):
    network = {
        "type": "SRVGGNetCompact_basicsr",
        "num_feat": 8,
        "num_conv": 0,
        "upscale": 1,
        "act_type": "relu",
    }
    metadata = EnsembleMetadata([ExpertMetadata(name, network) for name in "abc"])
    experts = [torch.manual_seed(0) and build_expert(network) for _ in "abc"]
    save_model(Ensemble(metadata, experts), tmp_path / "model.safetensors")
    assert run_adanec("profile", tmp_path / "model.safetensors", "--size", "20x30", "--json") == 0
    costs = json.loads(capsys.readouterr().out)
    # Two 3×3 convolutions, from 3 to 8 channels and back.
    weight_count = 2 * 9 * 3 * 8
    for mode, expert_count in ("of", 3), ("ni", 1):
        assert costs[mode]["parameters"] == expert_count * (weight_count + 8 + 3)
        assert costs[mode]["multiply_adds"] == expert_count * weight_count * 20 * 30
        assert costs[mode]["latency_ms"] > 0
    assert costs["parameters"] == costs["of"]["parameters"]
    assert run_adanec("profile", tmp_path / "model.safetensors", "--size", "99999x99999") == 1
    assert "--size 99999x99999 does not fit" in capsys.readouterr().err
