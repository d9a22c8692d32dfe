"""COCO, YOLO and LabelMe, compared with direct rasterization by the libraries they use."""

import base64
import copy
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import Image, ImageDraw
from pycocotools import mask as coco_masks

from fineseg.data.formats import base
from fineseg.data.formats.rle import RLEAnnotation, encode_rle
from fineseg.data.layout import find_splits
from fineseg.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # in pycocotools

SIZE = HEIGHT, WIDTH = 48, 64
BIG, SMALL = [2.5, 3, 60, 5.2, 55, 44, 4, 40.7], [20, 15, 35.5, 14, 30, 30]


def rasterize_with_pycocotools(*polygons):
    return coco_masks.decode(coco_masks.merge(coco_masks.frPyObjects([*polygons], *SIZE)))


NESTED = np.where(rasterize_with_pycocotools(SMALL), 1, 2 * rasterize_with_pycocotools(BIG))


def make_coco(names, shapes=((7, [SMALL]), (90, [BIG]))):
    """Return a COCO document in which only the first image has `shapes`."""
    return {
        "categories": [{"id": 90, "name": "table"}, {"id": 7, "name": "cup, tea"}],
        "images": [
            {"id": index, "file_name": name, "height": HEIGHT, "width": WIDTH}
            for index, name in enumerate(names)
        ],
        "annotations": [
            {"id": 100 + index, "image_id": 0, "category_id": category, "segmentation": shape}
            for index, (category, shape) in enumerate(copy.deepcopy(shapes))
        ],
    }


@pytest.mark.parametrize(
    ("image_dir", "file", "raw_path", "splits"),
    [
        ("{}2017", "annotations/instances_{}2017.json", "", ("train", "val")),
        ("images/{}", "annotations/instances_{}.json", "", ("Train", "Validation")),
        ("{}", "{}/_annotations.coco.json", "", ("train", "valid")),
        ("images", "{}.json", "images\\", ("train", "val")),
        ("{}/images", "{}/result.json", "C:\\Users\\me\\images\\", ("train", "val")),
        ("images/{}", "annotations/instances_{}.json", "", ("default",)),
        (".", "annotations.json", "", ("",)),
        (".", "labels_my-project_2024.json", "", ("",)),
    ],
)
def test_coco_layouts(write_file, scan_labels, image_dir, file, raw_path, splits):
    for split in splits:
        names = [f"{split}a.jpg", f"{split}b.jpg"]
        for name in names:
            write_file(f"{image_dir.format(split)}/{name}")
        write_file(file.format(split), make_coco([raw_path + name for name in names]))
    write_file("annotations/captions_train2017.json", make_coco(["other.jpg"]))
    write_file("annotations/labels_val.json", make_coco(["other.jpg"], [(7, [])]))
    scan, labels = scan_labels()
    assert scan.label_schema.classes == ("background", "cup, tea", "table")
    assert len(scan.splits.train) == 2 and len(scan.splits.val) == 2 * len(splits) - 2
    for split in splits:
        assert_array_equal(labels[f"{split}a"], NESTED)
        assert not labels[f"{split}b"].any()


@pytest.fixture
def write_coco(write_file):
    write_file("a.jpg")
    write_file("b.jpg")
    return lambda document: write_file("labels.json", document)


def test_coco_rle_and_multipart_polygons(write_coco, scan_labels):
    ring = rasterize_with_pycocotools(BIG) - rasterize_with_pycocotools(SMALL)
    changes = np.flatnonzero(np.diff(ring.T.ravel())) + 1
    runs = np.diff([0, *changes, ring.size]).tolist()
    compressed = coco_masks.encode(np.asfortranarray(ring))["counts"].decode()
    for counts in (runs, compressed):
        write_coco(make_coco(["a.jpg", "b.jpg"], [(7, {"size": SIZE, "counts": counts})]))
        assert_array_equal(scan_labels()[1]["a"], ring)
    overhanging = [50, 30, 70, 30, 70, 60]
    write_coco(make_coco(["a.jpg", "b.jpg"], [(7, [[1, 1, 2, 2], SMALL, overhanging])]))
    assert_array_equal(scan_labels()[1]["a"], rasterize_with_pycocotools(SMALL, overhanging))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(0, 9999), st.integers(1, 300), st.integers(1, 300), st.sampled_from([1, 7, 99]))
