"""`evaluate_model` from Python, and the agreement of its predictor and runner paths."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import fineseg
from fineseg.errors import UserError
from fineseg.metrics import score_pair
from fineseg.scoring import evaluator
from toys import read_array, save_image


@pytest.fixture
def score_calls(monkeypatch):
    calls = []
    monkeypatch.setattr(evaluator, "score_pair", lambda *args: calls.append(1) or score_pair(*args))
    return calls


def test_predictor_path_returns_scores_and_prints_nothing(udun_run, score_calls, capsys):
    capsys.readouterr()
    scores = fineseg.evaluate_model(udun_run.weights, data=udun_run.data, json="scores.json")
    assert capsys.readouterr().out == ""
    stored = json.loads(Path("scores.json").read_text())
    assert scores.mean == stored["mean"] and scores.mean["IoU"] > 0.8
    assert len(score_calls) == len(stored["images"])
    assert len(repr(scores)) < 200
    assert fineseg.evaluate_model(str(udun_run.weights)).mean == scores.mean


def test_runner_path_scores_each_image_once(udun_run, score_calls):
    scores = fineseg.evaluate_model(
        udun_run.weights,
        udun_run.data,
        model=udun_run.config,
        cfg_options=["test_evaluator.threshold=0.9"],
        metrics=["BIoU"],
        report="report.html",
        work_dir="work",
    )
    (result,) = scores.results.results
    assert len(score_calls) == len(result.images)
    assert result.threshold == 0.9 and "BIoU" in scores.mean
    assert scores.runner_metrics == {name: scores.mean[name] for name in scores.runner_metrics}
    assert "data:image/jpeg" in Path("report.html").read_text()
    assert not list(Path("work").glob(".maps-*"))


def test_multiclass_scores_match_mmseg(mpdnet_run):
    scores = fineseg.evaluate_model(mpdnet_run.weights, mpdnet_run.data, model=mpdnet_run.config)
    expected = {name: scores.runner_metrics[name] for name in ("mIoU", "mAcc", "aAcc")}
    assert scores.mean == pytest.approx(expected, abs=0.006)


def test_ignored_pixels_are_excluded_from_the_json(udun_run):
    """The lower half of each mask is 255, so predicted foreground there is not a false positive."""
    shutil.copytree(udun_run.data / "val/im", "data/im")
    for path in (udun_run.data / "val/gt").iterdir():
        labels = (read_array(path) > 128).astype(np.uint8)
        labels[len(labels) // 2 :] = 255
        save_image(Path("data/gt", path.name), labels)
    transform_types = ("LoadPhoto", "LoadLabels", "PackInputs")
    dataset = {
        "_delete_": True,
        "type": "BaseSegDataset",
        "data_root": "data",
        "data_prefix": {"img_path": "im", "seg_map_path": "gt"},
        "metainfo": {"classes": ["background", "foreground"]},
        "pipeline": [{"type": transform_type} for transform_type in transform_types],
    }
    base = str(udun_run.work / "toy.py")
    Path("ignored.py").write_text(
        f"_base_ = {base!r}\ntest_dataloader = dict(dataset={dataset!r})\n"
    )
    scores = fineseg.evaluate_model(
        udun_run.weights, model="ignored.py", json="scores.json", out="maps", work_dir="work"
    )
    predictions, labels = (
        np.stack([read_array(path) for path in sorted(Path(directory).iterdir())])
        for directory in ("maps", "data/gt")
    )
    predicted, target = predictions[labels != 255] > 127, labels[labels != 255] == 1
    expected = (predicted & target).sum() / (predicted | target).sum()
    assert (predictions[labels == 255] > 127).any()
    assert json.loads(Path("scores.json").read_text())["mean"]["IoU"] == pytest.approx(expected)
    assert scores.runner_metrics["IoU"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "valid"}, "no split named valid"),
        ({"launcher": "torchrun"}, "no launcher named torchrun"),
        ({"metrics": ["mIoU"]}, "no metric named mIoU"),
        ({"out": "maps", "show_dir": Path("maps")}, "same names"),
    ],
)
def test_invalid_options_raise_user_error(udun_run, options, message):
    with pytest.raises(UserError, match=message):
        fineseg.evaluate_model(udun_run.weights, **options)
