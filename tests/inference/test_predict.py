"""The outputs of `predict`, and its protection of existing files."""

import errno
import io
import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fineseg as library
from fineseg.errors import UserError
from fineseg.inference.batch import predict_files
from standins import build_stub_predictor, patch_predictor, read_visible_files
from toys import generate_sample, get_cli_error, read_array, run_cli, save_image

IMAGE = np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8)
PROBABILITY_MAP = IMAGE[..., 0]
PREDICT = ("predict", "w", "in", "-o", "out")


@pytest.fixture(autouse=True)
def engine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_image(tmp_path / "in" / "a.png", IMAGE)
    return patch_predictor(monkeypatch)


def save_input_images(count):
    for index in range(count):
        save_image(Path(f"in/{index}.png"), np.roll(IMAGE, index + 1, axis=0))


def build_save_options(*kinds):
    return [argument for kind in kinds for argument in ("--save", kind)]


def test_predict_with_trained_models(udun_run, mpdnet_run, monkeypatch, capsys):
    monkeypatch.setattr("fineseg.inference.batch.load", library.load)
    image, target = generate_sample(200)
    save_image(Path("in/a.png"), image)
    model = library.load(udun_run.weights, engine="torch")
    assert ((model(image) > 127) == target).mean() > 0.97
    run_cli("predict", udun_run.weights, "in", "-o", "out", "--engine", "torch", "--threads", 1)
    np.testing.assert_array_equal(read_array("out/a.png")[..., 3], model(image))
    assert f"Predicting with {model.engine.summary}." in capsys.readouterr().err
    assert "no device 'cuda:99'" in get_cli_error(
        "predict", udun_run.weights, "in", "-o", "out", "--device", "cuda:99"
    )

    image, target = generate_sample(7, (360, 480), classes=3)
    save_image(Path("in/a.png"), image)
    run_cli(
        "predict",
        mpdnet_run.weights,
        "in",
        "-o",
        "out",
        "--engine",
        "torch",
        *build_save_options("mask"),
    )
    assert (read_array("out/a.png") == target).mean() > 0.93
    regions = library.load(mpdnet_run.weights, engine="torch").regions(image)
    assert {region.name for region in regions[:3]} == {"ground", "yellow", "blue"}
    assert all(0.6 < region.confidence <= 1 for region in regions[:3])


def test_multiple_kinds_share_one_forward_pass(engine):
    kinds = ("soft", "mask", "cutout", "overlay")
    run_cli(*PREDICT, *build_save_options(*kinds, "mask", "coco"))
    assert engine.calls == 1
    combined = read_visible_files("out")
    assert set(combined) == {"annotations.json", *(f"{kind}/a.png" for kind in kinds)}
    for kind in kinds:
        assert predict_files("w", ["in"], kind, kind).written == [Path(kind, "a.png")]
        assert read_visible_files(kind) == {"a.png": combined[f"{kind}/a.png"]}
    np.testing.assert_array_equal(read_array("soft/a.png"), PROBABILITY_MAP)
    np.testing.assert_array_equal(read_array("mask/a.png"), 255 * (PROBABILITY_MAP >= 128))
    np.testing.assert_array_equal(read_array("cutout/a.png")[..., 3], PROBABILITY_MAP)
    alpha = 0.6 * PROBABILITY_MAP[..., None] / 255
    tinted = (1 - alpha) * IMAGE + alpha * (0, 220, 255)
    np.testing.assert_allclose(read_array("overlay/a.png"), tinted, atol=1.5)


