"""Times what else users wait for, as whole commands, with their peak memory. Linux only.

python tools/benchmarks/time_commands.py LARGE_PAIR_DIR [photos|published|evaluating|training|scaling]...
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

ROOT = Path(__file__).parents[2]


def time_command(label: str, *arguments: object) -> None:
    start = time.perf_counter()
    command = [sys.executable, "-m", "adanec_plugin", *map(str, arguments)]
    with open("output.txt", "w") as output:
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=output, stderr=output).pid, 0)
    if status:
        sys.exit(Path("output.txt").read_text())
    print(f"{label:58} {time.perf_counter() - start:7.2f} s {usage.ru_maxrss / 1e6:5.2f} GB", flush=True)


def time_stage(label: str, base: str, **options: Any) -> None:
    Path("stage.yml").write_text(json.dumps({"_base_": f"$options/{base}", "name": label, **options}))
    time_command(label, "pipeline", "-opt", "stage.yml")


def time_photos(pair: Path) -> None:
    time_command("--help", "--help")
    time_command("import AdaNEC", "import", "adanec_errnet.pt", "-o", "adanec", "--vgg", "vgg19.pth")
    time_command("import ERRNet", "import", "errnet.pt", "-o", "errnet", "--vgg", "vgg19.pth")
    sizes = {
        "1 pixel": (1, 1),
        "12 MP": (4000, 3000),
        "50 MP": (8160, 6120),
    }
    # A child's peak memory starts at its parent's, so large images are made in another process.
    for name, size in sizes.items():
        code = "import sys; from PIL import Image; "
        code += f"Image.open(sys.argv[1]).resize({size}).save(sys.argv[2], quality=95)"
        subprocess.run([sys.executable, "-c", code, next(pair.glob("blended/*")), f"{name}.jpg"], check=True)
    errnet = ["--model", "errnet"]
    for label, flags, names in (
        ("starter", ["--force"], ["1 pixel", "12 MP", "50 MP"]),
        ("starter, native", ["--force", "--native"], ["12 MP"]),
        ("ERRNet", errnet, ["1 pixel", "12 MP"]),
    ):
        for name in names:
            time_command(
                f"remove {name}, {label}", "remove", f"{name}.jpg", "-o", "out", "--overwrite", *flags
            )
    Path("directory").mkdir()
    for index in range(20):
        Path(f"directory/{index}.jpg").symlink_to("../12 MP.jpg")
    time_command("remove 20 of 12 MP, starter", "remove", "directory", "-o", "cleaned", "--force")
    time_command("score 20 of 12 MP", "score", "cleaned", "directory")


def time_published(_: Path) -> None:
    """Needs the files of `time_photos`."""
    for name in "dsr-25.8915.ckpt", "dsit-26.6959.ckpt", "rdnet-26.4849.ckpt":
        subprocess.run([sys.executable, ROOT / "tests/reference/seeded.py", ".", "0", name], check=True)
        time_command(f"import {name}", "import", name, "-o", "model", "--overwrite")
        time_command(
            f"remove 12 MP, {name}", "remove", "12 MP.jpg", "-o", "out", "--overwrite", "--model", "model"
        )


def time_evaluating(pair: Path) -> None:
    """Needs the files of `time_photos`. The pairs are patches of the large one."""
    for side in "blended", "transmission_layer":
        with Image.open(next(pair.glob(f"{side}/*"))) as image:
            Path("patches", side).mkdir(parents=True)
            for index in range(20):
                left, top = index % 5 * (image.width // 5), index // 5 * (image.height // 4)
                image.crop((left, top, left + 540, top + 400)).save(f"patches/{side}/{index}.png")
    time_command("score 20 of 540×400", "score", "patches/blended", "patches/transmission_layer")
    for name, model in ("starter", "starter"), ("AdaNEC", "adanec"):
        for count in 1, 20 if name == "starter" else 5:
            data = {"test_mine": {"short_side": "native", "limit": count}}
            test = {"model_type": "AdanecTestModel", "datasets": data, "test": {"model": str(model)}}
            time_stage(
                f"test {count} of 540×400, {name}",
                "_base_/sets.yml",
                **test,
                sets={"mine": {"root": "patches"}},
            )
    time_command("adapt on 20 of 540×400", "adapt", "patches", "-o", "adapted")
    link_large_pairs(pair, "twenty", 20)
    time_command("adapt on 20 large pairs", "adapt", "twenty", "-o", "adapted", "--overwrite")


def link_large_pairs(pair: Path, root: str, count: int) -> None:
    for directory in "blended", "transmission_layer":
        Path(root, directory).mkdir(parents=True)
        for index in range(count):
            Path(root, directory, f"{index}.jpg").symlink_to(next(pair.glob(f"{directory}/*")))


def time_training(pair: Path) -> None:
    """Differences between two lengths leave the cost of a step."""
    shared = {
        "sets": {"real89": {"root": str(pair), "exclude": None}},
        "datasets": {"train": {"mix": {"_delete_": True, "real89": 1}, "mix_steps": []}},
    }
    for count in 1, 4:
        steps = {"total_iter": count, "gan": {"start_iter": 0}}
        time_stage(
            f"ERRNet with its GAN, {count} steps", "joint_errnet.yml", **shared, vgg="vgg19.pth", train=steps
        )
    link_large_pairs(pair, "many", 101)
    for count in 1, 101:
        time_stage(
            f"A tiny network on large pairs, {count} steps",
            "_base_/sets.yml",
            **build_tiny_options("many", count, 224),
        )


def build_tiny_options(root: str, steps: int, crop: int = 32, **datasets: Any) -> dict[str, Any]:
    data = {"mix": {"mine": 1}, "crop": crop, "short_side": [crop, 2 * crop], "num_worker_per_gpu": 0}
    return {
        "model_type": "AdanecExpertModel",
        "network_g": {"type": "CompactUNet", "widths": [4]},
        "sets": {"mine": {"root": root}},
        "datasets": {"train": data, **datasets},
        "train": {"total_iter": steps},
    }


def time_scaling(_: Path) -> None:
    """At the paper's largest training set and its 494 test images, and at ten times those."""
    rng = np.random.default_rng(0)
    for count in 13_700, 137_000:
        Path(str(count)).mkdir()
        for index in range(count):
            Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)).save(f"{count}/{index}.bmp")
        sets = {"sets": {"mine": {"root": str(count), "synthesis": "ceil"}}}
        time_stage(f"Start-up with {count} images", "_base_/sets.yml", **build_tiny_options("", 1) | sets)
    sets = {"sets": {"mine": {"root": "13700", "synthesis": "ceil"}}}
    model = "experiments/Start-up with 13700 images/models/final.safetensors"
    for count in 494, 4940:
        scored = {"short_side": "native", "limit": count}
        time_stage(
            f"Validating {count} images",
            "_base_/sets.yml",
            **build_tiny_options("", 1, val_mine=scored) | sets,
        )
        test = {"model_type": "AdanecTestModel", "datasets": {"test_mine": scored}, "test": {"model": model}}
        time_stage(f"Testing {count} images", "_base_/sets.yml", **test, **sets)
    for count in 1000, 10_000:
        time_stage(f"Training for {count} steps", "_base_/sets.yml", **build_tiny_options("", count) | sets)


if __name__ == "__main__":
    pair_directory = Path(sys.argv[1]).resolve()
    jobs = {
        "photos": time_photos,
        "published": time_published,
        "evaluating": time_evaluating,
        "training": time_training,
        "scaling": time_scaling,
    }
    with TemporaryDirectory() as temporary_directory:
        os.chdir(temporary_directory)
        subprocess.run([sys.executable, ROOT / "tests/reference/seeded.py", "."], check=True)
        for name in sys.argv[2:] or jobs:
            jobs[name](pair_directory)
