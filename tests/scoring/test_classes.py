import csv
import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from mmseg.evaluation import IoUMetric
from PIL import Image
from sklearn.metrics import confusion_matrix

from fineseg.data.label_schema import LabelSchema
from fineseg.errors import UserError
from fineseg.io.image import write_png
from fineseg.metrics import count_confusion
from fineseg.scoring import as_json, score_folder, score_methods
from fineseg.scoring.api import build_evaluator, summarize_results
from fineseg.scoring.evaluator import evaluate_pairings
from fineseg.scoring.results import Pairing
from scoring.helpers import decode_data_url, parse_report_data, run_score_cli, save_images

CLASS_NAMES = ["sky", "road", "car", "absent"]
PALETTE = [(0, 0, 0), (200, 30, 30), (30, 200, 30), (30, 30, 200)]


def generate_indices(rng, ids, shape):
    coarse = rng.choice(ids, (3, 4)).astype(np.uint8)
    return np.array(Image.fromarray(coarse).resize(shape[::-1], Image.Resampling.NEAREST))


def score_with_mmseg(pairs, count):
    areas = [IoUMetric.intersect_and_union(*map(torch.tensor, pair), count, 255) for pair in pairs]
    scores = IoUMetric.total_area_to_metrics(
        *map(sum, zip(*areas, strict=True)), ["mIoU", "mFscore"]
    )
    means = {"mIoU": scores["IoU"], "mAcc": scores["Acc"], "aAcc": scores["aAcc"]}
    return {name: 100 * np.nanmean(values) for name, values in means.items()}, scores


@pytest.fixture
def multiclass_dataset(tmp_path):
    """Targets contain 0 to 2, and the ignored 9. The top rows of each prediction are correct."""
    rng = np.random.default_rng(0)
    targets = {str(i): generate_indices(rng, [0, 1, 2, 9], (30, 90)) for i in range(5)}
    predictions = {name: generate_indices(rng, [0, 1, 2], (30, 90)) for name in targets}
    for name, target in targets.items():
        predictions[name][:15] = target[:15] % 9
    save_images(tmp_path / "set/im", {name: 20 * target for name, target in targets.items()})
    pairs = [
        (predictions[name], np.where(targets[name] == 9, 255, targets[name])) for name in targets
    ]
    return (
        save_images(tmp_path / "preds/a", predictions),
        save_images(tmp_path / "set/gt", targets),
        pairs,
    )


@pytest.mark.filterwarnings("ignore:Mean of empty slice")
def test_random_masks_match_mmseg():
    rng = np.random.default_rng(1)
    for _ in range(60):
        count, shape = rng.choice([2, 3, 19, 150, 255]), rng.choice([1, 5, 64, 131], 2)
        ids = [*rng.integers(0, count, 4), 255]
        pair = [generate_indices(rng, ids, tuple(shape)) for _ in range(2)]
        pair[0][rng.random(shape) < rng.choice([0, 0.5])] = rng.integers(count)
        confusion = count_confusion(*pair, count)
        means, scores = score_with_mmseg([pair], int(count))
        assert confusion.mean() == pytest.approx(means, abs=1e-4, nan_ok=True)
        for name, mmseg_name in (("IoU", "IoU"), ("precision", "Precision"), ("recall", "Recall")):
            np.testing.assert_allclose(
                confusion.compute_class_scores()[name], 100 * scores[mmseg_name], 1e-6
            )


def test_command_matches_mmseg(multiclass_dataset, tmp_path, capsys):
    pred_dir, gt_dir, pairs = multiclass_dataset
    outputs = ("--json", tmp_path / "s.json", "--csv", tmp_path / "s.csv")
    run_score_cli(pred_dir, gt_dir, "--classes", ",".join(CLASS_NAMES), "--ignore", 9, *outputs)
    document, (means, scores) = (
        json.loads((tmp_path / "s.json").read_text()),
        score_with_mmseg(pairs, 4),
    )
    assert document["mean"] == pytest.approx(means)
    assert document["images"]["3"] == pytest.approx(score_with_mmseg(pairs[3:4], 4)[0])
    assert document["classes"]["car"]["precision"] == pytest.approx(100 * scores["Precision"][2])
    assert document["classes"]["absent"] == {"pixels": 0} | dict.fromkeys(
        ["IoU", "precision", "recall"]
    )
    predicted, targets = (np.ravel(arrays) for arrays in zip(*pairs, strict=True))
    assert document["confusion"] == confusion_matrix(targets, predicted, labels=range(4)).tolist()
    (row,) = csv.DictReader((tmp_path / "s.csv").read_text().splitlines())
    assert (float(row["IoU car"]), row["IoU absent"]) == (document["classes"]["car"]["IoU"], "")
    assert f"{means['mIoU']:.2f}" in capsys.readouterr().out


