"""Mask files with an annotation tool's class list, and VOC split files."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from fineseg.errors import UserError

IDS = np.repeat(np.uint8([[0, 1, 2, 0]]), 16, axis=1).repeat(48, axis=0)
COLORS = np.uint8([(0, 0, 0), (48, 112, 32), (176, 112, 32)])
LABELMAP = "# label:color_rgb:parts:actions\nbackground:0,0,0::\ndisc:48,112,32::\nbox:176,112,32::"


@pytest.fixture
def write_roboflow(write_file):
    def write(table, ids=IDS, other_table=None):
        for split, text in (("train", table), ("valid", other_table or table)):
            write_file(f"{split}/_classes.csv", text)
            write_file(f"{split}/{split}_jpg.rf.3f.jpg")
            write_file(f"{split}/{split}_jpg.rf.3f_mask.png", ids)

    return write


@pytest.mark.parametrize(
    ("table", "values"),
    [
        ("Pixel Value, Class\n0, background\n1, disc\n2, box", (0, 1, 2)),
        ('\ufeffPixel Value;Class\r\n2;"box"\r\n1;disc\r\n0;background\r\n;\r\n', (0, 1, 2)),
        ("Class,Pixel Value,Seen\n\xa0background,0.0,y\ndisc,1.0,y\nbox,2.0,n", (0, 1, 2)),
        ("Pixel Value, Class\n0, background\n127, disc\n255, box", (0, 127, 255)),
    ],
)
def test_roboflow_class_list(write_roboflow, scan_labels, table, values):
    write_roboflow(table, np.uint8(values)[IDS])
    scan, labels = scan_labels()
    assert scan.label_schema.classes == ("background", "disc", "box")
    assert len(scan.splits.train) == len(scan.splits.val) == 1
    assert_array_equal(labels["valid_jpg.rf.3f"], IDS)
    assert_array_equal(scan_labels("--classes thing")[1]["valid_jpg.rf.3f"], IDS > 0)


def test_single_listed_class_is_binary(write_roboflow, scan_labels):
    write_roboflow("Pixel Value, Class\n0, background\n1, crack", IDS & 1)
    schema = scan_labels()[0].label_schema
    assert schema.is_binary and schema.classes == ("background", "crack")


def test_invalid_class_lists_raise(write_roboflow, scan_labels):
    write_roboflow("0,none\n1,disc\n2,box")
    trained_schema = scan_labels()[0].label_schema
    for tables, arguments, message in (
        (("0,none\n1,disc\n2,box",), ("--classes none,box,disc",), "does not match"),
        (("0,none\n1,box\n2,disc",), ("", trained_schema), "but the model has none,disc,box"),
        (("0,none\n1,disc\n2,box", IDS, "0,none\n1,box\n2,disc"), (), "list different classes"),
        (("0,none\n1,disc",), (), "contains 2, out of range"),
        (("0,none\none,disc",), (), r"_classes\.csv, line 2, cannot be parsed"),
    ):
        write_roboflow(*tables)
        with pytest.raises(UserError, match=message):
            scan_labels(*arguments)


def make_palette_image(ids):
    image = Image.fromarray(ids)
    image.putpalette(COLORS.tobytes().ljust(768, b"\xe0"))
    return image


IDS_WITH_IGNORED = np.where(np.eye(48, 64), 255, IDS).astype(np.uint8)


@pytest.mark.parametrize(
    ("file", "text", "directory", "mask", "expected"),
    [
        ("labelmap.txt", LABELMAP, "SegmentationClass", COLORS[IDS], IDS),
        ("labelmap.txt", LABELMAP, "SegmentationClass", IDS, IDS),
        (
            "labelmap.txt",
            LABELMAP,
            "SegmentationClass",
            make_palette_image(IDS_WITH_IGNORED),
            IDS_WITH_IGNORED,
        ),
        (
            "class_names.txt",
            "background\ndisc\nbox",
            "SegmentationClassPNG",
            make_palette_image(IDS),
            IDS,
        ),
    ],
)
def test_voc_layout(write_file, scan_labels, file, text, directory, mask, expected):
    write_file(file, text)
    write_file("SegmentationClass/a.npy", b"")
    for name in ("a", "b c", "d", "unlisted", "unlabelled"):
        write_file(f"JPEGImages/{name}.jpg")
        if name != "unlabelled":
            write_file(f"{directory}/{name}.png", mask)
            write_file(f"SegmentationObject/{name}.png", IDS)
    split_files = {"trainval": "a\nb c\nd", "val": "d\n", "test": "unlabelled"}
    for name, lines in split_files.items():
        write_file(f"ImageSets/Segmentation/{name}.txt", lines)
    scan, labels = scan_labels()
    assert scan.label_schema.classes == ("background", "disc", "box")
    assert [
        [sample.image_path.stem for sample in samples]
        for samples in (scan.splits.train, scan.splits.val)
    ] == [["a", "b c"], ["d"]]
    assert_array_equal(labels["d"], expected)
    write_file("ImageSets/Segmentation/train.txt", "a\n\nunlabelled")
    with pytest.raises(UserError, match=r"train\.txt, line 3: unlabelled has no mask"):
        scan_labels()


def test_colors_match_by_name_with_any_background(write_file, scan_labels):
    def write_cvat(colors, names):
        rows = zip(names, colors.tolist(), strict=True)
        write_file("labelmap.txt", "".join(f"{name}:{r},{g},{b}::\n" for name, (r, g, b) in rows))
        for name in "ab":
            write_file(f"JPEGImages/{name}.jpg")
            write_file(f"SegmentationClass/{name}.png", colors[IDS])

    write_cvat(COLORS, ["background", "disc", "box"])
    trained_schema = scan_labels()[0].label_schema
    write_cvat(COLORS[::-1], ["background", "box", "disc"])
    assert_array_equal(scan_labels(schema=trained_schema)[1]["a"], np.array([0, 2, 1])[IDS])
    assert_array_equal(scan_labels("--classes thing")[1]["a"], IDS > 0)
    merged_schema = scan_labels("--classes thing")[0].label_schema
    write_cvat(COLORS[[1, 0, 2]], ["Apple", "background", "box"])
    for arguments in (("--classes thing",), ("", merged_schema)):
        assert_array_equal(scan_labels(*arguments)[1]["a"], IDS != 1)
