"""Batch processing: resuming, shared output directories, failure isolation, and the report."""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import build_tiny_ensemble, generate_photo, run_adanec, save_image
from PIL import ExifTags, Image

import adanec_plugin
from adanec_plugin import AdanecError
from adanec_plugin.inference.remover import Remover
from adanec_plugin.utils.files import write_bytes
from adanec_plugin.weights.model_file import save_model

COMMAND = sys.executable, "-m", "adanec_plugin"


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(build_tiny_ensemble("CompactUNet", short_side=40), tmp_path / "model")
    for name in "a.png", "sub/b.jpg":
        save_image(tmp_path / "in" / name, generate_photo(name))
    return tmp_path


def run_remove(*arguments):
    return run_adanec("remove", "--model", "model", *arguments)


def test_rerun_skips_finished_outputs_and_rejects_outputs_of_other_runs(
    working_directory, capsys, monkeypatch
):
    assert run_remove("in", "-o", "out") == 0
    first_output = (working_directory / "out/a.png").read_bytes()
    calls = []
    original_layers = Remover.layers
    save_image(working_directory / "in/c.png", generate_photo("c"))

    def count_calls(*args, **kwargs):
        calls.append(1)
        return original_layers(*args, **kwargs)

    monkeypatch.setattr(Remover, "layers", count_calls)
    assert run_remove("in", "-o", "out") == 0
    assert len(calls) == 1
    assert "2 had been done" in capsys.readouterr().out
    save_image(working_directory / "other/a.png", generate_photo("other"))
    save_model(build_tiny_ensemble("CompactUNet", experts=2), working_directory / "second")
    for arguments in ["other"], ["in", "--model", "second"], ["in", "--strength", "0.5"]:
        assert run_remove(*arguments, "-o", "out") == 1
        assert "another photo, model or setting" in capsys.readouterr().err
    (working_directory / "out/.adanec-results").unlink()
    assert run_remove("in", "-o", "out") == 0
    assert run_remove("other", "-o", "out") == 1
    assert (working_directory / "out/a.png").read_bytes() == first_output


def test_concurrently_created_file_is_not_overwritten(working_directory, monkeypatch):
    original_layers = Remover.layers

    def create_output_concurrently(*args, **kwargs):
        write_bytes(working_directory / "out/a.png", b"other process")
        return original_layers(*args, **kwargs)

    monkeypatch.setattr(Remover, "layers", create_output_concurrently)
    assert run_remove("in/a.png", "-o", "out") == 1
    assert (working_directory / "out/a.png").read_bytes() == b"other process"


def test_single_output_file_converts_format_and_keeps_permissions(working_directory):
    exif = Image.Exif()
    exif[ExifTags.Base.Model] = "Camera"
    save_image(working_directory / "in/c.jpg", generate_photo(0), exif=exif).chmod(0o600)
    for name, image_format in ("clean.jpg", "JPEG"), ("clean.png", "PNG"), ("clean.tif", "TIFF"):
        assert run_remove("in/c.jpg", "-o", name) == 0
        # A rerun accepts an existing file with identical contents.
        assert run_remove("in/c.jpg", "-o", name) == 0
        image = Image.open(name)
        assert image.format == image_format
        assert image.getexif()[ExifTags.Base.Model] == "Camera"
        assert os.stat(name).st_mode & 0o777 == 0o600
    assert np.array_equal(Image.open("clean.png"), adanec_plugin.load("model").remove("in/c.jpg"))
    assert run_remove("in/a.png", "-o", "clean.png") == 1
    assert run_remove("in", "-o", "both.png") == 1


def test_out_of_memory_fails_only_one_image(working_directory, monkeypatch, capsys):
    save_image(working_directory / "in/0.png", generate_photo(0, 50, 50))
    original_layers = Remover.layers

    def exhaust_memory_on_one_image(self, image, **kwargs):
        return torch.empty(1 << 60) if len(image.pixels) == 50 else original_layers(self, image, **kwargs)

    monkeypatch.setattr(Remover, "layers", exhaust_memory_on_one_image)
    assert run_remove("in", "-o", "out") == 1
    captured = capsys.readouterr()
    assert "0.png: there is not enough memory" in captured.err
    assert "Cleaned 2 of 3" in captured.out


