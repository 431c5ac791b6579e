"""Writes a video with the timing, the color tags, the metadata and the other streams of its input."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, cast

import av
from av.container import InputContainer, OutputContainer
from av.sidedata.sidedata import Type as SideDataType

from ..files.planning import VIDEO_CONTAINERS
from .reading import find_main_stream

# Codec -> (encoder, its options). A constant quantizer keeps the error independent of the content.
ENCODERS = {
    "h264": ("libx264", {"preset": "superfast", "qp": "12"}),
    "hevc": ("libx265", {"preset": "ultrafast", "x265-params": "qp=12:log-level=none"}),
    "vp9": ("libvpx-vp9", {"deadline": "realtime", "cpu-used": "8", "row-mt": "1", "crf": "4", "b": "0"}),
    "prores": ("prores_ks", {"bits_per_mb": "8000"}),
    "ffv1": ("ffv1", {}),
}
COLOR_TAGS = ("colorspace", "color_range", "color_primaries", "color_trc")
# Side data that the encoders do not get -> its description.
DROPPED_SIDE_DATA = {
    SideDataType.A53_CC: "closed captions",
    SideDataType.AMBIENT_VIEWING_ENVIRONMENT: "the ambient light level",
    SideDataType.CONTENT_LIGHT_LEVEL: "HDR light levels",
    SideDataType.DOVI_METADATA: "Dolby Vision metadata",
    SideDataType.DYNAMIC_HDR_PLUS: "HDR10+ metadata",
    SideDataType.ICC_PROFILE: "the ICC profile",
    SideDataType.MASTERING_DISPLAY_METADATA: "HDR mastering metadata",
    SideDataType.SPHERICAL: "the spherical projection",
    SideDataType.STEREO3D: "the stereo layout",
}


def open_output(path: Path, suffix: str, tags: Iterable[str] = ()) -> OutputContainer:
    """Opens `path` for writing, as the container that `suffix` stands for, which will get the `tags`."""
    container_format = VIDEO_CONTAINERS[suffix.lower()]
    options = {"avoid_negative_ts": "disabled"}
    if container_format in ("mp4", "mov"):
        # Keys such as `com.apple.quicktime.model` need a format that replaces the standard atoms.
        options["movflags"] = "+faststart" + ("+use_metadata_tags" if any("." in key for key in tags) else "")
    return av.open(f"file:{path}", "w", container_format, container_options=options)


def supports_codec(output: OutputContainer, codec: str) -> bool:
    """Returns whether `output` can hold `codec`. FFmpeg lists some for MOV that it writes only to MP4."""
    return codec in output.supported_codecs and not (
        output.format.name == "mov" and codec in ("vp9", "flac", "opus")
    )


def select_codec(codec: str, output: OutputContainer) -> str:
    """Returns the input's `codec` if it can be written to `output`, and otherwise the usual one."""
    if codec in ENCODERS and supports_codec(output, codec):
        return codec
    return "vp9" if output.format.name == "webm" else "h264"


def select_pixel_format(frame: av.VideoFrame, codec: str) -> str:
    """Returns the planar Y′CbCr format of the encoder for `codec` that keeps the most of `frame`."""
    name = frame.format.name.replace("yuva", "yuv")
    supported_names = {
        pixel_format.name for pixel_format in av.Codec(ENCODERS[codec][0], "w").video_formats or ()
    }
    has_odd_side = codec in ("h264", "hevc") and (frame.width % 2 or frame.height % 2)
    if name in supported_names and re.fullmatch(r"yuvj?\d{3}p(\d+le)?", name) and not has_odd_side:
        return name
    return "yuv444p" if frame.format.components[0].bits <= 8 and codec != "prores" else "yuv444p10le"


def list_losses(stream: Any, frame: av.VideoFrame, codec: str, pixel_format: str) -> Iterator[str]:
    """Yields what is dropped from `stream`, whose first frame is `frame`, by encoding it as given."""
    if (input_codec := stream.cctx.codec.canonical_name) != codec:
        yield f"the codec {input_codec}, for {codec}"
    bit_depth = av.VideoFormat(pixel_format).components[0].bits
    if frame.format.components[0].bits > bit_depth:
        yield f"the bit depth beyond {bit_depth} bits"
    if any(component.is_alpha for component in frame.format.components) or "alpha_mode" in stream.metadata:
        yield "the alpha channel"
    if frame.format.name != pixel_format and frame.format.chroma_width(2) == 1 and "444" in pixel_format:
        yield f"the pixel format {frame.format.name}, for {pixel_format}"
    if frame.interlaced_frame:
        yield "the interlacing flag"
    yield from (description for key, description in DROPPED_SIDE_DATA.items() if key in frame.side_data)


