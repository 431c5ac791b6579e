"""Generated photos, small trees in the public layouts, and tiny runs."""

import json
import subprocess
import sys
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from reference import seeded
from safetensors.torch import load_file

from adanec_plugin.cli import main
from adanec_plugin.ensemble.ensemble import Ensemble, EnsembleMetadata, ExpertMetadata
from adanec_plugin.ensemble.expert import build_expert
from adanec_plugin.ensemble.router import build_router
from adanec_plugin.priors.cache import PriorCache
from adanec_plugin.weights.model_file import is_model_file, read_header, read_tensors

ROOT = Path(__file__).parents[1]
REAL_DATA = ROOT.parent / "shared" / "data"
needs_real_data = pytest.mark.skipif(
    not REAL_DATA.is_dir(), reason="the public photos are not beside the checkout"
)
VALUES = json.loads((ROOT / "tests/reference/expected/values.json").read_text())
IMAGES = dict(np.load(ROOT / "tests/reference/expected/images.npz"))
REAL20 = (3, 4, 9, 12, 15, 22, 23, 25, 29, 39, 46, 47, 58, 86, 87, 89, 93, 103, 107, 110)
TINY_LORA_PRIOR = {"type": "LoRAPrior", "base": {"type": "DINOv2Prior", "blocks": 1}, "rank": 2}
TINY = {
    "ERRNet": {"type": "ERRNet", "width": 8, "depth": 1, "hypercolumn": []},
    "IBCLN": {"type": "IBCLN", "width": 4, "rounds": 2},
    "RAGNet": {"type": "RAGNet", "width": 2},
    "DSRNet": {
        "type": "DSRNet",
        "width": 4,
        "encoders": [1],
        "middle": 1,
        "decoders": [1],
        "merge_blocks": 1,
        "levels": 2,
    },
    "DSIT": {
        "type": "DSIT",
        "width": 10,
        "depths": [0, 1, 0, 0, 1],
        "blocks": 1,
        "prior": {"type": "TimmPrior"},
    },
    "RDNet": {
        "type": "RDNet",
        "width": 4,
        "columns": 2,
        "depths": [1] * 4,
        "focal_width": 4,
        "focal_depths": [1] * 4,
        "prior": {"type": "TimmPrior"},
    },
    "CompactUNet": {"type": "CompactUNet", "widths": [16, 16]},
    "PriorUNet": {"type": "PriorUNet", "widths": [16, 16], "depths": [1, 1], "priors": [TINY_LORA_PRIOR]},
}
TINY["NetworkAverage"] = {"type": "NetworkAverage", "networks": [TINY["PriorUNet"], TINY["CompactUNet"]]}


def generate_photo(label, height=48, width=64):
    coarse = seeded.noise(str(label), (4, 5, 3)).astype(np.float32)
    smooth = cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)
    return (
        (128 + 70 * smooth + 12 * seeded.noise(f"{label}:grain", (height, width, 3)))
        .clip(0, 255)
        .astype(np.uint8)
    )


def save_image(path, pixels, **settings):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **settings)
    return path


def write_pair(root, blended, gt, reflection=None, size=(48, 64)):
    scene, other = generate_photo(gt, *size), generate_photo(blended, *size)
    save_image(root / blended, (0.8 * scene + 0.2 * other).astype(np.uint8))
    save_image(root / gt, scene)
    if reflection:
        save_image(root / reflection, other)


def write_layers(root, names):
    for name in names:
        write_pair(root, f"blended/{name}.png", f"transmission_layer/{name}.png")


