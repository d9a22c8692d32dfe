import shutil

import numpy as np
import pytest
import torch
from mmengine.registry import init_default_scope
from torch.utils.data import DataLoader

from fineseg.datasets import FolderDataset
from fineseg.datasets.sample_cache import SharedCache, cache_decoded_samples
from fineseg.utils.stack import import_stack
from toys import write_split

SAMPLE_BYTES = 72 * 96 * 5  # an image, a mask and a soft mask
CROP = dict(type="RandomCrop", crop_size=(32, 32))


def erase_image(results):
    results["img"][:16] = 0
    results["img"] += 1
    return results


def build_dataset(root, steps, capacity):
    import_stack()
    init_default_scope("mmseg")
    loading = [dict(type="LoadPhoto"), dict(type="LoadMask", soft=True)]
    pipeline = [*loading, *steps, dict(type="PackInputs")]
    dataset = FolderDataset("train", data_root=str(root), pipeline=pipeline)
    cache_decoded_samples(dataset, capacity)
    return dataset


@pytest.fixture
def root(tmp_path):
    write_split(tmp_path / "train", 10)
    write_split(tmp_path / "val", 1, seed=100)
    return tmp_path


@pytest.mark.parametrize("steps", [[], [CROP], [erase_image], [CROP, erase_image]])
def test_cached_samples_match_uncached_samples(root, steps):
    epochs = []
    for capacity in (0, 4 * SAMPLE_BYTES, 2**20):
        dataset = build_dataset(root, steps, capacity)
        np.random.seed(0)
        samples = [dataset[index % 10] for index in range(30)]
        epochs.append([(s["inputs"], s["data_samples"].gt_sem_seg.data) for s in samples])
        assert samples[20]["data_samples"].ori_shape == (72, 96)
    torch.testing.assert_close(epochs[1], epochs[0], atol=0, rtol=0)
    torch.testing.assert_close(epochs[2], epochs[0], atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_workers_share_the_cache_within_its_capacity(root):
    dataset = build_dataset(root, [], int(4.5 * SAMPLE_BYTES))
    loader = DataLoader(dataset, None, num_workers=2, multiprocessing_context="fork")
    images = [sample["inputs"] for sample in loader]
    cache = dataset.pipeline.transforms[0].cache
    cached = [index for index in range(10) if cache.get(index)]
    assert len(cached) == 4
    shutil.rmtree(root / "train")
    for index in cached:
        assert dataset[index]["inputs"].equal(images[index])


@pytest.mark.parametrize("seed", range(5))
def test_values_round_trip_until_the_cache_is_full(seed):
    rng, cache = np.random.default_rng(seed), SharedCache(40, 20_000)
    values = [rng.random(rng.integers(0, 20, 2)) for _ in range(40)]
    for index in rng.integers(0, 40, 100):
        cache.put(index, {"array": values[index]})
    stored = {index: value["array"] for index in range(40) if (value := cache.get(index))}
    assert 10_000 < sum(array.nbytes for array in stored.values()) <= 20_000
    for index, array in stored.items():
        np.testing.assert_array_equal(array, values[index])
        assert not array.flags.writeable
