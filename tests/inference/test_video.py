import resource
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from av.video.reformatter import VideoReformatter

from fineseg.errors import UserError
from fineseg.inference.batch import predict_files
from fineseg.inference.video import probe_video
from standins import patch_predictor, read_visible_files
from toys import get_cli_error, read_array, run_cli

GREEN = (0, 191, 64)  # red is 0, so the stub's overlay leaves it unchanged
CONTAINERS = [
    ("mp4", "libx264", "aac"),
    ("mov", "mjpeg", "pcm_s16le"),
    ("mkv", "libx264", "ac3"),
    ("webm", "libvpx-vp9", "libopus"),
    ("avi", "mpeg4", "libmp3lame"),
    ("avi", "libx264", "pcm_s16le"),
    ("wmv", "wmv2", "wmav2"),
    ("flv", "libx264", "aac"),
    ("ts", "libx264", "aac"),
    ("mts", "mpeg2video", "ac3"),
    ("mpg", "mpeg2video", "mp2"),
    ("ogv", "libvpx", "libopus"),
]


@pytest.fixture(autouse=True)
def engine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return patch_predictor(monkeypatch)


def generate_frames(count, size=(48, 64)):
    """Return frames of a white square that moves 1 pixel per frame, over noise without red."""
    images = np.random.default_rng(0).integers(0, 90, (count, *size, 3), np.uint8)
    images[..., 0] = 0
    for index, image in enumerate(images):
        image[8:24, index : index + 16] = 255
    return images


def write_video(
    name, images, codec="libx264", audio_codec=None, times=None, rate=25, seconds=1, **settings
):
    """Encode `images`. `audio_codec` adds a 440 Hz tone, and `times` are in milliseconds."""
    options = {"movflags": "+faststart"} if name.endswith(("mp4", "mov")) else {}
    with av.open(str(Path(name).resolve()), "w", options=settings.pop("muxing", options)) as file:
        # x264 is nondeterministic with mbtree enabled.
        quality = {"crf": "10", "mbtree": "0"} if codec == "libx264" else {}
        stream = file.add_stream(codec, rate, settings.pop("options", quality))
        settings["height"], settings["width"] = images[0].shape[:2]
        settings.setdefault("pix_fmt", "yuvj420p" if codec == "mjpeg" else "yuv420p")
        sample_rate, layout = settings.pop("audio", (48000, "mono"))
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        for key, value in settings.items():
            setattr(stream.codec_context, key, value)
        track = audio_codec and file.add_stream(
            audio_codec, sample_rate, layout=layout, bit_rate=64000
        )
        packets = []
        file.metadata["title"] = "TITLE"
        for index, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(image, "rgb24").reformat(
                format=settings["pix_fmt"],
                dst_colorspace=settings.get("colorspace"),
                dst_color_range=settings.get("color_range", 2 if codec == "mjpeg" else 1),
            )
            frame.pts = times[index] if times else index
            packets += stream.encode(frame)
        packets += stream.encode()
        if audio_codec:
            tone = np.sin(np.arange(48000 * seconds, dtype=np.float32) * 2 * np.pi * 440 / 48000)
            frame = av.AudioFrame.from_ndarray(tone[None] / 2, "fltp", "mono")
            frame.sample_rate, frame.pts = 48000, 0
            packets += [*track.encode(frame), *track.encode()]
        file.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return Path(name)


def decode_video(path):
    """Return the timestamps and the RGB frames."""
    with av.open(str(Path(path).resolve())) as file:
        frames = list(file.decode(video=0))
    reformat_options = {"format": "rgb24", "interpolation": 0x42002}
    images = [
        VideoReformatter().reformat(frame, **reformat_options).to_ndarray() for frame in frames
    ]
    return np.array([frame.time for frame in frames]), np.array(images)


def predict_overlay(source):
    run_cli("predict", "w", source, "-o", "out", "--save", "overlay")
    return f"out/{Path(source).stem}.mp4"


