"""Files that releases 0.1.0 and 0.2.0 wrote, in tests/released/version1 and version2, with their results."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import ROOT, TINY, run_adanec, seeded
from safetensors.torch import load_file, save_file

import adanec_plugin
from adanec_plugin.ensemble.expert import build_expert
from adanec_plugin.training import muon
from adanec_plugin.weights.model_file import load_model, read_header

RELEASED = ROOT / "tests/released/version1"


@pytest.mark.parametrize("name", ["rtaw", "local"])
def test_models_give_what_they_gave(name, tmp_path):
    assert run_adanec("import", RELEASED / f"{name}.safetensors", "-o", tmp_path / "rewritten") == 0
    for path in RELEASED / f"{name}.safetensors", tmp_path / "rewritten":
        model = adanec_plugin.load(path)
        actual = model(seeded.image("input", 33, 35)).numpy()
        assert np.abs(actual - np.load(RELEASED / "outputs.npz")[name]).max() < 1e-5
        assert model.short_side == 40 and [x.origin for x in read_header(path).experts] == ["start"] * 2


def test_a_models_vgg_becomes_its_prior(tmp_path):
    network, vgg = TINY["ERRNet"] | {"hypercolumn": [1]}, seeded.weights("vgg19")
    tensors = {f"experts.{i}.{key}": x for i in "01" for key, x in build_expert(network).state_dict().items()}
    tensors |= {f"vgg.{key}": x for key, x in vgg.items() if int(key.split(".")[1]) <= 30}
    header = {"format_version": 1, "network": network, "domains": ["a", "b"], "origins": [None, None]}
    save_file(tensors, tmp_path / "old", {"adanec": json.dumps(header)})
    [prior] = load_model(tmp_path / "old").priors
    assert torch.equal(prior.features[30].weight, vgg["features.30.weight"])


@pytest.mark.parametrize("stage", ["expert", "router"])
def test_runs_on_a_packed_set_are_recognised_and_resumed(stage, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "copy"))
    # As on the machine that made the files. Muon's steps in float32 differ by a few percent.
    monkeypatch.setattr(muon, "has_bfloat16", lambda _: True)
    train = "train", "-opt", f"experiments/{stage}/options.yml"
    assert run_adanec(*train) == 0 and "Already finished" in capsys.readouterr().err
    assert run_adanec(*train, "--force_yml", "train:total_iter=4") == 0
    assert "Resuming training" in capsys.readouterr().err
    expected = load_file(f"{stage}_at_4.safetensors")
    before, after = (
        sum(
            (x - expected[key]).abs().sum()
            for key, x in load_file(f"experiments/{stage}/models/{name}").items()
        )
        for name in ("final_at_2.safetensors", "final.safetensors")
    )
    # Rounding differs between CPUs, so the two further steps are matched closely, not exactly.
    assert after < 0.03 * before


@pytest.mark.parametrize("stage", ["expert", "router"])
def test_runs_of_model_format_2_open_and_resume(stage, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(RELEASED.with_name("version2"), tmp_path / "copy"))
    # As on the machine that wrote the files, where Muon iterated in bfloat16.
    monkeypatch.setattr(muon, "has_bfloat16", lambda _: True)
    image = seeded.image("input", 33, 35)
    expected = np.load("outputs.npz")
    path = f"experiments/{stage}/models/final.safetensors"
    assert np.abs(adanec_plugin.load(path)(image).numpy() - expected[f"{stage}_at_2"]).max() < 1e-5
    train = "train", "-opt", f"experiments/{stage}/options.yml"
    assert run_adanec(*train, "--force_yml", "train:total_iter=4") == 0
    assert "Resuming training" in capsys.readouterr().err
    error = np.abs(adanec_plugin.load(path)(image).numpy() - expected[f"{stage}_at_4"]).max()
    assert error < 0.03 * np.abs(expected[f"{stage}_at_2"] - expected[f"{stage}_at_4"]).max()


def test_a_zeroed_tail_is_noticed_without_a_checksum(tmp_path):
    (tmp_path / "zeroed").write_bytes((RELEASED / "rtaw.safetensors").read_bytes()[:-2000] + bytes(2000))
    with pytest.raises(adanec_plugin.AdanecError, match="damaged"):
        load_model(tmp_path / "zeroed")