class VideoWriter:
    """The video stream of `output`, with the timing of the input stream `template`.

    It takes its size, pixel format and color tags from `first_frame`.
    """

    def __init__(
        self, output: OutputContainer, template: Any, codec: str, first_frame: av.VideoFrame
    ) -> None:
        encoder, options = ENCODERS[codec]
        self.output = output
        stream = cast(Any, output).add_stream(
            encoder, template.average_rate or template.guessed_rate or 25, options
        )
        self.stream = stream
        stream.time_base = template.time_base
        context = stream.cctx
        context.time_base = template.time_base
        context.width = first_frame.width
        context.height = first_frame.height
        context.pix_fmt = first_frame.format.name
        context.thread_type = "AUTO"
        # With reordered frames, MP4 cannot store variable durations.
        context.max_b_frames = 0
        if template.sample_aspect_ratio:
            context.sample_aspect_ratio = template.sample_aspect_ratio
        if codec == "hevc" and output.format.name != "matroska":
            # Apple's players refuse FFmpeg's default tag.
            context.codec_tag = "hvc1"
        self.color_tags = {tag: getattr(first_frame, tag) for tag in COLOR_TAGS}
        for tag, value in self.color_tags.items():
            setattr(context, tag, value)
        context.chroma_sample_location = first_frame.chroma_location
        # Presentation timestamp -> duration, for the frames that are in the encoder.
        self.durations: dict[int | None, int] = {}

    def write_frame(self, frame: av.VideoFrame, source: av.VideoFrame) -> None:
        """Encodes `frame` with the timestamp and the duration of `source`."""
        frame.pts = source.pts
        frame.time_base = self.stream.cctx.time_base
        frame.pict_type = av.video.frame.PictureType.NONE
        for tag, value in self.color_tags.items():
            setattr(frame, tag, value)
        self.durations[source.pts] = source.duration
        self.write_packets(self.stream.encode(frame))

    def write_packets(self, packets: list[av.Packet]) -> None:
        for packet in packets:
            packet.duration = self.durations.pop(packet.pts, packet.duration)
            self.output.mux_one(packet)

    def flush_encoder(self) -> None:
        self.write_packets(self.stream.encode(None))


def is_rebuilt(container: InputContainer, stream: Any) -> bool:
    """Returns whether `stream` holds the timecode or the chapters, which the muxer writes again from tags."""
    is_chapter_track = stream.name == "bin_data" and len(container.chapters()) == stream.frames
    return stream.type == "data" and ("timecode" in stream.metadata or is_chapter_track)


def copy_streams(
    container: InputContainer, writer: VideoWriter, strip_private: bool, dropped: list[str]
) -> dict[int, Any]:
    """Copies the metadata and adds the other streams of `container`. Returns the new ones by input index."""
    output = writer.output
    main_stream = find_main_stream(container)
    streams = {main_stream.index: writer.stream}
    for stream in container.streams:
        if stream.index == main_stream.index:
            continue
        codec = stream.cctx.codec.canonical_name if stream.cctx else stream.name or ""
        is_font = stream.type == "attachment" and output.format.name == "matroska" and not strip_private
        if is_font or (
            stream.type in ("audio", "subtitle") and stream.cctx and supports_codec(output, codec)
        ):
            streams[stream.index] = output.add_stream_from_template(stream, opaque=True)
        elif stream.type == "audio":
            raise ValueError(f"its {codec} audio cannot be copied into {output.format.name}")
        elif not is_rebuilt(container, stream) or strip_private:
            dropped.append(f"a further {stream.type} stream" + (f" ({codec})" if codec else ""))
    for index, output_stream in streams.items():
        stream = container.streams[index]
        output_stream.disposition = stream.disposition
        # The input's statistics and encoder do not describe the new stream.
        is_stale = re.compile(r"(?i)encoder|duration|bps|number_of|_statistics|alpha_mode").match
        output_stream.metadata.update(
            (key, value)
            for key, value in stream.metadata.items()
            if key == "language" or not (strip_private or is_stale(key))
        )
    if not strip_private:
        output.metadata.update(
            (key, value)
            for key, value in container.metadata.items()
            if not re.search("brand|minor_version", key)
        )
        output.set_chapters(container.chapters())
    del streams[main_stream.index]
    return streams
