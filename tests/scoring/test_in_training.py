"""`DISMetric` matches `fineseg score` on the saved predictions."""

import numpy as np
import pytest
import torch
from PIL import Image

from fineseg.errors import UserError
from fineseg.evaluation import DISMetric
from fineseg.metrics import DIS_TEST_SUBSETS
from fineseg.scoring import score_methods
from scoring.helpers import save_images


def make_sample(probability, target, path="set/im/a.jpg"):
    logits, ids = (torch.tensor(array)[None] for array in (probability, target))
    return {"seg_logits": {"data": logits}, "gt_sem_seg": {"data": ids}, "img_path": path}


def run_metric(metric, samples):
    metric.process({}, samples)
    return metric.evaluate(len(samples))


def test_subsets_and_dis_te_match_score_methods(root_dir):
    samples, paths = [], sorted(root_dir.glob("preds/worst/*/*.png"))
    for index, path in enumerate(paths):
        subset, prediction = DIS_TEST_SUBSETS[index % 4], np.asarray(Image.open(path))
        target = np.asarray(Image.open(root_dir / "targets" / path.parent.name / "gt" / path.name))
        target = target // 255 * np.uint8(index > 0)
        save_images(root_dir / "DIS5K" / subset / "gt", {index: target})
        samples.append(make_sample(prediction / 255, target, f"{subset}/im/{index}.jpg"))
    extra = ["IoU", "Dice", "BIoU"]
    metric = DISMetric(str(root_dir / "out"), extra=extra, threshold=0.15)
    metric.dataset_meta = {"subsets": DIS_TEST_SUBSETS}
    actual = run_metric(metric, samples)
    options = {"pools": {"DIS-TE": []}, "threshold": 0.15, "metrics": extra}
    results = score_methods(root_dir / "out", root_dir / "DIS5K", **options).results
    expected = {
        f"{result.set}/{name}": value for result in results for name, value in result.mean.items()
    }
    assert len(actual) == 5 * 9
    assert actual == pytest.approx({key: expected[key] for key in actual})


def test_ignored_pixels_count_as_background():
    target = np.zeros((20, 20), np.int64)
    target[2:8], target[10:] = 1, 255
    probability = (target == 1).astype(np.float32)
    probability[15:] = 1
    scores = run_metric(DISMetric(extra=["IoU"]), [make_sample(probability, target)])
    assert (scores["IoU"], scores["maxF"], scores["HCE"]) == (1, 1, 0)
    with pytest.raises(UserError, match="Load them with LoadMask"):
        run_metric(DISMetric(), [make_sample(probability, 255 * (target > 0))])


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_output_raises(value):
    probability = np.zeros((4, 4), np.float32)
    probability[1, 2] = value
    with pytest.raises(UserError, match=r"set/im/a.jpg is not finite"):
        run_metric(DISMetric(), [make_sample(probability, np.ones((4, 4), np.uint8))])
