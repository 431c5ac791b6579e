"""DSRNet, DSIT and RDNet at their published sizes, compared with their authors' code on seeded weights."""

from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import numpy as np
import pytest
import torch
from helpers import ROOT, get_seeded_prior_cache, run_adanec, seeded
from test_reference import LQ, REFLECTION_ROLE, build_batch, check_values, compute_gradient_norm

from adanec_plugin import AdanecError
from adanec_plugin.acceleration import accelerate
from adanec_plugin.archs.dsrnet_arch import DSRNet
from adanec_plugin.losses.builder import build_loss
from adanec_plugin.losses.rdnet_loss import RDNetLoss
from adanec_plugin.utils.files import hash_file
from adanec_plugin.weights.model_file import read_header
from adanec_plugin.weights.sources import open_model

TERM_NAMES = (
    "transmission_pixel",
    "reflection_pixel",
    "perceptual",
    "exclusion",
    "reconstruction",
    "gradient",
)
slow = pytest.mark.slow


@pytest.fixture
def open_seeded_model(tmp_path):
    """Writes seeded checkpoints under the published file names and opens them. Deletes them afterward."""

    def open_checkpoints(*names, prior_cache=None):
        for name in names:
            torch.save(seeded.LATER[name](0), tmp_path / name)
        return accelerate(open_model([tmp_path / name for name in names], prior_cache))

    yield open_checkpoints
    for path in tmp_path.iterdir():
        path.unlink()


def check_images(backbone, **images):
    expected_images = np.load(ROOT / f"tests/reference/expected/{backbone}.npz")
    for name, image in images.items():
        actual = image[0].detach().numpy()
        expected = expected_images[name]
        error = np.abs(actual - expected).max()
        print(f"parity | {backbone} {name} | {expected.mean():.6f} | {actual.mean():.6f} | {error:.0e}")
        assert error < 1e-4


def run_inference(model, lq=LQ):
    with torch.no_grad():
        prediction = model.run(lq).get_prediction(0)
    assert not prediction.extras
    return prediction


def run_training_pass(model, **loss_opt):
    """Runs a forward and a backward pass without dropout. Returns the prediction and the loss terms."""
    for layer in model.experts[0].modules():
        layer.training = "Drop" not in type(layer).__name__
    loss = build_loss(loss_opt)
    get_seeded_prior_cache().assign_priors(loss.priors.values())
    prediction = model.run(LQ).get_prediction(0)
    terms = loss(prediction, build_batch(REFLECTION_ROLE))
    sum(terms.values()).backward()
    return prediction, {name: value.item() for name, value in terms.items()}


@pytest.mark.parametrize(
    ("file", "image_name", "expected_terms"),
    [
        ("dsrnet_s_epoch14.pt", "transmission_s", [0.238522, 0.223885, 0.026519, 0.078130, 0.117320, 4.6588]),
        pytest.param(
            "dsrnet_l_epoch18.pt",
            "transmission",
            [0.280172, 0.275542, 0.025390, 0.098308, 0.108018, 6.2095],
            marks=slow,
        ),
        pytest.param(
            "dsrnet_l_4000_epoch33.pt",
            "transmission",
            [0.280172, 0.275542, 0.025390, 0.098308, 0.108551, 6.2134],
            marks=slow,
        ),
        pytest.param(
            "dsr-25.8915.ckpt",
            "transmission_xreflection",
            [0.294308, 0.305468, 0.026687, 0.102476, 0.118716, 7.9457],
            marks=slow,
        ),
    ],
)
def test_dsrnet(open_seeded_model, file, image_name, expected_terms):
    # XReflection's checkpoint includes the VGG weights.
    model = open_seeded_model(file, prior_cache=None if file.endswith("ckpt") else get_seeded_prior_cache())
    check_images("dsrnet", **{image_name: run_inference(model).transmission})
    prediction, terms = run_training_pass(model, type="DSRNetLoss")
    terms["gradient"] = compute_gradient_norm(model.experts[0].parameters())
    check_values(file, terms, dict(zip(TERM_NAMES, expected_terms)))
    if "epoch18" in file:
        check_images("dsrnet", reflection=prediction.reflection, residual=prediction.extras["residual"][0])
    if file.endswith("ckpt"):
        _, terms = run_training_pass(model, type="DSRNetLoss", toolbox=True)
        assert terms["perceptual"] == pytest.approx(0.036839, rel=1e-3)