def test_multiclass_model_saves_overlay_or_palette_mask(monkeypatch):
    patch_predictor(monkeypatch, ("a", "two\nlines", "c"))
    run_cli(*PREDICT)
    expected = build_stub_predictor(("a", "two lines", "c")).predict(IMAGE).overlay()
    np.testing.assert_array_equal(read_array("out/a.png"), expected)
    run_cli(*PREDICT, "--save", "mask")
    np.testing.assert_array_equal(read_array("out/a.png"), PROBABILITY_MAP // 100)
    assert Image.open("out/a.png").getpalette()[:6] == [50, 90, 200, 240, 60, 50]
    for arguments in (
        build_save_options("cutout"),
        build_save_options("soft"),
        ["--crop"],
        ["--background", "red"],
    ):
        assert "Use --save mask or --save overlay" in get_cli_error(*PREDICT, *arguments)
    assert "--threshold requires a binary model" in get_cli_error(
        *PREDICT, *build_save_options("mask"), "--threshold", 0.3
    )


def test_threshold_defaults_to_metadata(monkeypatch):
    patch_predictor(monkeypatch, threshold=0.2)
    for arguments, highest_background in (((), 51), (("--threshold", 0.9), 229)):
        run_cli(*PREDICT, "--save", "mask", *arguments)
        np.testing.assert_array_equal(
            read_array("out/a.png"), 255 * (highest_background < PROBABILITY_MAP)
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--save mask --threshold 128", "out of range"),
        ("--save mask --threshold nan", "out of range"),
        ("--threshold 0.3", "add --save mask or --save coco"),
        ("--save mask --crop", "add --save cutout"),
        ("--save overlay --background red", "add --save cutout"),
        ("--range 9 3", "not two increasing numbers"),
        ("--save mask --format jpg", "--format has no effect on --save mask"),
        ("-o w/results", "w is a file"),
    ],
)
def test_invalid_options_raise_before_loading(arguments, message, monkeypatch):
    monkeypatch.setattr("fineseg.inference.batch.load", None)
    assert message in get_cli_error(*PREDICT, *arguments.split())


def test_crop_keeps_soft_edge_in_all_formats():
    image = np.full((100, 120, 3), (0, 90, 90), np.uint8)
    image[19:61, 29:91, 0], image[20:60, 30:90, 0], image[90, 110, 0] = 40, 255, 60
    save_image(Path("in/a.png"), image)
    run_cli(*PREDICT, "--crop")
    np.testing.assert_array_equal(read_array("out/a.png")[..., 3], image[19:61, 29:91, 0])
    run_cli(*PREDICT, "--crop", "--format", "webp")
    np.testing.assert_array_equal(read_array("out/a.webp")[..., 3], image[19:61, 29:91, 0])
    run_cli(*PREDICT, "--format", "jpeg", *build_save_options("cutout", "mask"))
    assert Image.open("out/cutout/a.jpg").format == "JPEG" and Path("out/mask/a.png").exists()
    actual = read_array("out/cutout/a.jpg")[[0, 40], [0, 60]]
    np.testing.assert_allclose(actual, [(255, 255, 255), (255, 90, 90)], atol=3)

    model = build_stub_predictor()
    assert model.cutout(image, crop=True, threshold=0.2).shape == (72, 82, 4)
    for background in ("blue", "blur", "in/a.png"):
        cropped = model.cutout(image, background, crop=True)
        np.testing.assert_array_equal(cropped[1:-1, 1:-1], image[20:60, 30:90])
    assert model.cutout(image * 0, crop=True).shape == (100, 120, 4)


def test_predictor_input_types():
    model, data = build_stub_predictor(), Path("in/a.png").read_bytes()
    with Path("in/a.png").open("rb") as file:
        for image in ("in/a.png", data, io.BytesIO(data), file, Image.fromarray(IMAGE), IMAGE):
            np.testing.assert_array_equal(model(image), PROBABILITY_MAP)
    for invalid_input in (None, 3, ["in/a.png"], io.StringIO("text"), b"text", IMAGE[None]):
        with pytest.raises(UserError, match=r"not an image"):
            model(invalid_input)
    with pytest.raises(UserError, match="Cannot save as 'masks'"):
        predict_files("w", ["in"], "out", "masks")


def test_value_range_defaults_to_metadata(monkeypatch):
    patch_predictor(monkeypatch, value_range=[1000, 3550])
    save_image(Path("in/a.png"), 1000 + 10 * PROBABILITY_MAP.astype(np.uint16))
    run_cli(*PREDICT, "--save", "soft")
    np.testing.assert_array_equal(read_array("out/a.png"), PROBABILITY_MAP)
    run_cli(*PREDICT, "--save", "soft", "--range", 1000, 2275)
    np.testing.assert_array_equal(
        read_array("out/a.png"), np.minimum(255, 2 * PROBABILITY_MAP.astype(int))
    )


