"""Device-dependent behavior. These tests run on the CPU, or on the device in ADANEC_DEVICE."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import IMAGES, TINY, build_tiny_ensemble, generate_photo, have_same_weights, seeded

from adanec_plugin import AdanecError
from adanec_plugin.acceleration.precision import keep_sensitive_in_float32
from adanec_plugin.checkpoints.state_dicts import hash_weights
from adanec_plugin.config.training import OptimizerOptions
from adanec_plugin.inference.remover import Remover
from adanec_plugin.metrics import compute_metrics
from adanec_plugin.photo_io.pixels import to_float
from adanec_plugin.priors.cache import PriorCache
from adanec_plugin.training import muon, objective, optimizers
from adanec_plugin.training.network_trainer import NetworkTrainer
from adanec_plugin.utils import devices
from adanec_plugin.weights.sources import open_model

DEVICE = devices.resolve_device()
DETERMINISTIC_NO_GAN = "train:gan=null", "datasets:val_real=null", "train:deterministic=true"


def test_float32_matches_the_reference_output(published):
    model = open_model([published / "adanec_errnet.pt"], PriorCache({"vgg19": published / "vgg19.pth"}))
    actual = Remover(model, device=DEVICE, precision="float32")(seeded.image("input"))[0].numpy()
    assert np.abs(actual - IMAGES["adanec_of"].clip(0, 1)).max() < 1e-4


ADAPTER_TRAINING = (
    f"network_g={json.dumps(TINY['PriorUNet'] | {'_delete_': True})}",
    "train:prior_adapters=true",
)


@pytest.mark.parametrize(("bf16", "network"), [("false", ()), ("always", ()), ("false", ADAPTER_TRAINING)])
def test_resuming_is_exact(project, monkeypatch, bf16, network):
    monkeypatch.setattr(objective, "has_bfloat16", lambda _: True)
    overrides = f"train:bf16={bf16}", "train:deterministic=true", *network
    project.run("train", "joint", *overrides, "train:total_iter=3")
    for name in "joint", "uninterrupted":
        project.run("train", "joint", *overrides, f"name={name}")
    assert have_same_weights(project.get_model_path("joint"), project.get_model_path("uninterrupted"))
    assert not have_same_weights(
        project.get_model_path("joint"), project.get_model_path("joint", "final_at_3"), 1e-4
    )


def test_training_never_emulates_bfloat16(project, monkeypatch):
    for name, is_supported, bf16 in (
        ("with", True, "always"),
        ("without", False, "always"),
        ("off", True, "false"),
    ):
        monkeypatch.setattr(objective, "has_bfloat16", lambda _, is_supported=is_supported: is_supported)
        project.run(
            "train",
            "joint",
            *DETERMINISTIC_NO_GAN,
            "train:total_iter=2",
            f"train:bf16={bf16}",
            f"name={name}",
        )
    assert have_same_weights(project.get_model_path("without"), project.get_model_path("off"))
    assert not have_same_weights(project.get_model_path("with"), project.get_model_path("off"))


@pytest.mark.parametrize(("is_supported", "min_error", "max_error"), [(False, 0, 1e-4), (True, 1e-3, 0.1)])
def test_muon_is_in_float32_where_bfloat16_is_unsupported(monkeypatch, is_supported, min_error, max_error):
    monkeypatch.setattr(muon, "has_bfloat16", lambda _: is_supported)
    gradient = np.random.default_rng(0).standard_normal((16, 25), np.float32)
    weight = torch.zeros(16, 25, device=DEVICE, requires_grad=True)
    weight.grad = torch.tensor(gradient, device=DEVICE)
    optimizers.build_optimizers({"weight": weight}, OptimizerOptions(type="Muon", lr=1))[1].step()
    # Jordan's iteration is five steps of this polynomial on the singular values.
    u, singular_values, vh = np.linalg.svd(gradient / np.linalg.norm(gradient), full_matrices=False)
    for _ in range(5):
        singular_values = 3.4445 * singular_values - 4.775 * singular_values**3 + 2.0315 * singular_values**5
    assert min_error <= np.abs(weight.numpy(force=True) + u * singular_values @ vh).max() < max_error


@pytest.mark.parametrize("optimizer_type", ["Muon", "AdamW"])
def test_a_non_finite_update_changes_nothing(optimizer_type):
    network = torch.nn.Linear(16, 16).to(DEVICE)
    trainer = NetworkTrainer(network, OptimizerOptions(type=optimizer_type, weight_decay=0.1))
    inputs = torch.ones(2, 16, device=DEVICE)
    initial_digest = hash_weights(network)
    assert trainer.accumulate_gradient(network(inputs * torch.nan).sum())
    assert hash_weights(network) == initial_digest
    assert not trainer.accumulate_gradient(network(inputs).sum())
    assert hash_weights(network) != initial_digest
    assert network.weight.isfinite().all()


def test_exact_kernels_override_and_restore_the_host_programs_precision():
    script = """