def test_rle_rasterization_matches_pycocotools(seed, height, width, block_size):
    cells = (
        np.random.default_rng(seed).random((3, 300 // block_size + 1, 300 // block_size + 1)) < 0.5
    )
    masks = cells.repeat(block_size, 1).repeat(block_size, 2)[:, :height, :width].astype(np.uint8)
    encoded = [coco_masks.encode(np.asfortranarray(mask)) for mask in masks]
    expected = np.zeros((height, width), np.uint8)
    for index in sorted(range(3), key=lambda index: -int(coco_masks.area(encoded[index]))):
        expected[coco_masks.decode(encoded[index]) > 0] = index + 1
    as_json = [{**rle, "counts": rle["counts"].decode()} for rle in encoded]
    shapes = tuple(encode_rle(rle, (height, width)) for rle in as_json)
    assert_array_equal(
        RLEAnnotation(None, None, (height, width), (), shapes).rasterize([1, 2, 3]), expected
    )


def test_roboflow_supercategory_is_not_a_class(write_coco, scan_labels):
    document = make_coco(["a.jpg", "b.jpg"], [(1, [SMALL])])
    for project in ("cracks-a1B2", "crack"):
        document["categories"] = [
            {"id": 0, "name": project, "supercategory": "none"},
            {"id": 1, "name": "crack", "supercategory": project},
        ]
        write_coco(document)
        scan, labels = scan_labels()
        assert scan.label_schema.is_binary and scan.label_schema.classes == (
            "background",
            "crack",
        )
        assert_array_equal(labels["a"], rasterize_with_pycocotools(SMALL))


def test_coco_classes_match_by_name(write_coco, scan_labels, get_suggestions):
    document = make_coco(["a.jpg", "b.jpg"])
    document["categories"][1]["name"] = "cup"
    write_coco(document)
    trained_schema = scan_labels()[0].label_schema
    assert_array_equal(scan_labels("--classes things")[1]["a"], NESTED > 0)
    for cli_options in ("--classes table,cup", "--classes floor,table,cup"):
        assert_array_equal(scan_labels(cli_options)[1]["a"], np.array([0, 2, 1])[NESTED])
    assert_array_equal(scan_labels(get_suggestions("--classes a,b,c")[0])[1]["a"], NESTED)
    document["categories"][0]["id"] = document["annotations"][1]["category_id"] = 1
    write_coco(document)
    assert_array_equal(scan_labels(schema=trained_schema)[1]["a"], NESTED)
    document["categories"][0]["name"] = "desk"
    write_coco(document)
    with pytest.raises(UserError, match=r"\(for a\.jpg\) has the class desk, which is not one of"):
        scan_labels(schema=trained_schema)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"segmentation": []}, "it is a box"),
        ({"segmentation": [[1, 2, 3, 4, 5, 6, 7]]}, "it has an odd number"),
        ({"segmentation": [[1, 2, 30, 40]]}, "it has fewer than three"),
        ({"segmentation": [[1, 2, 3, 4, 5, 1e12]]}, "it has a point .* far outside"),
        ({"segmentation": [[1, 2, 3, 4, 5, None]]}, "it has a point that is not a number"),
        ({"segmentation": [[0.1, 0.1, 0.9, 0.1, 0.5, 0.9]]}, "its points are normalized"),
        ({"segmentation": {"size": SIZE, "counts": [5, 5]}}, "its RLE does not sum to"),
        ({"segmentation": {"size": SIZE, "counts": "55"}}, "its RLE does not sum to"),
        ({"segmentation": {"size": SIZE[::-1], "counts": [3072]}}, "its RLE has the size"),
        ({"segmentation": "no"}, "it is malformed"),
        ({"category_id": 8}, "the file lists no category with the id 8"),
        ({"image_id": 5}, "the file lists no image"),
    ],
)
def test_invalid_coco_annotation_is_reported(write_coco, scan_labels, change, message):
    document = make_coco(["a.jpg", "b.jpg"])
    document["annotations"][1] |= change
    write_coco(document)
    with pytest.raises(UserError, match=rf"labels\.json, annotation 101: {message}"):
        scan_labels()


