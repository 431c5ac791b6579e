"""The report belongs to the output directory, and an input directory may contain earlier outputs."""

import csv
import multiprocessing

import pytest
from helpers import build_tiny_ensemble, generate_photo, run_adanec, save_image

from adanec_plugin import AdanecError
from adanec_plugin.inference.remover import Remover


@pytest.fixture
def model():
    return Remover(build_tiny_ensemble(short_side=40))


@pytest.fixture
def album(tmp_path):
    for name in "abc":
        save_image(tmp_path / f"album/{name}.png", generate_photo(name))
    return tmp_path / "album"


def read_rows(directory):
    with (directory / "report.csv").open() as file:
        return {row["photo"]: row for row in csv.DictReader(file)}


@pytest.mark.parametrize("report", [True, False])
def test_cleaning_one_photo_again_updates_only_its_row(model, album, tmp_path, report):
    output_directory = tmp_path / "out"
    model.remove_files(album, output_directory, report=True)
    before = read_rows(output_directory)
    assert model.remove_files(album / "a.png", output_directory, strength=0.5, report=report).failures
    assert read_rows(output_directory) == before
    model.remove_files(album / "a.png", output_directory, strength=0.5, overwrite=True, report=report)
    after = read_rows(output_directory)
    assert float(after.pop("a.png")["reflection"]) == pytest.approx(
        float(before.pop("a.png")["reflection"]) / 2, rel=0.05
    )
    assert after == before


def test_the_report_has_no_absolute_path_and_no_trace_of_deleted_photos(model, album, tmp_path):
    output_directory = tmp_path / "out"
    (album / "broken.jpg").write_text("text")
    save_image(output_directory / "c.png", generate_photo("other"))
    model.remove_files(album, output_directory, report=True)
    assert [name for name, row in read_rows(output_directory).items() if row["note"]] == [
        "broken.jpg",
        "c.png",
    ]
    for path in output_directory.glob("*report*"):
        assert path.is_dir() or tmp_path.name not in path.read_text()
    for path in album / "broken.jpg", album / "b.png", output_directory / "b.png", output_directory / "c.png":
        path.unlink()
    (output_directory / "report/notes.txt").touch()
    model.remove_files(album, output_directory, report=True)
    assert read_rows(output_directory).keys() == {"a.png", "c.png"}
    assert len(list(output_directory.glob("report/*"))) == 2 * 3 + 1


def test_concurrent_commands_lose_no_row(model, album, tmp_path):
    context = multiprocessing.get_context("fork")
    processes = [
        context.Process(target=model.remove_files, args=(path, tmp_path / "out"), kwargs={"report": True})
        for path in album.iterdir()
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    assert read_rows(tmp_path / "out").keys() == {"a.png", "b.png", "c.png"}
    assert len(list(tmp_path.glob("out/report/*"))) == 9


def test_an_edited_report_is_not_replaced(model, album, tmp_path):
    model.remove_files(album, tmp_path / "out", report=True)
    (tmp_path / "out/report.csv").write_text("my notes")
    with pytest.raises(AdanecError, match="--overwrite"):
        model.remove_files(album, tmp_path / "out", report=True)
    assert (tmp_path / "out/report.csv").read_text() == "my notes"


def test_only_recorded_outputs_are_skipped_in_a_subdirectory(model, album, tmp_path):
    model.remove_files(album, album / "earlier")
    save_image(album / "earlier/new.png", generate_photo("new"))
    outcome = model.remove_files(album, tmp_path / "out")
    assert [path.name for path in outcome.written] == ["a.png", "b.png", "c.png", "new.png"]
    assert outcome.skipped == [album / f"earlier/{name}.png" for name in "abc"]


def test_photos_that_are_named_like_pairs_by_chance_are_reported(album, capsys):
    for name in "shirt-m", "shirt-g":
        save_image(album / f"{name}.jpg", generate_photo(name))
    assert run_adanec("data", "check", album) == 1
    output = "".join(capsys.readouterr())
    assert "shirt-g.jpg" in output and "`layout`" in output
