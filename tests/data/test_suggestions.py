"""For an ambiguous dataset, each suggested option must select the interpretation it describes."""

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image, ImageFilter

from fineseg.errors import UserError

Y, X = np.mgrid[:48, :64]
DISC, BOX = np.hypot(Y - 20, X - 18) < 9, (abs(Y - 30) < 8) & (abs(X - 45) < 10)
IDS = (DISC + 2 * BOX).astype(np.uint8)
WHITE_DISC = DISC * np.uint8(255)


def colorize(ids, *colors):
    return np.array(colors, np.uint8)[ids.astype(int)]


def make_palette_image(indices, colors):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.array(colors, np.uint8).tobytes())
    return image


@pytest.fixture
def write_masks(write_file):
    def write(*contents, suffix="png"):
        for name, content in zip("abc", contents, strict=False):
            write_file(f"images/{name}.jpg")
            write_file(f"masks/{name}.{suffix}", content)

    return write


@pytest.mark.parametrize(
    "colors",
    [
        (0, 128, 255),
        (0, 60, 120),
        ((0, 0, 0), (250, 50, 83), (255, 53, 94)),
        ((0, 0, 0), (255, 0, 0), (255, 255, 255)),
        ((0, 0, 0), (1, 0, 0), (2, 0, 0)),
        ((0, 0, 0, 0), (0, 0, 255, 255), (255, 0, 0, 255)),
    ],
)
@pytest.mark.parametrize("files", [(IDS, IDS), (DISC * 1, BOX * 2)], ids=["together", "apart"])
def test_two_foreground_colors_suggest_classes_or_merging(
    write_masks, scan_labels, get_suggestions, colors, files
):
    write_masks(*(colorize(ids, *colors) for ids in files))
    as_classes, merged = get_suggestions()
    for name, ids in zip("ab", files, strict=True):
        assert_array_equal(scan_labels(as_classes)[1][name], ids)
        assert_array_equal(scan_labels(merged)[1][name], ids > 0)


@pytest.mark.parametrize("intensities", [np.uint16([0, 32896, 65535]), np.float32([0, 0.5, 1])])
def test_two_intensities_in_high_bit_depth_masks(
    write_masks, scan_labels, get_suggestions, intensities
):
    write_masks(intensities[IDS], intensities[IDS], suffix="tif")
    for option, expected in zip(get_suggestions(), (IDS, IDS > 0), strict=True):
        assert_array_equal(scan_labels(option)[1]["a"], expected)


def test_palette_index_with_two_colors(write_masks, scan_labels, get_suggestions):
    write_masks(
        make_palette_image(DISC, [0, 0, 0, 0, 99, 0]), make_palette_image(BOX, [0, 0, 0, 99, 0, 0])
    )
    labels = scan_labels(get_suggestions()[0])[1]
    assert_array_equal(labels["a"] + labels["b"], IDS)


def test_class_id_and_255_in_separate_masks(write_masks, scan_labels, get_suggestions):
    write_masks(DISC * np.uint8(2), BOX * np.uint8(255))
    assert_array_equal(scan_labels(get_suggestions()[-1])[1]["b"], BOX * 255)


def test_suggestions_use_specified_class_names(write_masks, get_suggestions):
    write_masks(*[colorize(IDS, 0, 128, 255)] * 2)
    assert get_suggestions("--classes bg,a,b")[0] == "--classes 'bg=black,a=#808080,b=white'"


@pytest.mark.parametrize("cli_options", ["", "--classes disc"])
def test_viridis_masks_require_explicit_colors(
    write_masks, scan_labels, get_suggestions, cli_options
):
    write_masks(*[colorize(DISC, (68, 1, 84, 255), (253, 231, 36, 255))] * 2)
    for option, expected in zip(get_suggestions(cli_options), (DISC, ~DISC), strict=True):
        scan, labels = scan_labels(option)
        assert scan.label_schema.is_binary
        assert_array_equal(labels["a"], expected)


@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_imagej_inverting_lut(write_masks, scan_labels, get_suggestions, data_root, suffix):
    write_masks(
        *[make_palette_image(WHITE_DISC, np.arange(255, -1, -1).repeat(3))] * 2, suffix=suffix
    )
    for path in data_root.glob("masks/*.tif"):
        tifffile.imwrite(path, WHITE_DISC, photometric="miniswhite")
    for option, expected in zip(get_suggestions(), (DISC, ~DISC), strict=True):
        assert_array_equal(scan_labels(option)[1]["a"], expected)


@pytest.mark.parametrize(("suffix", "blur"), [("png", 0), ("png", 1), ("jpg", 0)])
def test_inverted_mask_warning_suggests_colors(write_masks, scan_labels, suffix, blur):
    write_masks(
        *[Image.fromarray(~WHITE_DISC).filter(ImageFilter.BoxBlur(blur))] * 2, suffix=suffix
    )
    option = scan_labels()[0].summary.rpartition("add ")[2].splitlines()[0]
    for cli_options in (option, "--classes paper=white,disc=black"):
        scan, labels = scan_labels(cli_options)
        assert scan.label_schema.is_binary and "fills" not in scan.summary
        assert np.count_nonzero(labels["a"] != DISC) <= 8 * blur
        assert (
            len(np.unique(scan.label_schema.read_soft_mask(scan.splits.train[0].mask))) > 2
        ) == blur


