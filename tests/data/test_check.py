import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import fineseg
from fineseg.apis.check import SplitStats
from fineseg.cli import main
from fineseg.data.pairing import Sample
from fineseg.data.scan import scan_dataset
from fineseg.data.splits import THUMBNAIL_SIZE, ImageFingerprint, find_duplicates
from fineseg.errors import UserError
from fineseg.io.image import read_image
from fineseg.visualization.palette import get_default_palette

TRAIN = {"image_dir": "data/train/im", "mask_dir": "data/train/gt"}
VAL = {"image_dir": "data/val/im", "mask_dir": "data/val/gt"}
SCAN_PROBLEMS = [
    r"no-mask\.jpg has no mask\. Add",
    r"no-photo\.png has no image\. Add",
    r"twice\.png has the same stem as twice\.jpg",
    r"text\.jpg is not an image",
    r"small\.png is 60×48, but .*small\.jpg is 120×96\. Save the mask at",
    r"turned\.png is 96×120, .*Width and height are swapped",
]
CHECK_ONLY_PROBLEMS = [r"cut\.jpg is truncated", r"stray\.png contains 9, out of range"]


@pytest.fixture
def invalid_dataset(add_pair, data_root):
    def add(name, values=(0, 1, 2)):
        return add_pair(name, values)

    add("good")
    add("no-mask")[1].unlink()
    add("no-photo")[0].unlink()
    shutil.copy(add("twice")[0], data_root / "im/twice.png")
    add("text")[0].write_text("text")
    Image.new("L", (60, 48)).save(add("small")[1])
    Image.new("L", (96, 120)).save(add("turned")[1])
    truncated = add("cut")[0]
    truncated.write_bytes(truncated.read_bytes()[:-300])
    add("stray", (0, 9))
    return data_root


def test_scan_reports_problems_without_decoding_images(invalid_dataset):
    with pytest.raises(UserError) as exc_info:
        scan_dataset(invalid_dataset).require_valid()
    assert str(exc_info.value).count("\n  - ") == len(SCAN_PROBLEMS)
    assert [
        pattern for pattern in SCAN_PROBLEMS if not re.search(pattern, str(exc_info.value))
    ] == []


def test_check_reports_each_problem_once_and_fails(invalid_dataset, tmp_path):
    with pytest.raises(SystemExit) as exc_info:
        main(
            [
                "check",
                str(invalid_dataset),
                "--classes",
                "a,b,c",
                "--sheet",
                str(tmp_path / "s.png"),
            ]
        )
    assert exc_info.value.code.startswith("fineseg: 8 problems:")
    assert [
        pattern
        for pattern in SCAN_PROBLEMS + CHECK_ONLY_PROBLEMS
        if not re.search(pattern, exc_info.value.code)
    ] == []


def test_check_output_for_valid_dataset(add_pair, data_root, tmp_path, capsys, monkeypatch):
    add_pair("a", (0, 0, 1, 3), **TRAIN)
    add_pair("b", (1, 2), **VAL)
    monkeypatch.chdir(tmp_path)
    main(["check", "data", "--classes", "sky,road,car", "--json", "check.json"])
    actual, quarter = json.loads((tmp_path / "check.json").read_text()), 96 * 30
    assert actual["classes"] == ["sky", "road", "car"]
    assert actual["splits"] == {
        "train": {"pairs": 1, "pixels": [2 * quarter, quarter, 0], "ignored_pixels": quarter},
        "val": {"pairs": 1, "pixels": [0, 2 * quarter, 2 * quarter], "ignored_pixels": 0},
    }
    out, err = capsys.readouterr()
    table = "class train val sky 50.00% none road 25.00% 50.00% car none 50.00% (no class) 25.00%"
    assert table in " ".join(out.split())
    assert "no validation image contains sky" in out
    assert out.endswith("No problems found.\n") and not err
    sheet = read_image(tmp_path / "fineseg-check.png")
    assert [tuple(sheet[100, x]) for x in (550, 800, 940)] == [*get_default_palette(2), (0, 0, 0)]


