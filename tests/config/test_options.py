"""Reading, merging and validating options files."""

import subprocess
import sys

import pytest
from helpers import ROOT, run_adanec

from adanec_plugin import AdanecError
from adanec_plugin.config.reading import read_stages

BASE = "_base_: $options/rtaw_errnet.yml\n"


def read_options(directory, text, *overrides):
    (directory / "mine.yml").write_bytes(text.encode())
    return read_stages(directory / "mine.yml", overrides)[0]


def test_scalars_parse_the_same_in_files_and_overrides(tmp_path):
    text = (
        BASE
        + "name: 007\ntrain: {optim_g: {lr: 3e-4}, warmup_iter: -1, gan: null, compile: off, total_iter: 1e3}"
    )
    overrides = (
        "name=007",
        "train:optim_g:lr=3e-4",
        "train:warmup_iter=-1",
        "train:gan=null",
        "train:total_iter=1_000",
    )
    options = read_options(tmp_path, text)
    assert options == read_options(tmp_path, BASE, *overrides)
    assert options.name == "007"
    assert options.train.optim_g.lr == 0.0003
    assert options.train.gan is None
    assert options.train.total_iter == 1000


def test_bom_crlf_and_no_break_spaces_are_accepted(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    text = BASE + "data_root: ~/фото 写真\n"
    options = read_options(tmp_path, "\ufeff" + text.replace("\n", "\r\n").replace(": ", ":\xa0"))
    assert options == read_options(tmp_path, text)
    assert options.sets["unaligned"].root[2] == tmp_path / "фото 写真/unaligned"


def test_bases_merge_as_in_mmengine(tmp_path, monkeypatch):
    monkeypatch.setenv("RUN", "a: b # c")
    text = "name: {{$RUN:x}}\nmanual_seed: {{$UNSET_SEED:5}}\ntrain: {lr_steps: [[1, 2]]}\n"
    text += "experts: {_delete_: true, z: f}"
    options = read_options(tmp_path, BASE + text, "train:gan=null", "train:gan:type=plain")
    assert options.name == "a: b # c"
    assert options.manual_seed == 5
    assert list(options.experts) == ["z"]
    assert options.train.lr_steps == [(1, 2)]
    assert options.train.total_iter == 159640
    assert options.train.gan.type == "plain"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {total_itr: 5}", "no option 'total_itr'. Did you mean 'total_iter'"),
        ("datasets: {train: {prefetch: cpu}}", "no option 'prefetch'"),
        ("path: {pretrain_network: x}", "Did you mean 'pretrain_network_g'"),
        ("train: {total_iter: many}", "train.total_iter"),
        ("train: {optim_g: {lr: '0,1'}}", "train.optim_g.lr"),
        ("name: a\nname: b", "'name' is given twice"),
        ("name: ../up", "slash"),
        ("sets: {../up: {root: x}}", "slash"),
        ("datasets: {train: {mix: {reel89: 1}}}", "Did you mean 'real89'"),
        ("train: {store: x}", "needs datasets.train.views"),
        ("train:\n\ttotal_iter: 5", "line 3"),
        ("a: &a [*a]", "aliases"),
        (
            "a0: &a0 {x: 1}\n" + "".join(f"a{i + 1}: &a{i + 1} {{<<: [*a{i}, *a{i}]}}\n" for i in range(60)),
            "aliases",
        ),
        ("a: " + "[" * 5000, "nested too deeply"),
    ],
    ids=range(14),
)
def test_errors_name_the_invalid_option(tmp_path, text, message):
    with pytest.raises(AdanecError, match=message):
        read_options(tmp_path, BASE + text)


def test_options_cannot_execute_code(tmp_path):
    marker = tmp_path / "marker"
    tag = f"!!python/object/apply:os.mkdir ['{marker}']"
    (tmp_path / "base.py").write_text(f"import os; os.mkdir('{marker}')")
    (tmp_path / "base.yml").write_text(f"name: {tag}")
    code = f"manual_seed=__import__('os').mkdir('{marker}')"
    for arguments in [
        (f"name: {tag}",),
        ("_base_: base.py",),
        ("_base_: base.yml",),
        (BASE, f"name={tag}"),
        (BASE, code),
    ]:
        with pytest.raises(AdanecError):
            read_options(tmp_path, *arguments)
    assert not marker.exists()


