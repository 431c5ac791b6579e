"""Dataset layouts, name lists, synthesis, the sample stream and LMDB packing."""

import shutil
from collections import Counter

import lmdb
import numpy as np
import pytest
import torch
from helpers import REAL20, generate_photo, run_adanec, save_image, write_layers, write_pair
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader

from adanec_plugin import AdanecError
from adanec_plugin.basicsr_compat.data_loader import BatchDataset
from adanec_plugin.config.data import SetOptions, TrainingDataOptions
from adanec_plugin.config.reading import read_stages
from adanec_plugin.data.builder import build_dataset, build_dataset_entry
from adanec_plugin.data.collection import ImageCollection
from adanec_plugin.data.mixture_dataset import ReflectionMixtureDataset, build_mixture_options
from adanec_plugin.data.synthetic_dataset import SYNTHESES
from adanec_plugin.utils.random_streams import create_rng


def load_bundled_set(name, root):
    [options] = read_stages("test_errnet.yml", [f"data_root={root}"])
    return ImageCollection(name, options.sets[name])


def build_test_dataset(root, **set_options):
    dataset = build_dataset(build_dataset_entry("mine", SetOptions(root=root, **set_options), "test"))
    dataset.check_images(training=False)
    return dataset


def build_mixture(project, *overrides):
    [options] = read_stages(project.directory / "joint.yml", overrides)
    return ReflectionMixtureDataset(build_mixture_options(options))


@pytest.mark.parametrize(
    ("name", "scene_count", "expected_files"),
    [
        ("syn_ceil", 5, ["2007_0.jpg"]),
        ("syn_zhang", 5, ["trainA1/0.png"]),
        ("real89", 5, ["blended/1.png", "transmission_layer/1.png"]),
        ("nature200", 5, ["natural_I/0.jpg", "natural_T/0.jpg"]),
        ("nature20", 2, ["testB/0.jpg", "testA1/0.jpg"]),
        ("wild", 2, ["0/m.jpg", "0/g.jpg", "0/r.jpg"]),
        ("solid", 2, [f"0/Focus/13/{role}.jpg" for role in "mgr"]),
        ("postcard", 2, [f"Focus/ab/10/ab-5-{role}-10.png" for role in "mgr"]),
    ],
)
def test_public_datasets_load_in_their_original_layouts(data, name, scene_count, expected_files):
    scenes = load_bundled_set(name, data).scenes
    assert len(scenes) == scene_count
    files = scenes[0].files
    assert [files[role] for role in ("photo", "truth", "reflection") if role in files] == expected_files


def test_real20_has_the_published_ids(data):
    assert sorted(int(scene.name) for scene in load_bundled_set("real20", data).scenes) == sorted(REAL20)


def test_the_bundle_as_a_data_root(tmp_path):
    directories = {"real89": "train/real", "nature200": "train/nature", "nature20": "test/Nature"}
    directories |= {
        name: f"test/SIR2/{directory}Dataset"
        for name, directory in (("wild", "WildScene"), ("solid", "SolidObject"), ("postcard", "Postcard"))
    }
    for directory in directories.values():
        write_layers(tmp_path / directory, ["x", "y"])
    write_layers(tmp_path / "test/real20_420", REAL20)
    for name in "xyz":
        save_image(tmp_path / f"train/VOCdevkit/VOC2012/PNGImages/{name}.png", generate_photo(name))
    (tmp_path / "train/VOC2012_224_train_png.txt").write_text("x.png\ny.png\n")
    assert {len(load_bundled_set(name, tmp_path).scenes) for name in [*directories, "syn_ceil"]} == {2}
    assert len(load_bundled_set("real20", tmp_path).scenes) == 20


def test_ceilnet_and_zhang_layouts(data, tmp_path):
    assert np.array_equal(
        build_test_dataset(data / "ceilnet50")[0].gt * 255, generate_photo("2008_0-label1.png")
    )
    save_image(tmp_path / "transmission_layer/1.jpg", generate_photo(1))
    save_image(tmp_path / "reflection_layer/1.jpg", generate_photo(2))
    assert build_test_dataset(tmp_path, synthesis="zhang")[0].reflection.max() > 0.1
    with pytest.raises(AdanecError, match="needs the option `synthesis`"):
        build_test_dataset(tmp_path)


def test_pairs_match_by_name_and_system_files_are_ignored(tmp_path):
    write_pair(tmp_path, "blended/10.JPG", "transmission_layer/10.png")
    write_pair(tmp_path, "blended/9.png", "transmission_layer/9.PNG")
    write_pair(tmp_path, "blended/caf\u00e9.png", "transmission_layer/cafe\u0301.png")
    (tmp_path / "transmission_layer/10.png").rename(tmp_path / "transmission_layer/10.jpg")
    for system_file in (".DS_Store", "blended/._9.png", "blended/Thumbs.db", "__MACOSX/blended/7.png"):
        (tmp_path / system_file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / system_file).write_text("not an image")
    dataset = build_test_dataset(tmp_path)
    assert [sample.name for sample in dataset] == ["10", "9", "caf\u00e9"]
    assert np.array_equal(dataset[0].gt * 255, generate_photo("transmission_layer/10.png"))


