"""The interface that all registered backbones and their losses share, and the combination of experts."""

import pytest
import torch
from helpers import TINY, build_tiny_ensemble, seeded
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from adanec_plugin import AdanecError
from adanec_plugin.checkpoints.state_dicts import build_uninitialized, build_with_weights
from adanec_plugin.data.samples import Batch, Sample
from adanec_plugin.ensemble.expert import Expert, build_expert
from adanec_plugin.ensemble.prediction import Prediction, fuse_predictions
from adanec_plugin.ensemble.router import build_router, drop_small_weights
from adanec_plugin.inference.remover import Remover
from adanec_plugin.losses.builder import build_loss
from adanec_plugin.losses.gan_loss import PerSampleGANLoss
from adanec_plugin.photo_io.pixels import from_batch
from adanec_plugin.priors.vgg_prior import FrozenVGG19
from adanec_plugin.registry import ARCHS

BACKBONES = [
    name
    for name, entry in ARCHS.entries.items()
    if issubclass(entry, Expert) and entry.__module__.startswith("adanec")
]
LOSSES = {name: {"type": f"{name}Loss"} for name in BACKBONES} | {
    "CompactUNet": {"type": "DecibelLoss"},
    "PriorUNet": {"type": "PriorFeatureLoss", "prior": {"type": "DINOv2Prior", "blocks": 1}},
    "NetworkAverage": {"type": "DecibelLoss"},
    "DSIT": {"type": "DSRNetLoss"},
}


@pytest.fixture(scope="module")
def vgg():
    torch.manual_seed(0)
    return FrozenVGG19()


def compute_loss_terms(backbone, vgg, samples):
    """Returns a tiny model in training mode without dropout, and its loss terms on `samples`."""
    model = build_tiny_ensemble(backbone, experts=1)
    loss = build_loss(LOSSES[backbone])
    for layer in model.modules():
        layer.training = "Drop" not in type(layer).__name__
    for taps in loss.priors.values():
        taps.assigned_prior = vgg
    batch = Batch.from_samples(samples)
    return model, loss(model.run(batch.photos).get_prediction(0), batch)


def test_basicsr_registries_contain_the_plugin_entries():
    from basicsr.utils import registry

    assert "ERRNet" in registry.ARCH_REGISTRY and "AdanecRouterModel" in registry.MODEL_REGISTRY
    assert "ERRNetLoss" in registry.LOSS_REGISTRY and "ReflectionMixtureDataset" in registry.DATASET_REGISTRY
    assert "calculate_reflection_lmse" in registry.METRIC_REGISTRY


@pytest.mark.parametrize(
    ("name", "expected_count"),
    [
        ("ERRNet", 18_953_379),
        ("IBCLN", 2 * 10_804_169),
        ("RAGNet", 60_731_715 + 85_981_379),
        ("DSRNet", 124_602_022),
        ("DSIT", 131_762_862),
        ("RDNet", 264_571_476),
    ],
)
def test_parameter_counts_match_the_published_networks(name, expected_count):
    net_g = build_uninitialized(lambda: build_expert({"type": name}))
    assert sum(parameter.numel() for parameter in net_g.parameters()) == expected_count


def test_loading_skips_only_random_initialization():
    def build_layer():
        layer = torch.nn.Linear(1, 2).requires_grad_(False)
        layer.register_buffer("start", layer.bias.fill_(1).mul_(0.25).clone(), persistent=False)
        return layer

    layer = build_with_weights(build_layer, build_layer().state_dict(), "a file")
    assert layer.start.tolist() == [0.25, 0.25]


def test_compact_backbone_needs_under_a_fiftieth_of_errnets_flops():
    with FlopCounterMode(display=False) as counter:
        build_expert({"type": "CompactUNet"})(torch.zeros(1, 3, 224, 224))
    assert counter.get_total_flops() / 2 / 224**2 < 5.9e6 / 50


@pytest.mark.parametrize("backbone", BACKBONES)
def test_any_size_is_accepted_and_samples_of_a_batch_are_independent(backbone):
    model = Remover(build_tiny_ensemble(backbone, experts=2))

    @settings(max_examples=10)
    @given(st.integers(1, 70), st.integers(1, 70))
    def check_size(height, width):
        lq = torch.cat([seeded.image(name, height, width) for name in "ab"])
        output = model(lq)
        assert output.shape == lq.shape and 0 <= output.min() <= output.max() <= 1
        # On a few pixels, RAGNet's instance normalization amplifies only rounding errors.
        if min(height, width) >= 32 or backbone != "RAGNet":
            assert torch.allclose(output[1:], model(lq[1:]), atol=5e-4)

    check_size()


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("intensity", [0.0, 0.5, 1.0])
def test_losses_and_gradients_are_finite_on_constant_images(backbone, intensity, vgg):
    image = from_batch(torch.full((1, 3, 32, 32), intensity))
    model, terms = compute_loss_terms(backbone, vgg, [Sample("flat", image, image, image * 0)])
    loss = sum(terms.values()).sum()
    loss.backward()
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    assert loss.isfinite() and gradients and all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("backbone", BACKBONES)
def test_batched_loss_terms_equal_single_sample_terms(backbone, vgg):
    a, b, c = (from_batch(seeded.image(name, 32, 32)) for name in "abc")
    samples = [
        Sample("real", a, b),
        Sample("synthetic", b, c, a, 0.9),
        Sample("third", c, a, aligned=backbone != "ERRNet"),
    ]
    _, batch_terms = compute_loss_terms(backbone, vgg, samples)
    for index, sample in enumerate(samples):
        _, sample_terms = compute_loss_terms(backbone, vgg, [sample])
        expected = dict.fromkeys(batch_terms, 0) | {
            name: value.item() for name, value in sample_terms.items()
        }
        actual = {name: values[index].item() for name, values in batch_terms.items()}
        assert actual == pytest.approx(expected, rel=1e-3)


