"""Import, merge, export and the file format."""

import json
import os
import shutil
from pathlib import Path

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
)
from safetensors.torch import load_file, save_file

import adanec_plugin
from adanec_plugin import AdanecError
from adanec_plugin.ensemble.ensemble import Ensemble, EnsembleMetadata, ExpertMetadata
from adanec_plugin.ensemble.expert import build_expert
from adanec_plugin.priors.base_prior import build_uninitialized_prior
from adanec_plugin.priors.cache import PriorCache
from adanec_plugin.priors.vgg_prior import FrozenVGG19
from adanec_plugin.weights.model_file import load_model, read_header, save_model


def write_model(ensemble, directory):
    save_model(ensemble, path := directory / "model.safetensors")
    return path


def test_merging_by_weights_and_by_photos(tmp_path, capsys):
    path, picture = write_model(build_tiny_ensemble(), tmp_path), seeded.image("input")
    model = adanec_plugin.load(path, "ni")
    routing = model.compute_mean_weights(
        [save_image(tmp_path / f"photos/{i}.png", generate_photo(i) // (i + 1)) for i in range(2)]
    )
    for weights, flags in ([1, 0, 3], ["--weights", 1, 0, 3]), (routing, ["--images", tmp_path / "photos"]):
        assert run_adanec("merge", path, "-o", tmp_path / "one.safetensors", "--overwrite", *flags) == 0
        merged = adanec_plugin.load(tmp_path / "one.safetensors")
        assert len(merged.domains) == 1 and torch.allclose(
            merged(picture), model(picture, weights), atol=1e-6
        )
    assert run_adanec("merge", path, "-o", tmp_path / "one.safetensors", "--weights", 1, 1, 1) == 1
    assert run_adanec("merge", path, "-o", path, "--overwrite", "--weights", 1, 1, 1) == 1
    assert run_adanec("merge", path, "-o", tmp_path / "two", "--weights", 1, 1) == 1
    assert "Got 2 weights" in capsys.readouterr().err


def build_with_hypercolumn():
    network = TINY["ERRNet"] | {"hypercolumn": [1, 6]}
    (prior_cache := PriorCache()).add_prior(
        build_uninitialized_prior({"type": "FrozenVGG19"}).load_frozen_weights(
            FrozenVGG19().state_dict(), "random"
        )
    )
    return Ensemble(
        EnsembleMetadata([ExpertMetadata("one", network)]), [build_expert(network)], None, prior_cache
    )


@pytest.mark.parametrize(
    "case",
    [
        *(
            pytest.param(name, marks=[pytest.mark.slow] * (name in ("RAGNet", "DSRNet", "DSIT", "RDNet")))
            for name in TINY
        ),
        "single",
        "local",
    ],
)
def test_onnx_matches_pytorch_at_other_sizes(tmp_path, case):
    special = {
        "single": build_with_hypercolumn,
        "local": lambda: build_tiny_ensemble("CompactUNet", "LocalRouter", 2),
    }
    path = write_model(special[case]() if case in special else build_tiny_ensemble(case, experts=2), tmp_path)
    assert run_adanec("export", path, "-o", tmp_path / "model.onnx", "--native") == 0
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()
    session, model = onnxruntime.InferenceSession(tmp_path / "model.onnx"), adanec_plugin.load(path)
    for count, height, width in (1, 37, 51), (3, 96, 64), *[(1, 1, 3)] * (case != "RAGNet"):
        photos = torch.cat([seeded.image(str(i), height, width) for i in range(count)])
        clean, weights = session.run(None, {"photos": photos.numpy()})
        assert np.abs(clean - model(photos).numpy()).max() < (5e-4 if case == "RAGNet" else 1e-4)
        assert clean.std() > 1e-3
        assert np.abs(weights - model.route(photos).numpy()).max() < 1e-4


def test_checkpoints_never_run_code(tmp_path, capsys):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "marker"),)

    torch.save({"icnn": Payload()}, tmp_path / "bad.pt")
    assert run_adanec("import", tmp_path / "bad.pt", "-o", tmp_path / "model") == 1
    assert "can run code" in capsys.readouterr().err and not (tmp_path / "marker").exists()


def test_ibclns_files_need_their_names(published, tmp_path, capsys):
    for name, source in ("a.pth", "T"), ("b.pth", "R"):
        (tmp_path / name).symlink_to(published / f"final_net_G_{source}.pth")
    for files in [tmp_path / "a.pth", tmp_path / "b.pth"], [published / "final_net_G_T.pth"]:
        assert run_adanec("import", *files, "-o", tmp_path / "model") == 1
        assert "G_T and G_R" in capsys.readouterr().err


def test_an_imported_network_starts_a_run(published, project):
    full_size = "network_g={_delete_: true, type: ERRNet}", "train:total_iter=1", "datasets:val_real=null"
    project.run(
        "train",
        "joint",
        *full_size,
        f"path:pretrain_network_g={published / 'errnet.pt'}",
        f"vgg={published / 'vgg19.pth'}",
    )
    moved = (
        load_file(project.get_model_path("joint"))["experts.0.head.weight"]
        - seeded.weights("errnet")["conv1.conv2d.weight"]
    )
    assert (
        0 < moved.abs().max() < 1.1e-3
        and read_header(project.get_model_path("joint")).experts[0].origin is None
    )


def test_vgg_is_never_random(monkeypatch, tmp_path):
    def raise_offline(*_, **__):
        raise OSError("offline")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", raise_offline)
    with pytest.raises(AdanecError, match="could not be downloaded"):
        PriorCache().load_pretrained({"type": "FrozenVGG19"})


def test_damaged_foreign_and_newer_files(tmp_path):
    path = write_model(build_tiny_ensemble(), tmp_path)
    (tmp_path / "cut").write_bytes(path.read_bytes()[:-50])
    save_file({"x": torch.ones(1)}, tmp_path / "foreign")
    save_file(load_file(path), tmp_path / "newer", {"adanec": json.dumps({"format_version": 4})})
    for name, message in (
        ("cut", "damaged"),
        ("foreign", "not an adanec"),
        ("newer", "upgrade"),
        ("absent", "no model"),
    ):
        with pytest.raises(AdanecError, match=message):
            adanec_plugin.load(tmp_path / name)


def test_a_routers_checkpoints_share_one_copy_of_the_experts(trained, tmp_path):
    checkpoint_path = trained.get_model_path("router", "6")
    assert all(key.startswith("router.") for key in load_file(checkpoint_path))
    assert run_adanec("import", checkpoint_path, "-o", tmp_path / "whole") == 0
    assert have_same_weights(tmp_path / "whole", trained.get_model_path("router"))
    with pytest.raises(AdanecError, match=r"needs the experts\.safetensors"):
        load_model(Path(shutil.copy(checkpoint_path, tmp_path)))