@pytest.mark.parametrize(
    ("file", "size", "message"),
    [
        ("blended/c.png", 48, "blended/c.png has no truth"),
        ("transmission_layer/c.png", 48, "transmission_layer/c.png has no photo"),
        ("blended/a.png", 47, "blended/a.png is 64×47 but its truth is 64×48"),
        ("blended/a.jpg", 48, "share a name: blended/a.jpg and blended/a.png"),
    ],
)
def test_errors_name_the_invalid_file(tmp_path, capsys, file, size, message):
    write_layers(tmp_path / "set", "ab")
    save_image(tmp_path / "set" / file, generate_photo(0, size))
    assert run_adanec("data", "check", tmp_path / "set", "-o", tmp_path / "sheet.jpg") == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "text", ["a\nc", "\ufeffa.png\r\nc.JPG\r\n\r\n", ' "a" \n# note\nc\t\n', "./a.png\rc\r"]
)
def test_name_lists_accept_common_text_formats(tmp_path, text):
    write_layers(tmp_path, "abc")
    (tmp_path / "list.txt").write_bytes(text.encode())
    assert [sample.name for sample in build_test_dataset(tmp_path, names=tmp_path / "list.txt")] == ["a", "c"]


def test_check_draws_samples_and_detects_a_truncated_file(project, tmp_path, capsys):
    assert (
        run_adanec("data", "check", "-opt", project.directory / "joint.yml", "-o", tmp_path / "sheet.png")
        == 0
    )
    assert "pools" in capsys.readouterr().out and np.asarray(Image.open(tmp_path / "sheet.png")).std() > 10
    write_layers(tmp_path / "set", "ab")
    truncated = tmp_path / "set/blended/b.png"
    truncated.write_bytes(truncated.read_bytes()[:3000])
    assert run_adanec("data", "check", tmp_path / "set", "-o", tmp_path / "other.png") == 1
    assert "b.png cannot be read" in capsys.readouterr().err


@given(
    st.sampled_from(sorted(SYNTHESES.entries)), st.integers(1, 600), st.integers(1, 40), st.integers(0, 999)
)
def test_blends_have_the_shape_of_the_transmission_and_a_valid_range(synthesis, height, width, seed):
    transmission, source = (
        generate_photo(label, height, width) / np.float32(255) for label in (seed, "other")
    )
    blend = SYNTHESES.get(synthesis)(transmission, source, create_rng(seed), None)
    if blend is None:
        blend = SYNTHESES.get("none")(transmission, source, None, None)
    # RDNet applies gains above 1 to the transmission, and does not clip it.
    max_value = 1.42 if synthesis == "rdnet" else 1
    for layer in blend.lq, blend.reflection:
        assert layer.shape == transmission.shape
        assert 0 <= layer.min() <= layer.max() <= max_value


def test_lq_and_gt_get_the_same_augmentation(tmp_path):
    for directory in ("blended", "transmission_layer"):
        save_image(tmp_path / directory / "a.png", generate_photo(0, 90, 70))
    data_options = TrainingDataOptions(mix={"mine": 1}, crop=32, short_side=(32, 64), colour_jitter=0.5)
    first, second = (
        build_test_dataset(tmp_path).draw_sample(0, data_options, create_rng(seed)) for seed in (0, 1)
    )
    assert np.array_equal(first.lq, first.gt) and not np.array_equal(first.lq, second.lq)


def test_ratios_are_exact_and_can_change(project):
    stream = build_mixture(
        project,
        "datasets:train:mix={ceil: 7, zhang: 0, real: 3}",
        "datasets:train:mix_steps=[[10, {real: 1}]]",
    )
    assert Counter(stream[position].domain for position in range(20)) == {"ceil": 14, "real": 6}
    assert {stream[position].domain for position in range(20, 26)} == {"real"}


def test_epochs_and_seeds_give_different_samples(project):
    only_real = "datasets:train:mix={_delete_: true, real: 1}"
    first, repeated, other = (
        [build_mixture(project, only_real, f"manual_seed={seed}")[i] for i in range(10)] for seed in (0, 0, 1)
    )
    assert len({sample.name for sample in first[:5]}) == len({sample.name for sample in first[5:]}) == 5
    assert all(np.array_equal(a.lq, b.lq) for a, b in zip(first, repeated))
    assert len({sample.lq.tobytes() for sample in first + other}) == 20
    assert [sample.name for sample in first] != [sample.name for sample in other]


