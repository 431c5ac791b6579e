"""Resuming after SIGKILL, a stop signal or a full disk, and locking. ADANEC_KILLS sets the kills per case."""

import errno
import os
import random
import signal
import time
from contextlib import suppress

import psutil
import pytest
from helpers import Project, have_same_weights

from adanec_plugin.utils import files

KILL_COUNT = int(os.environ.get("ADANEC_KILLS", 2))
NETWORK_WITH_DROPOUT = "network_g={_delete_: true, type: IBCLN, width: 4, rounds: 1}"
STATEFUL_TRAIN_OPTIONS = "train={ema_decay: 0.9, accumulate: 2, optim_g: {lr_groups: {reflection: 1e-2}}}"


def wait_until(process, condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, process.communicate()[0]
        time.sleep(0.0002)


def kill_after_checkpoint(process, experiments_root, rng):
    """Kills the process tree after a new checkpoint: at a random time, or during the next file write."""
    root_process = psutil.Process(process.pid)
    existing_states = set(experiments_root.glob("*/training_states/*.state"))
    wait_until(process, lambda: set(experiments_root.glob("*/training_states/*.state")) - existing_states)
    process_tree = [*root_process.children(recursive=True), root_process]
    if rng.random() < 0.5:
        wait_until(process, lambda: any(experiments_root.glob("*/*/.*.partial")))
    else:
        time.sleep(rng.uniform(0, 0.03))
    for tree_process in process_tree:
        with suppress(psutil.NoSuchProcess):
            tree_process.kill()
    process.communicate()
    assert process.returncode == -signal.SIGKILL


@pytest.mark.parametrize(
    ("command", "stage", "ranks", "overrides"),
    [
        (
            "train",
            "joint",
            1,
            [NETWORK_WITH_DROPOUT, "datasets:train:num_worker_per_gpu=1", STATEFUL_TRAIN_OPTIONS],
        ),
        ("train", "router", 1, ["train:store=$output_root/store", "datasets:train:views=2"]),
        ("train", "joint", 2, ["train:optim_g:type=Muon", "network_g:width=16"]),
        ("pipeline", "whole", 1, []),
    ],
    ids=["expert", "router", "two_ranks", "pipeline"],
)
def test_killed_runs_end_with_the_same_weights(trained, tmp_path, data, command, stage, ranks, overrides):
    rng = random.Random(stage)
    model_paths = []
    total_iter = KILL_COUNT + 2 if command == "pipeline" else 8 * KILL_COUNT + 4
    for kill_count in (0, KILL_COUNT):
        output_root = tmp_path / str(kill_count)
        output_root.mkdir()
        project = Project(output_root, data) if command == "pipeline" else trained
        arguments = [
            command,
            stage,
            project.get_output_override(output_root),
            f"train:total_iter={total_iter}",
            "logger:save_checkpoint_freq=1",
            *overrides,
        ]
        for _ in range(kill_count):
            kill_after_checkpoint(
                project.start_process(*arguments, ranks=ranks), output_root / "experiments", rng
            )
        if ranks > 1:
            project.run_in_subprocess(*arguments, ranks=ranks)
        else:
            project.run(*arguments)
        model_paths.append(sorted(output_root.glob("experiments/*/models/[fb]*.safetensors")))
        assert not list(output_root.glob("**/*.partial"))
    assert len(model_paths[0]) == len(model_paths[1]) >= 2
    assert all(map(have_same_weights, *model_paths))
    assert any("Resuming training" in log.read_text() for log in output_root.glob("experiments/*/train.log"))


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_first_and_a_concurrent_run_is_rejected(project, capsys, signal_number):
    long_run_overrides = (
        "train:total_iter=1000000",
        "logger:save_checkpoint_freq=1000000",
        "datasets:train:num_worker_per_gpu=1",
    )
    process = project.start_process("train", "joint", *long_run_overrides, start_new_session=True)
    wait_until(process, project.get_model_path("joint", "best").exists)
    assert project.get_exit_status("train", "joint", *long_run_overrides) == 1
    assert "Another run is using" in capsys.readouterr().err
    os.killpg(process.pid, signal_number)
    output = process.communicate(timeout=100)[0]
    [state_path] = project.get_run_directory("joint").glob("training_states/*")
    assert process.returncode == 128 + signal_number
    assert f"saved at iteration {state_path.stem}" in output
    assert "Traceback" not in output
    for name in ("joint", "uninterrupted"):
        project.run("train", "joint", f"name={name}", f"train:total_iter={int(state_path.stem) + 2}")
    assert have_same_weights(project.get_model_path("joint"), project.get_model_path("uninterrupted"))


def test_a_full_disk_stops_the_run_and_leaves_the_last_checkpoint(trained, project, monkeypatch, capsys):
    def fsync_on_full_disk(descriptor):
        if (project.get_run_directory("joint") / "models/4.safetensors").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(files.os, "fsync", fsync_on_full_disk)
        assert project.get_exit_status("train", "joint", "logger:keep_checkpoints=1") == 1
    assert "4.state: No space left on device" in capsys.readouterr().err
    assert [path.name for path in project.get_run_directory("joint").glob("training_states/*")] == ["2.state"]
    project.run("train", "joint")
    assert have_same_weights(project.get_model_path("joint"), trained.get_model_path("joint"))


def test_an_unwritable_directory_is_reported(project, capsys):
    (project.directory / "experiments").write_text("not a directory")
    assert project.get_exit_status("train", "joint") == 1
    assert "Cannot write" in capsys.readouterr().err


def test_resume_state_resumes_in_another_output_root(trained, tmp_path):
    state_override = f"path:resume_state={trained.get_run_directory('router')}/training_states/2.state"
    trained.run("train", "router", trained.get_output_override(tmp_path), state_override)
    assert have_same_weights(
        tmp_path / "experiments/router/models/final.safetensors", trained.get_model_path("router")
    )
    assert "iter:       2," not in (tmp_path / "experiments/router/train.log").read_text()
