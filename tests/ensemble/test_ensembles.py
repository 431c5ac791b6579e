"""Ensembles of different architectures, and shared priors."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import (
    TINY,
    build_tiny_ensemble,
    generate_photo,
    have_same_weights,
    run_adanec,
    save_image,
    seeded,
    write_pair,
)
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from torch import nn

import adanec_plugin
from adanec_plugin import ARCHS, AdanecError
from adanec_plugin.archs.errnet_arch import ERRNet
from adanec_plugin.archs.ragnet_arch import RAGNet
from adanec_plugin.ensemble.ensemble import Ensemble, EnsembleMetadata, ExpertMetadata
from adanec_plugin.ensemble.expert import build_expert
from adanec_plugin.ensemble.router import build_router
from adanec_plugin.inference.remover import Remover
from adanec_plugin.metrics import compute_metrics
from adanec_plugin.photo_io.pixels import to_batch, to_float
from adanec_plugin.priors.base_prior import build_uninitialized_prior
from adanec_plugin.priors.cache import PriorCache, Taps
from adanec_plugin.priors.dinov2_prior import DINOv2Prior
from adanec_plugin.priors.timm_prior import TimmPrior
from adanec_plugin.weights.model_file import load_model, read_header, save_model

UNET_WITH_PRIOR = {
    "type": "CompactUNet",
    "widths": [8, 8],
    "priors": [{"type": "TimmPrior", "layers": [0, 1]}],
}


@ARCHS.register
class PerPixel(nn.Module):
    """Has no convolution, a frozen parameter, and tensors that are computed in `__init__`."""

    def __init__(self):
        super().__init__()
        self.register_buffer("levels", torch.linspace(0.5, 1, 3), persistent=False)
        self.gain = torch.arange(4).sum().item() / 6
        self.frozen = nn.Parameter(torch.ones(3, 64), requires_grad=False)
        self.mix = nn.Linear(64, 3)

    def forward(self, x):
        hidden = x.permute(0, 2, 3, 1) * self.levels @ self.frozen / 9
        return x + self.gain * self.mix(hidden).permute(0, 3, 1, 2)


def build_ensemble(*networks, router=None):
    expert_metadata = [ExpertMetadata(f"m{index}", network) for index, network in enumerate(networks)]
    experts = [build_expert(network) for network in networks]
    return Ensemble(
        EnsembleMetadata(expert_metadata, router), experts, build_router(router, len(experts))
    ).eval()


def test_three_backbones_route_test_clean_and_export(project, published, tmp_path, monkeypatch, capsys):
    networks = {
        "ceil": TINY["ERRNet"] | {"hypercolumn": [1]},
        "zhang": TINY["RAGNet"],
        "real": UNET_WITH_PRIOR,
    }
    for (name, network), side in zip(networks.items(), (48, 40, 32)):
        overrides = f"network_g={json.dumps(network | {'_delete_': True})}", f"short_side={side}"
        project.run(
            "train", name, *overrides, "path:pretrain_network_g=null", f"vgg={published / 'vgg19.pth'}"
        )
    project.run("train", "router", "short_side=99", "name=plain")
    project.run(
        "train", "router", "short_side=99", f"train:store={tmp_path / 'store'}", "datasets:train:views=9"
    )
    path = project.get_model_path("router")
    assert [expert.short_side for expert in read_header(path).experts] == [48, 40, 32]
    project.run("test", "test", "test:joint=null")
    summary = json.loads((tmp_path / "results/test/summary.json").read_text())
    assert (
        "of" in summary["psnr"]
        and "ni" not in summary["psnr"]
        and "different networks" in summary["notes"][0]
    )

    input_heights = []

    def record_input_height(predict):
        def predict_and_record(self, lq, features):
            input_heights.append(lq.shape[2])
            return predict(self, lq, features)

        return predict_and_record

    for arch_class in ERRNet, RAGNet:
        monkeypatch.setattr(arch_class, "predict", record_input_height(arch_class.predict))
    save_image(tmp_path / "in/a.png", generate_photo(0, 96, 120))
    assert run_adanec("remove", tmp_path / "in", "-o", tmp_path / "out", "--model", path, "--reflection") == 0
    assert input_heights == [48, 40]
    monkeypatch.undo()
    model = adanec_plugin.load(path)
    lq = seeded.image("input", 45, 67)
    predictions = [
        adanec_plugin.load(project.get_model_path(name)).ensemble.run(lq).get_prediction(0)
        for name in networks
    ]
    expected = sum(
        weight * prediction.transmission for weight, prediction in zip(model.route(lq)[0], predictions)
    )
    assert torch.allclose(model(lq), expected.clamp(0, 1), atol=1e-5)
    assert run_adanec("export", path, "-o", tmp_path / "model.onnx") == 0
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["domains"]) == list(networks)
    for pixels in generate_photo(0, 35, 45), generate_photo(0, 45, 67), generate_photo(0, 301, 199):
        [output, _] = session.run(None, {"photos": to_batch(pixels).numpy()})
        assert (
            compute_metrics(output[0].transpose(1, 2, 0), model.remove(to_float(pixels)), ["psnr"])["psnr"]
            > 50
        )
    settings = {"native": True, "weights": [1, 0, 0]}
    untiled = model.remove(generate_photo(0, 64, 700), **settings)
    model.memory = model.bytes_per_pixel * 64 * 400 / 1e9
    assert np.abs(model.remove(generate_photo(0, 64, 700), **settings).astype(int) - untiled).max() <= 1


def test_the_remove_row_scores_the_files_that_remove_writes(trained, tmp_path, capsys):
    model = tmp_path / "model"
    save_model(build_tiny_ensemble("CompactUNet", short_side=24), model)
    for name in "a.jpg", "b.png":
        write_pair(tmp_path / "set", f"input/{name}", f"gt/{name}")
    overrides = (
        f"test={{model: {model}, joint: null, rows: [of, remove]}}",
        f"sets:real:root={tmp_path / 'set'}",
    )
    trained.run("test", "test", trained.get_output_override(tmp_path), *overrides)
    scores = json.loads((tmp_path / "results/test/summary.json").read_text())["sets"]["real"]["psnr"]
    assert run_adanec("remove", tmp_path / "set/input", "-o", tmp_path / "out", "--model", model) == 0
    capsys.readouterr()
    assert run_adanec("score", tmp_path / "out", tmp_path / "set/gt", "--json") == 0
    assert (
        json.loads(capsys.readouterr().out)["psnr"]
        == pytest.approx(scores["remove"], abs=1e-6)
        != scores["of"]
    )


def test_a_shared_prior_is_stored_and_run_once(tmp_path, monkeypatch):
    router = {"type": "PriorRouter", "side_multiple": 8}
    save_model(
        build_ensemble(UNET_WITH_PRIOR, UNET_WITH_PRIOR | {"widths": [4, 4]}, router=router),
        tmp_path / "named",
    )
    assert run_adanec("import", tmp_path / "named", "-o", tmp_path / "whole") == 0
    assert not any(key.startswith("priors") for key in load_file(tmp_path / "named"))
    assert {key.split(".")[1] for key in load_file(tmp_path / "whole") if key.startswith("priors")} == {"0"}
    forward_calls = []
    original_forward = TimmPrior.forward

    def record_forward(*args):
        forward_calls.append(args)
        return original_forward(*args)

    monkeypatch.setattr(TimmPrior, "forward", record_forward)
    lq = seeded.image("input", 37, 50)
    expected = adanec_plugin.load(tmp_path / "named").route(lq)
    assert len(forward_calls) == 1

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert torch.equal(adanec_plugin.load(tmp_path / "whole").route(lq), expected)
    with pytest.raises(AdanecError, match=r"convnext_atto.*could not be downloaded.*adanec import"):
        adanec_plugin.load(tmp_path / "named")


def test_a_prior_with_different_weights_is_rejected(tmp_path, monkeypatch):
    save_model(build_ensemble(UNET_WITH_PRIOR), tmp_path / "named")
    other_weights = tmp_path / "other"
    save_file({"other": torch.ones(1)}, other_weights)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: other_weights)
    with pytest.raises(AdanecError, match="no longer holds the weights"):
        load_model(tmp_path / "named")


@pytest.mark.parametrize("name", ["resnet10t", "vit_tiny_patch16_224", "swin_tiny_patch4_window7_224"])
def test_timm_priors_give_timms_features(name, tmp_path):
    import timm

    reference = timm.create_model(name).eval()
    save_file(reference.state_dict(), tmp_path / "weights")
    taps = Taps("TimmPrior", name=name)
    PriorCache({name: tmp_path / "weights"}).assign_priors([taps])
    lq = seeded.image("input", 224, 224)
    mean = torch.tensor(reference.pretrained_cfg["mean"])[:, None, None]
    std = torch.tensor(reference.pretrained_cfg["std"])[:, None, None]
    normalized = (lq - mean) / std
    expected = reference.forward_intermediates(normalized, indices=1, intermediates_only=True)[0]
    assert torch.allclose(taps(lq)[-1], expected, atol=1e-4)
    assert [maps.shape[1] for maps in taps(seeded.image("input", 9, 50))] == taps.channels


def test_dinov2_features_match_transformers(monkeypatch):
    """The values are from `transformers`, for 70×98 pixels."""
    prior = PriorCache().load_pretrained({"type": "DINOv2Prior"})
    monkeypatch.setattr(DINOv2Prior, "compute_grid_size", lambda *_: [5, 7])
    actual = prior(seeded.image("input", 70, 98), [7])[7]
    assert actual[0, :4, 2, 3].tolist() == pytest.approx([-0.0272, -0.0075, 0.0435, -0.1564], abs=1e-3)
    monkeypatch.undo()
    assert build_uninitialized_prior({"type": "DINOv2Prior"}).compute_grid_size(
        torch.empty(1, 0, 3000, 4000)
    ) == [48, 64]


def test_networks_that_compute_tensors_in_init_load(tmp_path):
    model = build_ensemble({"type": "PerPixel"})
    lq = seeded.image("input")
    save_model(model, tmp_path / "model")
    assert torch.equal(adanec_plugin.load(tmp_path / "model")(lq), model(lq))


def test_interpolation_check_ignores_frozen_parameters_and_needs_no_convolution():
    torch.manual_seed(0)
    model = build_ensemble({"type": "PerPixel"}, {"type": "PerPixel"})
    with pytest.raises(AdanecError, match="cosine"):
        Remover(model, "ni")
    model.experts[1].network.mix.weight.data = model.experts[0].network.mix.weight * 1.1
    lq = seeded.image("input")
    assert torch.allclose(Remover(model, "ni")(lq), model(lq), atol=1e-6)


def test_import_combines_checkpoints_and_model_files(published, tmp_path, capsys):
    save_model(build_tiny_ensemble("CompactUNet", experts=2), tmp_path / "two")
    files = (
        published / "final_net_G_T.pth",
        tmp_path / "two",
        published / "errnet.pt",
        published / "final_net_G_R.pth",
    )
    assert run_adanec("import", *files, "-o", tmp_path / "all", "--vgg", published / "vgg19.pth") == 0
    experts = read_header(tmp_path / "all").experts
    assert [(expert.name, expert.network["type"], expert.short_side) for expert in experts] == [
        ("expert0", "IBCLN", 256),
        ("a", "CompactUNet", None),
        ("b", "CompactUNet", None),
        ("expert3", "ERRNet", 512),
    ]
    assert run_adanec("import", tmp_path / "two", published / "vgg19.pth", "-o", tmp_path / "none") == 1
    assert "vgg19.pth: not a model file, nor a published checkpoint" in capsys.readouterr().err


def test_any_expert_initializes_a_run_without_network_g(trained, project, capsys):
    overrides = f"path:pretrain_network_g={trained.get_model_path('router')}", "network_g=null"
    assert project.get_exit_status("train", "joint", *overrides) == 1
    assert "path.pretrain_expert: ceil, zhang, real" in capsys.readouterr().err
    project.run("train", "joint", *overrides, "path:pretrain_expert=zhang")
    project.run("train", "joint", "name=direct", f"path:pretrain_network_g={trained.get_model_path('zhang')}")
    assert have_same_weights(project.get_model_path("joint"), project.get_model_path("direct"))


@ARCHS.register
class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Conv2d(3, 3, 1)
        self.b = nn.Conv2d(3, 3, 1)
        self.c = nn.utils.weight_norm(nn.Conv2d(3, 3, 2, 2))
        self.b.weight = self.a.weight

    def forward(self, x):
        return self.b(self.a(x)) + self.c(x).repeat_interleave(2, 2).repeat_interleave(2, 3)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_tied_and_normalized_weights_load_and_interpolate_and_size_constraints_are_suggested(tmp_path):
    save_model(build_ensemble({"type": "Tied"}), tmp_path / "one")
    assert run_adanec("import", tmp_path / "one", tmp_path / "one", "-o", tmp_path / "two") == 0
    model = adanec_plugin.load(tmp_path / "two", "ni")
    lq = seeded.image("input")
    assert model.ensemble.experts[0].network.a.weight is model.ensemble.experts[0].network.b.weight
    assert torch.allclose(model(lq), adanec_plugin.load(tmp_path / "one")(lq), atol=1e-6)
    with pytest.raises(AdanecError, match=r"Tied failed at 7×5.*side_multiple"):
        model.remove(generate_photo(0, 5, 7))
