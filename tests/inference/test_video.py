"""Videos: what must stay as it is, the stability of the correction, and faults."""

import sys
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from helpers import build_tiny_ensemble, generate_photo, run_adanec, save_image
from hypothesis import given
from hypothesis import strategies as st
from skimage import data as photos

from adanec_plugin.inference.remover import Remover
from adanec_plugin.inference.video import reading
from adanec_plugin.inference.video.planes import FrameCoding
from adanec_plugin.inference.video.stabilizer import Frame, Stabilizer
from adanec_plugin.photo_io.picture import Picture
from adanec_plugin.photo_io.tone import build_transfer_tone
from adanec_plugin.weights.model_file import save_model

pytestmark = pytest.mark.filterwarnings("ignore:The .* did not use these options.*(crf|x265|faststart.})")
# In milliseconds, at a variable rate.
TIMESTAMPS = np.cumsum([0, *[33, 34, 70, 20] * 5]).tolist()
SCENE = cv2.resize(photos.astronaut(), (256, 256), interpolation=cv2.INTER_AREA)
BT2020_HLG = {"colorspace": 9, "color_primaries": 9, "color_trc": 18, "color_range": 1}


@pytest.fixture(scope="module")
def model():
    return Remover(build_tiny_ensemble("CompactUNet", short_side=48))


def write_video(path, codec="libx264", pixel_format="yuv420p", rotation=0, tags=None, audio=None, step=2):
    path.parent.mkdir(exist_ok=True)
    with av.open(path, "w", container_options={"movflags": "faststart"}) as output:
        output.metadata["title"] = "Aquarium"
        stream = output.add_stream(codec, 30, {"crf": "8", "x265-params": "log-level=none"})
        stream.cctx.width, stream.cctx.height, stream.cctx.pix_fmt = 128, 96, pixel_format
        stream.cctx.time_base = stream.time_base = Fraction(1, 1000)
        for tag, value in (tags or {}).items():
            setattr(stream.cctx, tag, value)
        if rotation:
            stream.set_display_rotation(rotation)
        if audio:
            sound = output.add_stream(audio, 48000, layout="mono")
            sound.metadata["language"] = "fra"
            samples = av.AudioFrame.from_ndarray(np.sin(np.arange(38400, dtype="f")[None] / 9), "flt", "mono")
            samples.sample_rate, samples.pts = 48000, 0
            output.mux([*sound.encode(samples), *sound.encode(None)])
        for index, timestamp in enumerate(TIMESTAMPS):
            frame = av.VideoFrame.from_ndarray(SCENE[20:116, step * index :][:, :128].copy(), "rgb24")
            frame = frame.reformat(format=pixel_format)
            frame.pts, frame.time_base = timestamp, Fraction(1, 1000)
            for tag, value in (tags or {}).items():
                setattr(frame, tag, value)
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return path


def read_frames(path, pixel_format="rgb24"):
    with av.open(path) as container:
        return np.stack([frame.to_ndarray(format=pixel_format) for frame in container.decode(video=0)])


def describe_video(path):
    with av.open(path) as container:
        frames = [
            (frame.time, frame.rotation, frame.format.name, *(getattr(frame, tag) for tag in BT2020_HLG))
            for frame in container.decode(video=0)
        ]
    with av.open(path) as container:
        packets = [(bytes(packet), packet.pts) for packet in container.demux(container.streams.audio[0])]
        codecs = [(stream.cctx.codec.canonical_name, stream.language) for stream in container.streams]
        return frames, packets, codecs, container.metadata["title"]