def write_trees(root):
    """Every public set as it is downloaded, in miniature."""
    write_layers(root / "real", [1, 2, 5, 6, 7, *REAL20])
    write_layers(root / "unaligned", "abcde")
    write_layers(root / "real10", [3, 4, 9, 22, 23, 47, 58, 86, 103, 110])
    write_layers(root / "dorm", range(1, 19))
    for name in ("real81", "rsir/train", "rsir/val", "garden"):
        write_layers(root / name, "abc")
    for name in "abc":
        save_image(root / f"photos/{name}.jpg", generate_photo(name))
    for name in "abc":
        save_image(root / f"photos320/{name}.jpg", generate_photo(name))
    (root / "held_out.txt").write_text("photos/a\nphotos/b\nphotos320/a\n")
    for i in range(25):
        save_image(root / f"bsds500/{i}.jpg", generate_photo(i))
    for i in range(5):
        save_image(root / f"VOCdevkit/VOC2012/JPEGImages/2007_{i}.jpg", generate_photo(f"voc{i}"))
        save_image(root / f"reflection/trainA1/{i}.png", generate_photo(f"scene{i}"))
        save_image(root / f"reflection/trainA2/other{i}.png", generate_photo(f"other{i}"))
        write_pair(root, f"nature/natural_I/{i}.jpg", f"nature/natural_T/{i}.jpg")
    (root / "train").mkdir()
    (root / "train/VOC2012_224_train_png.txt").write_text("".join(f"2007_{i}.png\n" for i in range(5)))
    for i in range(2):
        write_pair(root / "nature", f"testB/{i}.jpg", f"testA1/{i}.jpg")
        write_pair(root / f"WildSceneDataset/withgt/{i}", "m.jpg", "g.jpg", "r.jpg")
        write_pair(root / f"SolidObjectDataset/{i}/Focus/13", "m.jpg", "g.jpg", "r.jpg")
        write_pair(root / f"Postcard Dataset/Focus/ab/1{i}", *(f"ab-5-{role}-1{i}.png" for role in "mgr"))
        write_pair(root / "ceilnet50", *(f"2008_{i}-{role}.png" for role in ("input", "label1", "label2")))


@cache
def get_seeded_prior_cache():
    """VGG-19 is a download, so its seeded stand-in takes its place."""
    prior_cache = PriorCache()
    prior_cache.checkpoints["seeded"] = seeded.weights("vgg19")
    return prior_cache


def build_tiny_ensemble(network="ERRNet", router="RTAW", experts=3, short_side=None):
    """Experts that are small departures from one random network, with no layer left at zero."""
    members = []
    for number in range(experts):
        torch.manual_seed(0)
        members.append(build_expert(TINY[network]))
        for layer in members[-1].modules() if network == "IBCLN" else ():
            # At this width, its published initial weights give a black image.
            if isinstance(layer, torch.nn.Conv2d | torch.nn.ConvTranspose2d):
                torch.nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
                torch.nn.init.constant_(layer.bias, 0.2) if layer.bias is not None else None
        torch.manual_seed(number + 1)
        for parameter in members[-1].parameters():
            parameter.data += (0.2 * parameter.data.abs().mean() or 0.1) * torch.randn_like(parameter)
    routing = {"type": router, "width": 4} if router and experts > 1 else None
    routed = routing and build_router(routing, experts)
    for parameter in routed.parameters() if routed else ():
        parameter.data += 0.2 * torch.randn_like(parameter)
    description = EnsembleMetadata(
        [ExpertMetadata(name, TINY[network], "start", short_side) for name in "abcdefgh"[:experts]], routing
    )
    return Ensemble(description, members, routed, get_seeded_prior_cache()).eval()


def run_adanec(*arguments):
    return main([str(argument) for argument in arguments])


def have_same_weights(first, second, tolerance=0.0):
    """Compares two model files. Non-finite values fail the test, whether it expects True or False."""
    first, second = (
        read_tensors(path, read_header(path)) if is_model_file(path) else load_file(path)
        for path in map(Path, (first, second))
    )
    assert first.keys() == second.keys()
    assert all(tensor.isfinite().all() for tensor in (*first.values(), *second.values()))
    return all((first[key].double() - second[key].double()).abs().max() <= tolerance for key in first)


