"""docs/extending.md, run as a user would: from a directory of their own, in new processes."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, have_same_weights, run_adanec, write_pair

import adanec_plugin

PAGE = (ROOT / "docs/extending.md").read_text()


def run_command(directory, *arguments, status=0, program=("-m", "adanec_plugin"), **environment):
    command = [sys.executable, *program, *map(str, arguments)]
    result = subprocess.run(
        command, cwd=directory, capture_output=True, text=True, env=os.environ | environment
    )
    assert result.returncode == status, result.stderr
    return result.stdout + result.stderr


@pytest.fixture
def directory(tmp_path, monkeypatch):
    for name, text in re.findall(r"```\w+\n# (\w+\.\w+)\n(.*?)```", PAGE, re.DOTALL):
        (tmp_path / name).write_text(text)
    for name in "abc":
        write_pair(tmp_path / "pairs", f"input/{name}.png", f"gt/{name}.png", size=(45, 59))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_user_code_trains_resumes_tests_routes_and_cleans(directory):
    both, quiet = ("--import", "plain.py", "--import", "informed"), "logger: {use_tb_logger: false}"
    stages = "plain.yml, plain_test.yml, informed.yml, mixed.yml, {_base_: plain.yml, name: resumed}"
    (directory / "all.yml").write_text(f"{quiet}\nstages: [{stages}]")
    assert "--import FILE_OR_MODULE" in run_command(directory, "train", "-opt", "plain.yml", status=1)
    run_command(
        directory, "train", "-opt", "plain.yml", *both, "--force_yml", "name=resumed", "train:total_iter=7"
    )
    run_command(directory, "pipeline", "-opt", "all.yml", *both)
    final = "experiments/{}/models/final.safetensors".format
    assert have_same_weights(final("plain"), final("resumed"))
    summary = json.loads((directory / "results/plain/summary.json").read_text())
    assert summary["psnr_y"]["input"] > summary["psnr"]["input"] and 20 < summary["worst_pixel"]["input"] < 52

    code = (directory / "plain.py").read_text()
    (directory / "plain.py").write_text(code.replace("0.1 * self.body", "0.25 * self.body"))
    assert "the code of TwoLayers" in run_command(directory, "train", "-opt", "plain.yml", *both, status=1)

    cleaning = "remove", "pairs/input", "-o", "out", "--model", final("mixed")
    assert "needs TwoLayers, which came from 'plain.py'" in run_command(directory, *cleaning, status=1)
    # An installed package, as pip leaves it.
    (record := directory / "site/mine-1.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[adanec_plugin]\nfirst = plain\nsecond = informed\n")
    assert "Cleaned 3" in run_command(
        directory, *cleaning, "--reflection", PYTHONPATH=os.pathsep.join([str(directory / "site"), str(ROOT)])
    )


def test_a_custom_model_type_synthesis_and_optimizer_train(directory):
    arguments = "train", "-opt", "training.yml", "--import", "training.py"
    assert "l_sparsity" in run_command(directory, *arguments)
    state = torch.load(directory / "experiments/training/training_states/5.state")
    [optimizer] = state["learners"]["g"]["optimizers"]
    assert optimizer["param_groups"][0]["momentum"] == 0.9
    assert "square_avg" in optimizer["state"][0]
    assert {"the code of RegularizedModel", "the code of alpha_blend"} <= state["identity"].keys()


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_ordinary_basicsr_file(directory, ranks):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2", "--"] * (ranks > 1)
    run_command(directory, "-opt", "ordinary.yml", program=[*launcher, ROOT / "tools/train.py"])
    assert (directory / "experiments/ordinary/models/net_g_10.pth").exists()
    assert (
        run_adanec("train", "-opt", "ordinary.yml", "--auto_resume", "--force_yml", "train:total_iter=15")
        == 0
    )
    logs = "".join(path.read_text() for path in directory.glob("experiments/ordinary/*.log"))
    assert "Resuming training" in logs and "iter:      15" in logs and "# psnr" in logs
    checkpoint, network = (
        "experiments/ordinary/models/net_g_latest.pth",
        "{type: CompactUNet, widths: [16, 16]}",
    )
    assert run_adanec("import", checkpoint, "-o", "model", "--network", network) == 0
    weights = adanec_plugin.load("model").ensemble.experts[0].out.weight
    assert weights.any() and torch.equal(weights, torch.load(checkpoint)["params"]["out.weight"])


def test_an_ordinary_file_takes_a_prior_and_runs_no_code(directory, published, capsys):
    network = "network_g={_delete_: true, type: ERRNet, width: 8, depth: 0, hypercolumn: [1]}"
    train = "train", "-opt", "ordinary.yml", "--force_yml", network, f"vgg={published / 'vgg19.pth'}"
    assert run_adanec(*train, "train:total_iter=1") == 0
    assert run_adanec(*train, "datasets:train:io_backend={type: memcached, sys_path: .}") == 1
    assert "io_backend must be" in capsys.readouterr().err


def test_basicsrs_dataset_gives_the_directory_scores(directory):
    shutil.copytree(directory / "pairs/input", directory / "other/lq")
    shutil.copytree(directory / "pairs/gt", directory / "other/gt")
    from helpers import build_tiny_ensemble

    from adanec_plugin.weights.model_file import save_model

    save_model(build_tiny_ensemble(experts=1), directory / "model")
    sets = "datasets={test_same_shop: {short_side: native}, test_lq: {short_side: native}}"
    test = "test={model: model, metrics: [psnr]}"
    assert run_adanec("test", "-opt", "plain_test.yml", "--force_yml", sets, test, "sets:lq:root=other") == 0
    actual = json.loads((directory / "results/plain/images.json").read_text())["sets"]
    scores = [{x["name"]: x["scores"]["network"]["psnr"] for x in item["images"]} for item in actual.values()]
    assert len(scores) == 3 and scores[0] == scores[1] == scores[2]
