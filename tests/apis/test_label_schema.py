"""`check`, `train`, `test` and `score` read the same mask files through the same label schema."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fineseg.data.pairing import DataOptions
from fineseg.data.scan import scan_dataset
from fineseg.datasets.transforms import LoadMask
from fineseg.errors import UserError
from fineseg.io import mask as mask_io
from fineseg.io.image import write_png
from fineseg.scoring import score_folder
from toys import evaluate_with_cli, generate_sample, get_cli_error, save_image

CLASS_IDS = np.zeros((48, 64), np.uint8)
CLASS_IDS[10:20, 10:30], CLASS_IDS[30:38, 40:52] = 1, 2  # 200 and 96 pixels
BINARY_IDS = np.minimum(CLASS_IDS, 1)
IDS_WITH_IGNORE_INDEX = np.where(np.arange(64) >= 56, np.uint8(255), BINARY_IDS)
PALETTE = [(0, 0, 0), (128, 0, 0), (0, 128, 0)]
MANY_IDS = np.full((48, 64), 255, np.uint8)  # 100 separate regions, beside the ignore index
MANY_IDS[:40, :40] = np.kron(np.arange(1, 101).reshape(10, 10), np.pad(np.ones((2, 2)), 1))


def write_dataset(masks, palette=None):
    """Write one sample per mask. Each prediction covers the 200 pixels of class 1."""
    for index, mask in enumerate(masks):
        save_image(Path(f"data/im/{index}.png"), generate_sample(index, (48, 64))[0])
        write_png(Path(f"data/gt/{index}.png"), mask, palette)
        save_image(Path(f"predictions/{index}.png"), (CLASS_IDS == 1) * np.uint8(255))


@pytest.mark.parametrize(
    ("mask", "classes", "label_map"),
    [
        (BINARY_IDS, [], None),
        (BINARY_IDS * 255, [], None),
        (255 - BINARY_IDS * 255, ["paper=white", "ink=black"], None),
        (255 - BINARY_IDS * 255, [], "background:255,255,255::\nink:0,0,0::"),
        (CLASS_IDS, ["foreground"], None),
        (IDS_WITH_IGNORE_INDEX, ["foreground"], None),
    ],
)
def test_check_train_and_score_read_the_same_foreground(mask, classes, label_map):
    write_dataset([mask] * 2)
    if label_map:
        Path("data/labelmap.txt").write_text(label_map)
    scan = scan_dataset("data", DataOptions(classes)).require_valid()
    assert scan.count_class_pixels(scan.splits.train)[1] == 2 * 296
    path = scan.splits.train[0].mask
    sample = LoadMask()({"seg_map_path": path, "mask": path, "labelling": scan.label_schema})
    np.testing.assert_array_equal(sample["gt_seg_map"], BINARY_IDS)
    assert score_folder("predictions", "data/gt", classes=classes).mean["IoU"] == 200 / 296


@pytest.mark.parametrize(
    "masks",
    [
        [BINARY_IDS * 255] * 30 + [IDS_WITH_IGNORE_INDEX],
        [BINARY_IDS, BINARY_IDS * 2],
        [MANY_IDS] * 2,
    ],
    ids=["last mask only", "one id per mask", "100 ids"],
)
def test_score_rejects_masks_that_check_infers_as_multi_class(masks):
    write_dataset(masks)
    assert not scan_dataset("data").label_schema.is_binary
    with pytest.raises(UserError, match="contain several classes"):
        score_folder("predictions", "data/gt")


def test_score_uses_the_class_list_of_the_dataset():
    write_dataset([CLASS_IDS] * 2)
    Path("data/class_names.txt").write_text("background\ncat\ndog")
    result = score_folder("data/gt", "data/gt")
    pixel_counts = {
        name: scores["pixels"] for name, scores in result.compute_class_scores().items()
    }
    assert pixel_counts == {"background": 5552, "cat": 400, "dog": 192}
    assert scan_dataset("data").label_schema.classes == tuple(pixel_counts)


def test_score_decodes_each_binary_mask_once(monkeypatch):
    write_dataset([np.dstack([BINARY_IDS * 255] * 3)] * 3)
    opened_paths, open_image = [], mask_io.open_image_file
    monkeypatch.setattr(
        mask_io, "open_image_file", lambda path: opened_paths.append(path) or open_image(path)
    )
    score_folder("predictions", "data/gt")
    assert sum(path.parent.name == "gt" for path in opened_paths) == 3


@pytest.mark.parametrize(("mask", "palette"), [(IDS_WITH_IGNORE_INDEX, None), (CLASS_IDS, PALETTE)])
def test_test_and_score_merge_classes_identically(udun_run, mask, palette):
    write_dataset([mask] * 2, palette)
    assert "--classes foreground" in get_cli_error("test", udun_run.weights, "--data", "data")
    options = ("--data", "data", "--classes", "foreground", "--out", "maps")
    test_iou = evaluate_with_cli(udun_run.weights, *options)["mean"]["IoU"]
    predicted = np.array([Image.open(path) for path in Path("maps").glob("*.png")]) > 127
    expected = (predicted & (BINARY_IDS > 0)).sum() / (predicted | (BINARY_IDS > 0)).sum()
    assert test_iou == pytest.approx(expected, abs=1e-3) and expected > 0
    assert score_folder("maps", "data/gt", classes=["foreground"]).mean["IoU"] == test_iou