def test_check_does_not_write_into_data_root(add_pair, data_root, tmp_path, monkeypatch):
    add_pair("a")
    add_pair("b")
    before = set(data_root.rglob("*"))
    monkeypatch.chdir(data_root)
    monkeypatch.setenv("FINESEG_CACHE", str(tmp_path / "cache"))
    main(["check", "."])
    assert (tmp_path / "cache" / "fineseg-check.png").exists()
    with pytest.raises(SystemExit, match=r"a\.png is inside \., which fineseg never writes to"):
        main(["check", ".", "--sheet", "gt/a.png"])
    with pytest.raises(SystemExit, match=r"End its name with \.png"):
        main(["check", ".", "--sheet", "../sheet.jpg"])
    assert set(data_root.rglob("*")) == before


def test_duplicates_exclude_adjacent_frames(add_pair, data_root):
    original = Image.fromarray(read_image(add_pair("original", **TRAIN)[0]))
    add_pair("other", **VAL)
    shutil.copy(data_root / "train/im/original.jpg", add_pair("copied", (0, 255, 0), **VAL)[0])
    original.save(add_pair("saved-again", **VAL)[0], quality=85)
    image_path, mask = add_pair("enlarged", **VAL)
    original.resize((240, 192)).save(image_path, quality=90)
    Image.new("L", (240, 192)).save(mask)

    Image.fromarray(np.roll(original, 1, axis=1)).save(add_pair("panned", **VAL)[0], quality=95)
    original.putpixel((50, 50), (255, 255, 255))
    original.save(add_pair("fixed-camera", (0, 0, 255), **VAL)[0], quality=95)

    with pytest.raises(SystemExit) as exc_info:
        main(["check", str(data_root), "--sheet", str(data_root.parent / "s.png")])
    problems = exc_info.value.code
    actual = re.findall(r"([\w-]+)\.jpg is in the val split.*original\.jpg.*Remove one", problems)
    assert actual == ["copied", "enlarged", "saved-again"] and problems.count("\n") == 3


def test_near_duplicates_among_fixed_camera_frames():
    rng = np.random.default_rng(0)
    scene = rng.integers(50, 200, THUMBNAIL_SIZE**2)

    def make_fingerprint(name, thumbnail):
        return ImageFingerprint(
            Sample(name, name), (9, 9, 3), hash(name), 0, thumbnail.astype(np.int16)
        )

    def make_frame():
        return scene + np.roll(np.pad(rng.integers(-40, 40, 9), (0, 1015)), rng.integers(1024))

    train = [make_fingerprint(f"old{i}", make_frame()) for i in range(3000)]
    resaved = [
        item.thumbnail + rng.normal(0, 0.4, THUMBNAIL_SIZE**2).round() for item in train[::60]
    ]
    val = [make_fingerprint(f"copy{i}", item) for i, item in enumerate(resaved)]
    val += [make_fingerprint(f"new{i}", make_frame()) for i in range(50)]
    actual = [line.split()[0] for line in find_duplicates(train, val)]
    assert actual == [f"copy{i}" for i in range(50)]


def test_check_runs_without_opencv_and_torch(add_pair, data_root, tmp_path):
    add_pair("a", (0, 1, 2))
    add_pair("b", (0, 1, 2))
    script = (
        "import sys; sys.modules.update(cv2=None, torch=None); import fineseg.cli as c; c.main()"
    )
    command = [sys.executable, "-c", script, "check", data_root, "--sheet", tmp_path / "s.png"]
    assert "No problems found." in subprocess.check_output(command, text=True)


def test_check_dataset_returns_statistics_and_problems(add_pair, data_root, tmp_path, capsys):
    train_image, _ = add_pair("a", (0, 0, 1, 3), **TRAIN)
    add_pair("b", (1, 2), **VAL)
    options = {"classes": ["sky", "road", "car"], "sheet": str(tmp_path / "sheet.png")}
    result = fineseg.check_dataset(str(data_root), **options)
    assert repr(result) == "CheckResult(train=1, val=1, classes=3, problems=0)"
    train, quarter = result.splits["train"], 96 * 30
    assert train == SplitStats([train_image], [2 * quarter, quarter, 0], quarter)
    assert result.sheet.is_file() and not result.is_binary

    add_pair("no-mask", **TRAIN)[1].unlink()
    (problem,) = fineseg.check_dataset(data_root, **options).problems
    assert "no-mask.jpg has no mask" in problem
    with pytest.raises(UserError, match="is not a directory"):
        fineseg.check_dataset(tmp_path / "missing", **options)
    assert capsys.readouterr() == ("", "")
