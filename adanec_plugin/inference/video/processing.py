"""Cleans one video file. Decoding, the model and encoding run on three threads."""

import json
import math
import shutil
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
from av.container import InputContainer
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc

from ...ensemble.resizing import compute_detail_gain, compute_working_size
from ...photo_io.picture import apply_orientation, undo_orientation
from ...photo_io.pixels import from_batch, from_float, to_batch
from ...utils.errors import AdanecError
from ...utils.progress import track_progress
from ..arrays import Layers
from ..control import feather_mask
from ..files.gallery import PREVIEW_TYPES, encode_previews
from ..files.processing import COMPARISON_SHORT_SIDE
from ..files.summary import ImageSummary
from .planes import FrameCoding, get_planes, read_display_matrix, shrink_plane
from .reading import VideoInfo, decode_video, find_main_stream, open_video
from .stabilizer import MAX_KEY_INTERVAL, Frame, Stabilizer
from .writing import VideoWriter, copy_streams, list_losses, open_output, select_codec, select_pixel_format

# Output type -> the function from the upright RGB input and output of a frame to its image.
EXTRA_VIDEOS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "compare": lambda before, after: np.hstack([before, after]),
    "reflection": cv2.subtract,
}


@dataclass
class VideoJob:
    """One video, and how to clean it."""

    input_path: Path
    info: VideoInfo
    # Output type -> the temporary file to write.
    paths: Mapping[str, Path]
    # The extension of the output videos.
    suffix: str
    # (h×w×3 pixels, whether to clean them even if they are judged clean) -> their layers.
    separate_layers: Callable[[np.ndarray, bool], Layers]
    short_side: int | None
    strength: float
    force: bool
    mask: np.ndarray | None
    strip_private: bool


def prefetch_items[Item](items: Iterator[Item], pool: ThreadPoolExecutor) -> Iterator[Item]:
    """Yields `items`, which the single thread of `pool` computes ahead."""
    futures = deque(pool.submit(next, items, None) for _ in range(MAX_KEY_INTERVAL))
    while (item := futures.popleft().result()) is not None:
        futures.append(pool.submit(next, items, None))
        yield item


