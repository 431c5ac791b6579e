"""Parity with the values that the authors' code computed from the same seeded weights."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import IMAGES, REAL_DATA, VALUES, needs_real_data, run_adanec, seeded

import adanec_plugin
from adanec_plugin.acceleration import accelerate
from adanec_plugin.config.data import ScoringDataOptions
from adanec_plugin.config.reading import read_stages
from adanec_plugin.data.samples import Batch, Sample
from adanec_plugin.data.synthesis import (
    apply_additive_blend,
    apply_ceil_blend,
    apply_screen_blend,
    apply_zhang_blend,
    blur_reflection,
)
from adanec_plugin.evaluation.directory_scoring import score_directories
from adanec_plugin.losses.builder import build_loss
from adanec_plugin.metrics import compute_metrics
from adanec_plugin.photo_io.pixels import from_batch
from adanec_plugin.photo_io.protocols import resize_for_scoring
from adanec_plugin.photo_io.reading import read_picture
from adanec_plugin.priors.cache import PriorCache
from adanec_plugin.registry import MODELS
from adanec_plugin.runs.run import Run
from adanec_plugin.weights.sources import open_model

LQ, GT, REFLECTION_ROLE = (seeded.image(name) for name in ("input", "transmission", "reflection"))
CHECKPOINT_FILES = {
    "errnet": ["errnet.pt"],
    "ibcln": ["final_net_G_R.pth", "final_net_G_T.pth"],
    "ragnet": ["ragnet.pth"],
}


def check_image(name, image, tolerance=1e-4):
    difference = np.abs(np.asarray(image) - IMAGES[name]).max()
    print(f"parity | {name} | {IMAGES[name].mean():.6f} | {np.asarray(image).mean():.6f} | {difference:.0e}")
    assert difference < tolerance


def check_values(name, actual, expected, tolerance=1e-3):
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        print(f"parity | {name}: {key} | {value:.6f} | {actual[key]:.6f} | {abs(actual[key] - value):.0e}")
    assert actual == pytest.approx(expected, rel=tolerance)


def build_batch(reflection=None, **sample_fields):
    """Builds a batch of the one pair (LQ, GT)."""
    reflection = None if reflection is None else from_batch(reflection)
    sample = Sample("seeded", from_batch(LQ), from_batch(GT), reflection, **sample_fields)
    return Batch.from_samples([sample])


def compute_gradient_norm(parameters):
    return float(torch.nn.utils.get_total_norm([parameter.grad for parameter in parameters]))


def quantize_to_8_bits(image):
    return (from_batch(image) * 255).round() / 255


@pytest.mark.parametrize("backbone", CHECKPOINT_FILES)
def test_backbones_and_their_losses(backbone, published):
    prior_cache = PriorCache({"vgg19": published / "vgg19.pth"})
    model = accelerate(open_model([published / name for name in CHECKPOINT_FILES[backbone]], prior_cache))
    assert model.metadata.short_side == {"errnet": 512, "ibcln": 256, "ragnet": 300}[backbone]
    tolerance = 5e-4 if backbone == "ragnet" else 1e-4
    with torch.no_grad():
        prediction = model.run(LQ).get_prediction(0)
    check_image(backbone, prediction.transmission[0], tolerance)
    if backbone == "errnet":
        return
    check_image(f"{backbone}_reflection", prediction.reflection[0], tolerance)
    for layer in model.modules():
        layer.training = not isinstance(layer, torch.nn.Dropout)
    loss = build_loss({"type": f"{model.metadata.experts[0].network['type']}Loss"})
    prior_cache.assign_priors(loss.priors.values())
    with torch.no_grad():
        terms = loss(
            model.run(LQ).get_prediction(0), build_batch((REFLECTION_ROLE - 0.4).clamp(min=0), alpha=0.9)
        )
    actual = {name: value.item() for name, value in terms.items()}
    check_values(backbone, actual, VALUES[f"{backbone}_losses_synthetic"])


def test_imported_adanec(published, tmp_path):
    path = tmp_path / "model.safetensors"
    status = run_adanec(
        "import", published / "adanec_errnet.pt", "-o", path, "--vgg", published / "vgg19.pth"
    )
    assert status == 0
    for mode in ("of", "ni"):
        model = adanec_plugin.load(path, mode)
        assert np.abs(model(LQ)[0].numpy() - IMAGES[f"adanec_{mode}"].clip(0, 1)).max() < 1e-4
        check_image(
            f"adanec_{mode}",
            model.combine_experts(model.ensemble.run(LQ), model.route(LQ)).transmission[0],
        )
    assert model.domains == ["syn_ceil", "unaligned", "real89"]
    actual_weights = dict(enumerate(model.route(LQ)[0].tolist()))
    expected_weights = dict(enumerate(VALUES["adanec"]["weights"]))
    check_values("router weight", actual_weights, expected_weights, 1e-5)
    assert model.ensemble.run(LQ).logits[0].tolist() == pytest.approx(VALUES["adanec"]["logits"], abs=1e-5)


@pytest.mark.parametrize(("precision", "tolerance"), [("float", 3e-3), ("double", 1e-3)])
def test_router_step(published, monkeypatch, precision, tolerance):
    """The sample is within float32 rounding error of a non-differentiable point of the loss.

    The side on which it falls changes two gradient norms by 0.17%, and depends on the CPU, with PyTorch's
    own kernels too. In float64 the result is unambiguous.
    """
    monkeypatch.setattr(torch.Tensor, "float", getattr(torch.Tensor, precision))
    file = published / "adanec_errnet.pt"
    overrides = [f"experts={file}", f"path:pretrain_network_g={file}", f"vgg={published / 'vgg19.pth'}"]
    [options] = read_stages("rtaw_errnet.yml", [*overrides, "train:gan=null"])
    run = Run(options, None, torch.device("cpu"), [], [])
    model = MODELS.get("AdanecRouterModel")({"run": run, "num_gpu": 0, "is_train": True})
    router = getattr(model.ensemble, precision)().router
    for case, domain in ("aligned_domain0", "syn_ceil"), ("unaligned_domain1", "unaligned"):
        expected = dict(VALUES[f"rtaw_step_{case}"])
        norms = expected.pop("gradient_norms")
        batch = build_batch(domain=domain, aligned=domain != "unaligned")
        terms = model.compute_losses(replace(batch, photos=batch.photos.float(), truths=batch.truths.float()))
        terms["total"] = sum(terms.values())
        check_values(f"{case} {precision}", {key: value.item() for key, value in terms.items()}, expected)
        router.zero_grad()
        terms["total"].backward()
        modules = {
            "query": router.query,
            **dict(enumerate(router.keys)),
            "w_q": router.w_query,
            "w_k": router.w_key,
        }
        actual_norms = {name: compute_gradient_norm(module.parameters()) for name, module in modules.items()}
        expected_norms = [norms["query_extractor"], *norms["key_extractors"], norms["w_q"], norms["w_k"]]
        check_values(
            f"{case} {precision} gradient", actual_norms, dict(zip(modules, expected_norms)), tolerance
        )


def test_synthesis():
    transmission = quantize_to_8_bits(GT)
    reflection = quantize_to_8_bits(REFLECTION_ROLE)
    blends = {
        "ceil": apply_ceil_blend(transmission, reflection, 3),
        "zhang": apply_zhang_blend(transmission, reflection, 3, 1.13, 0.9, (240, 200)),
    }
    for name, blend in blends.items():
        check_image(f"{name}_blended", blend.lq.transpose(2, 0, 1))
        check_image(f"{name}_reflection", blend.reflection.transpose(2, 0, 1))


def test_later_syntheses():
    transmission = quantize_to_8_bits(GT)
    reflection = quantize_to_8_bits(REFLECTION_ROLE)
    blurred = blur_reflection(reflection, 9, 3)
    means = [
        apply_blend(0.9 * transmission, 0.7 * blurred).lq.mean()
        for apply_blend in (apply_screen_blend, apply_additive_blend)
    ]
    assert [blurred.mean(), *means] == pytest.approx([0.483944, 0.630441, 0.625339], abs=2e-6)
    for apply_blend, expected in (
        (apply_screen_blend, [0.723804, 0.683637, 0.650881]),
        (apply_additive_blend, [0.684440, 0.651262, 0.595404]),
    ):
        lq = apply_blend(transmission * [1.2, 1.1, 0.9], 0.7 * blurred).lq
        assert lq.mean((0, 1)) == pytest.approx(expected, abs=2e-6)


@needs_real_data
@pytest.mark.parametrize("subdirectory", ["blended", "transmission_layer"])
def test_errnets_protocol_gives_the_authors_test_image_bit_for_bit(subdirectory):
    original = read_picture(next((REAL_DATA / "large" / subdirectory).glob("86.*"))).pixels
    expected = read_picture(next((REAL_DATA / "real10" / subdirectory).glob("86.*"))).pixels
    assert np.array_equal(resize_for_scoring(original, ScoringDataOptions(protocol="errnet")), expected)


def test_metrics():
    scores = compute_metrics(from_batch(0.8 * GT + 0.2 * REFLECTION_ROLE), from_batch(GT))
    check_values("seeded", scores, VALUES["metrics_seeded"], 1e-5)


@needs_real_data
def test_metrics_on_real_photos():
    [result] = score_directories(
        [REAL_DATA / "real10/blended"], REAL_DATA / "real10/transmission_layer"
    ).sets.values()
    image_scores = [image.scores["blended"] for image in result.images]
    expected = VALUES["metrics_real10_input"]
    actual = {metric: np.mean([scores[metric] for scores in image_scores]) for metric in expected}
    check_values("real10", actual, expected, 1e-5)
