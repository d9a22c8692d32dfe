import numpy as np
import pytest
import torch
from mmcv.transforms import Compose
from mmengine.dataset import pseudo_collate
from mmseg.registry import MODELS

from fineseg.catalog import load_config
from fineseg.checkpoint.io import load_state_dict_strict, read_checkpoint
from fineseg.evaluation import DISMetric, ValidationLoss
from fineseg.metrics import METRICS, Accumulator, score_pair
from toys import generate_sample, get_cli_error, read_array, read_logged_scores, run_cli, save_image


def evaluate_metric(metric, seg_logits, target):
    sample = {
        "seg_logits": {"data": seg_logits},
        "gt_sem_seg": {"data": torch.tensor(target)[None]},
    }
    metric.process({}, [{**sample, "img_path": "set/im/a.jpg"}])
    return metric.evaluate(1)


def test_one_channel_and_two_class_heads_have_equal_scores():
    target = generate_sample(0)[1]
    logits = torch.tensor(4.0 * target - 2 + np.random.default_rng(0).normal(size=target.shape))
    accumulator = Accumulator()
    accumulator.add(score_pair((255 * logits.sigmoid()).round().byte().numpy(), target))
    expected = {name: accumulator.mean()[name] for name in METRICS}
    loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, torch.tensor(1.0 * target))
    for seg_logits in (logits.sigmoid()[None], torch.stack([3 - logits / 2, 3 + logits / 2])):
        assert evaluate_metric(DISMetric(), seg_logits, target) == pytest.approx(expected)
        assert evaluate_metric(ValidationLoss(), seg_logits, target)[
            "val_cross_entropy"
        ] == pytest.approx(loss.item(), 1e-4)


@torch.no_grad()
@pytest.mark.parametrize("run_fixture", ["udun_run", "mpdnet_run"])
def test_tta_averages_probabilities(run_fixture, request):
    run = request.getfixturevalue(run_fixture)
    cfg = load_config(run.work / "toy.py")
    tta = MODELS.build({**cfg.tta_model, "module": cfg.model}).eval()
    load_state_dict_strict(tta.module, read_checkpoint(run.weights)["state_dict"], run.weights)
    paths = {"img_path": "val/im/1#Toy#0.jpg", "seg_map_path": "val/gt/1#Toy#0.png"}
    views = Compose(cfg.tta_pipeline)({key: str(run.data / path) for key, path in paths.items()})
    averaged = tta.test_step(pseudo_collate([views]))[0]

    def to_probabilities(logits):
        return logits.sigmoid() if len(logits) == 1 else logits.softmax(0)

    expected = []
    for image, sample in zip(views["inputs"], views["data_samples"], strict=True):
        logits = tta.module(tta.module.data_preprocessor({"inputs": [image]})["inputs"])
        logits = torch.nn.functional.interpolate(logits, (72, 96), mode="bilinear")[0]
        expected.append(to_probabilities(logits.flip(2) if sample.flip else logits))
    seg_logits = averaged.seg_logits.data
    actual = seg_logits if len(seg_logits) == 1 else seg_logits.softmax(0)
    torch.testing.assert_close(actual, torch.stack(expected).mean(0), atol=1e-4, rtol=0)
    assert (averaged.pred_sem_seg.data == averaged.gt_sem_seg.data).float().mean() > 0.9


def test_saved_config_and_data_option_give_equal_scores(udun_run, tmp_path):
    run_cli("test", udun_run.work / "toy.py", udun_run.weights, "--work-dir", tmp_path / "a")
    data_options = ("--data", udun_run.data, "--work-dir", tmp_path / "b")
    run_cli("test", udun_run.config, udun_run.weights, *data_options)
    assert read_logged_scores(tmp_path / "a") == read_logged_scores(tmp_path / "b")
    assert read_logged_scores(tmp_path / "a")["maxF"] > 0.9


@pytest.mark.parametrize(("run_fixture", "num_classes"), [("udun_run", 0), ("mpdnet_run", 3)])
def test_saved_predictions_overwrite_neither_masks_nor_each_other(
    run_fixture, num_classes, request, tmp_path
):
    run = request.getfixturevalue(run_fixture)
    for seed, name in enumerate(("train/{}/x/0", "val/{}/x/0", "val/{}/y/0")):
        image, mask = generate_sample(50 + seed, classes=num_classes or 2)
        save_image(tmp_path / "data" / f"{name.format('im')}.jpg", image)
        save_image(
            tmp_path / "data" / f"{name.format('gt')}.png", mask if num_classes else 255 * mask
        )
    test = ("test", run.config, run.weights, "--data", tmp_path / "data", "--work-dir", tmp_path)
    assert "is an input and cannot be replaced" in get_cli_error(
        *test, "--out", tmp_path / "data/val/gt", "--overwrite"
    )
    run_cli(*test, "--out", tmp_path / "predictions")
    saved = read_array(tmp_path / "predictions" / "y" / "0.png")
    assert ((saved if num_classes else saved > 127) == mask).mean() > 0.9
    assert (read_array(tmp_path / "predictions" / "x" / "0.png") != saved).mean() > 0.05


def test_mismatched_weights_are_rejected(udun_run, mpdnet_run, tmp_path):
    message = get_cli_error(
        "test", udun_run.work / "toy.py", mpdnet_run.weights, "--work-dir", tmp_path
    )
    assert f"Cannot load {mpdnet_run.weights}: " in message
    assert "state_dict keys are missing" in message