def build_sdr_frame(pixels: np.ndarray) -> av.VideoFrame:
    """Converts H×W×3 uint8 RGB `pixels` to a BT.709 frame with even sides."""
    height, width = (max(side // 2 * 2, 2) for side in pixels.shape[:2])
    frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24").reformat(
        width, height, "yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
    )
    frame.color_primaries = ColorPrimaries.BT709
    frame.color_trc = ColorTrc.BT709
    return frame


class VideoProcessor:
    """Writes the outputs of `job`, whose input is open as `container`. `stack` closes the outputs."""

    def __init__(
        self, job: VideoJob, container: InputContainer, first_frame: av.VideoFrame, stack: ExitStack
    ) -> None:
        self.job = job
        self.summary = ImageSummary()
        self.weight_sums: Counter[str] = Counter()
        self.key_frame_count = 0
        self.is_changed = False
        self.squared_residual_sum = 0.0

        stream = find_main_stream(container)
        output = stack.enter_context(open_output(job.paths["clean"], job.suffix, container.metadata))
        codec = select_codec(stream.cctx.codec.canonical_name, output)
        self.pixel_format = select_pixel_format(first_frame, codec)
        self.summary.dropped += list_losses(stream, first_frame, codec, self.pixel_format)
        self.is_gray = first_frame.format.name.startswith("gray")
        display_matrix = read_display_matrix(first_frame)
        first_frame = self.convert_frame(first_frame)
        self.coding = FrameCoding.from_frame(first_frame, display_matrix)
        self.writers = {"clean": VideoWriter(output, stream, codec, first_frame)}
        if display_matrix:
            self.writers["clean"].stream.set_display_matrix(display_matrix)
        self.copied_streams = copy_streams(
            container, self.writers["clean"], job.strip_private, self.summary.dropped
        )

        size = first_frame.height, first_frame.width
        self.working_size = compute_working_size(size, job.short_side)
        self.preview_size = compute_working_size(size, COMPARISON_SHORT_SIDE)
        planes = get_planes(first_frame)
        self.summary.size = list(apply_orientation(planes[0], self.coding.orientation).shape[:2])
        self.masks = []
        if job.mask is not None:
            mask = undo_orientation(feather_mask(job.mask, *self.summary.size), self.coding.orientation)[
                ..., 0
            ]
            self.masks = [shrink_plane(mask, plane.shape) for plane in planes]
        for output_type in EXTRA_VIDEOS.keys() & job.paths.keys():
            extra_output = stack.enter_context(open_output(job.paths[output_type], job.suffix))
            extra_frame = build_sdr_frame(EXTRA_VIDEOS[output_type](*[self.render_frame(first_frame)] * 2))
            self.writers[output_type] = VideoWriter(
                extra_output, stream, select_codec("h264", extra_output), extra_frame
            )
            if self.coding.orientation > 4 and stream.sample_aspect_ratio:
                self.writers[output_type].stream.cctx.sample_aspect_ratio = 1 / stream.sample_aspect_ratio

    def convert_frame(self, frame: av.VideoFrame) -> av.VideoFrame:
        """Returns `frame` in the output's pixel format."""
        if frame.format.is_rgb or frame.format.has_palette:
            return frame.reformat(
                format=self.pixel_format, dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
            )
        return frame.reformat(format=self.pixel_format)

    def prepare_item(self, item: av.VideoFrame | av.Packet) -> Frame | av.Packet:
        """Adds its signal at the working size to a decoded frame."""
        if isinstance(item, av.Packet):
            return item
        frame = self.convert_frame(item)
        return Frame(frame, item.time or 0, self.coding.read_signal(frame, self.working_size))

    def render_frame(self, frame: av.VideoFrame) -> np.ndarray:
        """Returns `frame` as upright uint8 RGB, for comparisons and previews."""
        return from_float(self.coding.build_picture(self.coding.read_signal(frame, self.preview_size)).pixels)

    def predict_correction(self, signal: np.ndarray, force: bool) -> tuple[np.ndarray, bool]:
        """Runs the model on one key frame. This is a `PredictFunction`."""
        picture = self.coding.build_picture(signal)
        force = force or self.job.force
        # Networks are trained on 8-bit images.
        pixels = np.round(picture.pixels * 255) / 255
        layers = self.job.separate_layers(pixels, force)
        self.weight_sums.update(layers.weights)
        self.key_frame_count += 1
        if layers.transmission is pixels:
            return np.zeros((*signal.shape[:2], 4), np.float32), layers.clear
        residual = self.coding.compute_residual(
            picture, (picture.pixels + layers.transmission - pixels).clip(0, 1)
        )
        if self.is_gray:
            residual[..., 1:] = 0
        detail_gain = from_batch(compute_detail_gain(to_batch(signal[..., :1]), to_batch(residual[..., :1])))
        return self.job.strength * np.dstack(
            [residual, detail_gain]
        ), layers.looks_clean and not self.job.force

    def write_frame(self, index: int, frame: Frame, correction: np.ndarray) -> None:
        """Encodes frame `index` with its `correction`, into every output."""
        source = output = frame.source
        if correction.any():
            self.is_changed = True
            self.squared_residual_sum += float(np.square(correction[::4, ::4, 0]).mean())
            output = self.coding.apply_correction(source, frame.signal, correction, self.masks)
        self.writers["clean"].write_frame(output, source)
        needs_previews = PREVIEW_TYPES[0] in self.job.paths and index in (0, self.job.info.frame_count // 2)
        if len(self.writers) == 1 and not needs_previews:
            return
        before, after = self.render_frame(source), self.render_frame(output)
        for output_type in self.writers.keys() & EXTRA_VIDEOS.keys():
            self.writers[output_type].write_frame(
                build_sdr_frame(EXTRA_VIDEOS[output_type](before, after)), source
            )
        if needs_previews:
            for preview_type, data in encode_previews(before, after, b"").items():
                self.job.paths[preview_type].write_bytes(data)

    def copy_packet(self, packet: av.Packet) -> None:
        if (stream := self.copied_streams.get(packet.stream_index)) is not None:
            packet.stream = stream
            self.writers["clean"].output.mux_one(packet)

    def process_items(self, items: Iterator[av.VideoFrame | av.Packet]) -> None:
        """Writes the decoded frames and the other streams' packets in `items`, and completes `summary`."""
        pending_writes: deque[Future] = deque()
        with ThreadPoolExecutor(1) as decoder, ThreadPoolExecutor(1) as encoder:

            def submit_write(function: Callable[..., None], *arguments: Any, backlog: int) -> None:
                pending_writes.append(encoder.submit(function, *arguments))
                while len(pending_writes) > backlog or (pending_writes and pending_writes[0].done()):
                    pending_writes.popleft().result()

            def iterate_frames() -> Iterator[Frame]:
                for item in prefetch_items(map(self.prepare_item, items), decoder):
                    if isinstance(item, Frame):
                        yield item
                    else:
                        submit_write(self.copy_packet, item, backlog=8 * MAX_KEY_INTERVAL)

            results = Stabilizer(self.predict_correction).correct_frames(iterate_frames())
            for index, result in enumerate(
                track_progress(results, self.job.input_path.name, self.job.info.frame_count)
            ):
                submit_write(self.write_frame, index, *result, backlog=MAX_KEY_INTERVAL)
            for writer in self.writers.values():
                submit_write(writer.flush_encoder, backlog=0)
        self.summary.weights = {
            name: total / self.key_frame_count for name, total in self.weight_sums.items()
        }
        self.summary.found = math.sqrt(self.squared_residual_sum / self.job.info.frame_count)
        self.summary.clear = not self.is_changed and self.job.strength > 0


def process_video(job: VideoJob) -> ImageSummary:
    """Writes every file in `job.paths`. If no frame changes, the main output is a copy of the input."""
    with open_video(job.input_path) as container:
        items = decode_video(container, job.input_path)
        # The output's streams are set up from the first frame, and other packets may precede it.
        leading_items = []
        for item in items:
            leading_items.append(item)
            if isinstance(item, av.VideoFrame):
                break
        else:
            raise AdanecError(f"{job.input_path} is damaged: none of its frames can be decoded.")
        try:
            with ExitStack() as stack:
                processor = VideoProcessor(job, container, item, stack)
                processor.process_items(chain(leading_items, items))
        except av.ArgumentError as error:
            raise AdanecError(
                f"{job.input_path} cannot be written as {job.suffix}: {error.strerror}."
            ) from None
    if (
        not (processor.is_changed or job.strip_private)
        and job.suffix.lower() == job.input_path.suffix.lower()
    ):
        shutil.copyfile(job.input_path, job.paths["clean"])
        processor.summary.dropped = []
    if "weights" in job.paths:
        job.paths["weights"].write_text(json.dumps(processor.summary.weights, indent=1) + "\n")
    return processor.summary