def test_nested_rotated_and_invalid_inputs():
    exif = Image.Exif()
    exif[0x0112] = 6
    Path("in/deep er").mkdir()
    Image.fromarray(np.rot90(IMAGE)).save("in/deep er/été #1.v2.PNG", exif=exif)
    Path("in/broken.jpg").write_text("no image")
    Path("in/._a.png").write_text("a resource fork")
    for _ in range(2):  # the second run must not treat earlier outputs as inputs
        message = get_cli_error("predict", "w", "in", "in/../in/a.png", "gone.jpg", "-o", "in/out")
        assert "broken.jpg" in message and "gone.jpg does not exist" in message
    actual = read_visible_files("in/out")
    assert actual == dict.fromkeys(["a.png", "deep er/été #1.v2.png"], actual["a.png"])


def test_skipped_files_and_pages_are_reported(capsys):
    Image.fromarray(IMAGE).save("in/b.ppm")
    Image.fromarray(IMAGE).save(
        "in/stack.tif", save_all=True, append_images=[Image.new("L", (5, 5))]
    )
    for name in ("x.CR2", "y.cr2", "notes.txt", ".DS_Store"):
        Path("in", name).write_text("other")
    run_cli(*PREDICT)
    stderr = capsys.readouterr().err
    assert "Skipped 3 files in in (not an image or video): 2 .cr2, 1 .txt." in stderr
    assert "Only the first page or frame was predicted in 1 file" in stderr
    assert "stack.tif has 2" in stderr
    assert list(read_visible_files("out")) == ["a.png", "b.png", "stack.png"]


@pytest.mark.parametrize("arguments", [(), ("--save", "mask"), ("--save", "coco")])
def test_user_files_require_overwrite_before_loading(arguments, monkeypatch):
    save_input_images(2)
    save_image(Path("out/a.png"), PROBABILITY_MAP)
    Path("out/annotations.json").write_text("{}")
    user_files = read_visible_files("out")
    with monkeypatch.context() as patch:
        patch.setattr("fineseg.inference.batch.load", None)
        assert "--overwrite" in get_cli_error(*PREDICT, *arguments)
    assert read_visible_files("out") == user_files
    run_cli(*PREDICT, *arguments, "--overwrite")
    assert (
        len([name for name in user_files if read_visible_files("out")[name] != user_files[name]])
        == 1
    )


def test_edited_output_is_not_replaced():
    run_cli(*PREDICT)
    corrected = save_image(Path("out/a.png"), PROBABILITY_MAP).read_bytes()
    assert "out/a.png" in get_cli_error(*PREDICT)
    assert Path("out/a.png").read_bytes() == corrected


def test_output_collisions_are_rejected():
    before = read_visible_files("in")
    assert "would overwrite the input" in get_cli_error(
        "predict", "w", "in", "-o", "in", "--overwrite"
    )
    message = get_cli_error(
        *PREDICT, "--background", save_image(Path("out/a.png"), IMAGE), "--overwrite"
    )
    assert "would overwrite the input out/a.png" in message
    assert read_visible_files("in") == read_visible_files("out") == before
    save_image(Path("in/A.jpg"), IMAGE)
    save_image(Path("in/b.jpg"), IMAGE)
    assert get_cli_error("predict", "w", "in", "-o", "new").count("would both be saved as") == 1
    assert list(read_visible_files("new")) == ["b.png"]


def test_outputs_in_input_directory_are_not_inputs():
    save_image(Path("here/a.jpg"), IMAGE)
    assert predict_files("w", ["here"], "here").written == [Path("here/a.png")]
    again = predict_files("w", ["here"], "here")
    assert (again.skipped, again.written, again.problems) == ([Path("here/a.png")], [], [])


