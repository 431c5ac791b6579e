"""`Remover.remove_batch` against `Remover.remove`."""

import pytest
import torch
from helpers import build_tiny_ensemble, generate_photo

import adanec_plugin
from adanec_plugin.inference.remover import Remover
from adanec_plugin.photo_io.pixels import to_batch


def generate_batch(height, width):
    return torch.cat([to_batch(generate_photo(seed, height, width)) for seed in range(3)])


@pytest.mark.parametrize("mode", ["of", "ni"])
@pytest.mark.parametrize(("size", "strength"), [((40, 44), 1), ((90, 130), 0.6), ((300, 200), 2)])
def test_a_batch_equals_its_photos_one_at_a_time(mode, size, strength):
    model = Remover(build_tiny_ensemble(short_side=48), mode)
    photos = generate_batch(*size)
    expected = torch.stack([model.remove(photo, strength=strength) for photo in photos])
    assert (expected - photos).abs().mean() > 0.01
    torch.testing.assert_close(model.remove_batch(photos, strength=strength), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("force", [False, True])
def test_the_starter_gives_the_same_results_in_a_batch(force):
    model = adanec_plugin.load()
    photos = generate_batch(260, 300)
    expected = torch.stack([model.remove(photo, force=force) for photo in photos])
    torch.testing.assert_close(model.remove_batch(photos, force=force), expected, atol=1e-3, rtol=0)
