"""Scores a model through `adanec remove` with its default settings, as docs/model-card.md reports it.

    python tools/benchmarks/photo_quality.py DATA_ROOT [--model FILE] [--mode of] [--sets NAME...] [--example]

`--example` redraws docs/example.jpg.
"""

from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image
from skimage.data import astronaut, coffee

import adanec_plugin
from adanec_plugin.config.data import SetOptions
from adanec_plugin.config.options import Options
from adanec_plugin.config.reading import read_stages
from adanec_plugin.data.collection import ImageCollection
from adanec_plugin.data.layouts import GT_ROLE, LQ_ROLE
from adanec_plugin.data.synthesis import apply_ceil_blend
from adanec_plugin.inference.remover import Remover
from adanec_plugin.metrics import compute_metrics
from adanec_plugin.photo_io.pixels import from_float, resize_image, to_float
from adanec_plugin.photo_io.reading import read_picture

# Sets of options/starter/_shared.yml.
SET_NAMES = ("real10", "rsir_val", "ceilnet", "dorm_day", "dorm_night", "held_out")


def score_file(path: Path, gt_path: Path) -> list[float]:
    """Returns the PSNR and the SSIM of an image file."""
    images = (to_float(read_picture(file).pixels) for file in (path, gt_path))
    return list(compute_metrics(next(images), next(images), ["psnr", "ssim"]).values())


def report_set(model: Remover, name: str, set_opt: SetOptions) -> None:
    """Prints the scores of a set of pairs, or how much the photos of a set without reflections change."""
    collection = ImageCollection(name, set_opt)
    rows = []
    is_copied = []
    with TemporaryDirectory() as directory:
        for scene in collection.scenes:
            lq_path, gt_path = (
                collection.backend.root / scene.files.get(role, scene.files[LQ_ROLE])
                for role in (LQ_ROLE, GT_ROLE)
            )
            outcome = model.remove_files(
                [lq_path], Path(directory, f"output{lq_path.suffix}"), overwrite=True
            )
            rows.append([score_file(path, gt_path) for path in (lq_path, *outcome.written)])
            is_copied.append(bool(outcome.clear))
    before, after = np.mean(rows, 0)
    input_psnrs, output_psnrs = np.array(rows)[..., 0].T
    if collection.has_role(GT_ROLE):
        is_visible = input_psnrs < 30
        scores = "{:.2f}/{:.3f} -> {:.2f}/{:.3f}; ".format(*before, *after)
        scores += f"{(output_psnrs < input_psnrs - 0.1).sum()} worse by 0.1 dB; "
        scores += f"{(is_visible & is_copied).sum()} copied of {is_visible.sum()} under 30 dB"
    else:
        scores = f"{(output_psnrs >= 35).sum()} at 35 dB, {(output_psnrs >= 30).sum()} at 30, "
        scores += f"worst {output_psnrs.min():.1f}; {sum(is_copied)} copied"
    print(f"{name} ({len(rows)}): {scores}", flush=True)


def draw_example(model: Remover) -> None:
    """Cleans a blend of two free photos, which the model has not seen."""
    scene, other = (to_float(resize_image(image, 300, 300)) for image in (astronaut(), coffee()))
    photo = from_float(apply_ceil_blend(scene, other, 4).lq)
    images = photo, model.remove(photo), from_float(scene)
    print("The example:", [compute_metrics(to_float(image), scene, ["psnr"]) for image in images[:2]])
    Image.fromarray(np.hstack(images)).save(Path(__file__).parents[2] / "docs/example.jpg", quality=88)


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("data_root")
    parser.add_argument("--model", default="starter")
    parser.add_argument("--mode", choices=["of", "ni"])
    parser.add_argument("--sets", nargs="*", default=SET_NAMES)
    parser.add_argument("--example", action="store_true")
    args = parser.parse_args()
    remover = adanec_plugin.load(args.model, args.mode)
    [stage] = read_stages("starter/test.yml", [f"data_root={args.data_root}"])
    for set_name in args.sets:
        assert isinstance(stage, Options)
        report_set(remover, set_name, SetOptions.model_validate(stage.sets[set_name]))
    if args.example:
        draw_example(remover)
