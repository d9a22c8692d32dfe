import copy
import pickle

import numpy as np
import pytest
import torch
from mmengine.dataset import pseudo_collate
from mmseg.datasets import PackSegInputs
from mmseg.models import SegDataPreProcessor

from fineseg.datasets import PackInputs
from fineseg.models.data_preprocessor import BatchPreProcessor

PADDINGS = [{"size": (12, 14)}, {"size_divisor": 1}, {"size_divisor": 8, "pad_val": -3}]


def make_samples(seed):
    rng, samples = np.random.default_rng(seed), []
    pack = PackInputs() if seed % 2 else PackSegInputs()
    image_dtype, label_dtype = (np.float32, np.uint16) if seed % 4 == 2 else (np.uint8, np.uint8)
    for _ in range(rng.integers(1, 5)):
        size = (12, 14) if seed % 5 == 0 else tuple(rng.integers(1, 13, 2).tolist())
        labels = rng.integers(0, np.iinfo(label_dtype).max, (2, *size), label_dtype)
        image = rng.integers(0, 256, (*size, 3)).astype(image_dtype)
        edges = labels[1].astype(np.uint8)
        samples.append(pack({"img": image, "gt_seg_map": labels[0], "gt_edge_map": edges}))
    return samples


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("seed", range(12))
def test_packed_batch_matches_mmseg(seed, padding):
    kwargs = {"mean": [120, 110, 100], "std": [50, 60, 70], "bgr_to_rgb": seed % 3 > 0, **padding}
    samples, preprocessor = make_samples(seed), BatchPreProcessor(**kwargs)
    expected = SegDataPreProcessor(**kwargs)(pseudo_collate(copy.deepcopy(samples)), True)
    packed = pickle.loads(pickle.dumps(preprocessor.get_collate_fn()(samples)))
    assert packed.buffer.dtype == torch.uint8
    assert not any(sample.keys() for sample in packed.data_samples)
    for batch in (packed, pseudo_collate(samples)):
        actual = preprocessor(batch, True)
        assert actual["inputs"].equal(expected["inputs"])
        for sample, expected_sample in zip(
            actual["data_samples"], expected["data_samples"], strict=True
        ):
            assert sample.metainfo == expected_sample.metainfo
            assert sample.gt_sem_seg.data.equal(expected_sample.gt_sem_seg.data.long())
            torch.testing.assert_close(sample.gt_edge_map.data, expected_sample.gt_edge_map.data)


def test_custom_field_is_preserved():
    samples = make_samples(1)
    for index, sample in enumerate(samples):
        sample["data_samples"].weight = torch.tensor(index)
    batch = BatchPreProcessor(size=(12, 14))(pseudo_collate(samples), True)
    assert [sample.weight.item() for sample in batch["data_samples"]] == list(range(len(samples)))


def test_negative_label_pad_value_is_preserved():
    results = {"img": np.zeros((2, 2, 3), np.uint8), "gt_seg_map": np.ones((2, 2), np.uint8)}
    preprocessor = BatchPreProcessor(size=(2, 3), seg_pad_val=-100)
    batch = preprocessor(pseudo_collate([PackSegInputs()(results)]), True)
    assert batch["data_samples"][0].gt_sem_seg.data.tolist() == [[[1, 1, -100], [1, 1, -100]]]