@pytest.mark.parametrize(("count", "dtype"), [(12, "u2"), (190, "u1"), (300, "u2"), (300, "i4")])
def test_single_class_name_merges_instances(
    write_masks, scan_labels, get_suggestions, count, dtype
):
    instance_ids = ((1 + Y // 3 * 22 + X // 3) * (Y % 3 > 0) * (X % 3 > 0)).clip(max=count + 1)
    instance_ids[instance_ids > count] = 0
    write_masks(*[instance_ids.astype(dtype)] * 2, suffix="tif")
    assert_array_equal(
        scan_labels(get_suggestions()[0] if count > 255 else "--classes cell")[1]["a"],
        instance_ids > 0,
    )


@pytest.mark.parametrize("crack", [Y == X, X == 41])
def test_thin_line_adjacent_to_ignore_index(write_masks, scan_labels, crack):
    ignored = X > 41
    write_masks(*[np.where(ignored, 255, crack).astype(np.uint8)] * 2, ignored * np.uint8(255))
    assert_array_equal(scan_labels()[1]["a"], np.where(ignored, 255, crack))
    labels = scan_labels("--classes crack")[1]
    assert_array_equal(labels["a"], crack & ~ignored)
    assert not labels["c"].any()


def test_thin_gray_line_is_not_a_soft_edge(write_masks, scan_labels, get_suggestions):
    write_masks(*[np.where(BOX, 255, (X == 5) * 128).astype(np.uint8)] * 2)
    assert_array_equal(scan_labels(get_suggestions()[0])[1]["a"], (X == 5) + 2 * BOX)


def test_merging_preserves_soft_edges(write_masks, scan_labels):
    soft = Image.fromarray(WHITE_DISC).filter(ImageFilter.GaussianBlur(2))
    write_masks(soft, IDS)
    scan, labels = scan_labels("--classes thing")
    assert_array_equal(scan.label_schema.read_soft_mask(scan.splits.train[0].mask), soft)
    assert_array_equal(labels["b"], IDS > 0)


def test_fov_mask_directory_is_ambiguous(write_file, scan_labels, get_suggestions):
    for split, names in (("training", (21, 22)), ("test", (1, 2))):
        for name in names:
            write_file(f"{split}/images/{name}_{split}.tif")
            write_file(f"{split}/mask/{name}_{split}_mask.gif", BOX * np.uint8(255))
            if split == "training":
                write_file(f"{split}/1st_manual/{name}_manual1.gif", WHITE_DISC)
    fov_option, vessels_option = get_suggestions()
    assert_array_equal(scan_labels(fov_option)[1]["21_training"], BOX)
    for cli_options in (vessels_option, "--masks training/1st_manual"):
        scan, labels = scan_labels(cli_options)
        assert_array_equal(labels["22_training"], DISC)
        assert not scan.splits.test


@pytest.mark.parametrize(
    ("train", "val"),
    [
        (("DUTS-TR-Image/{}.jpg", "DUTS-TR-Mask/{}.png"), None),
        (("train/{}.jpg", "train_masks/{}_mask.gif"), None),
        (("train/{}.png", "trainannot/{}.png"), ("val/{}.png", "valannot/{}.png")),
        (("images/{}.jpg", "annotations/trimaps/{}.png"), None),
        (("my photos/img_{}.jpg", "it's drawn/mask_{}.png"), None),
        (("all/{}.jpg", "all/{}.png"), None),
        (("all/{}.png", "all/{}_mask.png"), None),
        (("x/train/a/{}.jpg", "x/train/b/{}.png"), ("x/val/a/{}.jpg", "x/val/b/{}.png")),
    ],
)
def test_unconventional_directories_are_suggested(
    write_file, scan_labels, get_suggestions, train, val
):
    expected = [
        [
            (write_file(paths[0].format(n)), write_file(paths[1].format(n), WHITE_DISC))
            for n in names
        ]
        for paths, names in ((train, "12"), (val, "12" * bool(val)))
    ]
    (option,) = get_suggestions()
    splits = scan_labels(option)[0].splits
    assert [splits.train, splits.val] == expected


def test_absolute_and_missing_directories(write_file, scan_labels, data_root):
    samples = [
        (write_file(f"../p/{n}.jpg").resolve(), write_file(f"m/{n}.png", WHITE_DISC)) for n in "ab"
    ]
    assert scan_labels(f"--photos {data_root.parent / 'p'} --masks m")[0].splits.train == samples
    with pytest.raises(UserError, match=r"--masks typo is not a directory in .*data\. Pass"):
        scan_labels("--masks typo")


def test_value_range_is_estimated_per_dataset(write_file, scan_labels):
    for name, peak in (("a", 2000), ("b", 3520), ("c", 3000)):
        values = np.where(DISC, peak, 640).astype(np.uint16)
        values[40, 5] = 60000
        write_file(f"images/{name}.tif", values)
        write_file(f"masks/{name}.png", WHITE_DISC)
    scan = scan_labels()[0]
    assert scan.value_range == (640, 3520) and "640 to white at 3520" in scan.summary
    assert scan_labels("--range 0 4095")[0].value_range == (0, 4095)