def test_gan_losses_against_their_definitions():
    real = torch.tensor([2.0, 0.0]).view(2, 1, 1, 1)
    fake = torch.tensor([-1.0, 3.0]).view(2, 1, 1, 1)
    assert PerSampleGANLoss("least_squares")(real, fake).tolist() == [1, 5]
    assert torch.allclose(
        PerSampleGANLoss("plain").compute_generator_loss(None, fake), -fake.flatten().sigmoid().log()
    )
    relativistic = PerSampleGANLoss("relativistic")
    difference = (real - fake).flatten()
    assert torch.allclose(relativistic(real, fake), -difference.sigmoid().log())
    assert torch.allclose(relativistic.compute_generator_loss(real, fake), -(-difference).sigmoid().log())


@pytest.mark.parametrize("backbone", BACKBONES)
def test_one_hot_weights_give_the_output_of_that_expert(backbone):
    model = build_tiny_ensemble(backbone)
    lq = seeded.image("input", 32, 40)
    with torch.no_grad():
        expected = model.run(lq).get_prediction(1).transmission.clamp(0, 1)
    for mode in ("of", "ni"):
        assert torch.allclose(Remover(model, mode)(lq, [0, 2, 0]), expected, atol=5e-4)
        assert not torch.allclose(Remover(model, mode)(lq, [1, 0, 0]), expected, atol=5e-4)


def test_interpolation_rejects_experts_with_different_initial_weights():
    model = build_tiny_ensemble()
    model.metadata.experts[1].origin = "elsewhere"
    with pytest.raises(AdanecError, match=r"'a' and 'b'.*different initial weights"):
        Remover(model, "ni")
    model = build_tiny_ensemble()
    for expert_metadata in model.metadata.experts:
        expert_metadata.origin = None
    model.experts[2].load_state_dict(build_expert(TINY["ERRNet"]).state_dict())
    with pytest.raises(AdanecError, match=r"'a' and 'c'.*cosine"):
        Remover(model, "ni")


def test_a_local_router_gives_mean_weights_and_rejects_interpolation():
    model = build_tiny_ensemble(router="LocalRouter")
    lq = seeded.image("input")
    weights = Remover(model).route(lq)
    assert weights.shape == (1, len(model.choices)) and weights.sum().item() == pytest.approx(1)
    assert torch.allclose(weights, model.run(lq).compute_weights().mean((2, 3)))
    with pytest.raises(AdanecError, match="use output fusion"):
        Remover(model, "ni")


def test_weight_maps_fuse_per_pixel():
    predictions = [Prediction(torch.full((1, 3, 4, 64), intensity)) for intensity in (0.0, 1.0)]
    weight_maps = torch.tensor([[1.0, 0.0], [0.0, 1.0]]).view(1, 2, 1, 2)
    fused = fuse_predictions(predictions[0].transmission, predictions, weight_maps).transmission
    assert fused[..., :16].max() == 0 and fused[..., 48:].min() == 1


def test_experts_with_weights_below_the_threshold_are_not_run():
    model = build_tiny_ensemble()
    model.experts[0].predict = None
    weights = drop_small_weights(torch.tensor([[0.04, 0.48, 0.48]]), 0.05)
    assert weights.tolist() == [[0, 0.5, 0.5]]
    assert model.run(seeded.image("input")).fuse_outputs(weights).transmission.isfinite().all()
    assert drop_small_weights(torch.tensor([[0.3, 0.4, 0.3]]), 1).tolist() == [[0, 1, 0]]


def test_several_heads_average_their_weights():
    router = build_router({"type": "RTAW", "width": 2, "heads": 4}, 3)
    lq = seeded.image("input")
    router.w_key.weight.data *= 300
    query = router.w_query(router.query(lq)).view(4, 16)
    keys = torch.stack([router.w_key(extractor(lq)).view(4, 16) for extractor in router.keys])
    expected = ((keys * query).sum(2) / 4).softmax(0).mean(1)
    assert torch.allclose(router(lq, (), {}).softmax(1), expected, atol=1e-6)
