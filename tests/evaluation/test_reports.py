"""The main table, in every format."""

import csv
import json
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from helpers import generate_photo, run_adanec, save_image, write_layers
from scipy import stats

import adanec_plugin
from adanec_plugin.archs.errnet_arch import ERRNet
from adanec_plugin.config.data import ScoringDataOptions
from adanec_plugin.evaluation.comparison import find_oracle_weights
from adanec_plugin.evaluation.records import ImageResult, Results, SetResult, bootstrap_gains
from adanec_plugin.evaluation.verdict import build_verdict
from adanec_plugin.metrics import compute_metrics
from adanec_plugin.photo_io.pixels import from_batch, resize_image, to_batch
from adanec_plugin.photo_io.protocols import quantize_for_scoring, resize_for_scoring
from adanec_plugin.photo_io.reading import read_picture


def read_results(output_root, file_name="summary.json", name="test"):
    return json.loads((output_root / "results" / name / file_name).read_text())


def test_row_scores_match_the_python_api(trained, tmp_path):
    trained.run(
        "test", "test", trained.get_output_override(tmp_path), "test:weights=[1, 1, 2]", "val:save_img=true"
    )
    images = read_results(tmp_path, "images.json")["sets"]["real"]["images"]
    summary = read_results(tmp_path)
    pairs = [
        [
            read_picture(trained.data / f"unaligned/{role}/{name}.png").pixels
            for role in ("blended", "transmission_layer")
        ]
        for name in "abcde"
    ]
    of_remover, ni_remover = (
        adanec_plugin.load(trained.get_model_path("router"), mode) for mode in ("of", "ni")
    )
    domain_weights = of_remover.compute_mean_weights([pixels for pixels, _ in pairs])
    lq = to_batch(pairs[3][0])
    gt = pairs[3][1] / np.float32(255)
    expected = {
        "input": lq,
        "joint": adanec_plugin.load(trained.get_model_path("joint"))(lq),
        "avg": of_remover(lq, [1, 1, 1]),
    }
    expected |= {
        f"expert_{name}": adanec_plugin.load(trained.get_model_path(name))(lq) for name in of_remover.domains
    }
    for mode, model in ("of", of_remover), ("ni", ni_remover):
        expected |= {
            mode: model(lq),
            f"{mode}_domain": model(lq, domain_weights),
            f"{mode}_fixed": model(lq, [1, 1, 2]),
        }
    scores = images[3]["scores"]
    assert scores.keys() == expected.keys() | {"oracle"}
    for row, output in expected.items():
        assert scores[row] == pytest.approx(compute_metrics(from_batch(output), gt), rel=1e-4, abs=1e-5)
    assert all(
        scores["oracle"]["psnr"] >= scores[row]["psnr"] - 1e-4
        for row in expected
        if row.startswith(("of", "avg", "expert"))
    )
    assert list(summary["sets"]["real"]["weights"].values()) == pytest.approx(domain_weights)
    sets = summary["sets"]
    assert summary["psnr"]["of"] == pytest.approx(
        (5 * sets["real"]["psnr"]["of"] + 2 * sets["ceil"]["psnr"]["of"]) / 7
    )
    assert (sets["real"]["size"], sets["ceil"]["size"]) == ("native", "short side 32, bicubic")
    assert (tmp_path / "results/test/visualization/real/ni/d.png").exists()


def test_each_expert_runs_once_for_all_fusion_rows(trained, tmp_path, monkeypatch):
    calls = []
    original_predict = ERRNet.predict

    def count_calls(*args):
        calls.append(1)
        return original_predict(*args)

    monkeypatch.setattr(ERRNet, "predict", count_calls)
    overrides = (
        "test:rows=[experts, avg, of, of_domain, oracle]",
        f"test:others:duplicate={trained.get_model_path('router')}",
        "test:skip_below=0.1",
    )
    trained.run("test", "test", trained.get_output_override(tmp_path), *overrides)
    assert len(calls) == 7 * 3
    assert read_results(tmp_path)["psnr"]["duplicate"] == read_results(tmp_path)["psnr"]["of"]


def test_dataset_without_ground_truth_writes_images_and_no_scores(trained, tmp_path):
    save_image(tmp_path / "photos/street.jpg", generate_photo(0, 33, 47))
    trained.run(
        "test", "test", trained.get_output_override(tmp_path), f"sets:real:root={tmp_path / 'photos'}"
    )
    output = read_picture(tmp_path / "results/test/visualization/real/of/street.png").pixels
    assert output.shape == (33, 47, 3)
    assert "psnr" not in read_results(tmp_path)["sets"]["real"]
    assert read_results(tmp_path)["psnr"] == read_results(tmp_path)["sets"]["ceil"]["psnr"]