def test_corrupt_model_file_errors_name_the_cause(working_directory):
    (working_directory / "zeroed").write_bytes((working_directory / "model").read_bytes()[:-999] + bytes(999))
    (working_directory / "pointer").write_text(
        "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
    )
    for name, message in ("zeroed", "checksum"), ("pointer", "Git LFS pointer"):
        with pytest.raises(AdanecError, match=message):
            adanec_plugin.load(name)


def test_a_fork_after_loading_works(working_directory):
    code = """if True:
        import multiprocessing, numpy, torch, adanec_plugin
        torch.set_num_threads(2)
        model = adanec_plugin.load("model")
        run_inference = lambda: model.remove(numpy.zeros((400, 400, 3), numpy.uint8), native=True)
        run_inference()
        child = multiprocessing.get_context("fork").Process(target=run_inference, daemon=True)
        child.start()
        child.join(60)
        assert child.exitcode == 0"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_closed_pipe_and_early_interrupt_print_no_traceback(working_directory):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = subprocess.Popen([*COMMAND, "score", "in", "in", "--json"], **pipes)
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == (b"", 141)
    (working_directory / "slow.py").write_text(
        "import time\nprint(flush=True)\ntry: [time.sleep(0.1) for _ in range(600)]\n"
        "except BaseException: 1 / 0"
    )
    process = subprocess.Popen(
        [*COMMAND, "remove", "in", "-o", "out", "--import", "slow.py"],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **pipes,
    )
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert (process.stderr.read(), process.wait()) == (b"", 130)


def test_score_accepts_remove_outputs_and_progress_is_logged(working_directory, capsys):
    for index in range(18):
        save_image(working_directory / f"in/{index}.png", generate_photo(index))
    assert run_remove("in", "-o", "out", "--report", "--reflection", "--compare", "--save-weights") == 0
    assert "Cleaning: 10/20" in capsys.readouterr().err
    assert run_adanec("score", "out", "in", "--json") == 0
    images = json.loads(capsys.readouterr().out)["images"]
    assert len(images) == 20
    assert "sub/b" in images


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_the_report_in_a_browser(working_directory):
    from playwright.sync_api import sync_playwright

    name = "=1+1 <img src=x onerror=alert(1)> #%.png"
    save_image(working_directory / "in" / name, generate_photo(1) // 3)
    (working_directory / "in/broken.jpg").write_text("<b>")
    assert run_remove("in", "-o", "out", "--report") == 1
    rows = list(csv.DictReader((working_directory / "out/report.csv").open()))
    residual_rms = [float(row["reflection"]) for row in rows[:3]]
    assert residual_rms == sorted(residual_rms, reverse=True)
    assert rows[3]["status"] == "failed"
    assert f"'{name}" in [row["photo"] for row in rows]
    assert run_remove("in", "-o", "out", "--report") == 1

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 360, "height": 700})
        page.goto((working_directory / "out/report.html").as_uri())
        assert page.locator("h3").all_text_contents() == [row["photo"].removeprefix("'") for row in rows[:3]]
        assert page.locator("img").count() == 9
        assert "broken.jpg" in page.locator("li").last.inner_text()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        after = page.locator(".after").first
        removed = page.locator(".removed").first
        page.locator("[name=split]").first.focus()
        assert removed.is_hidden()
        for key in "End", "Tab", "PageDown", "Tab", "Space":
            page.keyboard.press(key)
        style = after.evaluate("x => [getComputedStyle(x).clipPath, getComputedStyle(x).opacity]")
        assert style == ["inset(0px 0px 0px 100%)", "0.9"]
        assert removed.is_visible()
        page.wait_for_function("document.querySelector('.after').naturalWidth == 64")


def test_report_permissions_are_the_intersection_of_input_permissions(working_directory):
    (working_directory / "in/a.png").chmod(0o640)
    (working_directory / "in/sub/b.jpg").chmod(0o604)
    assert run_remove("in", "-o", "out", "--report") == 0
    for name in ("report.html", "report.csv"):
        assert (working_directory / "out" / name).stat().st_mode & 0o777 == 0o600
