"""Measures the flicker, the PSNR and the speed of `remove` on videos, beside cleaning each frame as a photo.

    python tools/benchmarks/video_quality.py quality PAIRS_DIR [--model MODEL]
    python tools/benchmarks/video_quality.py speed PHOTO [--model MODEL]

Each clip is a pan over one pair, with sensor noise. Its true motion is known, so flicker is measured without
optical flow: it is the mean absolute change, between frames, of the correction at one point of the scene.
"""

import itertools
import resource
import time
from argparse import ArgumentParser
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import av
import cv2
import numpy as np

from adanec_plugin import Remover, load
from adanec_plugin.evaluation.ground_truth import list_references
from adanec_plugin.metrics import compute_metrics
from adanec_plugin.photo_io.reading import read_picture

NOISE_STD = 2
# Even, so that the chroma grid moves with the scene.
PIXELS_PER_FRAME = 4
FRAME_COUNT = 30
CLIP_COUNT = 10


def write_clip(path: Path, frames: Iterable[np.ndarray], crf: int = 18) -> None:
    """Writes H×W×3 `frames`, with Gaussian noise, as H.264 at 30 frames a second."""
    cv2.setRNGSeed(0)
    with av.open(path, "w") as output:
        stream: Any = output.add_stream("libx264", 30, {"crf": str(crf), "preset": "veryfast"})
        for index, pixels in enumerate(frames):
            if index == 0:
                stream.cctx.height, stream.cctx.width = pixels.shape[:2]
            noise = cv2.randn(np.empty(pixels.shape, np.int16), (0,) * 3, (NOISE_STD,) * 3)  # type: ignore[call-overload]
            noisy_pixels = cv2.add(pixels, noise, dtype=cv2.CV_8U)
            output.mux(stream.encode(av.VideoFrame.from_ndarray(noisy_pixels, "rgb24")))  # type: ignore[arg-type]
        output.mux(stream.encode(None))


def read_clip(path: Path) -> Iterator[np.ndarray]:
    with av.open(path) as container:
        yield from (frame.to_ndarray(format="rgb24") for frame in container.decode(video=0))


def pan_image(path: Path | None) -> list[np.ndarray]:
    """Returns the frames of a pan from left to right over the image at `path`."""
    assert path
    pixels = read_picture(path, short_side=512).pixels
    height, width = pixels.shape[0] // 2 * 2, (pixels.shape[1] - PIXELS_PER_FRAME * FRAME_COUNT) // 2 * 2
    return [pixels[:height, PIXELS_PER_FRAME * index :][:, :width] for index in range(FRAME_COUNT)]


def measure_clip(inputs: np.ndarray, outputs: np.ndarray, truths: list[np.ndarray]) -> list[float]:
    """Returns the flicker in 8-bit levels, the same after a blur of σ=2 pixels, and the mean PSNR."""
    corrections = outputs.astype(np.float32) - inputs
    changes = corrections[1:, :, :-PIXELS_PER_FRAME] - corrections[:-1, :, PIXELS_PER_FRAME:]
    blurred_changes = [cv2.GaussianBlur(change, (0, 0), 2) for change in changes]
    psnrs = [compute_metrics(output / 255, gt / 255, ["psnr"])["psnr"] for output, gt in zip(outputs, truths)]
    return [float(np.abs(changes).mean()), float(np.abs(blurred_changes).mean()), float(np.mean(psnrs))]


def measure_quality(model: Remover, pairs_directory: Path, directory: Path) -> None:
    references = list_references(pairs_directory, [])
    print("| Clip | Flicker: frame by frame, video | Blurred: the same | PSNR: the same |\n|---|---|---|---|")
    rows = []
    for reference in references[:: max(len(references) // CLIP_COUNT, 1)][:CLIP_COUNT]:
        write_clip(directory / "clip.mp4", pan_image(reference.lq_path))
        assert not model.remove_files(
            [directory / "clip.mp4"], directory / "out", overwrite=True, force=True
        ).failures
        inputs, outputs = (
            np.stack(list(read_clip(directory / name))) for name in ("clip.mp4", "out/clip.mp4")
        )
        separate_outputs = np.stack([model.remove(pixels, force=True) for pixels in inputs])
        truths = pan_image(reference.gt_path)
        rows.append(
            np.transpose([measure_clip(inputs, clip, truths) for clip in (separate_outputs, outputs)])
        )
        print_row(reference.name, rows[-1])
    print_row("Mean", np.mean(rows, 0))


def print_row(name: str, values: np.ndarray) -> None:
    print(f"| {name} |", *(f"{first:.2f}, {second:.2f} |" for first, second in values), flush=True)


def measure_speed(model: Remover, photo_path: Path, directory: Path) -> None:
    pixels = cv2.resize(read_picture(photo_path).pixels, (2400, 1600), interpolation=cv2.INTER_AREA)
    for frame_count in 90, 900:
        lefts = (abs(PIXELS_PER_FRAME * 2 * index % 960 - 480) for index in range(frame_count))
        write_clip(directory / "clip.mp4", (pixels[260:1340, left : left + 1920] for left in lefts))
        start_time = time.perf_counter()
        assert not model.remove_files(
            [directory / "clip.mp4"], directory / "out", overwrite=True, force=True
        ).failures
        frame_rate = frame_count / (time.perf_counter() - start_time)
        gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        size_ratio = (directory / "out/clip.mp4").stat().st_size / (directory / "clip.mp4").stat().st_size
        print(
            f"{frame_count} frames: {frame_rate:.1f} a second, {gigabytes:.2f} GB, {size_ratio:.1f}× the size"
        )
    start_time = time.perf_counter()
    for frame in itertools.islice(read_clip(directory / "clip.mp4"), 20):
        model.remove(frame, force=True)
    print(f"Frame by frame, without encoding: {20 / (time.perf_counter() - start_time):.1f} a second")


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["quality", "speed"])
    parser.add_argument("path", type=Path)
    parser.add_argument("--model", default="starter")
    args = parser.parse_args()
    with TemporaryDirectory() as temporary_directory:
        measure = measure_quality if args.job == "quality" else measure_speed
        measure(load(args.model), args.path, Path(temporary_directory))
