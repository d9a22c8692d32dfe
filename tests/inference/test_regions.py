import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from pycocotools.coco import COCO
from skimage.measure import label

from fineseg.data.pairing import DataOptions
from fineseg.data.scan import scan_dataset
from standins import build_stub_predictor, patch_predictor
from toys import run_cli, save_image

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def generate_noise_image(seed):
    """Return multi-scale noise with single pixels, diagonal contacts, holes and full columns."""
    rng = np.random.default_rng(seed)
    height, width = rng.choice([1, 2, 9, 40, 61], 2, p=[0.05, 0.05, 0.2, 0.35, 0.35])
    cell_size = rng.choice([1, 2, 5])
    coarse = rng.integers(0, 256, (-(-height // cell_size), -(-width // cell_size), 3), np.uint8)
    return cv2.resize(coarse, (width, height))


def compute_polygon_area(polygon):
    x, y = polygon.T
    return abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2


def test_regions_of_ring_and_inner_pixel():
    image = np.zeros((12, 14, 3), np.uint8)
    image[1:10, 2:12], image[3:8, 4:9], image[5, 6], image[1, 2:12] = 255, 0, 153, 204
    ring, island = build_stub_predictor().regions(image)
    assert (ring.name, ring.class_id, ring.box, ring.area) == ("thing", 1, (2, 1, 10, 9), 65)
    assert ring.confidence == pytest.approx((55 + 10 * 0.8) / 65)
    assert sorted(ring.outline.tolist()) == [[2, 1], [2, 10], [12, 1], [12, 10]]
    assert [sorted(hole.tolist()) for hole in ring.holes] == [[[4, 3], [4, 8], [9, 3], [9, 8]]]
    assert (island.box, island.confidence, island.holes) == ((6, 5, 1, 1), 0.6, [])
    assert len(build_stub_predictor().regions(image, threshold=0.7)) == 1
    assert build_stub_predictor().regions(image * 0) == []


@pytest.mark.parametrize("seed", range(20))
def test_outline_area_minus_holes_equals_region_area(seed):
    image = generate_noise_image(seed)
    regions = build_stub_predictor(("a", "b", "c")).regions(image)
    components = label(image[..., 0] // 100 + 1, connectivity=2)
    assert [region.area for region in regions] == sorted(np.bincount(components.ravel())[1:])[::-1]
    for region in regions:
        assert (
            compute_polygon_area(region.outline) - sum(map(compute_polygon_area, region.holes))
            == region.area
        )


@pytest.mark.parametrize(
    ("classes", "categories"),
    [
        (("background", "crack"), {1: "crack"}),
        (("background", "a", "b"), {1: "a", 2: "b"}),
        (("sky", 'a "b",\n</c>', "été \udcff"), {1: "sky", 2: 'a "b",\n</c>', 3: "été \udcff"}),
    ],
)
def test_pycocotools_decodes_predicted_masks(classes, categories, monkeypatch):
    patch_predictor(monkeypatch, classes)
    images = {f"day {seed % 2}/é{seed}.png": generate_noise_image(seed) for seed in range(24)}
    images["empty.png"] = np.zeros((5, 6, 3), np.uint8)
    for name, image in images.items():
        save_image(Path("in", name), image)
    run_cli("predict", "w", "in", "-o", "out", "--save", "coco")
    coco = COCO("out/annotations.json")
    assert {
        category_id: category["name"] for category_id, category in coco.cats.items()
    } == categories
    assert {image_info["file_name"] for image_info in coco.imgs.values()} == set(images)
    assert {type(annotation["segmentation"]) for annotation in coco.anns.values()} == {list, dict}
    assert len(coco.anns) == len(coco.dataset["annotations"])
    for image_info in coco.imgs.values():
        red, green, _ = np.moveaxis(images[image_info["file_name"]], -1, 0)
        class_indices, probability = (red >= 128, red) if len(classes) == 2 else (red // 100, green)
        rasterized = np.zeros((image_info["height"], image_info["width"]), int)
        for annotation in coco.imgToAnns[image_info["id"]]:
            mask = coco.annToMask(annotation)
            rasterized += mask * annotation["category_id"]
            assert annotation["area"] == mask.sum()
            assert annotation["bbox"] == list(cv2.boundingRect(np.ascontiguousarray(mask)))
            assert annotation["score"] == pytest.approx(
                probability[mask > 0].mean() / 255, abs=1e-4
            )
        np.testing.assert_array_equal(rasterized, class_indices + (classes[0] != "background"))


@pytest.mark.parametrize(
    "classes", [("background", "crack"), ("background", "a", "b"), ("sky", "two\nlines", "é")]
)
def test_resumed_coco_output_round_trips(classes, monkeypatch):
    def interrupt_after_five_calls():
        if engine.calls >= 5:
            raise KeyboardInterrupt

    engine = patch_predictor(monkeypatch, classes)
    predict = ("predict", "w", "set/images", "-o", "set")
    images = {f"{seed}.png": generate_noise_image(seed) for seed in range(12)}
    for name, image in images.items():
        save_image(Path("set/images", name), image)
    engine.on_call = interrupt_after_five_calls
    with pytest.raises(SystemExit, match="130"):
        run_cli(*predict, "--save", "coco")
    assert not Path("set/annotations.json").exists()
    engine.on_call = lambda: None
    run_cli(*predict, "--save", "coco")
    assert engine.calls == len(images)

    scan = scan_dataset("set", DataOptions()).require_valid()
    assert {sample.image_path.name for sample in scan.sample_infos} == set(images)
    for sample in scan.sample_infos:
        expected = build_stub_predictor(classes).predict(sample.image_path).mask()
        expected = expected // 255 if len(classes) == 2 else expected
        names = np.array(scan.label_schema.classes)[scan.label_schema.read(sample.mask)]
        np.testing.assert_array_equal(names, np.array(classes)[expected])


def test_coco_file_lists_only_current_inputs(monkeypatch):
    def predict_and_list_images():
        run_cli("predict", "w", "in", "-o", "out", "--save", "coco")
        images = json.loads(Path("out/annotations.json").read_text())["images"]
        return [image["file_name"] for image in images]

    engine = patch_predictor(monkeypatch)
    save_image(Path("in/a.png"), generate_noise_image(0))
    assert predict_and_list_images() == predict_and_list_images() == ["a.png"]
    save_image(Path("in/a.jpg"), generate_noise_image(1))
    assert predict_and_list_images() == ["a.jpg", "a.png"]
    Path("in/a.png").unlink()
    assert (predict_and_list_images(), engine.calls) == (["a.jpg"], 2)