def compute_psnr(first, second, peak=255):
    return 10 * np.log10(peak**2 / np.mean((np.asarray(first, float) - second) ** 2))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("a.mp4", {"rotation": 90, "audio": "aac"}),
        ("a.MOV", {"codec": "libx265", "pixel_format": "yuv420p10le", "tags": BT2020_HLG, "audio": "aac"}),
        ("a.mkv", {"codec": "ffv1", "pixel_format": "yuv422p", "audio": "flac"}),
        ("a.webm", {"codec": "libvpx-vp9", "audio": "libopus"}),
    ],
)
def test_only_the_pixels_change(model, tmp_path, name, settings):
    path = write_video(tmp_path / name, **settings)
    for strength in 1, 1e-6:
        outcome = model.remove_files([path], tmp_path / "out", strength=strength, overwrite=True)
        assert not outcome.failures and not outcome.dropped
        assert describe_video(outcome.written[0]) == describe_video(path)
        assert outcome.written[0].read_bytes() != path.read_bytes()
        with np.errstate(divide="ignore"):
            psnr = compute_psnr(
                *(read_frames(file, "gbrpf32le").clip(0, 1) for file in (path, *outcome.written)), 1
            )
        assert (psnr > 42) == (strength < 1)


@pytest.mark.parametrize(
    ("rotation", "tags"), [(0, None), (90, None), (-90, {"color_trc": 16}), (0, {"color_trc": 18})]
)
def test_a_still_video_is_cleaned_as_its_upright_photo_is(tmp_path, rotation, tags):
    model = Remover(build_tiny_ensemble("CompactUNet"))
    path = write_video(tmp_path / "a.mkv", "ffv1", "yuv444p10le", rotation, tags, step=0)
    [output_path] = model.remove_files([path], tmp_path / "out").written
    before, actual = (
        np.rot90(read_frames(file, "rgb48le")[3], rotation // 90) for file in (path, output_path)
    )
    picture = Picture(before, 3, tags and build_transfer_tone(tags["color_trc"]))
    expected = picture.convert_to_samples(model.remove(picture.pixels))
    assert compute_psnr(actual, expected, 65535) > compute_psnr(before, expected, 65535) + 10


@given(st.sampled_from([1, 6, 9]), st.sampled_from([1, 2]), st.sampled_from(["yuv444p", "yuv444p10le"]))
def test_the_conversion_to_rgb_agrees_with_ffmpeg(colorspace, color_range, pixel_format):
    frame = av.VideoFrame.from_ndarray(SCENE, "rgb24").reformat(
        format=pixel_format,
        dst_colorspace={1: "itu709", 6: "itu601", 9: "bt2020"}[colorspace],
        dst_color_range=color_range,
    )
    coding = FrameCoding.from_frame(frame, None)
    assert np.abs(255 * coding.build_picture(coding.read_signal(frame, (256, 256))).pixels - SCENE).max() < 3


def test_masks_comparisons_and_the_report_apply(model, tmp_path):
    path = write_video(tmp_path / "in/a.mkv", "ffv1", rotation=90)
    mask = np.zeros((128, 96), np.uint8)
    mask[:64] = 255
    settings = {"mask": save_image(tmp_path / "mask.png", mask), "compare": True, "report": True}
    outcome = model.remove_files([path.parent], tmp_path / "out", **settings)
    change = np.rot90(read_frames(outcome.written[0], "gray") != read_frames(path, "gray"), 1, (1, 2))
    assert change[:, :64].any() and not change[:, 64:].any()
    assert read_frames(tmp_path / "out/compare/a.mkv").shape == (len(TIMESTAMPS), 128, 192, 3)
    assert "a.mkv,cleaned,128,96" in (tmp_path / "out/report.csv").read_text()
    assert model.remove_files([path.parent], tmp_path / "out", **settings).earlier == outcome.written
    assert (
        model.remove_files([path], tmp_path / "same.mkv", strength=0).written[0].read_bytes()
        == path.read_bytes()
    )


def stabilize_frames(images, predict):
    frames = (Frame(None, index / 30, image.astype(np.float32) / 255) for index, image in enumerate(images))
    return np.stack([correction for _, correction in Stabilizer(predict).correct_frames(frames)])[..., 0]


def test_corrections_follow_the_motion_and_restart_at_a_cut():
    rng = np.random.default_rng(0)
    other_scene = photos.coffee()[100:228, 200:360]
    images = [SCENE[:128, 2 * index :][:, :160] for index in range(40)] + [other_scene] * 5
    errors = []

    def predict(signal, _force):
        errors.append(rng.normal(0, 0.02))
        return np.dstack([-0.3 * cv2.blur(signal[..., 0], (9, 9)) + errors[-1]] * 4), False

    actual = stabilize_frames(images, predict)
    assert len(errors) < 9
    expected = np.stack([-0.3 * cv2.blur(image[..., 0] / 255, (9, 9)) for image in images])
    deviations = actual - expected
    assert deviations.std((1, 2)).max() < 0.01
    # Frame by frame, the change would be 0.02 · √2 · √(2/π) = 0.023.
    assert np.abs(np.diff(deviations[:40].mean((1, 2)))).mean() < 0.023 / 4


def test_an_exposure_change_is_no_cut():
    frames = [Frame(None, 0, image.astype(np.float32) / 255) for image in (SCENE, SCENE * 0.6, SCENE[::-1])]
    assert [Stabilizer(None).is_cut(frame, frames[0]) for frame in frames[1:]] == [False, True]


@given(st.lists(st.booleans(), min_size=1, max_size=2))
def test_an_alternating_judgment_does_not_toggle_the_decision(first_judgments):
    judgments = iter(first_judgments + [not first_judgments[-1], first_judgments[-1]] * 9)

    def predict(signal, force):
        looks_clean = next(judgments)
        return np.full((32, 32, 4), -0.1 * (force or not looks_clean), np.float32), looks_clean

    corrections = stabilize_frames([SCENE[:32, :32]] * 91, predict)
    assert np.allclose(corrections, 0 if first_judgments[0] else -0.1, atol=1e-4)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_damaged_videos_are_named_and_the_rest_go_on(model, tmp_path, capsys, suffix):
    data = write_video(tmp_path / f"in/whole{suffix}").read_bytes()
    (tmp_path / f"in/cut{suffix}").write_bytes(data[: len(data) * 8 // 10])
    (tmp_path / f"in/playlist{suffix}").write_text(f"ffconcat version 1.0\nfile whole{suffix}\n")
    save_image(tmp_path / "in/photo.png", generate_photo(0))
    outcome = model.remove_files([tmp_path / "in"], tmp_path / "out")
    assert f"cut{suffix} is truncated" in outcome.failures[0]
    assert f"playlist{suffix} is damaged" in outcome.failures[1]
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "photo.png",
        f"whole{suffix}",
        ".adanec-results",
    }
    assert "Photos: 1. Then videos: 1, with 21 frames" in capsys.readouterr().err
    assert len(model.remove_files([tmp_path / "in"], tmp_path / "photos", videos=False).written) == 1


def test_an_interrupt_leaves_no_file_and_large_frames_are_refused(model, tmp_path, monkeypatch):
    path = write_video(tmp_path / "a.mp4")

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Stabilizer, "add_key_frame", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.remove_files([path], tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())
    monkeypatch.setattr(reading, "MAX_FRAME_PIXELS", 10_000)
    assert "frames of 128×96; the limit is 10,000" in model.remove_files([path], tmp_path / "out").failures[0]


def test_without_pyav_the_extra_is_named_and_directories_succeed(tmp_path, monkeypatch, capsys):
    path = write_video(tmp_path / "in/a.mp4")
    save_image(tmp_path / "in/photo.png", generate_photo(0))
    save_model(build_tiny_ensemble(), tmp_path / "model.safetensors")
    monkeypatch.setitem(sys.modules, "av", None)
    for input_path, exit_status in (path, 1), (path.parent, 0):
        assert (
            run_adanec(
                "remove", input_path, "-o", tmp_path / "out", "--model", tmp_path / "model.safetensors"
            )
            == exit_status
        )
        assert "the `video` extra" in capsys.readouterr().err
