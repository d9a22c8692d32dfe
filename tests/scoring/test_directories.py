import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter, ImageOps

from fineseg.errors import UserError
from fineseg.io.binary_mask import read_binary_mask
from fineseg.metrics import score_pair
from fineseg.scoring import evaluator, score_folder, score_methods


def read_array(path):
    return np.asarray(Image.open(path))


def get_row_keys(results):
    return [(result.set, result.method) for result in results.results]


@pytest.fixture
def directories(root_dir):
    return root_dir / "preds/best/TE1", root_dir / "targets/TE1/gt"


@pytest.fixture
def score_calls(monkeypatch):
    calls = []
    monkeypatch.setattr(evaluator, "score_pair", lambda *pair: calls.append(1) or score_pair(*pair))
    return calls


@pytest.mark.parametrize("workers", [1, 3])
def test_score_folder_matches_score_pair(directories, workers):
    pred_dir, gt_dir = directories
    expected = {
        path.stem: score_pair(read_array(pred_dir / path.name), read_array(path)).values
        for path in gt_dir.iterdir()
    }
    assert score_folder(pred_dir, gt_dir, workers=workers).images == expected
    assert score_folder(str(pred_dir), str(gt_dir.parent), workers=workers).images == expected


def test_score_methods_matches_score_folder(root_dir):
    results = score_methods(root_dir / "preds", root_dir / "targets")
    assert get_row_keys(results) == [
        (s, m) for s in ("TE1", "TE2") for m in ("best", "middle", "worst")
    ]
    for result in results.results:
        single = score_folder(
            root_dir / "preds" / result.method / result.set, root_dir / "targets" / result.set
        )
        assert result.mean == single.mean
    assert results.notes == ["No method has predictions for TR: not scored."]


def test_partial_layouts(root_dir):
    one_method = score_methods(root_dir / "preds/worst", root_dir / "targets")
    assert get_row_keys(one_method) == [("TE1", "worst"), ("TE2", "worst")]
    one_set = score_methods(
        root_dir / "preds", root_dir / "targets/TE2/gt", methods=["worst", "best"]
    )
    assert get_row_keys(one_set) == [("TE2", "worst"), ("TE2", "best")]
    for method in ("best", "worst"):
        shutil.copytree(root_dir / "preds" / method / "TE2", root_dir / "flat" / method)
    flat = score_methods(root_dir / "flat", root_dir / "targets", sets=["TE2"])
    assert [result.mean for result in flat.results] == [
        result.mean for result in reversed(one_set.results)
    ]
    with pytest.raises(UserError, match="score_methods"):
        score_folder(root_dir / "preds", root_dir / "targets")


def test_pool_averages_set_scores(root_dir):
    transform_images(
        root_dir.glob("preds/worst/TE2/*"), lambda array: np.uint8((array / 255) ** 12 * 255)
    )
    results = score_methods(root_dir / "preds", root_dir / "targets", pools={"TE": ["TE1", "TE2"]})
    first, second, pooled = (set_results[2] for set_results in results.group_by_set().values())
    assert len(pooled.images) == 10
    assert pooled.images["TE2/0#a.b"] == second.images["0#a.b"]
    assert pooled.mean == {name: (first.mean[name] + second.mean[name]) / 2 for name in first.mean}
    assert pooled.mean["maxF"] > pooled.curves.F.max() + 1e-5
    assert {difference.count for difference in results.differences if difference.set == "TE"} == {
        10
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": ["bets"]}, "no method named bets"),
        ({"baseline": "bets"}, "no method named bets"),
        ({"sets": ["TE9"]}, "no set named TE9"),
        ({"sets": ["TE1", "TR"]}, "all of TR, for which best has no directory"),
        ({"pools": {"TE1": ["TE2"]}}, "cannot be named TE1"),
        ({"workers": 0}, "1 or more"),
    ],
)
def test_invalid_options_raise(root_dir, options, message):
    with pytest.raises(UserError, match=message):
        score_methods(root_dir / "preds", root_dir / "targets", **options)