@pytest.mark.parametrize(
    "file", ["dist-large-setting2-epoch66.pth", pytest.param("dsit-26.6959.ckpt", marks=slow)]
)
def test_dsit(open_seeded_model, file):
    model = open_seeded_model(file)
    prediction = run_inference(model)
    check_images("dsit", transmission=prediction.transmission, reflection=prediction.reflection)
    if file.endswith("ckpt"):
        output = run_inference(model, seeded.image("input", 192, 384)).transmission
        check_images("dsit", transmission_192x384=output[..., ::8, ::8])
        return
    prediction, terms = run_training_pass(model, type="DSRNetLoss")
    check_images("dsit", residual=prediction.extras["residual"][0])
    expected_terms = [0.194562, 0.196278, 0.029250, 0.070497, 0.100682, 6.1617]
    terms["gradient"] = compute_gradient_norm(model.experts[0].parameters())
    check_values("DSIT", terms, dict(zip(TERM_NAMES, expected_terms)))


@pytest.mark.parametrize(
    ("files", "prefix", "expected_terms", "expected_norms"),
    [
        (["cls_model.pth", "rdnet.pth"], "", [0.741315, 0.886438, 1.049644], [638.71, 504.04]),
        pytest.param(
            ["rdnet-26.4849.ckpt"],
            "xreflection_",
            [0.390604 + 1.237117, 0.546159, 10.362001],
            [5338.5, 3899.2],
            marks=slow,
        ),
    ],
)
def test_rdnet(open_seeded_model, monkeypatch, files, prefix, expected_terms, expected_norms):
    model = open_seeded_model(*files)
    prediction = run_inference(model)
    check_images(
        "rdnet",
        **{f"{prefix}transmission": prediction.transmission, f"{prefix}reflection": prediction.reflection},
    )
    monkeypatch.setattr(RDNetLoss, "get_reflection_targets", lambda _, batch: batch.reflections)
    _, terms = run_training_pass(model, type="RDNetLoss", toolbox=bool(prefix))
    check_values(files[-1], terms, dict(zip(TERM_NAMES, expected_terms)))
    parameters = dict(model.experts[0].named_parameters())
    actual_norms = [
        compute_gradient_norm(parameters[name] for name in parameters if name.startswith("focal")),
        compute_gradient_norm(parameters[name] for name in parameters if not name.startswith("focal")),
    ]
    check_values(
        f"{files[-1]} gradient", dict(enumerate(actual_norms)), dict(enumerate(expected_norms)), 5e-3
    )


@slow
def test_pretrained_backbones_open_only_as_initial_weights(open_seeded_model, tmp_path):
    focal = {
        key.removeprefix("baseball."): tensor
        for key, tensor in seeded.weights("rdnet").items()
        if "baseball." in key
    }
    swin = {
        key.replace("swin_prior", "backbone"): tensor
        for key, tensor in seeded.dsit(0).items()
        if "swin_prior" in key
    }
    files = {"focal.pth": focal, "swin.pth": {"model": swin}, "cls.pth": seeded.LATER["cls_model.pth"](0)}
    for name, contents in files.items():
        torch.save(contents, tmp_path / name)
    rdnet = open_model([tmp_path / "focal.pth", tmp_path / "cls.pth"], allow_backbone_only=True).experts[0]
    assert torch.equal(rdnet.focal.stem.proj.weight, focal["patch_embed.proj.weight"])
    [prior] = open_model([tmp_path / "swin.pth"], allow_backbone_only=True).priors
    assert torch.equal(prior.embed.weight, swin["backbone.patch_embed.proj.weight"])
    for name, message in (
        ("swin.pth", "only the pretrained part"),
        ("cls.pth", "give rdnet.pth"),
        ("focal.pth", "cls_model.pth"),
    ):
        with pytest.raises(AdanecError, match=message):
            open_model([tmp_path / name])


def test_import_by_name_downloads_once_and_verifies_the_hash(tmp_path, monkeypatch, capsys):
    served_path = tmp_path / "served/dsr-25.8915.ckpt"
    served_path.parent.mkdir()
    state = seeded.under("net_g.", seeded.LATER["dsrnet_s_epoch14.pt"](0))
    torch.save(seeded.lightning(state | seeded.vgg_under("vgg", 0)), served_path)
    server = ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served_path.parent)
    )
    Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("ADANEC_MIRROR", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    assert run_adanec("import", "dsrnet", "-o", tmp_path / "model") == 1
    message = capsys.readouterr().err
    assert "invalid hash" in message and "Apache-2.0" in message and not list(tmp_path.glob("cache/*/*/*"))
    monkeypatch.setattr(
        DSRNet, "published_download", replace(DSRNet.published_download, sha256=hash_file(served_path))
    )
    assert run_adanec("import", "dsrnet", "-o", tmp_path / "model") == 0
    assert "dsrnet is XReflection's retraining" in capsys.readouterr().out
    served_path.with_name("rdnet-26.4849.ckpt").write_bytes(served_path.read_bytes()[:9999])
    assert run_adanec("import", "rdnet", "-o", tmp_path / "cut") == 1
    assert "truncated" in capsys.readouterr().err
    server.shutdown()
    assert run_adanec("import", "dsrnet", "-o", tmp_path / "again") == 0
    assert read_header(tmp_path / "again").experts[0].network["width"] == 32
