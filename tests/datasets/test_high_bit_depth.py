"""A high-bit-depth COCO dataset, through training to each prediction path."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from pycocotools import mask as coco_masks

from fineseg import load
from fineseg.utils.stack import import_stack
from toys import (
    UDUN,
    evaluate_with_cli,
    generate_sample,
    get_cli_error,
    read_array,
    run_cli,
    save_image,
)

LOW, STEP = 600, 10


@pytest.fixture
def coco_samples(tmp_path, monkeypatch):
    """Write 16-bit images with values from 600 to 3150. Return the 8-bit images and labels."""
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    document = {"images": [], "annotations": [], "categories": [{"id": 3, "name": "disc"}]}
    samples = [generate_sample(seed) for seed in range(6)]
    for index, (image, ids) in enumerate(samples):
        image[:6, :6], image[-6:, -6:] = 0, 255
        tifffile.imwrite(f"data/{index}.tif", LOW + STEP * image.astype(np.uint16))
        rle = coco_masks.encode(np.asfortranarray(ids))
        rle["counts"] = rle["counts"].decode()
        size = dict(zip(("height", "width"), ids.shape, strict=True))
        document["images"].append({"id": index, "file_name": f"{index}.tif", **size})
        document["annotations"].append({"image_id": index, "category_id": 3, "segmentation": rle})
    Path("data/labels.json").write_text(json.dumps(document))
    return samples


def test_sample_holds_only_its_own_shapes(coco_samples):
    import_stack()
    from fineseg.datasets import FolderDataset

    steps = [{"type": "LoadImageFromFile"}, {"type": "LoadAnnotations"}]
    dataset = FolderDataset(
        ["train", "val"], data_root="data", pipeline=steps, value_range=(LOW, LOW + 255 * STEP)
    )
    assert not dataset.data_list  # workers share the serialized list instead
    for index, (image, ids) in enumerate(coco_samples):
        sample = dataset[index]
        np.testing.assert_array_equal(sample["img"][..., ::-1], image)
        np.testing.assert_array_equal(sample["gt_seg_map"], ids)
        assert len(pickle.dumps(sample["mask"])) < Path("data/labels.json").stat().st_size / 2


def test_weights_store_the_value_range(coco_samples, torchscript_exporter):
    Path("toy.py").write_text(UDUN)
    with torch.enable_grad():
        training_options = ("--steps", 15, "--size", 64, "--batch", 2)
        run_cli("train", "toy.py", "--data", "data", *training_options, "--work-dir", "run")
    weights = "run/final.safetensors"
    predictor = load(weights, engine="torch")
    assert tuple(predictor.description.preprocessing.value_range) == (LOW, LOW + 255 * STEP)
    assert tuple(predictor.description.classes) == ("background", "disc")
    expected = predictor(save_image(Path("8bit.png"), coco_samples[0][0]))
    assert np.ptp(expected) > 20
    np.testing.assert_array_equal(predictor("data/0.tif"), expected)
    np.testing.assert_array_equal(predictor(tifffile.imread("data/0.tif")), expected)
    run_cli("export", weights, "-o", "toy.onnx")
    run_cli("predict", "toy.onnx", "data/0.tif", "-o", "out", "--save", "soft")
    np.testing.assert_allclose(read_array("out/0.png").astype(int), expected, atol=2)
    assert (
        len(evaluate_with_cli(weights, "--data", "data", "--report", "report.html")["images"]) == 1
    )
    assert "600 3150" in get_cli_error("test", weights, "--data", "data", "--range", 0, 4095)