def test_views_bound_the_samples_for_every_seed(project):
    overrides = "datasets:train:mix={_delete_: true, zhang: 1}", "datasets:train:views=2"
    streams = [build_mixture(project, *overrides, f"manual_seed={seed}") for seed in (0, 1)]
    assert len({stream[i].lq.tobytes() for stream in streams for i in range(20)}) == 10


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_lmdb_and_directory_give_the_same_samples(project, tmp_path, start_method):
    assert run_adanec("data", "pack", "-opt", project.directory / "joint.yml", "-o", tmp_path / "packed") == 0
    assert run_adanec("data", "pack", "-opt", project.directory / "joint.yml", "-o", tmp_path / "packed") == 1
    packed = BatchDataset(build_mixture(project, f"packed_root={tmp_path / 'packed'}", "data_root=nowhere"))
    loader = DataLoader(packed, None, sampler=range(3), num_workers=1, multiprocessing_context=start_method)
    unpacked = BatchDataset(build_mixture(project))
    assert [torch.equal(batch.photos, unpacked[i].photos) for i, batch in enumerate(loader)] == [True] * 3


def test_a_truncated_lmdb_is_rejected(data, tmp_path):
    assert run_adanec("data", "pack", data / "unaligned", "-o", tmp_path / "whole") == 0
    truncated = shutil.copytree(tmp_path / "whole", tmp_path / "truncated") / "data.mdb"
    truncated.write_bytes(truncated.read_bytes()[:40000])
    with pytest.raises(AdanecError, match="is truncated"):
        build_test_dataset(tmp_path / "truncated")


def test_lmdb_keys_outside_the_root_are_ignored(data, tmp_path):
    assert run_adanec("data", "pack", data / "bsds500", "-o", tmp_path / "pack") == 0
    with lmdb.open(str(tmp_path / "pack"), map_size=1 << 26) as pack, pack.begin(write=True) as transaction:
        for key in (b"../up.jpg", b"/root.jpg", b"a/../../up.jpg"):
            transaction.put(key, transaction.get(b"0.jpg"))
    assert len(build_test_dataset(tmp_path / "pack")) == 25


@pytest.mark.parametrize("entry", ["b", "B.PNG", "blended/b.png", r"C:\sets\mine\transmission_layer\b.jpg"])
def test_exclude_accepts_names_and_paths(tmp_path, entry):
    write_layers(tmp_path, "abc")
    assert build_test_dataset(tmp_path, exclude=[entry]).names == ["a", "c"]
    with pytest.raises(AdanecError, match="`exclude` lists images that it lacks: d, blended/e"):
        build_test_dataset(tmp_path, exclude=[entry, "d.png", "blended/e.png"])


def test_real89_exclude_list_accepts_a_directory_without_test_pairs(tmp_path):
    write_layers(tmp_path / "train/real", [1, 2])
    assert len(load_bundled_set("real89", tmp_path).scenes) == 2


def test_a_stale_lmdb_and_an_unknown_pair_layout_are_errors(project, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_layers(tmp_path / "set", "ab")
    options = (
        "-opt",
        project.directory / "real.yml",
        "--force_yml",
        "sets:real:root=set",
        "packed_root=packed",
    )
    assert run_adanec("data", "pack", "-o", "packed", *options) == 0 == run_adanec("data", "check", *options)
    save_image(tmp_path / "set/blended/b.png", generate_photo("new"))
    assert run_adanec("data", "check", *options) == 1 == run_adanec("train", *options)
    assert "has changed since it was packed (blended/b.png)" in capsys.readouterr().err
    for name in "ab":
        write_pair(tmp_path / "odd", f"with/{name}.png", f"without/{name}.png")
    assert run_adanec("data", "check", "odd") == 1 and "as pairs do" in capsys.readouterr().err


def test_current_download_layouts_load_and_test_pairs_are_excluded(tmp_path):
    write_pair(tmp_path / "SIR2/Wildscene/3", "m.jpg", "g.jpg")
    write_pair(tmp_path / "reflection", "natural_I/1.jpg", "natural_T/1.jpg")
    write_pair(tmp_path / "reflection", "testB/2.jpg", "testA1/2.jpg")
    for directory in "DSLR/unaligned_train250", "DSLR/unaligned_test50", "Smartphone/unaligned150":
        write_layers(tmp_path / "unaligned" / directory, [directory[-3:]])
    scenes_by_set = [
        load_bundled_set(name, tmp_path).scenes for name in ("wild", "nature200", "nature20", "unaligned")
    ]
    assert [[scene.name for scene in scenes] for scenes in scenes_by_set] == [["3"], ["1"], ["2"], ["250"]]