class Project:
    """Options files for every stage, at a size that trains in a second."""

    def __init__(self, directory, data):
        self.directory, self.data = directory, data
        if (directory / "base.yml").exists():
            return
        mix = {"train": {"mix": {"ceil": 1, "zhang": 1, "real": 1}}}
        stages = {
            "base": {
                "output_root": str(directory),
                "data_root": str(data),
                "sets": {
                    "ceil": {"root": "$data_root/bsds500", "synthesis": "ceil"},
                    "zhang": {"root": "$data_root/reflection", "synthesis": "zhang"},
                    "real": {"root": "$data_root/unaligned"},
                },
                "datasets": {
                    "train": {
                        "crop": 32,
                        "short_side": [32, 48],
                        "batch_size_per_gpu": 2,
                        "num_worker_per_gpu": 0,
                    },
                    "val_real": {"short_side": "native"},
                },
                "network_g": TINY["ERRNet"],
                "network_d": {"type": "ERRNetDiscriminator", "width": 2},
                "train": {"total_iter": 6, "optim_g": {"lr": 1e-3}, "gan": {"type": "relativistic"}},
                "val": {"val_freq": 4},
                "logger": {"print_freq": 2, "save_checkpoint_freq": 2, "use_tb_logger": False},
            },
            "joint": {"model_type": "AdanecExpertModel", "datasets": mix},
            "router": {
                "model_type": "AdanecRouterModel",
                "router": {"type": "RTAW", "width": 2},
                "datasets": mix,
                "experts": {name: str(self.get_model_path(name)) for name in mix["train"]["mix"]},
            },
            "test": {
                "model_type": "AdanecTestModel",
                "datasets": {
                    "test_real": {"short_side": "native"},
                    "test_ceil": {"short_side": 32, "limit": 2},
                },
                "test": {
                    "model": str(self.get_model_path("router")),
                    "joint": str(self.get_model_path("joint")),
                },
            },
        }
        for name in mix["train"]["mix"]:
            start = {"pretrain_network_g": str(self.get_model_path("joint"))}
            stages[name] = {
                "model_type": "AdanecExpertModel",
                "datasets": {"train": {"mix": {name: 1}}},
                "path": start,
            }
        for name, values in stages.items():
            inherited = {} if name == "base" else {"_base_": "base.yml", "name": name}
            (directory / f"{name}.yml").write_text(yaml.safe_dump(inherited | values, sort_keys=False))
        (directory / "whole.yml").write_text(
            "stages: [joint.yml, ceil.yml, zhang.yml, real.yml, router.yml, test.yml]"
        )

    def get_output_override(self, directory):
        """The override that sends a stage of this project elsewhere."""
        return f"output_root={directory}"

    def get_run_directory(self, name):
        return self.directory / "experiments" / name

    def get_model_path(self, name, which="final"):
        return self.get_run_directory(name) / "models" / f"{which}.safetensors"

    def build_arguments(self, command, stage, *more):
        flags, overrides = (
            [x for x in more if x.startswith("--")],
            [x for x in more if not x.startswith("--")],
        )
        return [
            command,
            "-opt",
            str(self.directory / f"{stage}.yml"),
            *flags,
            *["--force_yml"] * bool(overrides),
            *overrides,
        ]

    def get_exit_status(self, *arguments):
        return main(self.build_arguments(*arguments))

    def run(self, *arguments):
        assert self.get_exit_status(*arguments) == 0

    def start_process(self, *arguments, ranks=1, **settings):
        """In new processes, through tools/train.py and tools/test.py where they apply."""
        command, *rest = self.build_arguments(*arguments)
        program = (
            [ROOT / f"tools/{command}.py"]
            if command in ("train", "test")
            else ["-m", "adanec_plugin", command]
        )
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}", "--"] * (
            ranks > 1
        )
        if launcher and program[0] == "-m":
            launcher, program = [*launcher[:-1], "-m", "--"], program[1:]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([sys.executable, *launcher, *program, *rest], **output, **settings)

    def run_in_subprocess(self, *arguments, **settings):
        process = self.start_process(*arguments, **settings)
        output = process.communicate(timeout=300)[0]
        assert process.returncode == 0, output
        return output
