"""Opens and validates a video file, and decodes its main stream."""

import errno
import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from heapq import heappop, heappush
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer
from av.stream import Disposition

from ...utils.errors import AdanecError

MAX_FRAME_PIXELS = 8192 * 4320
# Other formats, such as playlists, can make FFmpeg open further files and URLs.
INPUT_OPTIONS = {"format_whitelist": "mov,matroska"}
# The last packet of a whole file may end this long before its declared duration.
DURATION_TOLERANCE_SECONDS = 0.25
MAX_REORDERED_FRAMES = 8


@dataclass
class VideoInfo:
    """What a video's packets tell without decoding."""

    frame_count: int
    height: int
    width: int


@contextmanager
def open_video(path: Path) -> Iterator[InputContainer]:
    """Opens `path`. Within the context, FFmpeg's errors become an AdanecError that names it."""
    # Probing decodes the first frames, unless they exceed `max_pixels`.
    options = {"max_pixels": str(2 * MAX_FRAME_PIXELS)}
    try:
        with av.open(f"file:{path}", "r", options=options, container_options=INPUT_OPTIONS) as container:
            yield container
    except av.FFmpegError as error:
        # FFmpeg reports a file that ends within its header as an I/O error.
        if isinstance(error, OSError) and error.errno != errno.EIO:
            raise
        raise AdanecError(f"{path} is damaged, or is not a supported video: {error.strerror}.") from None


def find_main_stream(container: InputContainer) -> Any:
    """Returns the first video stream that is not a cover picture, or None."""
    streams = container.streams.video
    return next((stream for stream in streams if not stream.disposition & Disposition.attached_pic), None)


def inspect_video(path: Path) -> VideoInfo | None:
    """Checks that `path` is whole and within the limits. Returns None if it has no video stream."""
    with open_video(path) as container:
        if (stream := find_main_stream(container)) is None:
            return None
        if stream.cctx is None:
            raise AdanecError(f"{path} has a video codec that FFmpeg cannot decode.")
        height, width = stream.cctx.height, stream.cctx.width
        if not height * width:
            raise AdanecError(f"{path} is damaged, or its frames exceed {MAX_FRAME_PIXELS:,} pixels.")
        if height * width > MAX_FRAME_PIXELS:
            raise AdanecError(
                f"{path} has frames of {width}×{height}; the limit is {MAX_FRAME_PIXELS:,} pixels."
            )
        # Only MP4 and MOV index every packet.
        is_indexed = "mov" in container.format.name
        indexed_count = len(stream.index_entries) if is_indexed else 0
        packet_count = frame_count = 0
        end_seconds = 0.0
        is_cut_short = False
        for packet in container.demux():
            is_cut_short |= packet.is_corrupt
            if packet.pts is None:
                continue
            end_seconds = max(end_seconds, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.stream_index == stream.index:
                packet_count += 1
                frame_count += not packet.is_discard
        declared_seconds = 0 if is_indexed else (container.duration or 0) / av.time_base
        if (
            is_cut_short
            or not frame_count
            or packet_count < indexed_count
            or end_seconds < declared_seconds - DURATION_TOLERANCE_SECONDS
        ):
            raise AdanecError(f"{path} is truncated: it ends after {frame_count} frames.")
        return VideoInfo(frame_count, height, width)


def decode_video(container: InputContainer, path: Path) -> Iterator[av.VideoFrame | av.Packet]:
    """Yields the main stream's frames and the other streams' packets, in the file's order."""
    stream = find_main_stream(container)
    stream.cctx.thread_type = "AUTO"
    size = stream.cctx.width, stream.cctx.height
    # Timestamps are out of order in a stream that was remuxed from AVI, so they are reassigned in order.
    timestamps: list[int] = []
    frames: deque[av.VideoFrame] = deque()
    last_timestamp = -math.inf

    def pop_frame() -> av.VideoFrame:
        nonlocal last_timestamp
        frame = frames.popleft()
        frame.pts = last_timestamp = int(max(heappop(timestamps), last_timestamp + 1))
        return frame

    for packet in container.demux():
        if packet.stream_index != stream.index:
            # The demuxer ends each stream with an empty packet.
            if packet.size or packet.pts is not None:
                yield packet
            continue
        for frame in stream.decode(packet):
            if frame.is_corrupt or frame.pts is None:
                raise AdanecError(f"{path} is damaged at {frame.time or 0:.1f} s.")
            if (frame.width, frame.height) != size:
                raise AdanecError(f"{path} changes its frame size at {frame.time:.1f} s; split it there.")
            heappush(timestamps, frame.pts)
            frames.append(frame)
            if len(frames) > MAX_REORDERED_FRAMES:
                yield pop_frame()
    while frames:
        yield pop_frame()