import torch
from adanec_plugin.utils.devices import configure_kernels, use_exact_kernels

device, backends = torch.device("cuda"), torch.backends
for host_precision in ("none", "ieee", "tf32"):
    backends.fp32_precision = host_precision
    expected = backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision
    with use_exact_kernels(device):
        assert backends.cudnn.conv.fp32_precision == "ieee"
        assert not (backends.cudnn.allow_tf32 or backends.cuda.matmul.allow_tf32)
    assert (backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision) == expected
configure_kernels(device, deterministic=True)
assert backends.cudnn.conv.fp32_precision == "ieee"
"""
    # These settings are global, so they are changed in a process of their own.
    subprocess.run([sys.executable, "-c", script], check=True)


def test_bfloat16_is_close_to_float32_and_rejected_where_it_is_unsupported(monkeypatch):
    pixels = to_float(generate_photo(0, 96, 128))
    expected = Remover(build_tiny_ensemble("CompactUNet"), device=DEVICE).remove(pixels)
    monkeypatch.setattr(devices, "has_bfloat16", lambda _: True)
    actual = Remover(build_tiny_ensemble("CompactUNet"), device=DEVICE, precision="bfloat16").remove(pixels)
    assert not np.array_equal(actual, expected)
    assert compute_metrics(actual, expected, ["psnr"])["psnr"] > 45
    monkeypatch.setattr(devices, "has_bfloat16", lambda _: False)
    with pytest.raises(AdanecError, match="no bfloat16"):
        Remover(build_tiny_ensemble(), device=DEVICE, precision="bfloat16")
    assert hash_weights(build_tiny_ensemble().bfloat16()) != hash_weights(build_tiny_ensemble())


def test_float16_is_within_50_decibels_and_an_overflow_is_run_again_in_float32():
    pixels = to_float(generate_photo(0))
    exact, half = (Remover(build_tiny_ensemble(), device=DEVICE, precision="float32") for _ in range(2))
    # A CPU emulates it, so it is not offered there.
    half.precision = "float16"
    assert 0 < np.mean((half.remove(pixels) - exact.remove(pixels)) ** 2) < 1e-5
    for model in exact, half:
        for expert in model.ensemble.experts:
            expert.head.weight.mul_(1e7)
    assert np.array_equal(half.remove(pixels), exact.remove(pixels))


@pytest.mark.skipif(DEVICE.type != "cuda", reason="requires a CUDA device")
@pytest.mark.parametrize("network", ["ERRNet", "NetworkAverage"])
def test_a_cuda_graph_gives_the_eager_result(network):
    eager, graphed = (Remover(build_tiny_ensemble(network), "of", DEVICE, tuned) for tuned in (False, True))
    for index in range(5):
        pixels = to_float(generate_photo(index))
        assert np.abs(graphed.remove(pixels) - eager.remove(pixels)).max() < 5e-3
    assert len(graphed.graphs.graphs) == 1


def test_a_sensitive_module_stays_in_float32_and_keeps_its_arguments():
    network = torch.nn.ModuleDict({"up": torch.nn.ConvTranspose2d(16, 16, 3, 2, 1)}).to(DEVICE)
    network.sensitive_parts = ("up",)
    x = torch.rand(1, 16, 8, 8, device=DEVICE)
    with devices.enter_inference_mode(DEVICE, "float32"):
        expected = network.up(x, output_size=(16, 16))
    keep_sensitive_in_float32(network)
    with devices.enter_inference_mode(DEVICE, "bfloat16"):
        assert torch.equal(network.up(x, output_size=(16, 16)), expected)


def test_output_layers_stay_in_float32_and_an_unknown_sensitive_module_is_reported():
    network = torch.nn.Sequential(torch.nn.Conv2d(16, 16, 1), torch.nn.ConvTranspose2d(16, 3, 2, 2))
    network.to(DEVICE)
    keep_sensitive_in_float32(network)
    x = torch.rand(1, 16, 8, 8, device=DEVICE)
    with devices.enter_inference_mode(DEVICE, "bfloat16"):
        assert [layer(x).dtype for layer in network] == [torch.bfloat16, torch.float32]
    network.sensitive_parts = ("tail",)
    with pytest.raises(AdanecError, match=r"sensitive_parts.*tail"):
        keep_sensitive_in_float32(network)


@pytest.mark.slow
@pytest.mark.skipif(not devices.has_bfloat16(DEVICE), reason="the device has no bfloat16 arithmetic")
@pytest.mark.parametrize("accelerated", [False, True])
@pytest.mark.parametrize(
    "file_name", ["errnet.pt", "ragnet.pth", "dsrnet_l_epoch18.pt", "dsit-26.6959.ckpt", "rdnet-26.4849.ckpt"]
)
def test_each_backbone_in_bfloat16_is_within_45_decibels(published, tmp_path, file_name, accelerated):
    path = published / file_name
    if not path.exists():
        path = tmp_path / file_name
        torch.save(seeded.LATER[file_name](0), path)
    pixels = to_float(generate_photo(0, 128, 160))
    prior_files = {"vgg19": published / "vgg19.pth"}
    actual, expected = (
        Remover(open_model([path], PriorCache(prior_files)), "of", DEVICE, accelerated, precision).remove(
            pixels
        )
        for precision in ("bfloat16", "float32")
    )
    (tmp_path / file_name).unlink(missing_ok=True)
    assert 10**-4.5 > np.mean((actual - expected) ** 2) > 0


@pytest.mark.slow
def test_compiled_training_gives_the_same_updates(project):
    overrides = (
        *DETERMINISTIC_NO_GAN,
        "train={total_iter: 2, bf16: false, optim_g: {type: SGD, lr: 0.05}}",
        "network_g:depth=0",
    )
    project.run("train", "joint", *overrides, "logger:save_checkpoint_freq=1")
    project.run("train", "joint", *overrides, "name=compiled", "train:compile=default")
    assert have_same_weights(project.get_model_path("joint"), project.get_model_path("compiled"), 1e-5)
    assert not have_same_weights(
        project.get_model_path("joint", "1"), project.get_model_path("compiled"), 1e-3
    )


def test_two_processes_match_the_updates_of_one_process(project):
    if DEVICE.type != "cpu" and torch.accelerator.device_count() < 2:
        pytest.skip("requires two devices")
    overrides = *DETERMINISTIC_NO_GAN, "train={bf16: false, optim_g: {type: SGD, lr: 0.05}}"
    project.run("train", "joint", *overrides)
    project.run_in_subprocess(
        "train", "joint", *overrides, "name=two", "datasets:train:batch_size_per_gpu=1", ranks=2
    )
    assert have_same_weights(project.get_model_path("joint"), project.get_model_path("two"), 1e-5)