def score_arrays(files, label_schema, threshold):
    """Score the predictions as a predictor supplies them: in memory."""
    evaluator = build_evaluator(label_schema, threshold)
    predictions = (np.asarray(Image.open(path)) for path, _ in files.values())
    unsaved = {name: (Path("unsaved.png"), mask) for name, (_, mask) in files.items()}
    results = evaluate_pairings(evaluator, [Pairing("model", "val", unsaved)], None, predictions)
    return summarize_results(evaluator, results)


def test_in_memory_predictions_match_saved_files(multiclass_dataset, root_dir):
    directories = root_dir / "preds/worst/TE1", root_dir / "targets/TE1/gt"
    multiclass_case = (
        multiclass_dataset[:2],
        LabelSchema.from_classes(CLASS_NAMES, ignored_ids=[9]),
        {"classes": CLASS_NAMES, "ignore": [9]},
    )
    for (pred_dir, gt_dir), label_schema, options in (
        multiclass_case,
        (directories, LabelSchema.from_classes(), {"threshold": 0.1}),
    ):
        files = {path.stem: (path, gt_dir / path.name) for path in sorted(pred_dir.iterdir())}
        from_arrays = json.loads(as_json(score_arrays(files, label_schema, 0.1)))
        from_files = json.loads(as_json(score_methods(pred_dir, gt_dir, **options)))
        assert (from_arrays["mean"], from_arrays["images"]) == (
            from_files["mean"],
            from_files["images"],
        )
    files = {"a": (multiclass_dataset[0] / "0.png", gt_dir / "0#a.b.png")}
    with pytest.raises(UserError, match="is 60×40, but its image and prediction are 90×30"):
        score_arrays(files, LabelSchema.from_classes(), 0.5)


@pytest.mark.parametrize(
    "encoding", ["ids", "palette", "colors", "intensities", "one index per mask"]
)
def test_merging_classes_requires_option(tmp_path, encoding):
    ids = np.zeros((2, 20, 30), np.uint8)
    ids[0, 2:9], ids[1, 12:18] = 1, 2
    masks = ids if encoding == "one index per mask" else [ids.sum(axis=0, dtype=np.uint8)] * 2
    pred_dir = save_images(
        tmp_path / "preds", {i: (mask > 0) * np.uint8(255) for i, mask in enumerate(masks)}
    )
    for index, mask in enumerate(masks):
        stored = {"colors": np.array(PALETTE, np.uint8)[mask], "intensities": mask * 100}.get(
            encoding, mask
        )
        write_png(tmp_path / f"gt/{index}.png", stored, PALETTE if encoding == "palette" else None)
    with pytest.raises(UserError, match="--classes foreground"):
        score_folder(pred_dir, tmp_path / "gt")
    assert score_folder(pred_dir, tmp_path / "gt", classes=["foreground"]).mean["IoU"] == 1
    if encoding == "palette":
        with pytest.raises(UserError, match="--classes 0,1,2"):
            score_folder(tmp_path / "gt", pred_dir)


def test_two_classes_follow_prediction_encoding(tmp_path):
    target = np.zeros((10, 10), np.uint8)
    target[:4] = 1
    gt_dir, prediction = save_images(tmp_path / "gt", {"a": target}), np.roll(target, 1, 0)
    as_ids = score_folder(
        save_images(tmp_path / "ids", {"a": prediction}), gt_dir, classes=["no", "yes"]
    )
    assert as_ids.mean["mIoU"] == pytest.approx(100 * (3 / 5 + 5 / 7) / 2)
    pred_dir = save_images(tmp_path / "preds", {"a": 255 * prediction})
    assert score_folder(pred_dir, gt_dir, classes=["no", "yes"]).mean["IoU"] == 3 / 5


