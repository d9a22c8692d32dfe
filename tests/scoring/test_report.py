import json

import numpy as np
import pytest

from fineseg.scoring import as_html, score_methods
from fineseg.scoring.figures import (
    ERROR_COLORS,
    FALSE_NEGATIVE,
    FALSE_POSITIVE,
    TRUE_NEGATIVE,
    TRUE_POSITIVE,
    create_figure,
    draw_curves,
)
from fineseg.scoring.report import render
from scoring.helpers import decode_data_url, parse_report_data, run_score_cli, save_images


def make_square(intensity, side=10):
    array = np.zeros((30, 40), np.uint8)
    array[5 : 5 + side, 5 : 5 + side] = intensity
    return array


def render_report(directory, targets, predictions):
    results = score_methods(
        save_images(directory / "preds", predictions), save_images(directory / "gt", targets)
    )
    return as_html(results)


def test_perfect_predictions_with_empty_targets(tmp_path, capsys):
    masks = save_images(tmp_path / "gt", {"a": make_square(255), "b": make_square(0)})
    run_score_cli(masks, masks, "--json", tmp_path / "s.json")
    document = json.loads((tmp_path / "s.json").read_text())
    assert [document["mean"][name] for name in ("maxF", "IoU", "Dice")] == [0.5, 1, 1]
    assert document["images"]["b"]["IoU"] == 1
    output = capsys.readouterr().out
    assert "even perfect predictions score 0.500" in output
    assert "false positives in 0 of 1 empty image, and misses in 0 of the other 1" in output


def test_summary_reports_false_positives_misses_and_threshold(tmp_path):
    targets = {
        "clean": make_square(0),
        "alarm": make_square(0),
        "hit": make_square(255),
        "faint": make_square(255),
    }
    predictions = {
        "clean": make_square(20),
        "alarm": make_square(200, 5),
        "hit": make_square(250),
        "faint": make_square(90),
    }
    page = render_report(tmp_path, targets, predictions)
    (result,) = parse_report_data(page)["results"]
    names_by_outcome = {
        kind: [result["rows"][i][0] for i in rows] for kind, rows in result["outcomes"].items()
    }
    assert names_by_outcome == {"false positive": ["alarm"], "false negative": ["faint"]}
    assert all(result["galleries"][kind] == result["outcomes"][kind] for kind in names_by_outcome)
    for sentence in (
        f"score an IoU of {100 / 225:.3f}",
        "50.0% of the ground truth foreground was detected. "
        "20.0% of the predicted foreground is false positive",
        "Of 2 images without foreground, 1 had a false positive",
        f"--threshold 0.08 would give an IoU of {200 / 225:.3f}",
    ):
        assert sentence in page


def test_image_data_keeps_thin_errors_and_clicks(tmp_path):
    target, prediction = np.zeros((2, 100, 3001), np.uint8)
    target[10:40, 10:40] = prediction[10:40, 10:40] = 255
    target[70, 1000:2000] = prediction[50:80, 2500:2530] = 255
    save_images(tmp_path / "im", {"a": np.full((100, 3001, 3), (200, 90, 10), np.uint8)})
    page = render_report(tmp_path, {"a": target}, {"a": prediction})
    image_data = parse_report_data(page)["results"][0]["imageData"]["0"]
    x, y = np.array([(0, 0), (20, 20), (2510, 60), (1500, 70)]).T // 3
    errors = decode_data_url(image_data["errors"], "RGBA")
    assert errors.shape == (34, 1001, 4)
    assert np.array_equal(
        errors[y, x], ERROR_COLORS[[TRUE_NEGATIVE, TRUE_POSITIVE, FALSE_POSITIVE, FALSE_NEGATIVE]]
    )
    assert decode_data_url(image_data["target"], "L")[20 // 3, 20 // 3] == 255
    assert decode_data_url(image_data["prediction"], "L")[y + 1, x].tolist() == [0, 255, 255, 0]
    assert decode_data_url(image_data["image"])[0, 0].tolist() == pytest.approx(
        (200, 90, 10), abs=3
    )
    assert (image_data["points"], image_data["regions"]) == ("M1000 70h0M1999 70h0", "M2505 50h0")


def test_image_data_fits_byte_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(render, "MAX_PAGE_BYTES", 30_000)
    noise = np.random.default_rng(0).integers(0, 256, (3, 200, 300), np.uint8)
    (save_images(tmp_path / "im", dict(enumerate(noise))) / "0.png").write_text("damaged")
    page = render_report(tmp_path, dict(enumerate(noise[::-1] // 128)), dict(enumerate(~noise)))
    images = parse_report_data(page)["results"][0]["imageData"]
    assert 10_000 < len(json.dumps(images)) < 30_000
    assert [bool(images[row]["image"]) for row in "012"] == [False, True, True]


def test_curves_plot_result_values(root_dir):
    results = score_methods(root_dir / "preds/worst", root_dir / "targets/TE1", threshold=0.3)
    (result,) = results.results
    with create_figure(3, 3) as figure:
        precision, iou = figure.subplots(2)
        draw_curves(precision, results, "TE1", "PR")
        draw_curves(iou, results, "TE1", "IoU")
    assert np.array_equal(precision.lines[0].get_data(), result.curves[1::-1])
    assert dict(iou.lines[0].get_xydata().tolist())[0.3] == result.mean["IoU"]
    assert iou.lines[1].get_xdata() == [0.3, 0.3]


def test_high_bit_depth_images_use_value_range(tmp_path):
    save_images(tmp_path / "im", {"a": np.full((30, 40), 1000, np.uint16)})
    directories = save_images(tmp_path / "preds", {"a": make_square(200, 5)}), tmp_path / "gt"
    save_images(directories[1], {"a": make_square(255)})
    run_score_cli(*directories, "--range", 0, 4000, "--report", tmp_path / "r.html")
    (result,) = parse_report_data((tmp_path / "r.html").read_text("utf-8"))["results"]
    assert decode_data_url(result["imageData"]["0"]["image"], "L").mean() == pytest.approx(
        64, abs=1
    )