def test_cyclic_and_exponential_includes_are_rejected(tmp_path):
    (tmp_path / "other.yml").write_text("_base_: mine.yml")
    with pytest.raises(AdanecError, match="include each other"):
        read_options(tmp_path, "_base_: other.yml")
    for level in range(30):
        (tmp_path / f"{level}.yml").write_text(
            f"_base_: [{level + 1}.yml, {level + 1}.yml]" if level < 29 else "name: x"
        )
    with pytest.raises(AdanecError, match="includes over"):
        read_options(tmp_path, "_base_: 0.yml")


@pytest.mark.parametrize(
    ("stage", "override", "message"),
    [
        ("router", "experts={_delete_: true, ceil: $joint}", "at least two experts"),
        (
            "router",
            "experts={_delete_: true, ceil: $joint, zhang: $joint}",
            "experts are for ceil, zhang, but",
        ),
        ("router", "experts={_delete_: true, ceil: $joint, zhang: $joint, reel: $joint}", "zhang, reel, but"),
        ("router", "experts:ceil=$real", "given for 'ceil' was trained on 'real'"),
        ("joint", "datasets:train:batch_size_per_gpu=6", "5 images, fewer than the batch of 6"),
        ("joint", "sets:real:root=$empty", "it is empty"),
        ("joint", "sets:real:aligned=false", "unaligned, which PixelLoss can't learn from"),
        ("joint", "network_g:widht=8", "Did you mean 'width'"),
        ("joint", "network_g:type=ERNet", "Did you mean 'ERRNet'"),
        ("joint", "train:loss:type=L2Loss", "Did you mean 'L1Loss'"),
        ("joint", "train:optim_g:lr_groups:haed=1", "Did you mean 'head'"),
        ("test", "test:metrics=[psrn]", "Did you mean 'psnr'"),
        ("ceil", "network_g:width=16", "head.weight is [8, 3, 1, 1] instead of [16, 3, 1, 1]"),
        ("test", "test:weights=[1, 2]", "Got 2 weights, but need one for each of: ceil, zhang, real"),
    ],
)
def test_inconsistent_options_give_an_error_message(trained, tmp_path, capsys, stage, override, message):
    (tmp_path / "empty").mkdir()
    models = ", ".join(f"{name}: {trained.get_model_path(name)}" for name in ("joint", "real"))
    variables = f"variables={{{models}, empty: {tmp_path / 'empty'}}}"
    assert (
        trained.get_exit_status("pipeline", stage, trained.get_output_override(tmp_path), variables, override)
        == 1
    )
    assert message in capsys.readouterr().err


def test_all_missing_inputs_are_reported_together(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert run_adanec("train", "-opt", "options/rtaw_errnet.yml", "--force_yml", "vgg=vgg.pth") == 1
    message = capsys.readouterr().err
    assert all(
        f"Set '{name}' is missing" in message and f"`experts.{name}`" in message
        for name in ("syn_ceil", "unaligned", "real89")
    )
    assert "PASCAL VOC" in message and "vgg19-dcbb9e9d.pth" in message and not list(tmp_path.iterdir())


def test_a_dry_run_runs_every_stage_and_leaves_no_files(project, capsys):
    project.run("pipeline", "whole", "--dry-run")
    assert capsys.readouterr().err.count("iter:       1,") == 5
    assert {path.suffix for path in project.directory.iterdir()} == {".yml"}


def test_copied_options_are_usable(tmp_path):
    assert run_adanec("options", tmp_path) == 0 and run_adanec("options", tmp_path) == 1
    assert read_stages(tmp_path / "pipeline_errnet.yml") == read_stages("pipeline_errnet.yml")


def test_the_options_reference_is_current():
    result = subprocess.run(
        [sys.executable, ROOT / "tools/document_options.py"], capture_output=True, text=True, check=True
    )
    assert result.stdout == (ROOT / "docs/options.md").read_text()


def test_help_does_not_import_torch_and_inference_does_not_import_basicsr():
    code = "import sys; from adanec_plugin.cli.arguments import build_parser; build_parser()\n"
    code += "assert 'torch' not in sys.modules\n"
    code += "import adanec_plugin.commands.remove\n"
    code += "assert not {'basicsr', 'adanec_plugin.models'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