@pytest.mark.parametrize(("suffix", "codec", "audio_codec"), CONTAINERS)
def test_all_containers_convert_to_h264_with_synchronized_audio(suffix, codec, audio_codec):
    result = predict_overlay(
        write_video(f"a:b.{suffix}", generate_frames(12), codec, audio_codec)
    )  # the audio is longer
    times, images = decode_video(result)
    np.testing.assert_allclose(np.diff(times[1:]), 0.04, atol=1e-3)
    assert [int((image[16, :, 2] > 170).argmax()) for image in images] == list(range(12))
    assert images[0, 16, 8].tolist() == pytest.approx([102, 234, 255], abs=12)  # tinted white
    data = Path(result).read_bytes()
    assert data.index(b"moov") < data.index(b"mdat")  # faststart
    with av.open(str(Path(result).resolve())) as file:
        assert [stream.codec_context.name for stream in file.streams] == ["h264", "aac"]
        assert file.streams.video[0].codec_context.pix_fmt == "yuv420p"
        frames = list(file.decode(audio=0))
    samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    assert len(samples) / 48000 == pytest.approx(1, abs=0.08)
    assert np.abs(np.fft.rfft(samples, 48000)).argmax() == pytest.approx(440, abs=1)
    assert times[0] == pytest.approx(frames[0].time, abs=0.09)


