"""Training through BasicSR's unmocked pipeline, including each BasicSR defect that the plugin patches."""

import json
import logging
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import have_same_weights, write_layers
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from adanec_plugin import Batch, Prediction
from adanec_plugin.archs.errnet_arch import ERRNet
from adanec_plugin.archs.rtaw_arch import RTAW
from adanec_plugin.config.training import TrainingOptions
from adanec_plugin.data.samples import Sample
from adanec_plugin.losses.builder import build_loss
from adanec_plugin.losses.pixel_loss import PixelLoss
from adanec_plugin.training.schedulers import compute_lr_factor
from adanec_plugin.weights.model_file import load_model, read_header

NO_VALIDATION = "datasets:val_real=null"
OUTPUT_CACHE_OVERRIDES = "datasets:train:views=1", "train:total_iter=9", NO_VALIDATION


def get_final_model_path(output_root, name):
    return output_root / "experiments" / name / "models/final.safetensors"


def format_experts_override(project, *names):
    entries = ", ".join(f"{name}: {project.get_model_path(name)}" for name in names)
    return f"experts={{_delete_: true, {entries}}}"


@pytest.fixture
def expert_batch_sizes(monkeypatch):
    """The number of samples in each call of an expert."""
    batch_sizes = []
    original_predict = ERRNet.predict

    def record_batch_size(self, lq, features):
        assert not self.training
        batch_sizes.append(len(lq))
        return original_predict(self, lq, features)

    monkeypatch.setattr(ERRNet, "predict", record_batch_size)
    return batch_sizes


def test_training_improves_psnr_and_reaches_total_iter(project):
    """With five images and a batch size of two, unpatched BasicSR stops before total_iter."""
    project.run(
        "train",
        "joint",
        "train:total_iter=61",
        "val:val_freq=10",
        "datasets:train:mix={_delete_: true, real: 1}",
        "logger:save_checkpoint_freq=10",
        "network_g={_delete_: true, type: CompactUNet, widths: [16]}",
        "train:optim_g:lr=2e-4",
    )
    run_directory = project.get_run_directory("joint")
    scores = [
        float(line.split()[-1])
        for line in (run_directory / "train.log").read_text().splitlines()
        if "Validation" in line
    ]
    assert len(scores) == 7
    assert scores[-1] > scores[0] + 0.2
    assert read_header(project.get_model_path("joint", "best")).provenance["validation"] == pytest.approx(
        max(scores), abs=1e-4
    )
    assert sorted(path.name for path in (run_directory / "training_states").iterdir()) == [
        "50.state",
        "60.state",
        "61.state",
    ]
    assert sorted(path.stem for path in (run_directory / "models").iterdir()) == ["50", "60", "best", "final"]
    record = json.loads((run_directory / "run.json").read_text())
    assert record["finished"] == 61
    assert record["versions"]["basicsr"] == "1.4.2"
    assert "sets.real.train_images" in record["identity"]


def test_weights_depend_on_the_seed_and_not_on_workers(trained, tmp_path):
    for name, override in ("workers", "datasets:train:num_worker_per_gpu=2"), ("seed", "manual_seed=1"):
        trained.run("train", "joint", trained.get_output_override(tmp_path), f"name={name}", override)
    assert have_same_weights(get_final_model_path(tmp_path, "workers"), trained.get_model_path("joint"))
    assert not have_same_weights(
        get_final_model_path(tmp_path, "seed"), trained.get_model_path("joint"), 1e-3
    )


def test_experts_stay_frozen_and_the_left_out_one_never_runs(trained, tmp_path, expert_batch_sizes):
    trained.run("train", "router", trained.get_output_override(tmp_path), NO_VALIDATION)
    assert sum(expert_batch_sizes) == 6 * 2 * 2
    model = load_model(get_final_model_path(tmp_path, "router"))
    for name, expert in zip(model.metadata.domains, model.experts):
        expected_weights = load_file(trained.get_model_path(name))
        assert all(
            torch.equal(tensor, expected_weights[f"experts.0.{key}"])
            for key, tensor in expert.state_dict().items()
        )


