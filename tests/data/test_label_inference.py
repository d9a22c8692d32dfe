import json

import numpy as np
import pytest

from fineseg.data.label_schema import LabelSchema
from fineseg.data.pairing import DataOptions
from fineseg.data.scan import scan_dataset
from fineseg.errors import UserError

BLACK, RED, GREEN = (0, 0, 0), (128, 0, 0), (0, 128, 0)
RAMP = [0] * 56 + list(range(20, 255, 30)) + [255] * 56


@pytest.fixture
def infer_schema(add_pair, data_root):
    """Write a mask per list of values. Return the schema and the first mask's top-row ids."""

    def infer(masks, classes=None, ignore=(), **options):
        paths = [add_pair(f"m{i}", values, **options)[1] for i, values in enumerate(masks)]
        schema = (
            scan_dataset(data_root, DataOptions(classes.split(",") if classes else (), ignore))
            .require_valid()
            .label_schema
        )
        assert LabelSchema.from_json(json.loads(json.dumps(schema.to_json()))) == schema
        return schema, list(dict.fromkeys(schema.read(paths[0])[0].tolist()))

    return infer


@pytest.mark.parametrize(
    ("masks", "options"),
    [
        ([(0, 255), (0,)], {}),
        ([(0, 1), (0, 255), (1,)], {}),
        ([RAMP, (0, 255)], {}),
        ([(0, 255, 0), (0, 255)], {"suffix": "jpg"}),
        ([(BLACK, RED), (BLACK,)], {}),
        ([(0, 1), (0, 1)], {"palette": [BLACK, RED]}),
    ],
)
def test_binary_masks(infer_schema, masks, options):
    schema, row = infer_schema(masks, **options)
    assert schema.is_binary and schema.classes == ("background", "foreground")
    assert row == [0, 1]


def test_binary_class_names(infer_schema):
    schema, row = infer_schema([(0, 255)] * 2, "retina,vessel")
    assert schema.is_binary and schema.classes == ("retina", "vessel") and row == [0, 1]


def test_single_class_name_merges_classes(infer_schema):
    schema, row = infer_schema([(0, 1, 2)] * 2, "animal", palette=[BLACK, RED, GREEN])
    assert schema.is_binary and schema.classes == ("background", "animal") and row == [0, 1]


@pytest.mark.parametrize(
    ("masks", "classes", "ignore", "names", "row", "expected_summary"),
    [
        ([(0, 1), (0, 2)], None, [], "012", [0, 1], "3 classes"),
        ([(0, 1, 255), (0, 1)], None, [], "01", [0, 1, 255], "Ignored: 255"),
        ([(0, 1, 9), (2,)], None, [9], "012", [0, 1, 255], "Ignored: 9"),
        ([(1, 3), (1,)], None, [], "0123", [1, 3], "No mask contains 0, 2"),
        ([(0, 3), (1, 2)], "a,b,c", [], "abc", [0, 255], "Id 3, one past the last class"),
        ([(0, 2), (0, 1)], "a,b", [], "ab", [0, 255], "Id 2, one past the last class"),
        ([(0, 1), (0, 1)], "a, b, c", [], "abc", [0, 1], "No mask contains 2"),
        ([(0, 2), (1,)], "x,a,b", [0], "xab", [255, 2], "Ignored: 0"),
        ([(GREEN, RED), (BLACK,)], "a=black,b=maroon,c=#008000", [], "abc", [2, 1], "3 classes"),
    ],
)
def test_multiclass_masks(infer_schema, masks, classes, ignore, names, row, expected_summary):
    schema, actual_row = infer_schema(masks, classes, ignore)
    assert not schema.is_binary and schema.classes == tuple(names)
    assert schema.num_classes == len(set(schema.palette)) == len(names)
    assert actual_row == row and expected_summary in schema.summary


def test_class_in_a_single_mask_is_detected(infer_schema):
    masks = [(0, 1)] * 100
    masks[np.random.default_rng(0).integers(100)] = (0, 2)
    assert infer_schema(masks)[0].num_classes == 3


def test_rare_class_with_ignore_index_is_multiclass(infer_schema):
    masks = [(0, 255)] * 200
    masks[1] = (0, 1, 255)  # not among the evenly spaced probe masks
    schema, row = infer_schema(masks)
    assert not schema.is_binary and schema.num_classes == 2 and row == [0, 255]


def test_palette_is_read_from_masks(infer_schema):
    assert infer_schema([(0, 1, 2)] * 2, palette=[BLACK, RED, GREEN])[0].palette == (
        BLACK,
        RED,
        GREEN,
    )


def test_specified_colors_override_palette_indices(infer_schema):
    masks, palette = [(0, 1, 2)] * 2, [BLACK, RED, GREEN]
    assert infer_schema(masks, "a=black,b=maroon,c=green", palette=palette)[1] == [0, 1, 2]
    assert infer_schema(masks, "a=black,c=green,b=maroon", palette=palette)[1] == [0, 2, 1]
    assert infer_schema(masks, "a=red,b=blue,c=white", palette=palette)[1] == [0, 1, 2]
    with pytest.raises(UserError, match=r"m0\.png stores \(128, 0, 0\) as id 1, .* which is id 2"):
        infer_schema(masks, "a=black,c=blue,b=maroon", palette=palette)


def test_conflicting_palettes_raise(add_pair, data_root):
    add_pair("a", (0, 1, 2), palette=[BLACK, RED, GREEN])
    add_pair("b", (0, 1), palette=[BLACK, GREEN])
    with pytest.raises(UserError, match=r"b\.png maps id 1 to \(0, 128, 0\), but a\.png"):
        scan_dataset(data_root).require_valid()


@pytest.mark.parametrize(
    ("masks", "classes", "ignore", "message"),
    [
        ([(0, 1), (2, 7)], "a,b,c", [], r"m1\.png contains 7, out of range for 3 classes"),
        ([(1, 2), (3,)], "a,b,c", [], "seem to use ids 1 to 3.*unlabeled,a,"),
        ([(0, 1), (2, 3)], "a,b,c", [0], "seem to use ids 1 to 3"),
        ([(0, 255)] * 2, "a,b,c", [], "contain only 0, 255, and 255 means unlabeled"),
        ([(0,)] * 2, None, [], "Every mask .* is empty"),
        ([(0, 1, 2), RAMP], None, [], r"m1\.png has soft edges"),
        ([(BLACK, RED), (GREEN,)], "a=black,b=maroon", [], r"m1\.png has colors other than"),
        ([(BLACK, RED), (GREEN,)], "a=black,b=maroon,c=red", [], r"m1\.png .*not in the palette"),
        ([(0, 1)] * 2, "thing", [2], "Binary segmentation has no ignored ids"),
        ([(0, 1)] * 2, "a,,b", [], "empty or repeated name"),
        ([(0, 1)] * 2, "a,a", [], "empty or repeated name"),
        ([(0, 1)] * 2, "a=red,b", [], "lacks a color"),
        ([(0, 1)] * 2, None, [300], "Cannot ignore 300"),
    ],
)
def test_invalid_labels_raise(infer_schema, masks, classes, ignore, message):
    with pytest.raises(UserError, match=message):
        infer_schema(masks, classes, ignore)
