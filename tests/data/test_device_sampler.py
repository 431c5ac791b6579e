"""Batched synthesis, and batches that are built on the training device."""

import cv2
import numpy as np
import pytest
import torch
from helpers import generate_photo, have_same_weights, save_image
from hypothesis import given
from hypothesis import strategies as st

from adanec_plugin.config.data import SourceOptions, TrainingDataOptions
from adanec_plugin.data import batched_synthesis
from adanec_plugin.data.batched_synthesis import ImagePairs
from adanec_plugin.data.collection import ImageCollection
from adanec_plugin.data.device_sampler import DeviceImages
from adanec_plugin.data.synthesis import apply_ceil_blend
from adanec_plugin.photo_io.pixels import from_batch, to_batch, to_float
from adanec_plugin.registry import BATCHED_SYNTHESES

ON_DEVICE = (
    "datasets:train:on_device=true",
    "sets:ceil:synthesis=blend_ceil",
    "sets:zhang={root: $data_root/bsds500, synthesis: blend_transplant}",
    "sets:zhang:reflections={root: $data_root/real}",
    "train:gan=null",
)


@given(st.floats(0.5, 3))
def test_blur_equals_opencvs_away_from_the_border(sigma):
    image = to_float(generate_photo(0, 48, 64))
    actual = from_batch(batched_synthesis.blur_images(to_batch(image), torch.full((1, 1, 1, 1), sigma), 5))
    assert np.abs(actual - cv2.GaussianBlur(image, (11, 11), sigma))[5:-5, 5:-5].max() < 1e-5


def test_blend_ceil_equals_the_published_blend():
    transmission = to_float(generate_photo(0))
    # The two differ in how they pad, so the reflection has a black border.
    source = np.pad(to_float(generate_photo(1, 36, 52)), ((6, 6), (6, 6), (0, 0)))
    pairs = [ImagePairs(to_batch(image), to_batch(image)) for image in (transmission, source)]
    actual = from_batch(batched_synthesis.blend_ceil(*pairs, (3, 3)).lq.clamp(0, 1))
    assert np.abs(actual - apply_ceil_blend(transmission, source, 3).lq)[5:-5, 5:-5].max() < 0.01


@pytest.mark.parametrize("name", BATCHED_SYNTHESES.entries)
@given(seed=st.integers(0, 999), gain=st.sampled_from([0.0, 0.5, 9.0]))
def test_every_synthesis_is_finite_and_preserves_the_transmission(name, seed, gain):
    torch.manual_seed(seed)
    transmission = torch.full((4, 3, 16, 24), 0.4)
    source = (gain * torch.rand(4, 3, 16, 24)).clamp(max=1)
    lq, gt = BATCHED_SYNTHESES.get(name)(
        ImagePairs(transmission, transmission), ImagePairs(source, source / 2), None
    )
    assert lq.shape == transmission.shape
    assert lq.isfinite().all()
    assert (gt - transmission).abs().max() < 0.08


@pytest.mark.parametrize("name", BATCHED_SYNTHESES.entries)
def test_no_synthesis_reads_a_value_on_the_host(name):
    images = torch.empty(2, 3, 16, 16, device="meta")
    pairs = ImagePairs(images, images)
    assert BATCHED_SYNTHESES.get(name)(pairs, pairs, None).lq.is_meta


def test_crops_of_a_pair_align_and_exclude_the_padding(tmp_path):
    for name, size in {"wide": (40, 64), "tall": (60, 44), "small": (12, 12)}.items():
        pixels = generate_photo(name, *size) // 4 + 150
        save_image(tmp_path / f"input/{name}.png", pixels)
        save_image(tmp_path / f"gt/{name}.png", pixels - 51)
    images = DeviceImages(ImageCollection("pairs", SourceOptions(root=[tmp_path])), 48, torch.device("cpu"))
    torch.manual_seed(0)
    data_options = TrainingDataOptions(mix={"pairs": 1}, crop=32, short_side=(32, 48))
    lq, gt = images.sample_crops(torch.arange(3).repeat(30), data_options)
    assert lq.shape == (90, 3, 32, 32)
    assert torch.allclose(lq - gt, torch.tensor(0.2), atol=1e-4)
    assert not torch.equal(lq[0], lq[3])


def test_training_on_the_device_resumes_exactly(project):
    project.run("train", "joint", *ON_DEVICE, "train:total_iter=3")
    project.run("train", "joint", *ON_DEVICE)
    project.run("train", "joint", *ON_DEVICE, "name=uninterrupted", "datasets:train:num_worker_per_gpu=1")
    assert have_same_weights(project.get_model_path("joint"), project.get_model_path("uninterrupted"))
    assert not have_same_weights(
        project.get_model_path("joint"), project.get_model_path("joint", "final_at_3"), 1e-4
    )


def test_a_batched_synthesis_also_runs_in_the_loader_but_not_the_reverse(project, capsys):
    project.run("train", "joint", *ON_DEVICE[1:], "datasets:val_zhang={short_side: native, limit: 2}")
    assert project.get_exit_status("train", "joint", ON_DEVICE[0], "name=other") == 1
    assert "Set 'ceil' cannot be used with datasets.train.on_device" in capsys.readouterr().err