def test_names_are_escaped_in_html_csv_and_latex(trained, tmp_path):
    name = "=1+1 <b onload=x> $a_b& %#{}"
    write_layers(tmp_path / "set", [name, "-2"])
    (tmp_path / "test.yml").write_text(
        json.dumps(
            {
                "_base_": str(trained.directory / "test.yml"),
                "output_root": str(tmp_path),
                "sets": {name: {"root": str(tmp_path / "set")}},
                "datasets": {f"test_{name}": {"short_side": "native"}},
                "val": {"save_img": True},
            }
        )
    )
    assert run_adanec("test", "-opt", tmp_path / "test.yml") == 0
    results_directory = tmp_path / "results/test"
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(dict(attributes))
    parser.feed((results_directory / "report.html").read_text())
    assert not any("onload" in tag for tag in tags)
    assert all(tag["src"].startswith("data:") for tag in tags if "src" in tag)
    for file in ("images.csv", "summary.csv"):
        cells = {cell for row in csv.reader((results_directory / file).open()) for cell in row[:2]}
        assert f"'{name}" in cells
        assert not any(cell.startswith(("=", "-")) for cell in cells)
    assert (
        r"\textless{}b onload=x\textgreater{} \$a\_b\& \%\#\{\}"
        in (results_directory / "summary.tex").read_text()
    )
    assert all(results_directory in path.parents for path in (tmp_path / "results").rglob("*.png"))


def test_pooling_joins_images_and_averages_repeats(trained, tmp_path):
    base_path = str(trained.directory / "test.yml")
    stages = [
        {"_base_": base_path, "name": name, "sets": {"real": {"names": names}}}
        for name, names in (("x", list("abc")), ("y", list("cde")))
    ]
    (tmp_path / "both.yml").write_text(
        json.dumps({"output_root": str(tmp_path), "stages": [*stages, {"name": "test", "pool": ["x", "y"]}]})
    )
    assert run_adanec("pipeline", "-opt", tmp_path / "both.yml") == 0
    assert read_results(tmp_path)["psnr"]["of"] == pytest.approx(
        read_results(trained.directory)["psnr"]["of"]
    )


def test_oracle_recovers_the_mixing_weights():
    outputs = list(torch.rand(3, 1, 3, 20, 20, generator=torch.Generator().manual_seed(0)))
    for weights in find_oracle_weights(outputs, 0.25 * outputs[0] + 0.75 * outputs[2]):
        assert weights == pytest.approx([0.25, 0, 0.75], abs=1e-4)


def test_intervals_are_paired_and_agree_with_scipy():
    rng = np.random.default_rng(1)
    baseline_psnr = rng.normal(25, 5, 60)
    gain = rng.normal(0.5, 0.3, 60)
    images = [
        ImageResult("", [], [], {"joint": {"psnr": x}, "of": {"psnr": x + y}})
        for x, y in zip(baseline_psnr, gain)
    ]
    actual = bootstrap_gains([images], ["of"], "joint")["of"]
    interval = stats.bootstrap([gain], np.mean, method="percentile", random_state=0).confidence_interval
    assert [actual["mean"], actual["low"], actual["high"]] == pytest.approx(
        [gain.mean(), *interval], abs=0.01
    )


def test_classifier_detects_a_domain_gap(tmp_path):
    for index in range(10):
        for name, channel in ("red", 0), ("blue", 2):
            save_image(
                tmp_path / name / f"{index}.png",
                generate_photo(index) * (np.arange(3) == channel).astype(np.uint8),
            )
    sets = {name: {"root": str(tmp_path / name), "synthesis": "none"} for name in ("red", "blue")}
    data = {f"val_{name}": {"short_side": 32, "split": [0.8, 1]} for name in sets}
    data["train"] = {
        "mix": {"red": 1, "blue": 1},
        "split": [0, 0.8],
        "crop": 32,
        "short_side": [32, 48],
        "batch_size_per_gpu": 4,
        "num_worker_per_gpu": 0,
    }
    overrides = {
        "sets": sets,
        "datasets": data | {"_delete_": True},
        "output_root": str(tmp_path),
        "router:width": 4,
        "train": {"total_iter": 60, "optim_g": {"lr": 0.01}},
    }
    assert (
        run_adanec(
            "domain-gap", "--force_yml", *(f"{key}={json.dumps(value)}" for key, value in overrides.items())
        )
        == 0
    )
    result = json.loads((tmp_path / "experiments/domain_gap/domain_gap.json").read_text())
    assert result["overall"] == 1
    assert result["confusion"] == {
        "red": {"red": 2, "blue": 0},
        "blue": {"red": 0, "blue": 2},
    }


