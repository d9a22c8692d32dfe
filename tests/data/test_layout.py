import pytest

from fineseg.data.layout import find_splits
from fineseg.errors import UserError


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


@pytest.mark.parametrize(
    ("image_dir", "mask_dir", "train", "val"),
    [
        ("{}/im", "{}/gt", "train", "val"),
        ("{}/im", "{}/gt", "DIS-TR", "DIS-VD"),
        ("{}/Images", "{}/Masks", "Train", "valid"),
        ("{}/im", "{}/gt", ".", "val"),
        ("img_dir/{}", "ann_dir/{}", "train", "val"),
        ("images/{}", "annotations/{}", "training", "validation"),
        ("images/{}", "labels/{}", "train2017", "val2017"),
    ],
)
def test_layouts(tmp_path, image_dir, mask_dir, train, val):
    def get_sample_paths(split, stem):
        directories = tmp_path / image_dir.format(split), tmp_path / mask_dir.format(split)
        return directories[0] / f"{stem}.JPG", directories[1] / f"{stem}.png"

    training, validation = (
        [get_sample_paths(train, "1#a.b c"), get_sample_paths(train, "clip/0")],
        [get_sample_paths(val, "z")],
    )
    for paths in [*training, *validation, get_sample_paths("test", "t")]:
        touch(tmp_path, *paths, paths[0].parent / "._x.jpg", paths[1].parent / "Thumbs.db")
    splits = find_splits(tmp_path)
    assert (splits.train, splits.val, splits.problems) == (training, validation, [])
    assert splits.test == [get_sample_paths("test", "t")]
    assert "2 training pairs" in splits.summary and "1 validation pairs" in splits.summary
    assert "test" in splits.summary.partition("Not used:")[2]


def test_mask_suffixes_and_unicode_normalization(tmp_path):
    touch(tmp_path, "im/a.jpg", "gt/a_mask.gif", "im/e\u0301.jpg", "gt/\xe9.png")
    splits = find_splits(tmp_path)
    names = {sample.image_path.name: sample.mask.name for sample in splits.train}
    assert names == {"a.jpg": "a_mask.gif", "e\u0301.jpg": "\xe9.png"}
    assert not splits.problems


def test_mask_directory_without_images_is_ignored(tmp_path):
    touch(tmp_path, "im/a.jpg", "im/b.jpg", "masks/a.png", "masks/b.png", "annotations/all.json")
    assert {sample.mask.parent.name for sample in find_splits(tmp_path).train} == {"masks"}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("", "data is not a directory"),
        ("pics/a.jpg", r"no image and mask directories.*it contains pics.*Specify them"),
        ("train/im/a.jpg train/gt/a.png val/im/b.jpg", "val has no image and mask directories"),
        ("im/a.jpg gt/b.png", r"(?s)No image in.*Use matching names.*a\.jpg.*b\.png"),
        ("im/a.jpg gt/a.png masks/a.png", "(?s)more than one directory.*--masks gt.*--masks masks"),
        ("im/train/a.jpg gt/train/a.png im/val/b.jpg", "val has no counterpart in .*gt"),
        ("im/a.jpg gt/a.png train/im/a.jpg train/gt/a.png", "two candidates for the train split"),
    ],
)
def test_invalid_layouts_raise(data_root, names, message):
    touch(data_root, *names.split())
    with pytest.raises(UserError, match=message):
        find_splits(data_root)
