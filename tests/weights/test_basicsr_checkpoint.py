"""`adanec export -o FILE.pth`, and the way back."""

import json
import re

import pytest
import torch
import yaml
from helpers import TINY, build_tiny_ensemble, run_adanec, seeded

from adanec_plugin.ensemble.expert import build_expert
from adanec_plugin.weights.model_file import load_model, save_model


@pytest.mark.parametrize("network", ["ERRNet", "NetworkAverage"])
def test_basicsr_tests_an_exported_network_to_the_same_score(network, data, tmp_path, capsys):
    model = build_tiny_ensemble(network, experts=1, short_side=40)
    for prior in model.priors:
        # Trained adapters, which no download has.
        prior.set_merged(False)
        for adapter in prior.adapters:
            adapter.up.data = 0.2 * torch.randn_like(adapter.up)
        prior.set_merged(True)
    paths = [tmp_path / name for name in ("model.safetensors", "net_g.pth", "back.safetensors")]
    save_model(model, paths[0])
    assert run_adanec("export", paths[0], "-o", paths[1]) == 0
    network_opt = yaml.safe_load(capsys.readouterr().out.splitlines()[-1])
    assert list(torch.load(paths[1], weights_only=True)) == ["params"]

    assert run_adanec("import", paths[1], "-o", paths[2]) == 0
    imported = load_model(paths[2])
    assert imported.metadata.short_side == 40
    assert torch.allclose(imported(seeded.image("input")), model(seeded.image("input")), atol=1e-6)

    root = data / "unaligned"
    shared = network_opt | {
        "output_root": str(tmp_path),
        "path": {"pretrain_network_g": str(paths[1]), "strict_load_g": True},
        "val": {"save_img": False, "metrics": {"psnr": {"type": "calculate_psnr", "crop_border": 0}}},
    }
    dataset = {
        "name": "real",
        "type": "PairedImageDataset",
        "dataroot_gt": str(root / "transmission_layer"),
        "dataroot_lq": str(root / "blended"),
        "io_backend": {"type": "disk"},
    }
    stages = {
        "SRModel": {"scale": 1, "datasets": {"test": dataset}},
        "AdanecTestModel": {
            "sets": {"real": {"root": str(root)}},
            "datasets": {"test_real": {"protocol": "native"}},
        },
    }
    for name, values in stages.items():
        (tmp_path / "test.yml").write_text(
            yaml.safe_dump(shared | values | {"name": name, "model_type": name})
        )
        assert run_adanec("test", "-opt", tmp_path / "test.yml") == 0
    [log] = (tmp_path / "results/SRModel").glob("*.log")
    expected = yaml.safe_load((tmp_path / "results/AdanecTestModel/summary.json").read_text())["psnr"][
        "network"
    ]
    assert float(re.findall(r"# psnr: ([\d.]+)", log.read_text())[0]) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "message"), [("g.pth", "`adanec merge`"), ("g.bin", "g.bin must end in .onnx")]
)
def test_an_ensemble_and_an_unknown_extension_are_refused(tmp_path, capsys, name, message):
    save_model(build_tiny_ensemble(), tmp_path / "model.safetensors")
    assert run_adanec("export", tmp_path / "model.safetensors", "-o", tmp_path / name) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / name).exists()


def test_nested_networks_keep_their_adapters_in_a_checkpoint_that_basicsr_saves(tmp_path):
    model = build_tiny_ensemble("NetworkAverage", experts=1)
    [prior] = model.priors
    prior.set_merged(False)
    prior.adapters[0].up.data = torch.randn_like(prior.adapters[0].up)
    prior.set_merged(True)
    save_model(model, tmp_path / "model.safetensors")
    assert run_adanec("export", tmp_path / "model.safetensors", "-o", tmp_path / "exported.pth") == 0
    net_g = build_expert(TINY["NetworkAverage"])
    net_g.load_state_dict(torch.load(tmp_path / "exported.pth", weights_only=True)["params"])
    torch.save({"params": net_g.state_dict()}, tmp_path / "saved.pth")
    network = json.dumps(TINY["NetworkAverage"])
    assert run_adanec("import", tmp_path / "saved.pth", "-o", tmp_path / "back", "--network", network) == 0
    lq = seeded.image("input")
    torch.testing.assert_close(load_model(tmp_path / "back")(lq), model(lq))
