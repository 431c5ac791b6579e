"""Files of one working size run as a batch, as they do on a GPU."""

import threading
import time
from functools import partial

import numpy as np
import pytest
from helpers import build_tiny_ensemble, generate_photo, save_image
from PIL import Image

from adanec_plugin.inference.batching import PendingImage
from adanec_plugin.inference.files.thread_pool import map_with_main_thread
from adanec_plugin.inference.remover import Remover

# The first two have one working size.
SIZES = [(96, 128), (144, 192), (128, 96)]


def record_batch_sizes(module):
    batch_sizes = []
    module.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    return batch_sizes


@pytest.mark.parametrize("mode", ["of", "ni"])
@pytest.mark.parametrize("settings", [{}, {"self_ensemble": True}, {"strength": 0.5}])
def test_batched_images_equal_single_ones(mode, settings):
    model = Remover(build_tiny_ensemble("NetworkAverage", short_side=48), mode, device=None)
    photos = [generate_photo(seed, *size) for seed, size in enumerate(SIZES)]
    expected = [model.remove(photo, **settings) for photo in photos]
    batch_sizes = record_batch_sizes(model.ensemble.router)
    images = list(map(PendingImage, photos))
    model.run_batched_passes(images, None)
    assert batch_sizes == [2]
    for image, expected_pixels in zip(images, expected):
        actual = model.layers(image, **settings).transmission
        assert np.abs(expected_pixels.astype(float) - image.pixels).mean() > 1
        np.testing.assert_allclose(actual, expected_pixels, atol=1, rtol=0)
    if not settings:
        assert batch_sizes == [2, 1]


def test_waiting_calls_are_prepared_together():
    barrier = threading.Barrier(3)
    groups = []

    def process_item(item, run_on_main_thread):
        barrier.wait()
        return run_on_main_thread(partial(abs, item))

    def prepare_calls(calls):
        groups.append([call.args[0] for call in calls])
        # The other threads enqueue their calls meanwhile.
        time.sleep(0.3 if len(groups) == 1 else 0)

    assert sorted(map_with_main_thread(process_item, [-1, -2, -3], 3, prepare_calls)) == [
        (0, 1),
        (1, 2),
        (2, 3),
    ]
    assert sorted(item for group in groups for item in group) == [-3, -2, -1]
    assert max(map(len, groups)) >= 2


@pytest.mark.parametrize("should_batch_fail", [False, True])
def test_files_have_the_same_results_with_batching(tmp_path, should_batch_fail):
    model = Remover(build_tiny_ensemble("CompactUNet", short_side=48), device=None)
    model.is_batching_enabled = False
    for seed in range(9):
        save_image(tmp_path / f"in/{seed}.png", generate_photo(seed, *SIZES[seed % 2]))
    single_paths = model.remove_files([tmp_path / "in"], tmp_path / "single").written
    batch_sizes = record_batch_sizes(model.ensemble.router)

    def delay_router(_, inputs):
        time.sleep(0.1)
        if should_batch_fail and len(inputs[0]) > 1:
            raise MemoryError

    model.ensemble.router.register_forward_pre_hook(delay_router)
    model.is_batching_enabled = True
    outcome = model.remove_files([tmp_path / "in"], tmp_path / "batched")
    assert max(batch_sizes) > 1
    for actual, expected in zip(outcome.written, single_paths, strict=True):
        np.testing.assert_allclose(np.asarray(Image.open(actual)), np.asarray(Image.open(expected)), atol=1)
