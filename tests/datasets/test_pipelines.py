import numpy as np
import pytest
from mmcv.transforms import Compose
from mmseg.registry import DATASETS

from fineseg.data.label_schema import LabelSchema
from fineseg.datasets import LoadLabels, RandomTrim
from fineseg.errors import UserError
from fineseg.utils.stack import import_stack
from toys import generate_sample, read_array, save_image, write_split

import_stack()


def make_results(seed, size=(60, 90)):
    np.random.seed(seed)
    ids = generate_sample(seed, size)[1]
    return {
        "img": np.dstack([ids * 255] * 3),
        "gt_seg_map": ids,
        "gt_soft_mask": ids * 255,
        "seg_fields": ["gt_seg_map", "gt_soft_mask"],
    }


def build_dis5k(root, *steps):
    return DATASETS.build({"type": "DIS5KDataset", "data_root": str(root), "pipeline": steps})


def test_mmseg_pipeline_loads_binary_labels_and_pads_with_255(tmp_path):
    write_split(tmp_path / "DIS-TR", 1)
    names = ("LoadImageFromFile", "LoadAnnotations")
    dataset = build_dis5k(
        tmp_path, *({"type": name} for name in names), {"type": "Pad", "size": (100, 80)}
    )
    expected = np.full((80, 100), 255)
    expected[:72, :96] = read_array(tmp_path / "DIS-TR" / "gt" / "1#Toy#0.png") // 255
    np.testing.assert_array_equal(dataset[0]["gt_seg_map"], expected)


def test_missing_data_and_size_mismatch_raise(tmp_path):
    with pytest.raises(UserError, match=r"DIS-TR/im holds no images"):
        build_dis5k(tmp_path)
    write_split(tmp_path / "DIS-TR", 2)
    mask = save_image(tmp_path / "DIS-TR" / "gt" / "1#Toy#0.png", np.zeros((5, 6), np.uint8))
    with pytest.raises(UserError, match=r"1#Toy#0.png is 6×5, but its image is 96×72"):
        build_dis5k(tmp_path, {"type": "LoadPhoto"}, {"type": "LoadMask"})[0]
    mask.unlink()
    with pytest.raises(UserError, match=r"need a mask.*\n.*1#Toy#0.jpg"):
        build_dis5k(tmp_path)


def test_label_map_and_out_of_range_ids(tmp_path):
    path = save_image(tmp_path / "a.png", np.uint8([[0, 1, 2, 3, 255]]))
    results = {"seg_map_path": path, "mask": path, "labelling": LabelSchema.from_classes("abc")}
    loaded = LoadLabels()({**results, "label_map": {3: 255}})
    assert loaded["gt_seg_map"].tolist() == [[0, 1, 2, 255, 255]]
    with pytest.raises(UserError, match=r"a.png contains 3, out of range for 3 classes"):
        LoadLabels()(results)


def test_random_trim_removes_at_most_an_eighth():
    sizes = np.array(
        [RandomTrim()(make_results(seed, (64, 80)))["img_shape"] for seed in range(100)]
    )
    assert sizes.min(0).tolist() == [56, 70]
    assert sizes.max(0).tolist() == [64, 80]


@pytest.mark.parametrize("seed", range(8))
def test_geometric_transforms_keep_labels_aligned(seed):
    steps = [
        RandomTrim(),
        {"type": "SoftResize", "scale": (131, 77)},
        {"type": "RandomCrop", "crop_size": (70, 110)},
        {"type": "RandomFlip", "prob": 0.5},
    ]
    results = Compose(steps)(make_results(seed))
    soft, labels = results["gt_soft_mask"], results["gt_seg_map"]
    assert np.abs(results["img"][..., 0].astype(int) - soft).max() <= 1
    assert len(np.unique(soft)) > 10
    assert ((soft > 128) != labels).mean() < 0.015
