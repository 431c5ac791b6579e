"""Behavior that depends on Python's version, on the scheduler, or on system libraries."""

import os
import subprocess
import sys

import psutil
import pytest
import torch
from helpers import generate_photo, have_same_weights, save_image
from safetensors.torch import save_file

from adanec_plugin import AdanecError
from adanec_plugin.inference.memory_budget import read_cgroup_limit
from adanec_plugin.runs.processes import export_slurm_environment

COMMAND = [sys.executable, "-m", "adanec_plugin"]
USER_DATASET = """
import torch
from adanec_plugin import DATASETS

@DATASETS.register
class GrayPairs:
    def __init__(self, opt): pass
    def __len__(self): return 4
    def __getitem__(self, index):
        return {"lq": torch.full((3, 48, 48), 0.6), "gt": torch.full((3, 48, 48), 0.5)}
"""


def test_workers_see_an_imported_file_and_exit_with_a_killed_trainer(project, tmp_path):
    (tmp_path / "my-data.py").write_text(USER_DATASET)
    process = project.start_process(
        "train",
        "joint",
        f"--import={tmp_path / 'my-data.py'}",
        "sets:real={_delete_: true, type: GrayPairs}",
        "datasets:train:num_worker_per_gpu=2",
        "train:total_iter=100000",
    )
    try:
        assert any("iter:" in line for line in process.stdout)
        workers = psutil.Process(process.pid).children(recursive=True)
    finally:
        process.kill()
        process.wait()
    assert len(workers) == 2
    # The workers inherited the pipe, so it closes when the last one has exited.
    reader = subprocess.run(["cat"], stdin=process.stdout, capture_output=True, timeout=60)
    assert reader.returncode == 0


def test_a_successful_command_writes_nothing_to_stderr(trained, tmp_path):
    # Triton's extension reports leaks at exit if its objects are not collected.
    (tmp_path / "compiler.py").write_text("import torch._dynamo")
    save_image(tmp_path / "photo.png", generate_photo(0))
    arguments = [
        "remove",
        "photo.png",
        "-o",
        "out",
        "--model",
        trained.get_model_path("joint"),
        "--import",
        "compiler.py",
    ]
    result = subprocess.run([*COMMAND, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_missing_libgl_names_the_package(tmp_path):
    (tmp_path / "cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object file')")
    result = subprocess.run(
        [*COMMAND, "remove", ".", "-o", "out"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 1
    assert "apt install libgl1" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/slurm/job/step", {"slurm/job/memory.max": "4096", "slurm/job/step/memory.max": "max"}),
        ("0::/", {"memory.max": "4096"}),
        ("3:cpu:/a\n2:memory:/job", {"memory/job/memory.limit_in_bytes": "4096", "a/memory.max": "1"}),
    ],
)
def test_the_memory_limit_of_a_nested_cgroup_is_found(tmp_path, membership, limits):
    files = {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    files["proc/self/cgroup"] = membership
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert read_cgroup_limit(tmp_path) == 4096


def test_slurm_derives_the_master_from_the_node_list(tmp_path, monkeypatch):
    script = tmp_path / "scontrol"
    script.write_text('#!/bin/sh\n[ "$3" = "gpu[3-4]" ] && printf "gpu3\\ngpu4\\n"\n')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path)})
    with pytest.raises(AdanecError, match="SLURM_PROCID"):
        export_slurm_environment()
    os.environ.update(SLURM_PROCID="5", SLURM_NTASKS="8", SLURM_LOCALID="1", SLURM_NODELIST="gpu[3-4]")
    export_slurm_environment()
    assert [os.environ[name] for name in ("MASTER_ADDR", "RANK", "LOCAL_RANK")] == ["gpu3", "5", "1"]


def test_comparing_non_finite_weights_fails(tmp_path):
    save_file({"weight": torch.tensor([torch.nan])}, tmp_path / "nan")
    save_file({"weight": torch.tensor([0.0])}, tmp_path / "zero")
    with pytest.raises(AssertionError):
        have_same_weights(tmp_path / "nan", tmp_path / "zero")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [({}, "1000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "passive"}, "0")],
)
def test_openmp_spins_briefly_unless_the_user_chooses(tmp_path, variables, expected):
    environment = {key: value for key, value in os.environ.items() if key != "GOMP_SPINCOUNT"}
    environment |= {"OMP_DISPLAY_ENV": "verbose", **variables}
    command = [sys.executable, "-m", "adanec_plugin", "remove", "a.png", "-o", tmp_path, "--model", "absent"]
    output = subprocess.run(command, env=environment, capture_output=True, text=True).stderr
    assert f"GOMP_SPINCOUNT = '{expected}'" in output