@pytest.mark.parametrize(
    ("suffix", "codec", "audio_codec"), [*CONTAINERS, ("mxf", "mpeg2video", None)]
)
def test_truncation_is_detected(suffix, codec, audio_codec):
    data = write_video(f"a.{suffix}", generate_frames(30), codec, audio_codec).read_bytes()
    assert probe_video(Path(f"a.{suffix}")) == (30, True)
    truncated, expected = Path(f"cut.{suffix}"), decode_video(f"a.{suffix}")[1]
    for length in np.random.default_rng(0).integers(len(data) // 10, len(data), 12):
        truncated.write_bytes(data[:length])
        try:
            is_complete = probe_video(truncated)[1]
        except UserError as error:
            assert "truncated" in str(error)
        else:
            assert not is_complete or np.array_equal(decode_video(truncated)[1], expected), length


@pytest.mark.parametrize(
    ("name", "muxing"),
    [("a.mkv", {"live": "1"}), ("a.mp4", {"movflags": "frag_keyframe+empty_moov"}), ("a.mp4", {})],
)
def test_truncation_check_with_unknown_length_or_trailer(name, muxing):
    data = write_video(name, generate_frames(30), muxing=muxing).read_bytes()
    assert probe_video(Path(name))[1]
    Path(name).write_bytes(data + b"a camera's own notes")
    assert probe_video(Path(name))[1]
    Path(name).write_bytes(data[: len(data) * 9 // 10])
    assert "truncated" in get_cli_error("predict", "w", name, "-o", "out")


@pytest.mark.parametrize("count", range(8, 14))
def test_open_gop_stream_is_complete(count):
    x264 = {"x264-params": "open-gop=1:keyint=6:b-adapt=0:scenecut=0:mbtree=0"}
    assert probe_video(write_video("a.ts", generate_frames(count), options=x264)) == (count, True)
    assert probe_video(write_video("a.h264", generate_frames(count), options=x264)) == (count, True)
    mpeg2 = {"g": "6", "bf": "2"}
    assert probe_video(
        write_video("a.mpg", generate_frames(count), "mpeg2video", options=mpeg2)
    ) == (count, True)


def test_truncated_video_is_saved_and_reported_on_every_run():
    data = write_video("a.mkv", generate_frames(30), "mjpeg").read_bytes()
    Path("a.mkv").write_bytes(data[: len(data) // 2])
    for _ in range(2):
        message = get_cli_error("predict", "w", "a.mkv", "-o", "out", "--save", "overlay")
        assert (
            f"a.mkv is truncated. Saved {len(decode_video('out/a.mp4')[0])} readable frames"
            in message
        )
    assert 10 < len(decode_video("out/a.mp4")[0]) < 16
    Path("a.mkv").write_text("no video")
    assert "a.mkv has no decodable frame" in get_cli_error("predict", "w", "a.mkv", "-o", "out")


def test_corrupt_video_is_reported_on_every_run():
    data = bytearray(write_video("a.mp4", generate_frames(30)).read_bytes())
    data[-len(data) // 3 :] = bytes(len(data) // 3)  # like an interrupted download
    Path("a.mp4").write_bytes(data)
    for _ in range(2):
        message = get_cli_error("predict", "w", "a.mp4", "-o", "out", "--save", "overlay")
        assert "readable frames to out/a.mp4. Copy it again." in message
    assert 15 < len(decode_video("out/a.mp4")[0]) < 25


def test_audio_format_change_is_resampled():
    parts = [
        write_video(
            f"{rate}.ts", generate_frames(25), audio_codec="mp2", audio=(rate, layout)
        ).read_bytes()
        for rate, layout in ((44100, "stereo"), (32000, "mono"))
    ]
    Path("a.ts").write_bytes(b"".join(parts))
    with av.open(predict_overlay("a.ts")) as file:
        samples = np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)])
    assert len(samples) / 48000 == pytest.approx(2, abs=0.1)
    for second in (samples[:48000], samples[-48000:]):
        assert np.abs(np.fft.rfft(second)).argmax() == 440


def test_variable_frame_rate_is_preserved():
    times = [0, 33, 67, 500, 510, 1900, 1933]
    result = predict_overlay(write_video("a.mkv", generate_frames(7), times=times, rate=30))
    np.testing.assert_allclose(decode_video(result)[0] * 1000, times)
    with av.open(result) as file:
        assert file.duration / 1000 == pytest.approx(1966, abs=1)
    rate = Fraction(105611, 500)
    actual = decode_video(predict_overlay(write_video("b.mov", generate_frames(9), rate=rate)))[0]
    np.testing.assert_allclose(actual, np.arange(9) / float(rate))


def test_raw_and_concatenated_streams_get_uniform_timestamps():
    Path("joined.ts").write_bytes(
        write_video("a.ts", generate_frames(25), audio_codec="aac").read_bytes() * 2
    )
    for source, count in (("joined.ts", 50), (write_video("raw.h264", generate_frames(9)), 9)):
        times = decode_video(predict_overlay(source))[0]
        np.testing.assert_allclose(times - times[0], np.arange(count) / 25, atol=1e-3)


def test_non_utf8_metadata_is_accepted():
    Path("a.avi").write_bytes(
        write_video("a.avi", generate_frames(2)).read_bytes().replace(b"TITLE", b"\xe9t\xe9 1")
    )
    assert len(decode_video(predict_overlay("a.avi"))[0]) == 2


def test_edit_list_is_respected():
    source = write_video("a.mp4", generate_frames(12), times=list(range(-160, 320, 40)))
    assert probe_video(source) == (8, True)
    np.testing.assert_allclose(decode_video(predict_overlay(source))[0], np.arange(8) / 25)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"colorspace": 1, "color_primaries": 1, "color_trc": 1},
        {"colorspace": 6, "color_range": 2},
        {"colorspace": 9, "color_primaries": 9, "color_trc": 18, "pix_fmt": "yuv420p10le"},
        {"codec": "mjpeg"},
        {"codec": "png", "pix_fmt": "rgb24"},
    ],
)
def test_colors_and_color_tags_are_preserved(settings):
    source = write_video("a.mov", np.full((2, 48, 64, 3), GREEN, np.uint8), **settings)
    np.testing.assert_allclose(
        decode_video(predict_overlay(source))[1], decode_video(source)[1].astype(int), atol=2
    )
    run_cli("predict", "w", source, "-o", "blue", "--background", "0,60,250")
    assert decode_video("blue/a.mp4")[1][0, 9, 9].tolist() == pytest.approx([0, 60, 250], abs=3)
    with av.open("out/a.mp4") as file:
        codec = file.streams.video[0].codec_context
        for tag in {"colorspace", "color_primaries", "color_trc"} & set(settings):
            assert getattr(codec, tag) == settings[tag]


