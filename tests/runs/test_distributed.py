"""Two CPU ranks under torchrun, compared with one process."""

import json

import pytest
from helpers import have_same_weights, run_adanec, write_layers

from adanec_plugin.weights.model_file import read_header

SGD_OVERRIDES = "train:optim_g={type: SGD, lr: 0.05}", "train:optim_d={type: SGD, lr: 0.05}"


def test_two_ranks_match_the_updates_and_scores_of_one_process(trained, project, tmp_path, published):
    """Each rank has one sample, so the ranks usually have different domains and loss terms."""
    mixed_alignment = (
        "sets:real:aligned=false",
        "train:loss:type=ERRNetLoss",
        f"vgg={published / 'vgg19.pth'}",
        "train:total_iter=3",
    )
    stage_paths = [f"{trained.directory}/{stage}.yml" for stage in ("joint", "router", "test")]
    pipeline_path = project.directory / "two.yml"
    pipeline_path.write_text(f"stages: [{', '.join(stage_paths)}]")
    assert run_adanec("data", "pack", "-opt", pipeline_path, "-o", tmp_path / "packed") == 0
    project.run(
        "pipeline", "two", project.get_output_override(tmp_path / "1"), *SGD_OVERRIDES, *mixed_alignment
    )
    per_rank_overrides = "datasets:train:batch_size_per_gpu=1", f"packed_root={tmp_path / 'packed'}"
    project.run_in_subprocess(
        "pipeline",
        "two",
        project.get_output_override(tmp_path / "2"),
        *SGD_OVERRIDES,
        *mixed_alignment,
        *per_rank_overrides,
        ranks=2,
    )

    for name, tolerance in ("joint", 1e-5), ("router", 1e-7):
        single_rank, two_ranks = (tmp_path / ranks / "experiments" / name / "models" for ranks in "12")
        assert have_same_weights(
            single_rank / "final.safetensors", two_ranks / "final.safetensors", tolerance
        )
        assert not have_same_weights(
            single_rank / "final.safetensors", two_ranks / "2.safetensors", 100 * tolerance
        )
        scores = [
            read_header(models / "best.safetensors").provenance["validation"]
            for models in (single_rank, two_ranks)
        ]
        assert scores[0] == pytest.approx(scores[1], abs=1e-3)
    expected, actual = (
        json.loads((tmp_path / ranks / "results/test/images.json").read_text()) for ranks in "12"
    )
    assert actual == expected
    assert [image["name"] for image in actual["sets"]["real"]["images"]] == list("abcde")


def test_one_failing_rank_terminates_the_job(project, tmp_path):
    write_layers(tmp_path / "set", "ab")
    truncated_path = tmp_path / "set/blended/b.png"
    truncated_path.write_bytes(truncated_path.read_bytes()[:3000])
    process = project.start_process(
        "train", "joint", f"sets:real:root={tmp_path / 'set'}", "datasets:train:batch_size_per_gpu=1", ranks=2
    )
    assert "b.png cannot be read" in process.communicate(timeout=120)[0]
    assert process.returncode != 0