def test_resize_uses_nearest_and_invalid_indices_raise(multiclass_dataset):
    pred_dir, gt_dir, pairs = multiclass_dataset
    options = {"classes": CLASS_NAMES, "ignore": [9], "resize": True}
    expected = score_folder(pred_dir, gt_dir, **options).mean
    save_images(pred_dir, {"0": pairs[0][0].repeat(2, 0).repeat(2, 1)})
    assert score_folder(pred_dir, gt_dir, **options).mean == expected
    save_images(pred_dir, {"1": pairs[1][0] + 4})
    with pytest.raises(UserError, match=r"1.png contains the index 4, but the classes are 0 to 3"):
        score_folder(pred_dir, gt_dir, **options)


def test_fully_ignored_image_has_no_score(multiclass_dataset, tmp_path):
    pred_dir, gt_dir, pairs = multiclass_dataset
    save_images(gt_dir, {"0": np.full((30, 90), 255, np.uint8)})
    document = json.loads(as_json(score_methods(pred_dir, gt_dir, classes=CLASS_NAMES, ignore=[9])))
    assert document["images"]["0"] == dict.fromkeys(["mIoU", "mAcc", "aAcc"])
    assert document["mean"] == pytest.approx(score_with_mmseg(pairs[1:], 4)[0])


def test_multiclass_outputs_escape_class_names(multiclass_dataset, tmp_path, capsys):
    pred_dir, gt_dir, pairs = multiclass_dataset
    save_images(
        pred_dir.with_name("b"), {str(i): target % 255 for i, (_, target) in enumerate(pairs)}
    )
    names = ["</script><b>x", "+1&_$a$", "two\nlines"]
    files = {name: tmp_path / name for name in ("json", "report", "markdown", "csv", "latex")}
    options = [f"--{name}={path}" for name, path in files.items()] + [f"--figure={tmp_path}/f.svg"]
    run_score_cli(pred_dir.parent, gt_dir, "--classes", ",".join(names), "--ignore", 9, *options)
    text = {name: path.read_text("utf-8") for name, path in files.items()}

    document, first_means = json.loads(text["json"]), score_with_mmseg(pairs, 3)[0]
    difference = document["differences"][0]
    assert difference["difference"] == pytest.approx(100 - first_means["mIoU"])
    assert 0 < difference["low"] < difference["difference"] < difference["high"]
    assert list(document["results"][0]["classes"]) == names
    assert "two\\nlines " in capsys.readouterr().out
    assert "<b>x" not in text["report"] + text["markdown"]
    assert next(csv.reader(text["csv"].splitlines(True)))[-3:] == [f"IoU {name}" for name in names]
    figure_texts = set(ElementTree.parse(tmp_path / "f.svg").getroot().itertext())
    assert {*names[:2], "two\\nlines", "unlabeled"} < figure_texts

    data = parse_report_data(text["report"])
    assert [name for name, _ in data["classes"]] == [*names[:2], "two\\nlines"]
    imperfect, perfect = data["results"]
    assert perfect["galleries"] == {"worst": []}
    worst = imperfect["galleries"]["worst"][0]
    assert imperfect["rows"][worst][1] == min(row[1] for row in imperfect["rows"])
    image_data, (prediction, target) = imperfect["imageData"][str(worst)], pairs[worst]
    colors = np.array([list(bytes.fromhex(color[1:])) for _, color in data["classes"]])
    assert np.array_equal(decode_data_url(image_data["prediction"]), colors[prediction])
    assert np.array_equal(
        decode_data_url(image_data["errors"], "RGBA")[..., 3] > 0, prediction != target
    )


@pytest.mark.parametrize("encoding", ["ids", "colors", "palette in another order"])
def test_predictions_for_color_coded_masks(tmp_path, encoding):
    ids, colors = np.arange(12, dtype=np.uint8).reshape(3, 4) % 3, np.array(PALETTE[1:], np.uint8)
    saved = {"ids": (ids,), "colors": (colors[ids],)}.get(encoding, (2 - ids, colors[::-1]))
    write_png(tmp_path / "preds/a.png", *saved)
    gt_dir = save_images(tmp_path / "gt", {"a": colors[ids]})
    classes = [f"{name}=#{bytes(color).hex()}" for name, color in zip("abc", colors, strict=True)]
    assert score_folder(tmp_path / "preds", gt_dir, classes=classes).mean["mIoU"] == 100