def test_invalid_directories_raise(root_dir, directories):
    (root_dir / "empty").mkdir()
    with pytest.raises(UserError, match="nowhere does not exist"):
        score_folder(root_dir / "nowhere", directories[1])
    with pytest.raises(UserError, match="contains no predictions"):
        score_folder(root_dir / "empty", directories[1])
    with pytest.raises(UserError, match="contains no ground truth"):
        score_folder(directories[0], root_dir / "empty")
    for path in list(directories[0].iterdir()):
        path.rename(path.with_stem("99" + path.stem))
    with pytest.raises(UserError, match=r"(?s)No prediction matches a mask.s name.*990#a\.b"):
        score_folder(*directories, skip_missing=True)


def test_all_invalid_files_are_reported_before_scoring(directories, score_calls):
    paths = sorted(directories[0].iterdir())
    paths[1].unlink()
    paths[2].unlink()
    paths[3].write_text("not an image")
    paths[4].write_bytes(paths[4].read_bytes()[:-200])
    Image.new("L", (30, 20)).save(paths[5])
    with pytest.raises(UserError, match="is 30×20, not 60×40") as error:
        score_folder(*directories)
    assert [str(path) in str(error.value) for path in paths] == [False] + [True] * 5
    with pytest.raises(UserError, match="cannot be scored"):
        score_folder(*directories, resize=True, skip_missing=True)
    assert not score_calls


def test_decode_errors_stop_scoring_and_are_all_reported(directories, score_calls):
    invalid_paths = [sorted(directories[0].iterdir())[1], sorted(directories[1].iterdir())[4]]
    for path in invalid_paths:
        Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8)).save(path)
    with pytest.raises(UserError) as error:
        score_folder(*directories, workers=1)
    assert all(str(path) in str(error.value) for path in invalid_paths)
    assert len(score_calls) == 1


def test_skipped_and_resized_predictions_are_counted(directories):
    pred_dir, gt_dir = directories
    paths = sorted(pred_dir.iterdir())
    paths[0].rename(pred_dir / "stray.png")
    Image.fromarray(read_array(gt_dir / paths[1].name).repeat(2, 0).repeat(2, 1)).save(paths[1])
    results = score_methods(pred_dir, gt_dir, resize=True, skip_missing=True)
    (result,) = results.results
    assert (result.missing, result.resized) == (["0#a.b"], ["1#a.b"])
    assert len(result.images) == 5
    assert result.images["1#a.b"]["IoU"] == 1
    assert [note.partition(": ")[2] for note in results.notes] == [
        "1 prediction missing and skipped.",
        "1 prediction resized.",
        "1 prediction without ground truth and not scored.",
    ]


def test_method_may_skip_whole_set(root_dir):
    shutil.rmtree(root_dir / "preds/best/TE2")
    results = score_methods(root_dir / "preds", root_dir / "targets", skip_missing=True)
    assert get_row_keys(results)[3:] == [("TE2", "middle"), ("TE2", "worst")]
    assert "best on TE2: 4 predictions missing and skipped." in results.notes
    assert {difference.set for difference in results.differences} == {"TE1"}


def transform_images(paths, transform):
    for path in list(paths):
        Image.fromarray(transform(read_array(path))).save(path)