def test_invalid_coco_files_raise(write_coco, scan_labels, monkeypatch):
    resized = make_coco(["a.jpg", "b.jpg"])
    resized["images"][1]["width"] = 128
    for document, message in (
        (make_coco(["a.jpg"], [(7, [])] * 3), "has only boxes"),
        (make_coco(["a.jpg", "other/c.jpg"]), r"image 1: its image other/c\.jpg is not in"),
        (make_coco(["a.jpg", "A.JPG"]), "labeled twice"),
        (resized, r"\(for b\.jpg\) is 128×48"),
        ('{"images": [], "categories": [', r"labels\.json is not valid JSON"),
    ):
        write_coco(document)
        with pytest.raises(UserError, match=message):
            scan_labels()
    monkeypatch.setattr(base, "MAX_FILE_BYTES", 5)
    with pytest.raises(UserError, match=r"labels\.json is over"):
        scan_labels()


def test_empty_coco_file_raises(write_file, scan_labels):
    for split, content in (("train", make_coco(["a.jpg"])), ("valid", "")):
        write_file(f"{split}/a.jpg")
        write_file(f"{split}/_annotations.coco.json", content)
    with pytest.raises(UserError, match=r"valid/_annotations\.coco\.json is not valid JSON"):
        scan_labels()


def test_each_annotation_set_is_suggested(write_file, scan_labels, get_suggestions):
    for name in "ab":
        write_file(f"images/{name}.jpg")
        write_file(f"masks/{name}.png", rasterize_with_pycocotools(BIG))
    write_file("annotations/old.json", make_coco(["a.jpg", "b.jpg"], [(7, [SMALL])]))
    write_file("annotations/new.json", make_coco(["a.jpg", "b.jpg"]))
    expected = (NESTED, rasterize_with_pycocotools(SMALL), rasterize_with_pycocotools(BIG))
    for option, labels in zip(get_suggestions(), expected, strict=True):
        assert_array_equal(scan_labels(option)[1]["a"], labels)


def format_yolo_lines(*shapes):
    rows = [[index, *(np.reshape(shape, (-1, 2)) / SIZE[::-1]).ravel()] for index, shape in shapes]
    return "".join(" ".join(f"{value:.6g}" for value in row) + "\n" for row in rows)


def rasterize_with_opencv(lines):
    cv2 = pytest.importorskip("cv2")
    masks = []
    for index, *points in map(str.split, lines.splitlines()):
        polygon = np.array(points, np.float32).reshape(-1, 2) * np.float32(SIZE[::-1])
        mask = cv2.fillPoly(np.zeros(SIZE, np.uint8), [polygon.astype(np.int32)], 1)
        masks.append((int(index) + 1, mask > 0))
    labels = np.zeros(SIZE, np.uint8)
    for value, mask in sorted(masks, key=lambda shape: -shape[1].sum()):
        labels[mask] = value
    return labels


@pytest.mark.parametrize(
    ("directory", "yaml_text"),
    [
        ("{split}/{kind}", "train: ../train/images\nval: ../val/images\ntest: ../test/images"),
        ("{kind}/{split}", "path: /content/gone\ntrain: images/train\nval: [images/val]\ntest:"),
        ("{kind}/{split}", "train: D:\\gone\\images\\train\nval: D:\\gone\\images\\val"),
        ("{kind}/{split}", "path: ./\ntrain: train.txt\nval: val.txt"),
        ("{kind}/{split}", "path: .\nTrain: train.txt\nValidation: val.txt"),
        ("{split}/{kind}", "train: Cups-1/train/images\nval: Cups-1/val/images"),
        ("{kind}/{split}", "train: ../sets/cups/images/train\nval: ../sets/cups/images/val"),
        ("{split}/{kind}", "train: train\nval: val"),
    ],
)
def test_yolo_layouts(write_file, scan_labels, directory, yaml_text):
    lines = format_yolo_lines((0, SMALL), (1, BIG))
    for split in ("train", "val"):
        image_dir, labels = (
            directory.format(split=split, kind=kind) for kind in ("images", "labels")
        )
        names = [f"{split}.a", f"{split}-empty", f"{split}-none"]
        for name in names:
            write_file(f"{image_dir}/{name}.jpg")
        write_file(f"{labels}/{names[0]}.txt", lines)
        write_file(f"{labels}/{names[1]}.txt", "")
        write_file(f"{split}.txt", "".join(f"data/{image_dir}/{name}.jpg\r\n" for name in names))
    write_file("data.yaml", f"{yaml_text}\nnames:\n  1: no\n  0: cup\n")
    scan, labels = scan_labels()
    assert scan.label_schema.classes == ("background", "cup", "no")
    assert len(scan.splits.train) == len(scan.splits.val) == 3
    assert_array_equal(labels["val.a"], rasterize_with_opencv(lines))
    assert {*labels["val.a"].flat} == {0, 1, 2}
    assert not (labels["val-none"].any() or labels["train-empty"].any())