def test_predict_files_logs_and_prints_nothing(caplog, capsys):
    caplog.set_level("INFO", "fineseg")
    result = library.predict_files("w", "in", "out")
    assert repr(result) == "<PredictFilesResult: 1 written, 0 skipped, 0 notes, 0 problems>"
    assert caplog.messages == ["Predicting with the red channel, on the CPU."]
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("kind", ["mask", "soft", "cutout", "overlay"])
def test_prediction_save_writes_the_same_bytes_as_predict_files(kind):
    (expected,) = predict_files("w", "in", "out", kind).written
    build_stub_predictor().predict("in/a.png").save("saved.png", kind)
    assert Path("saved.png").read_bytes() == expected.read_bytes()


def test_only_stale_outputs_are_recomputed(engine, capsys):
    def count_backend_calls(*arguments):
        engine.calls = 0
        run_cli(*PREDICT, *arguments)
        return engine.calls

    save_input_images(2)
    assert (count_backend_calls(), count_backend_calls()) == (3, 0)
    assert "Skipped 3 results" in capsys.readouterr().err
    original_stat = Path("in/a.png").stat()
    save_image(Path("in/a.png"), IMAGE[::-1])
    os.utime("in/a.png", ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    Path("out/0.png").unlink()
    assert count_backend_calls() == 2
    np.testing.assert_array_equal(read_array("out/a.png")[..., 3], PROBABILITY_MAP[::-1])
    Path("w").write_text("trained further")
    assert count_backend_calls() == 3
    engine.summary = "another precision"
    assert (
        count_backend_calls(),
        count_backend_calls("--overwrite"),
        count_backend_calls("--own-scale"),
        count_backend_calls("--crop"),
    ) == (3, 3, 3, 3)
    for intensity in (0, 9):
        save_image(Path("wall.png"), np.full((4, 4), intensity, np.uint8))
        assert (
            count_backend_calls("--background", "wall.png"),
            count_backend_calls("--background", "wall.png"),
        ) == (3, 0)


@pytest.mark.parametrize(
    ("stop_signal", "status"), [(signal.SIGINT, "130"), (signal.SIGTERM, "143")]
)
def test_interrupted_run_cleans_up_and_resumes(stop_signal, status, engine):
    save_input_images(40)
    arguments = (*build_save_options("cutout", "coco"), "--threads", 1)
    run_cli("predict", "w", "in", "-o", "whole", *arguments)
    engine.calls, once = 0, threading.Lock()

    def signal_after_five_calls():
        if engine.calls >= 5 and once.acquire(blocking=False):
            signal.pthread_kill(threading.main_thread().ident, stop_signal)
            time.sleep(0.05)

    engine.on_call = signal_after_five_calls
    previous_handler = signal.signal(
        signal.SIGTERM, lambda *_: pytest.fail("SIGTERM is not handled")
    )
    with pytest.raises(SystemExit, match=status):
        run_cli(*PREDICT, *arguments)
    signal.signal(signal.SIGTERM, previous_handler)
    assert 5 <= len(read_visible_files("out")) == engine.calls < 41
    assert not list(Path("out").rglob("*partial*"))
    run_cli(*PREDICT, *arguments)
    assert (engine.calls, read_visible_files("out")) == (41, read_visible_files("whole"))


def test_full_disk_aborts_the_run(engine, monkeypatch):
    def raise_disk_full(path, _):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    save_input_images(30)
    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    assert "Free some disk space" in get_cli_error(*PREDICT, "--threads", 1)
    assert engine.calls <= 2 and not list(Path("out").iterdir())


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("CUDA out of memory. Tried 2 GiB")])
def test_out_of_memory_error_message(error, engine):
    def raise_error():
        raise error

    engine.on_call = raise_error
    assert "Out of memory while predicting in/a.png" in get_cli_error(*PREDICT)


def test_concurrency_reaches_backend_in_flight(engine):
    save_input_images(5)
    engine.in_flight, engine.on_call = 6, threading.Barrier(6, timeout=20).wait
    assert len(predict_files("w", ["in"], "out", threads=1).written) == 6