def test_with_two_experts_none_is_run(trained, tmp_path, expert_batch_sizes):
    experts = format_experts_override(trained, "ceil", "real")
    trained.run(
        "train",
        "router",
        trained.get_output_override(tmp_path),
        NO_VALIDATION,
        experts,
        "datasets:train:mix:zhang=0",
    )
    assert not expert_batch_sizes
    assert not have_same_weights(
        get_final_model_path(tmp_path, "router"), get_final_model_path(tmp_path, "router").with_stem("2")
    )


def test_the_output_cache_computes_each_output_once_and_is_never_stale(
    trained, tmp_path, expert_batch_sizes, capsys
):
    def count_expert_samples(name, *overrides):
        expert_batch_sizes.clear()
        trained.run(
            "train",
            "router",
            trained.get_output_override(tmp_path),
            f"name={name}",
            *OUTPUT_CACHE_OVERRIDES,
            *overrides,
        )
        return sum(expert_batch_sizes)

    store = f"train:store={tmp_path / 'store'}"
    # Opening the cache runs each expert once, to measure the size of its entries.
    assert count_expert_samples("plain") == 36
    assert count_expert_samples("fill", store) > 30
    assert count_expert_samples("again", store) == 3
    assert "needs up to" in capsys.readouterr().err
    assert have_same_weights(get_final_model_path(tmp_path, "fill"), get_final_model_path(tmp_path, "again"))
    assert have_same_weights(
        get_final_model_path(tmp_path, "fill"), get_final_model_path(tmp_path, "plain"), 1e-3
    )
    assert (
        3 < count_expert_samples("new_expert", store, f"experts:ceil={trained.get_model_path('joint')}") <= 15
    )
    assert count_expert_samples("new_data", store, "sets:ceil:blur=[1, 1]") == 15


def test_a_router_rejects_other_experts_and_other_orders(trained, tmp_path, capsys):
    pretrain_override = f"path:pretrain_network_g={trained.get_model_path('router')}"
    reordered = format_experts_override(trained, "zhang", "ceil", "real")
    for override in (f"experts:ceil={trained.get_model_path('joint')}", reordered):
        assert (
            trained.get_exit_status(
                "train", "router", trained.get_output_override(tmp_path), pretrain_override, override
            )
            == 1
        )
        assert "other experts, or in another order" in capsys.readouterr().err
        resume_override = f"path:resume_state={trained.get_run_directory('router')}/training_states/4.state"
        assert (
            trained.get_exit_status(
                "train", "router", trained.get_output_override(tmp_path), resume_override, override
            )
            == 1
        )
        assert "other options or inputs" in capsys.readouterr().err


def test_a_collapsed_router_is_reported(trained, tmp_path, monkeypatch, capsys):
    original_forward = RTAW.forward
    monkeypatch.setattr(
        RTAW, "forward", lambda *arguments: original_forward(*arguments) + torch.tensor([0, 9, 0])
    )
    trained.run("train", "router", trained.get_output_override(tmp_path))
    assert "collapsed: 'zhang'" in capsys.readouterr().err
    assert "collapsed" not in (trained.get_run_directory("router") / "train.log").read_text()