@pytest.mark.parametrize(
    ("matrix", "transform"),
    [
        ((1, 0, 0, 1), lambda image: image),
        ((0, 1, -1, 0), lambda image: np.rot90(image, -1)),  # portrait phone video
        ((0, -1, 1, 0), np.rot90),
        ((-1, 0, 0, -1), lambda image: np.rot90(image, 2)),
        ((-1, 0, 0, 1), np.fliplr),
        ((0, 1, 1, 0), np.transpose),
    ],
)
def test_display_matrix_and_aspect_ratio_are_applied(matrix, transform):
    source = write_video("a.mp4", generate_frames(1), sample_aspect_ratio=Fraction(4, 3))
    data = bytearray(source.read_bytes())
    start, (a, b, c, d) = data.index(b"tkhd") + 44, matrix
    data[start : start + 20] = (np.array([a, b, 0, c, d]) << 16).astype(">i4").tobytes()
    source.write_bytes(data)
    run_cli("predict", "w", source, "-o", "out", "--save", "mask", "--save", "overlay")
    expected = transform(generate_frames(1)[0, ..., 0])
    np.testing.assert_array_equal(read_array("out/mask/a.frames/000000.png"), expected)
    np.testing.assert_array_equal(
        decode_video("out/overlay/a.mp4")[1][0, ..., 2] > 170, expected > 0
    )
    with av.open("out/overlay/a.mp4") as file:
        assert float(file.streams.video[0].sample_aspect_ratio) == (3 / 4 if b else 4 / 3)


def test_odd_size_is_padded_only_in_video_output():
    source = write_video("a.mov", generate_frames(2, (31, 45)), "png", pix_fmt="rgb24")
    assert decode_video(predict_overlay(source))[1].shape == (2, 32, 46, 3)
    run_cli("predict", "w", source, "-o", "out")
    np.testing.assert_array_equal(
        read_array("out/a.frames/000001.png")[..., 3], generate_frames(2, (31, 45))[1, ..., 0]
    )


def test_frame_output_resumes_and_removes_stale_frames(engine):
    write_video("a.mp4", generate_frames(6))
    predict = ("predict", "w", "a.mp4", "-o", "out", "--save", "mask")
    run_cli(*predict)
    expected = read_visible_files("out")
    Path("out/a.frames/000004.png").unlink()
    run_cli(*predict)
    assert (engine.calls, read_visible_files("out")) == (7, expected)
    assert predict_files("w", ["a.mp4"], "out", "mask").skipped == [Path("out/a.frames")]

    write_video("a.mp4", generate_frames(2))
    Path("out/a.frames/notes.txt").write_text("mine")
    Path("out/a.frames/000005.png").write_text("corrected")
    assert "000005.png" in get_cli_error(*predict)
    Path("out/a.frames/000005.png").rename("out/a.frames/kept.png")
    run_cli(*predict)
    assert list(read_visible_files("out/a.frames")) == [
        "000000.png",
        "000001.png",
        "kept.png",
        "notes.txt",
    ]


def test_up_to_date_video_is_skipped_and_edited_video_is_kept(engine, monkeypatch):
    source = write_video("a.mov", generate_frames(3))
    assert predict_overlay(source) == predict_overlay(source) and engine.calls == 3
    Path("out/a.mp4").write_text("edited")
    patch_predictor(monkeypatch, ("a", "b", "c"))  # whose default is an overlay
    assert "--overwrite" in get_cli_error("predict", "w", source, "-o", "out")
    assert read_visible_files("out") == {"a.mp4": b"edited"}


@contextmanager
def limit_file_size(size):
    previous_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, previous_limit[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limit)


@pytest.mark.parametrize("missing_fraction", [0.99, 0.5, 0.02, 0.0001])
def test_write_failure_leaves_no_file(missing_fraction):
    size = (
        Path(predict_overlay(write_video("a.mp4", generate_frames(20), audio_codec="aac")))
        .stat()
        .st_size
    )
    with limit_file_size(int(size * (1 - missing_fraction))):
        result = predict_files("w", ["a.mp4"], "full", "overlay")
    assert "File too large" in result.problems[0] and "full/a.mp4" in result.problems[0]
    assert not result.written and not list(Path("full").iterdir())


def test_unsupported_video_options_are_reported():
    predict = ("predict", "w", write_video("a.mp4", generate_frames(1)), "-o", "out")
    assert "--save coco requires images" in get_cli_error(*predict, "--save", "coco")
    assert "Omit --crop" in get_cli_error(*predict, "--crop", "--background", "red")
