"""Every shipped options file, for a few iterations at reduced width, and the installed package."""

import json
import shutil
import subprocess
import sys
import zipfile

import pytest
from helpers import ROOT, TINY, TINY_LORA_PRIOR, build_tiny_ensemble, run_adanec

import adanec_plugin
from adanec_plugin.commands.pipeline import run_stages
from adanec_plugin.config.reading import OptionsReader, read_stages
from adanec_plugin.weights.model_file import save_model

BRIEF = {
    "train:total_iter": 2,
    "train:warmup_iter": -1,
    "datasets:train": {"crop": 32, "short_side": [32, 48], "batch_size_per_gpu": 2, "num_worker_per_gpu": 0},
    "logger:use_tb_logger": False,
}


def get_reduced_options(backbone):
    network = TINY[backbone] | ({"hypercolumn": [1]} if backbone == "ERRNet" else {})
    settings = {"network_g": network, "network_d:width": 2, "router:width": 2, "train:gan:start_iter": 0}
    return settings | {"vgg": "$vgg"}


def get_reduced_later_options(backbone):
    return {"network_g": TINY[backbone], "router:width": 2, "vgg": "$vgg", "test:metrics": ["psnr"]}


ADAPT = ["_base_/adapt_expert.yml", "_base_/adapt_router.yml"]
RUNS = {
    "errnet": (["pipeline_errnet.yml", "ablations_errnet.yml"], get_reduced_options("ERRNet")),
    "ibcln": (["pipeline_ibcln.yml", "ablations_ibcln.yml"], get_reduced_options("IBCLN")),
    "ragnet": (["pipeline_ragnet.yml", "ablations_ragnet.yml"], get_reduced_options("RAGNet")),
    **{
        name.lower(): (
            [f"pipeline_{name.lower()}.yml", f"joint_{name.lower()}_xreflection.yml"],
            get_reduced_later_options(name),
        )
        for name in ("DSRNet", "DSIT", "RDNet")
    },
    "starter": (
        ["starter.yml"],
        {
            "network_g": TINY["NetworkAverage"],
            "router:priors": [TINY_LORA_PRIOR],
            "train:compile": "off",
            "variables:held_out": "$data_root/held_out.txt",
        },
    ),
    "leave_one_out": (
        ["leave_one_out.yml"],
        {
            "network_g": TINY["CompactUNet"] | {"priors": []},
            "router:width": 2,
            "stages:without_rsir:sets:rsir:names": None,
        },
    ),
    "others": (["joint_rcan.yml", "domain_gap.yml"], {"router:width": 2}),
}
SLOW = ("ibcln", "dsrnet", "dsit", "rdnet")


def format_overrides(values):
    return ["--force_yml", *(f"{key}={json.dumps(value)}" for key, value in values.items())]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in RUNS]
)
def test_shipped_options_run(name, data, published, tmp_path):
    files, settings = RUNS[name]
    path_overrides = {
        "data_root": str(data),
        "output_root": str(tmp_path),
        "variables:vgg": str(published / "vgg19.pth"),
    }
    for file in files:
        stages = read_stages(file, format_overrides(BRIEF | settings | path_overrides)[1:])
        for stage in (
            stage for stage in stages if stage.name.startswith("joint") and name in ("dsit", "rdnet")
        ):
            stage.path.pretrain_network_g = None
        run_stages(stages)
    if "ablations" in files[-1]:
        summary = json.loads((tmp_path / f"results/ablations_{name}/summary.json").read_text())
        assert {"input", "joint", "cl", "pl", "avg", "of_domain", "ni_domain", "oracle"} <= summary[
            "psnr"
        ].keys()
        assert [values["images"] for values in summary["sets"].values()] == [20, 2, 2, 2, 2]
    shutil.rmtree(tmp_path)


def test_a_router_over_the_three_later_networks(data, tmp_path):
    experts = {name.lower(): str(tmp_path / name) for name in ("DSRNet", "DSIT", "RDNet")}
    for name in "DSRNet", "DSIT", "RDNet":
        save_model(build_tiny_ensemble(name, experts=1, short_side=48), tmp_path / name)
    path_overrides = {
        "data_root": str(data),
        "output_root": str(tmp_path),
        "experts": experts,
        "test:metrics": ["psnr"],
    }
    assert (
        run_adanec("pipeline", "-opt", "route_published.yml", *format_overrides(BRIEF | path_overrides)) == 0
    )
    summary = json.loads((tmp_path / "results/test_published/summary.json").read_text())
    assert {"of", "avg", *(f"expert_{name}" for name in experts)} <= summary["psnr"].keys()
    real20 = summary["sets"]["real20"]
    assert real20["protocol"] == "multiple32" and not real20["quoted"]
    assert summary["verdict"][0].startswith("Routing")


def test_the_annotated_file_equals_the_recipe_that_it_explains():
    [annotated], [recipe] = read_stages("rtaw_errnet_annotated.yml"), read_stages("rtaw_errnet.yml")
    ignored = {"name", "sets", "variables", "network_g"}
    assert annotated.model_dump(exclude=ignored) == recipe.model_dump(exclude=ignored)
    for name, options in annotated.sets.items():
        assert options.root[0] in recipe.sets[name].root
        ignored = {"root", "origin"}
        assert options.model_dump(exclude=ignored) == recipe.sets[name].model_dump(exclude=ignored)


def test_no_shipped_file_is_left_out_of_those_runs():
    reader = OptionsReader()
    for file in [
        "demo.yml",
        "route_published.yml",
        "rtaw_errnet_annotated.yml",
        *ADAPT,
        *(file for files, _ in RUNS.values() for file in files),
    ]:
        list(reader.expand_stages(f"$options/{file}", (), []))
    assert reader.parsed.keys() == {path.resolve() for path in (ROOT / "options").rglob("*.yml")}


def test_the_demo_from_a_wheel(tmp_path):
    source = shutil.copytree(
        ROOT,
        tmp_path / "source",
        ignore=lambda directory, names: [
            name
            for name in names
            if directory == str(ROOT)
            and name not in ("adanec_plugin", "options", "setup.py", "pyproject.toml", "README.md", "LICENSE")
        ],
    )
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site := tmp_path / "site")
    installed = set(site.rglob("*"))
    assert {
        site / "adanec_plugin" / name for name in ("py.typed", "weights/starter.safetensors")
    } <= installed
    assert len(list(site.rglob("*.yml"))) == len(list((ROOT / "options").rglob("*.yml")))

    # The working directory comes first on the path, so this runs the wheel's copy.
    command = [
        sys.executable,
        "-B",
        "-m",
        "adanec_plugin",
        "demo",
        "--out",
        tmp_path / "out",
        *format_overrides(BRIEF),
    ]
    subprocess.run(command, cwd=site, check=True, capture_output=True)
    assert set(site.rglob("*")) == installed
    assert {"input", "joint", "of", "ni"} <= json.loads((tmp_path / "out/summary.json").read_text())[
        "psnr"
    ].keys()
    assert "data:image/jpeg" in (tmp_path / "out/report.html").read_text()
    assert adanec_plugin.load(tmp_path / "out/model.safetensors").domains == ["ceil", "green", "bronze"]