@pytest.mark.parametrize("optimizer", ["Adam", "Muon"])
def test_a_non_finite_loss_never_reaches_the_weights(project, monkeypatch, capsys, optimizer):
    original_aligned = PixelLoss.aligned
    second_sample_names = []

    def inject_nan(self, prediction, batch):
        """Makes the second sample's loss NaN from iteration 3."""
        second_sample_names.append(batch.names[1])
        factor = torch.nan if len(second_sample_names) >= 3 else 1
        return {"pixel": original_aligned(self, prediction, batch)["pixel"] * torch.tensor([1, factor])}

    monkeypatch.setattr(PixelLoss, "aligned", inject_nan)
    assert (
        project.get_exit_status(
            "train", "joint", "train:bad_steps=3", f"train:optim_g:type={optimizer}", "network_g:width=16"
        )
        == 1
    )
    message = capsys.readouterr().err
    assert f"Iteration 3 was skipped: a non-finite loss or gradient on {second_sample_names[2]}." in message
    assert "3 consecutive updates" in message
    assert have_same_weights(project.get_model_path("joint", "2"), project.get_model_path("joint", "4"))


def test_the_learning_rate_warms_up_then_follows_lr_steps_or_cosine():
    training = TrainingOptions(total_iter=100, warmup_iter=10, lr_steps=[(50, 0.1), (20, 0.5)])
    assert [compute_lr_factor(training, i) for i in (5, 10, 20, 21, 51)] == [0.5, 1, 1, 0.5, 0.1]
    assert compute_lr_factor(TrainingOptions(total_iter=100, cosine=True), 51) == pytest.approx(0.5)


def test_logs_and_tensorboard_with_debug_in_the_name(trained, tmp_path):
    from basicsr.utils import get_root_logger

    get_root_logger()
    trained.run(
        "train", "router", trained.get_output_override(tmp_path), "name=my_debug", "logger:use_tb_logger=true"
    )
    run_directory = tmp_path / "experiments/my_debug"
    events = EventAccumulator(str(next((run_directory / "tb_logger").iterdir()))).Reload()
    assert {"losses/l_ide", "losses/l_discriminator", "weights_on_real/ceil", "psnr/all"} <= set(
        events.Tags()["scalars"]
    )
    assert events.Tags()["images"]
    assert [event.step for event in events.Scalars("losses/l_total")] == [2, 4, 6]
    assert "End of training" in (run_directory / "train.log").read_text()
    logging.getLogger("basicsr").handlers.clear()


def test_basicsr_flags_are_accepted(project):
    project.run("train", "joint", "--debug", "--auto_resume", "--launcher=none", "--local_rank=0")
    assert (project.get_run_directory("debug_joint") / "train.log").read_text().count("iter:  ") == 6


@pytest.mark.parametrize("fix", ["repair", "exclude"])
def test_a_corrupt_image_stops_the_run_after_a_save_and_the_run_resumes(project, tmp_path, capsys, fix):
    write_layers(tmp_path / "set", "abcde")
    truncated_path = tmp_path / "set/blended/b.png"
    original_bytes = truncated_path.read_bytes()
    truncated_path.write_bytes(original_bytes[:3000])
    arguments = "train", "joint", f"sets:real:root={tmp_path / 'set'}", "datasets:train:num_worker_per_gpu=1"
    arguments += NO_VALIDATION, "train:total_iter=12", "logger:save_checkpoint_freq=99"
    assert project.get_exit_status(*arguments) == 1
    [state_path] = project.get_run_directory("joint").glob("training_states/*")
    message = capsys.readouterr().err
    assert "b.png cannot be read" in message
    assert f"saved at iteration {state_path.stem}" in message
    assert project.get_exit_status(*arguments, "sets:ceil:exclude=[1.jpg]") == 1
    assert "sets.ceil" in capsys.readouterr().err
    if fix == "repair":
        truncated_path.write_bytes(original_bytes)
        project.run(*arguments)
    else:
        project.run(*arguments, "sets:real:exclude=[blended/B.PNG]")
    [change] = read_header(project.get_model_path("joint")).provenance["changes"]
    assert change["after_iteration"] == int(state_path.stem)
    assert list(change["inputs"]) == ["sets.real.train_images"]
    assert project.get_exit_status(*arguments, "sets:real:exclude=[c]") == 1