def test_symlinked_and_misnamed_yolo_labels(write_file, scan_labels, data_root):
    for name in ("clip/a", "b"):
        write_file(f"images/{name}.jpg")
    write_file("labels/b.txt", format_yolo_lines((0, BIG)))
    (data_root / "labels/clip").symlink_to(
        write_file("../elsewhere/a.txt", format_yolo_lines((0, BIG))).parent
    )
    assert scan_labels()[1]["a"].any()
    (data_root / "labels/b.txt").rename(data_root / "labels/b.jpg.txt")
    with pytest.raises(UserError, match=r"b\.jpg\.txt has no image"):
        scan_labels()


def test_blank_and_missing_yolo_splits(write_file, scan_labels):
    for split, lines in (("train", format_yolo_lines((0, BIG))), ("val", "\n")):
        write_file(f"images/{split}/{split}.jpg")
        write_file(f"labels/{split}/{split}.txt", lines)
    labels = scan_labels()[1]
    assert labels["train"].any() and not labels["val"].any()
    write_file("data.yaml", "names: [cup]\ntrain: images/train\nval: ../other/set/val")
    with pytest.raises(UserError, match="other/set/val, which does not exist"):
        scan_labels()


def test_label_studio_yolo_export(write_file, scan_labels):
    for name in "ab":
        write_file(f"images/{name}.jpg")
    write_file("labels/a.txt", format_yolo_lines((1, BIG)))
    write_file("classes.txt", "cat\ndog\n")
    write_file("notes.json", {"categories": [{"id": 0, "name": "cat"}]})
    write_file("boxes.json", make_coco(["a.jpg"], [(7, [])]))
    scan, labels = scan_labels()
    assert scan.label_schema.classes == ("background", "cat", "dog") and labels["a"].max() == 2


def test_nested_dataset_root_is_suggested(write_file, scan_labels):
    write_file("unzipped/train/a.jpg")
    write_file("unzipped/train/_annotations.coco.json", make_coco(["a.jpg"]))
    with pytest.raises(UserError, match=r"Pass the dataset root, such as .*unzipped$"):
        scan_labels()


def test_random_yolo_polygons_without_class_names(write_file, scan_labels):
    rng, files = np.random.default_rng(0), {}
    for name in map(str, range(30)):
        shapes = [(index, rng.uniform(-3, 66, 2 * rng.integers(3, 9))) for index in range(3)]
        write_file(f"images/{name}.png")
        files[name] = write_file(f"labels/{name}.txt", format_yolo_lines(*shapes))
    scan, labels = scan_labels("--classes a,b,c")
    assert scan.label_schema.classes == ("background", "a", "b", "c")
    for name, file in files.items():
        assert_array_equal(labels[name], rasterize_with_opencv(file.read_text()))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("0 .5 .5 .2 .2", "labels has only boxes"),
        ("0 0 0 1 0 1 1\n0 .5 .5 .2 .2", r"a\.txt, line 2: it is a box"),
        ("\n2 0 0 1 0 1 1", "line 2: there is no class 2"),
        ("0 0 0 60 0 60 40", "line 1: its points are in pixels"),
        ("0 0 0 1 0 1 1 .9", "line 1: it has an odd number"),
        ("0 0 0 1 0 1 x", "line 1: it is malformed"),
    ],
)
def test_invalid_yolo_line_is_reported(write_file, scan_labels, lines, message):
    write_file("images/a.jpg")
    write_file("labels/a.txt", lines)
    write_file("data.yaml", "train: images\nval: images\nnames: [cat, dog]")
    with pytest.raises(UserError, match=message):
        scan_labels()


