import numpy as np
import pytest

from fineseg.data.scan import scan_dataset
from fineseg.data.splits import SplitManifest, select_val_digests


def generate_class_ids(rng, count, probabilities):
    return {
        rng.bytes(8).hex(): {
            0,
            *np.flatnonzero(rng.random(len(probabilities)) < probabilities).tolist(),
        }
        for _ in range(count)
    }


@pytest.mark.parametrize("seed", range(20))
def test_split_is_stratified_and_stable_when_extended(seed):
    rng, probabilities = np.random.default_rng(seed), [1, 0.5, 0.08, 0.03]
    initial = generate_class_ids(rng, 100, probabilities)
    val = select_val_digests(initial, SplitManifest())
    assert 10 <= len(val) <= 14
    for class_id in range(4):
        class_digests = {digest for digest in initial if class_id in initial[digest]}
        assert bool(class_digests & val) == (len(class_digests) >= 3)
        assert len(class_digests & val) <= len(class_digests) / 2
    manifest = SplitManifest(frozenset(initial.keys() - val), frozenset(val))
    extended_val = select_val_digests(
        initial | generate_class_ids(rng, 50, probabilities),
        SplitManifest.from_json(manifest.to_json()),
    )
    assert extended_val & initial.keys() == val and 15 <= len(extended_val) <= 20


def test_split_is_independent_of_file_names(add_pair, data_root):
    for index in range(20):
        add_pair(f"p{index}")
    before = scan_dataset(data_root).assign_splits().manifest
    (data_root / "im").rename(data_root / "images")
    for path in [*data_root.glob("*/*")]:
        path.rename(path.with_stem(f"{path.stem[::-1]}x"))
    assert scan_dataset(data_root).assign_splits().manifest == before and len(before.val) == 2


def test_moved_image_keeps_its_split(add_pair, data_root):
    for split, name in ("train", "a"), ("train", "b"), ("val", "c"):
        add_pair(name, image_dir=f"data/{split}/im", mask_dir=f"data/{split}/gt")
    before = scan_dataset(data_root).assign_splits().manifest
    for name in ("im/b.jpg", "gt/b.png"):
        (data_root / "train" / name).rename(data_root / "val" / name)
    after = scan_dataset(data_root).assign_splits(before)
    assert [sample.image_path.name for sample in after.val] == ["c.jpg"]
    assert "1 that changed directories" in after.summary


def test_unsplittable_datasets_are_reported(add_pair, data_root):
    add_pair("a", image_dir="data/im/val", mask_dir="data/gt/val")
    assert "no train split" in scan_dataset(data_root).assign_splits().find_split_problems()[0]
    add_pair("a", image_dir="data/one/im", mask_dir="data/one/gt")
    assert "Add more" in scan_dataset(data_root / "one").assign_splits().find_split_problems()[0]


def test_resaved_image_keeps_its_split(add_pair, data_root):
    for index in range(20):
        add_pair(f"p{index}")
    before = scan_dataset(data_root).assign_splits()
    previous_digests = {sample: info.digest for sample, info in before.sample_infos.items()}
    for sample in previous_digests:
        sample.image_path.write_bytes(sample.image_path.read_bytes() + b"\0")
    after = scan_dataset(data_root).assign_splits(
        before.manifest.add_resaved_images(previous_digests)
    )
    assert (after.train, after.val) == (before.train, before.val)
    assert after.manifest.val.isdisjoint(before.manifest.val)