def test_a_debug_pipeline_writes_only_to_debug_directories(project):
    project.run("pipeline", "whole", "--debug", "train:total_iter=1")
    directory_names = [path.name for path in project.directory.glob("*/[!.]*") if path.is_dir()]
    assert len(directory_names) == 6
    assert all(name.startswith("debug_") for name in directory_names)


def test_the_output_cache_grows_within_a_small_address_space(tmp_path):
    code = f"""if True:
        import pathlib, psutil, resource
        from adanec_plugin.training.output_cache import OutputCache
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (1 << 30), -1))
        output_cache = OutputCache(pathlib.Path({str(tmp_path)!r}), [])
        for key in b"a", b"b":
            output_cache.write_entries({{key: key * (40 << 20)}})
        assert output_cache.read_entry(b"a") == b"a" * (40 << 20)"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_basicsr_network_starts_from_a_basicsr_checkpoint(project, tmp_path):
    from basicsr.archs.rcan_arch import RCAN

    network_opt = {
        "num_in_ch": 3,
        "num_out_ch": 3,
        "num_feat": 16,
        "num_group": 1,
        "num_block": 1,
        "upscale": 1,
    }
    state = RCAN(**network_opt).state_dict()
    torch.save({"params": state}, tmp_path / "net_g.pth")
    network = json.dumps({"_delete_": True, "type": "RCAN", **network_opt})
    project.run("train", "joint", f"network_g={network}", f"path:pretrain_network_g={tmp_path / 'net_g.pth'}")
    weight_change = (
        load_model(project.get_model_path("joint")).experts[0].network.conv_first.weight
        - state["conv_first.weight"]
    )
    assert 0 < weight_change.abs().max() < 0.01


def test_a_rerun_is_skipped_rejected_or_archived(trained, project, capsys):
    project.run("pipeline", "whole")
    original_models = {name: project.get_model_path(name).read_bytes() for name in ("joint", "real")}
    capsys.readouterr()
    project.run("pipeline", "whole", "logger:print_freq=5")
    assert capsys.readouterr().err.count("Already finished") == 6

    copied_set = shutil.copytree(project.data / "unaligned", project.directory / "changed")
    root_override = f"sets:real:root={copied_set}"
    project.run("train", "real", root_override)
    assert "Already finished" in capsys.readouterr().err
    shutil.copy(copied_set / "blended/a.png", copied_set / "blended/b.png")
    for override, expected_message in (
        (root_override, "sets.real.train_images"),
        ("train:optim_g:lr=1", "train.optim_g.lr"),
        ("train:total_iter=4", "past"),
    ):
        assert project.get_exit_status("train", "real", override) == 1
        assert expected_message in capsys.readouterr().err
        assert project.get_model_path("real").read_bytes() == original_models["real"]

    project.run("train", "real", "--redo", "manual_seed=3")
    assert "real_earlier_1" in capsys.readouterr().err
    assert project.get_model_path("real_earlier_1").read_bytes() == original_models["real"]
    assert project.get_exit_status("train", "router") == 1
    assert "experts.real" in capsys.readouterr().err
    assert (
        project.get_exit_status(
            "train", "joint", "--redo", f"path:pretrain_network_g={project.get_model_path('joint')}"
        )
        == 1
    )
    assert "contains this run's input" in capsys.readouterr().err
    assert project.get_model_path("joint").read_bytes() == original_models["joint"]


def test_a_directory_with_unknown_files_is_not_modified(project, capsys):
    project.get_run_directory("joint").mkdir(parents=True)
    (project.get_run_directory("joint") / "options.yml").write_text("mine")
    assert project.get_exit_status("train", "joint") == 1
    assert "no run of this plugin" in capsys.readouterr().err
    assert (project.get_run_directory("joint") / "options.yml").read_text() == "mine"


def test_continuing_a_finished_run_keeps_its_result(trained, project, capsys):
    project.run("train", "joint", "train:total_iter=4")
    project.run("train", "joint")
    assert have_same_weights(project.get_model_path("joint"), trained.get_model_path("joint"))
    assert have_same_weights(
        project.get_model_path("joint", "final_at_4"), trained.get_model_path("joint", "4")
    )
    shutil.rmtree(project.get_run_directory("joint") / "training_states")
    assert project.get_exit_status("train", "joint", "train:total_iter=8") == 1
    assert "without the training state" in capsys.readouterr().err


SGD_OVERRIDES = "train:optim_g={type: SGD, lr: 0.05}", "train:gan=null", NO_VALIDATION


def test_accumulated_batches_give_the_update_of_one_large_batch(project):
    project.run("train", "joint", *SGD_OVERRIDES, "datasets:train:batch_size_per_gpu=4")
    project.run("train", "joint", *SGD_OVERRIDES, "name=accumulated", "train:accumulate=2")
    assert have_same_weights(project.get_model_path("joint"), project.get_model_path("accumulated"), 1e-6)
    assert not have_same_weights(
        project.get_model_path("joint"), project.get_model_path("accumulated", "4"), 1e-4
    )


def test_the_moving_average_follows_its_definition(project):
    overrides = "logger:save_checkpoint_freq=1", "train:total_iter=3", *SGD_OVERRIDES
    project.run("train", "joint", *overrides)
    project.run("train", "joint", *overrides, "name=averaged", "train:ema_decay=0.75")
    weight, previous_ema, ema = (
        load_file(project.get_model_path(*name))["experts.0.out.0.bias"]
        for name in (("joint", "3"), ("averaged", "2"), ("averaged", "final"))
    )
    assert torch.allclose(ema, 0.75 * previous_ema + 0.25 * weight, atol=1e-7)
    assert (ema - weight).abs().max() > 1e-4


def test_lr_groups_set_the_learning_rate_per_module(project):
    project.run(
        "train", "joint", "train:optim_g:lr_groups={blocks.*.gate: 0, out: 0.1}", "train:warmup_iter=3"
    )
    early, late = (load_file(project.get_model_path("joint", name)) for name in ("2", "final"))
    max_changes = {key.removeprefix("experts.0."): (late[key] - early[key]).abs().max() for key in late}
    assert (
        max_changes["blocks.0.gate.2.bias"] == 0 < max_changes["head.bias"] < 0.01 < max_changes["out.0.bias"]
    )


def test_basicsr_losses_sum_with_their_weights():
    lq, gt = torch.rand(2, 2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    batch = Batch.from_samples(
        [Sample("", *(x.permute(1, 2, 0).numpy() for x in pair)) for pair in zip(lq, gt)]
    )
    loss_opts = [{"type": "L1Loss", "loss_weight": 2}, {"type": "MSELoss", "weight": 3}]
    criterion = build_loss([*loss_opts, {"type": "PixelLoss", "edges": 0, "loss_weight": 4}])
    terms = criterion(Prediction(lq), batch)
    error = (lq - gt).flatten(1)
    assert torch.allclose(sum(terms.values()), 6 * error.abs().mean(1) + 3 * error.square().mean(1))


def test_a_discriminator_resumes_from_an_earlier_run(trained, project):
    def read_discriminator_state(run_directory):
        state = torch.load(max(run_directory.glob("training_states/*")))["learners"]["d"]
        return state["weights"]["layers.0.weight"], state["optimizers"][0]["state"][0]["step"]

    project.run(
        "train",
        "joint",
        f"path:pretrain_network_d={trained.get_model_path('joint')}",
        "manual_seed=1",
        "train:total_iter=1",
    )
    initial_weight, _ = read_discriminator_state(trained.get_run_directory("joint"))
    final_weight, step_count = read_discriminator_state(project.get_run_directory("joint"))
    assert step_count == 7
    assert 0 < (final_weight - initial_weight).abs().max() < 1e-3
