"""Low-rank adapters on a prior, and the gate router that uses them."""

import json

import numpy as np
import pytest
import torch
from helpers import TINY, TINY_LORA_PRIOR, build_tiny_ensemble, generate_photo, run_adanec, seeded
from safetensors.torch import load_file

import adanec_plugin
from adanec_plugin import Taps
from adanec_plugin.ensemble.ensemble import Ensemble, EnsembleMetadata
from adanec_plugin.ensemble.router import build_router
from adanec_plugin.weights.model_file import load_model, save_model

IMAGE = seeded.image("input", 48, 64)
NETWORK_OVERRIDE = f"network_g={json.dumps(TINY['PriorUNet'] | {'_delete_': True})}"


def test_initial_adapters_match_the_base_and_merging_preserves_features():
    lora_taps = Taps(**TINY_LORA_PRIOR)
    base = Taps(**TINY_LORA_PRIOR["base"])
    assert torch.equal(lora_taps(IMAGE)[0], base(IMAGE)[0])
    torch.manual_seed(0)
    adapters = lora_taps.prior.unfreeze_adapters()
    for parameter in adapters.parameters():
        parameter.data.normal_(0, 0.05)
    unmerged_features = lora_taps(IMAGE)[0]
    assert (unmerged_features - base(IMAGE)[0]).abs().max() > 0.01
    lora_taps.prior.set_merged(True)
    assert torch.allclose(lora_taps.prior.base(IMAGE, [0])[0], unmerged_features, atol=1e-4)
    expected = base.prior.blocks[0].query.weight + adapters[0].up @ adapters[0].down
    assert torch.allclose(lora_taps.prior.base.blocks[0].query.weight, expected, atol=1e-6)


def test_trained_adapters_are_stored_resumed_and_merged_once(project, tmp_path):
    overrides = NETWORK_OVERRIDE, "train={prior_adapters: true, gan: null, optim_g: {lr: 0.01}}"
    project.run("train", "joint", *overrides, "train:total_iter=3")
    project.run("train", "joint", *overrides)
    project.run("train", "joint", *overrides, "name=uninterrupted")
    tensors = load_file(project.get_model_path("joint"))
    torch.testing.assert_close(tensors, load_file(project.get_model_path("uninterrupted")), rtol=0, atol=0)
    assert tensors["priors.0.adapters.0.up"].abs().max() > 1e-3
    assert not any(".base." in key for key in tensors)
    assert run_adanec("import", project.get_model_path("joint"), "-o", tmp_path / "embedded") == 0
    assert run_adanec("import", tmp_path / "embedded", "-o", tmp_path / "reimported") == 0
    assert torch.equal(
        load_model(tmp_path / "reimported")(IMAGE), load_model(project.get_model_path("joint"))(IMAGE)
    )


def test_prior_adapters_need_a_lora_prior(project, capsys):
    assert project.get_exit_status("train", "joint", "train:prior_adapters=true") == 1
    assert "no prior of type LoRAPrior" in capsys.readouterr().err


def save_gated_model(path, clean_logit):
    ensemble = build_tiny_ensemble("PriorUNet", None)
    router_options = {
        "type": "GateRouter",
        "priors": [TINY_LORA_PRIOR],
        "clean_logit": clean_logit,
        "default_mode": "ni",
    }
    metadata = EnsembleMetadata(ensemble.metadata.experts, router_options)
    save_model(Ensemble(metadata, ensemble.experts, build_router(router_options, 3)), path)
    return path


@pytest.mark.parametrize(("clean_logit", "is_copied"), [(-20, True), (20, False)])
def test_the_gate_copies_a_clean_input_unless_forced(tmp_path, clean_logit, is_copied):
    model = adanec_plugin.load(save_gated_model(tmp_path / "model", clean_logit))
    assert np.array_equal(model.remove(generate_photo(0)), generate_photo(0)) == is_copied
    assert not np.array_equal(model.remove(generate_photo(0), force=True), generate_photo(0))


def test_interpolation_and_merge_work_with_a_gate(tmp_path):
    path = save_gated_model(tmp_path / "model", 20)
    interpolation_model = adanec_plugin.load(path)
    fusion_model = adanec_plugin.load(path, mode="of")
    assert torch.allclose(
        interpolation_model(IMAGE, [0, 3, 0, 1]), fusion_model(IMAGE, [0, 3, 0, 1]), atol=1e-6
    )
    expected = interpolation_model(IMAGE, [1, 1, 2, 0])
    assert not torch.allclose(expected, fusion_model(IMAGE, [1, 1, 2, 0]), atol=1e-6)
    for weights in [1, 1, 2], [1, 1, 2, 5]:
        assert run_adanec("merge", path, "-o", tmp_path / "merged", "--overwrite", "--weights", *weights) == 0
        assert torch.allclose(adanec_plugin.load(tmp_path / "merged")(IMAGE), expected, atol=1e-6)