def make_labelme(image_path, *shapes):
    return {
        "shapes": [
            {"label": label, "shape_type": kind, "points": np.reshape(points, (-1, 2)).tolist()}
            for label, kind, points in shapes
        ],
        "imagePath": image_path,
        "imageHeight": HEIGHT,
        "imageWidth": WIDTH,
    }


@pytest.mark.parametrize(
    ("file", "image_path", "raw_path"),
    [
        ("{}.json", "{}.jpg", "{}.jpg"),
        ("{}.json", "{}.jpg", "renamed since.jpg"),
        ("labels/{}.json", "images/{}.jpg", "..\\images\\{}.jpg"),
        ("labels/{}.json", "images/{}.jpg", "{}.png"),
        ("json/{}.json", "pics/{}.jpg", "E:\\work\\pics\\{}.JPG"),
        ("train/{}.json", "train/{}.jpg", "..\\..\\old\\{}.jpg"),
    ],
)
def test_labelme_layouts_and_shapes(write_file, scan_labels, file, image_path, raw_path):
    shapes = [
        ("b", "polygon", BIG),
        ("a", "rectangle", [30.5, 20, 10, 8]),
        ("c", "circle", [40, 30, 43, 34]),
        ("a", "linestrip", [0, 45, 20, 40, 30, 47]),
        ("_background_", "point", [12, 12]),
        ("__ignore__", "line", [60, 0, 60, 20]),
        ("c", "mask", [2, 1, 4, 2]),
    ]
    expected = Image.new("L", (WIDTH, HEIGHT))
    draw = ImageDraw.Draw(expected)
    draw.polygon(BIG, 2, 2)
    draw.rectangle([10, 8, 30.5, 20], 1, 1)
    draw.ellipse([35, 25, 45, 35], 3, 3)
    draw.line([0, 45, 20, 40, 30, 47], 1, 10)
    draw.ellipse([7, 7, 17, 17], 0, 0)
    draw.line([60, 0, 60, 20], 255, 10)
    draw.point([2, 1, 4, 2], 3)
    document, patch = make_labelme(raw_path.format("a"), *shapes), io.BytesIO()
    Image.fromarray(np.uint8([[1, 0, 0], [0, 0, 1]])).save(patch, "PNG")
    document["shapes"][-1]["mask"] = base64.b64encode(patch.getvalue()).decode()
    write_file(file.format("a"), document)
    write_file(file.format("b"), make_labelme(raw_path.format("b")))
    for name in "abc":
        write_file(image_path.format(name))
    scan, labels = scan_labels()
    assert scan.label_schema.classes == ("background", "a", "b", "c")
    assert_array_equal(labels["a"], expected)
    assert not labels["b"].any() and "1 images have no label file" in scan.summary


@pytest.mark.parametrize(("image_dir", "labels"), [(".", "."), ("images", "labels")])
def test_invalid_labelme_files_are_reported(write_file, data_root, image_dir, labels):
    for name in "abc":
        write_file(f"{image_dir}/{name}.jpg")
    shapes = ("x", "rotation", BIG), ("x", "polygon", [1, 1, 5, 5])
    write_file(f"{labels}/a.json", make_labelme("a.jpg", *shapes))
    write_file(f"{labels}/b.json", make_labelme("c.jpg"))
    write_file(f"{labels}/c.json", "{")
    write_file(f"{labels}/d.json", make_labelme("d.jpg"))
    expected_fragments = [
        "a.json, shape 2: a polygon",
        "named after b.jpg",
        "not valid JSON",
        "image d.jpg is not",
    ]
    for problem, fragment in zip(find_splits(data_root).problems, expected_fragments, strict=True):
        assert fragment in problem