def test_evaluation_reruns_with_redo_or_after_a_source_change(trained, tmp_path, monkeypatch, capsys):
    def is_rerun(*flags):
        trained.run("test", "test", trained.get_output_override(tmp_path), "test:rows=[input]", *flags)
        return "Already finished" not in capsys.readouterr().err

    source_path = tmp_path / "package/metrics.py"
    source_path.parent.mkdir()
    source_path.write_text("old")
    monkeypatch.setattr("adanec_plugin.runs.identity.PACKAGE_DIRECTORY", source_path.parent)
    assert [is_rerun(), is_rerun(), is_rerun("--redo")] == [True, False, True]
    source_path.write_text("new")
    assert is_rerun()
    assert (tmp_path / "results/test_earlier_2/summary.json").exists()


def test_several_directories_give_one_table_in_every_format(tmp_path, capsys):
    for index in range(20):
        gt = generate_photo(index, 230, 260) // 2
        save_image(tmp_path / f"truth/{index}.png", gt)
        for method, error in ("a", 10), ("b", 5):
            save_image(tmp_path / f"{method}/out/{index}.png", resize_image(gt, 224, 256) + error)
    command = "score", tmp_path / "a/out", tmp_path / "b/out", tmp_path / "truth", "--quote", "real20"
    assert run_adanec(*command) == 1
    assert "is 256×224 but its truth is 260×230" in capsys.readouterr().err
    assert run_adanec(*command, "--protocol", "multiple32", "-o", tmp_path / "table") == 0
    stdout = capsys.readouterr().out
    assert "RDNet (quoted)" in stdout
    assert "ERRNet" not in stdout
    assert "real20 (20)" in stdout
    summary = json.loads((tmp_path / "table/summary.json").read_text())
    assert summary["psnr"] == pytest.approx({"a/out": 20 * np.log10(25.5), "b/out": 20 * np.log10(51)})
    assert list(summary["gain"]["b/out"].values()) == pytest.approx([20 * np.log10(2)] * 3)
    assert all(
        "RDNet (quoted)" in (tmp_path / "table" / file_name).read_text()
        for file_name in ("summary.csv", "summary.tex", "report.html")
    )
    assert (tmp_path / "table/report.html").read_text().count("<img") == 60
    assert run_adanec(*command, "--protocol", "multiple32", "-o", tmp_path / "table") == 1


def test_output_directory_is_a_row_and_ragnet_protocol_truncates(trained, tmp_path):
    trained.run("test", "test", trained.get_output_override(tmp_path), "name=first", "val:save_img=true")
    outputs = shutil.copytree(tmp_path / "results/first/visualization/real/of", tmp_path / "external")
    settings = f"test:others:external={outputs}", "datasets={test_ceil: null, test_real: {protocol: ragnet}}"
    trained.run("test", "test", trained.get_output_override(tmp_path), *settings)
    actual = read_results(tmp_path)["sets"]["real"]
    unrounded = read_results(tmp_path, name="first")["sets"]["real"]["psnr"]
    assert actual["protocol"] == "ragnet"
    assert actual["psnr"]["input"] == pytest.approx(unrounded["input"])
    assert actual["psnr"]["external"] == pytest.approx(unrounded["of"], abs=0.01)
    assert actual["psnr"]["of"] != pytest.approx(unrounded["of"], abs=0.01)
    scoring = ScoringDataOptions(protocol="ragnet")
    assert quantize_for_scoring(np.float32([0.999, 0.2]), scoring) * 255 == pytest.approx([254, 51])
    assert resize_for_scoring(generate_photo(0, 400, 533), scoring).shape == (300, 400, 3)


def test_verdict_wording_and_resampling_by_source_photo():
    def compute_verdict(gains, weights, source_ids):
        scores = [{"avg": {"psnr": 20}, "of": {"psnr": 20 + gain}} for gain in gains]
        images = [
            ImageResult("", [], [weight, 1 - weight], image_scores, photo=source_id)
            for weight, image_scores, source_id in zip(weights, scores, source_ids)
        ]
        return build_verdict(Results("", ["a", "b"], {"set": SetResult("", images)}, [], routed=True))

    gains = [2, -1, 1] * 20
    varying_weights = [0.1, 0.9] * 30
    [line] = compute_verdict(gains, varying_weights, [None] * 60)
    assert line.startswith("Routing helped: +0.67 dB")
    assert compute_verdict(gains, varying_weights, "abc" * 20)[0].startswith("Routing did not clearly help")
    gain_line, warning_line = compute_verdict([-1] * 60, [0.3] * 60, [None] * 60)
    assert gain_line.startswith("Routing did not help")
    assert "hardly depend on the image" in warning_line