def test_zero_one_predictions(directories):
    pred_dir, gt_dir = directories
    first, *rest = sorted(pred_dir.iterdir())
    transform_images([first], lambda array: array // 129)
    assert score_folder(pred_dir, gt_dir).images[first.stem]["HCE"] > 0  # a single one is accepted
    transform_images(rest, lambda array: array // 129)
    with pytest.raises(UserError, match="Multiply them by 255"):
        score_folder(pred_dir, gt_dir)
    transform_images(pred_dir.iterdir(), np.zeros_like)
    assert score_folder(pred_dir, gt_dir).mean["wF"] < 1e-9


def test_alternative_file_encodings(directories):
    pred_dir, gt_dir = directories
    expected = score_folder(pred_dir, gt_dir).mean
    transform_images(gt_dir.iterdir(), lambda array: array // 255)
    for path in list(pred_dir.iterdir()):
        Image.open(path).convert("RGB").save(path.with_suffix(".BMP"))
        path.unlink()
    Path(pred_dir, "._0#a.b.png").write_text("macOS")
    assert score_folder(pred_dir, gt_dir).mean == expected


def test_names_pair_across_unicode_normalization(directories):
    expected = score_folder(*directories).images["0#a.b"]
    for directory, name in zip(directories, ("e\u0301.png", "\xe9.png"), strict=True):
        (directory / "0#a.b.png").rename(directory / name)
    assert score_folder(*directories).images["\xe9"] == expected


def test_one_prediction_directory_with_several_sets(root_dir, directories):
    with pytest.raises(UserError, match="choose one with --sets:\n  - TE1\n  - TE2\n  - TR"):
        score_methods(directories[0], root_dir / "targets")
    assert get_row_keys(score_methods(directories[0], root_dir / "targets", sets=["TE1"])) == [
        ("TE1", "TE1")
    ]


def test_unscored_subdirectories_are_noted(root_dir, directories):
    shutil.copytree(root_dir / "targets/TE2/gt", directories[1] / "more")
    results = score_methods(*directories)
    assert len(results.results[0].images) == 6
    assert results.notes == ["Subdirectories among the masks of TE1 are not scored: more."]


def test_mask_suffixes_and_image_directories_are_detected(root_dir, directories):
    expected = score_folder(*directories)
    assert expected.image_paths["0#a.b"] == root_dir / "targets/TE1/im/0#a.b.png"
    for path in list(directories[1].iterdir()):
        Image.open(path).save(path.with_name(f"{path.stem}_mask.gif"))
        path.unlink()
    directories[1].rename(root_dir / "targets/TE1/masks")
    (root_dir / "targets/TE1/im").rename(root_dir / "targets/TE1/imgs")
    for relative_path in ("targets/TE1", "targets/TE1/masks"):
        result = score_folder(directories[0], root_dir / relative_path)
        assert result.images == expected.images
        assert result.image_paths["0#a.b"] == root_dir / "targets/TE1/imgs/0#a.b.png"
    (root_dir / "targets/TE1/imgs").rename(root_dir / "elsewhere")
    explicit = score_methods(
        directories[0], root_dir / "targets/TE1/masks", photos=root_dir / "elsewhere"
    )
    assert explicit.results[0].image_paths["0#a.b"] == root_dir / "elsewhere/0#a.b.png"


def test_nested_set_with_directory_per_video(root_dir):
    for name in ("TE1", "TE2"):
        shutil.copytree(root_dir / "targets" / name / "gt", root_dir / "videos/gt" / name)
    result = score_folder(root_dir / "preds/best", root_dir / "videos")
    single = score_folder(root_dir / "preds/best/TE2", root_dir / "targets/TE2")
    assert len(result.images) == 10
    assert result.images["TE2/0#a.b"] == single.images["0#a.b"]


def test_methods_with_different_file_suffixes_are_compared(root_dir):
    expected = score_methods(root_dir / "preds", root_dir / "targets").differences
    for path in list(root_dir.glob("preds/worst/*/*")):
        path.rename(path.with_stem(path.stem + "_pred"))
    assert score_methods(root_dir / "preds", root_dir / "targets").differences == expected


@pytest.mark.parametrize(
    "encoding", ["soft", "few intensities", "red", "jpg", "one bit", "0/1 and 0/255"]
)
def test_binary_mask_encodings_need_no_option(directories, encoding):
    pred_dir, gt_dir = directories
    for index, path in enumerate(sorted(gt_dir.iterdir())):
        mask = Image.open(path).copy()
        path.unlink()
        blurred = mask.rotate(20, Image.Resampling.BICUBIC).filter(ImageFilter.GaussianBlur(1))
        stored = {
            "soft": blurred,
            "few intensities": mask.filter(ImageFilter.BoxBlur(1)),
            "red": ImageOps.colorize(mask, "black", "darkred"),
            "one bit": mask.convert("1"),
            "0/1 and 0/255": mask.point(lambda value, index=index: min(value, 255 if index else 1)),
        }.get(encoding, mask)
        stored.save(path.with_suffix(".jpg" if encoding == "jpg" else ".png"))
    assert score_folder(pred_dir, gt_dir).images == {
        path.stem: score_pair(
            read_array(pred_dir / f"{path.stem}.png"), read_binary_mask(path)
        ).values
        for path in gt_dir.iterdir()
    }
