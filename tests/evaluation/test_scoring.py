"""`adanec score` on whole datasets and without ground truth, ranked tables, and `adanec figure`."""

import json
import shutil

import numpy as np
import pytest
from basicsr.metrics import calculate_niqe
from helpers import build_tiny_ensemble, generate_photo, run_adanec, save_image, write_layers
from PIL import Image
from skimage.data import astronaut

from adanec_plugin.evaluation.figure import FigureRow, build_panel, draw_figure, find_largest_error
from adanec_plugin.evaluation.main_table import build_main_table
from adanec_plugin.weights.model_file import save_model


def read_scores(capsys, *arguments):
    capsys.readouterr()
    assert run_adanec("score", *arguments, "--json") == 0
    return json.loads(capsys.readouterr().out)


def compute_psnr(output_path, gt_path):
    output, gt = (np.asarray(Image.open(path), float) for path in (output_path, gt_path))
    return np.mean(10 * np.log10(255**2 / np.mean((output - gt) ** 2, (0, 1))))


@pytest.fixture
def sir2(data, tmp_path):
    for name in "WildSceneDataset", "SolidObjectDataset", "Postcard Dataset":
        shutil.copytree(data / name, tmp_path / "SIR2" / name)
    return tmp_path / "SIR2"


def test_sir2_is_scored_by_subset_against_what_remove_wrote(sir2, tmp_path, capsys):
    save_model(build_tiny_ensemble(), tmp_path / "model.safetensors")
    out = tmp_path / "out"
    assert (
        run_adanec("remove", sir2, "-o", out, "--model", tmp_path / "model.safetensors", "--format", "png")
        == 0
    )
    assert {path.suffix for path in out.rglob("[!.]*") if path.is_file()} == {".png"}
    scores = read_scores(capsys, out, sir2)
    counts = {name: (values["images"], values["published_images"]) for name, values in scores["sets"].items()}
    assert counts == {"wild": (2, 55), "solid": (2, 200), "postcard": (2, 199)}
    scenes = [f"WildSceneDataset/withgt/{index}" for index in range(2)]
    expected = np.mean([compute_psnr(out / scene / "m.png", sir2 / scene / "g.jpg") for scene in scenes])
    assert scores["sets"]["wild"]["psnr"] == pytest.approx(expected, abs=1e-3)
    assert scores["psnr"] == pytest.approx(np.mean([values["psnr"] for values in scores["sets"].values()]))

    assert run_adanec("score", sir2, out, sir2) == 0
    assert "wild (2; papers: 55)" in capsys.readouterr().out
    (out / scenes[0] / "m.png").unlink()
    assert run_adanec("score", out, sir2) == 1
    assert f"{scenes[0]}" in capsys.readouterr().err


def test_a_bundle_may_mix_layouts_and_outputs_may_omit_the_input_directory(sir2, tmp_path, capsys):
    write_layers(sir2 / "real20_420", "abc")
    assert read_scores(capsys, sir2, sir2)["sets"]["real20"]["images"] == 3
    root = sir2 / "real20_420"
    expected = read_scores(capsys, root / "blended", root / "transmission_layer")["psnr"]
    assert (
        read_scores(capsys, root / "blended", root)["psnr"]
        == read_scores(capsys, root, root)["psnr"]
        == expected
    )


def test_nature_as_downloaded_is_scored_on_its_test_pairs(data, capsys):
    scores = read_scores(capsys, data / "nature", data / "nature")
    assert scores["psnr"] == read_scores(capsys, data / "nature/testB", data / "nature/testA1")["psnr"]
    assert scores["sets"]["nature20"]["images"] == 2


