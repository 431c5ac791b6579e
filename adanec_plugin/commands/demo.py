"""The demo's photos and results. Its stages are an ordinary pipeline, options/demo.yml."""

from importlib.resources import files
from pathlib import Path

import numpy as np

from ..config.options import Options
from ..photo_io.pixels import limit_short_side, to_float
from ..photo_io.reading import read_picture
from ..photo_io.writing import write_image
from ..utils.errors import AdanecError
from ..utils.files import write_bytes

# Photos inside scikit-image's package. The test scenes are in no training sample, even as a reflection.
TRAINING_PHOTOS = (
    "astronaut.png",
    "coffee.png",
    "ihc.png",
    "retina.jpg",
    "brick.png",
    "coins.png",
    "clock_motion.png",
)
TEST_PHOTOS = ("chelsea.png", "rocket.jpg", "motorcycle_left.png", "camera.png", "moon.png")
RECOLOR_COUNT = 24


def recolor_photo(photo: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Randomizes the colors and rotation of an H×W×3 photo, so that a network cannot memorize them."""
    gray = photo.mean(2, keepdims=True)
    photo = (gray + rng.uniform(0.3, 1.2) * (photo[..., rng.permutation(3)] - gray)).clip(0, 1)
    return np.rot90(photo, int(rng.integers(4))) ** np.exp(rng.normal(0.1, 0.25) + rng.normal(0, 0.2, 3))


def write_photos(root: Path) -> None:
    """Writes the demo's training photos to `root`/seen and its test photos to `root`/unseen."""
    rng = np.random.default_rng(0)
    for name in (*TRAINING_PHOTOS, *TEST_PHOTOS):
        photo = to_float(
            limit_short_side(read_picture((files("skimage") / "data" / name).read_bytes()).pixels, 192)
        )
        versions = (
            [photo] if name in TEST_PHOTOS else [recolor_photo(photo, rng) for _ in range(RECOLOR_COUNT)]
        )
        for index, version in enumerate(versions):
            path = (
                root / ("unseen" if name in TEST_PHOTOS else "seen") / f"{Path(name).stem}{index or ''}.png"
            )
            if not path.exists():
                write_image(path, version)


def list_result_files(test_stage: object, output_directory: Path) -> dict[Path, Path]:
    """Returns destination -> source for the files that the demo copies to `output_directory`."""
    assert isinstance(test_stage, Options) and test_stage.test
    reports = {
        output_directory / name: test_stage.directory / name for name in ("report.html", "summary.json")
    }
    return reports | {output_directory / "model.safetensors": test_stage.test.model[0]}


def reject_foreign_files(test_stage: object, output_directory: Path) -> None:
    """Raises if the demo would overwrite a file that is not a demo's."""
    assert isinstance(test_stage, Options)
    for path in list_result_files(test_stage, output_directory):
        if path.exists() and not test_stage.directory.exists():
            raise AdanecError(f"{path} exists and is not a demo's; choose another --out.")


def collect_results(test_stage: object, output_directory: Path) -> None:
    """Copies the report, the summary and the model to `output_directory`."""
    for target, source in list_result_files(test_stage, output_directory).items():
        write_bytes(target, source.read_bytes())
    print(f"Open {output_directory / 'report.html'}. The model is {output_directory / 'model.safetensors'}.")