def test_sets_without_ground_truth_get_no_reference_metrics(project, tmp_path, capsys):
    photo = astronaut()[:200, :300]
    save_image(tmp_path / "photos/a.png", photo)
    expected = calculate_niqe(photo[..., ::-1], 0)
    assert read_scores(capsys, tmp_path / "photos")["niqe"] == pytest.approx(expected)
    assert run_adanec("score", tmp_path / "photos", "--metrics", "psnr") == 1
    assert "--metrics psnr needs TRUTH_DIR" in capsys.readouterr().err

    (tmp_path / "brightness.py").write_text(
        "from adanec_plugin import METRICS\n@METRICS.register\ndef brightness(image): return image.mean()\n"
    )
    save_model(build_tiny_ensemble(), tmp_path / "model.safetensors")
    project.run(
        "test",
        "test",
        f"--import={tmp_path / 'brightness.py'}",
        f"test={{model: {tmp_path / 'model.safetensors'}, joint: null, metrics: [psnr, brightness]}}",
        f"sets:photos:root={tmp_path / 'photos'}",
        "datasets={test_ceil: null, test_photos: {protocol: native}}",
    )
    summary = json.loads((tmp_path / "results/test/summary.json").read_text())
    assert summary["sets"]["photos"]["brightness"]["input"] == pytest.approx(photo.mean())
    assert summary["psnr"] == summary["sets"]["real"]["psnr"]
    assert "photos has no ground truth, so it has no psnr" in capsys.readouterr().out


def test_latex_marks_the_best_and_second_best_of_each_metric():
    scores = {
        "psnr": {"input": 20, "a": 22.001, "b": 22.002, "c": 21, "oracle": 30},
        "lmse": {"input": 0.3, "a": 0.2, "b": 0.4, "c": 0.1, "oracle": 0},
    }
    summary = scores | {
        "sets": {"x": scores | {"images": 1, "size": "native"}},
        "better": {"psnr": "higher", "lmse": "lower"},
    }
    lines = build_main_table(summary, ["psnr", "lmse"]).format_latex().splitlines()
    assert [line.split(" & ")[1] for line in lines[5:10]] == [
        "20.00/0.3000",
        r"\textbf{22.00}/\underline{0.2000}",
        r"\textbf{22.00}/0.4000",
        r"\underline{21.00}/\textbf{0.1000}",
        "30.00/0.0000",
    ]


def test_error_maps_share_one_scale_and_the_crop_covers_the_largest_error():
    gt = generate_photo(0, 80, 120).astype(np.float32) / 512
    output = gt.copy()
    output[50:70, 60:90] += 0.2
    box = find_largest_error(output, gt)
    assert box == (60, 50, 30, 20)
    panels = [build_panel(image, gt, box, "") for image in (output, gt + 0.01, gt)]
    figure = draw_figure([FigureRow(panels, (80, 120), box)], ["a", "b", "truth"])
    error_maps = [image for axes in figure.axes for image in axes.images if image.get_array().ndim == 2]
    assert [image.get_clim()[1] for image in error_maps] == pytest.approx([51, 51], abs=0.01)
    assert [image.get_array().max() for image in error_maps] == pytest.approx([51, 2.55], abs=0.01)


def test_figure_writes_pdf_and_png_and_names_bad_values(data, tmp_path, capsys):
    root = data / "unaligned"
    arguments = "figure", root / "blended", root / "transmission_layer", "-o", tmp_path / "figure"
    assert run_adanec(*arguments, "--images", "b.png", "--labels", r"$\bad$") == 0
    assert (tmp_path / "figure.pdf").read_bytes().startswith(b"%PDF")
    # Three columns of 1.84 inches at 250 dots per inch.
    assert Image.open(tmp_path / "figure.png").width == pytest.approx(3 * 460, abs=15)
    for flags, message in (
        ([], "--overwrite"),
        (["--overwrite", "--images", "z"], "--images z"),
        (["--overwrite", "--crop", 60, 0, 9, 9], "--crop 60 0 9 9 is not inside a"),
    ):
        assert run_adanec(*arguments, *flags) == 1
        assert message in capsys.readouterr().err
