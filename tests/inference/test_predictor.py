"""The Python API of `Predictor` and `Prediction`."""

import multiprocessing
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine import Config
from mmengine.dataset import Compose, pseudo_collate
from mmseg.models import SegDataPreProcessor
from PIL import Image

import fineseg as library
from fineseg.checkpoint.io import load_model
from fineseg.engine.pipelines import set_test_pipelines
from fineseg.errors import UserError
from fineseg.inference.backends.selection import BackendSelector
from fineseg.models import SoftTTAModel
from fineseg.models.postprocess import to_probabilities
from fineseg.ops import masks
from standins import build_stub_predictor
from tiny import build_tiny_network
from toys import ROOT, read_array, run_cli, save_image

STORED = ROOT / "tests" / "stored" / "format_1"
IMAGE_PATH, ONNX_MODEL = STORED / "photo.png", STORED.parent / "format_2" / "udun.onnx"
IMAGE = read_array(IMAGE_PATH)
TENSOR = torch.tensor(IMAGE).permute(2, 0, 1)


def make_predictor(class_count, size=(12, 16), tta=False):
    network = build_tiny_network(class_count, size)
    return library.Predictor(
        BackendSelector("torch").build_from_network(network), network.description, tta=tta
    )


@pytest.mark.parametrize("tta", [False, True])
@pytest.mark.parametrize(("class_count", "size"), [(1, (12, 16)), (1, None), (5, (12, 16))])
def test_probabilities_match_the_prediction_map(class_count, size, tta):
    prediction = make_predictor(class_count, size, tta).predict(IMAGE)
    assert "probabilities" not in vars(prediction)
    probabilities = prediction.probabilities
    assert probabilities is prediction.probabilities
    assert probabilities.dtype == np.float32
    assert probabilities.shape == (max(2, class_count), *IMAGE.shape[:2])
    np.testing.assert_allclose(probabilities.sum(0), 1, atol=1e-6)
    if class_count == 1:
        np.testing.assert_allclose(255 * probabilities[1], prediction.map, atol=0.51)
    else:
        assert (probabilities.argmax(0) != prediction.map).mean() < 0.001
        assert prediction.confidence.shape == prediction.map.shape


def test_repr_is_short():
    predictor = make_predictor(5, tta=True)
    assert repr(predictor) == "Predictor(num_classes=5, tta=True)"
    assert (
        repr(build_stub_predictor().predict(IMAGE[:5, :7]))
        == "Prediction(height=5, width=7, binary=True)"
    )


def test_save_writes_each_kind_and_protects_user_files(tmp_path):
    prediction = build_stub_predictor().predict(IMAGE)
    mask = read_array(prediction.save(tmp_path / "a.png", "mask"))
    np.testing.assert_array_equal(mask, prediction.mask())
    cutout = read_array(prediction.save(str(tmp_path / "b.png")))
    np.testing.assert_array_equal(cutout, prediction.cutout())
    assert prediction.save(tmp_path / "c.jpg", "overlay").read_bytes().startswith(b"\xff\xd8")

    user_file = tmp_path / "user.png"
    user_file.write_bytes(b"user data")
    with pytest.raises(UserError, match="overwrite"):
        prediction.save(user_file)
    assert user_file.read_bytes() == b"user data"
    prediction.save(user_file, "mask", threshold=0.9, overwrite=True)
    np.testing.assert_array_equal(read_array(user_file), prediction.mask(0.9))
    for name, kind in [("d.jpg", "mask"), ("d.png", "coco"), ("d.png", "x")]:
        with pytest.raises(UserError, match=kind):
            prediction.save(tmp_path / name, kind)


def test_save_never_replaces_an_input(tmp_path, monkeypatch):
    path, predictor = Path(shutil.copy(IMAGE_PATH, tmp_path / "a.png")), build_stub_predictor()
    monkeypatch.chdir(tmp_path)
    with path.open("rb") as file, Image.open("a.png") as image:
        sources = ["a.png", path, Image.open(file), file, image]
        predictions = predictor.predict_batch(sources)
    monkeypatch.chdir(tmp_path.parent)
    for prediction in predictions:
        with pytest.raises(UserError, match="is an input"):
            prediction.save(path, overwrite=True)
    with pytest.raises(UserError, match="is an input"):
        predictor.predict(IMAGE).save(path, background=str(path), overwrite=True)
    assert path.read_bytes() == IMAGE_PATH.read_bytes()


def test_tensors_are_converted_to_the_same_image():
    predictor, floats = build_stub_predictor(), TENSOR / 255
    for tensor in (TENSOR, TENSOR.permute(1, 2, 0), floats.half(), floats.requires_grad_()):
        np.testing.assert_array_equal(predictor.predict(tensor).image.rgb, IMAGE)
    np.testing.assert_array_equal(predictor(TENSOR[1:2]), IMAGE[..., 1])
    _, second = predictor.predict_batch(torch.stack([TENSOR, TENSOR.flip(2)]))
    np.testing.assert_array_equal(second.image.rgb, IMAGE[:, ::-1])
    with pytest.raises(UserError, match="call predict"):
        predictor.predict_batch(TENSOR)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (torch.zeros(3, 8, 3), "may be C×H×W or H×W×C"),
        (torch.zeros(1, 3, 8, 8), "predict_batch"),
        (torch.zeros(8, 8), "not an image"),
        (torch.zeros(5, 8, 8), "not an image"),
        (torch.zeros(3, 0, 8), "not an image"),
        (torch.full((3, 8, 8), 255.0), "from 0 to 1, but has 255"),
        (torch.full((3, 8, 8), -0.5), "from 0 to 1, but has -0.5"),
        (torch.full((3, 8, 8), torch.nan), "from 0 to 1, but has nan"),
        (torch.zeros(3, 8, 8, dtype=torch.int64), "not torch.int64"),
    ],
)
def test_invalid_tensors_are_rejected(tensor, message):
    with pytest.raises(UserError, match=message):
        build_stub_predictor().predict(tensor)


def test_predictor_and_prediction_are_pickled_across_processes():
    predictor = library.load(ONNX_MODEL, engine="onnxruntime", tta=True)
    expected = predictor.predict(IMAGE)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        actual = pool.submit(predictor.predict, IMAGE).result()
    np.testing.assert_array_equal(actual.map, expected.map)
    np.testing.assert_array_equal(actual.probabilities, expected.probabilities)
    assert pickle.loads(pickle.dumps(predictor)).engine is actual.predictor.engine


def test_unpickled_predictor_rejects_modified_weights(tmp_path):
    weights = Path(shutil.copy(STORED / "udun.onnx", tmp_path))
    pickled = pickle.dumps(library.load(weights))
    shutil.copy(STORED / "mpdnet.onnx", weights)
    with pytest.raises(UserError, match="modified or removed"):
        pickle.loads(pickled)(IMAGE)


@torch.no_grad()
@pytest.mark.parametrize(
    ("name", "own_scale"), [("udun", False), ("udun", True), ("mpdnet", False)]
)
def test_tta_matches_the_runner(name, own_scale):
    weights = STORED / f"{name}.safetensors"
    predictor = library.load(weights, engine="torch", own_scale=own_scale, tta=True)
    model, description = load_model(weights, own_scale)
    preprocessing, cfg = description.preprocessing, Config({"model": {}})
    bgr_to_rgb = preprocessing.channel_order == "RGB"
    model.data_preprocessor = SegDataPreProcessor(
        preprocessing.mean, preprocessing.std, bgr_to_rgb=bgr_to_rgb
    )
    scale = preprocessing.size and tuple(preprocessing.size[::-1])
    set_test_pipelines(cfg, description.is_binary, scale, preprocessing.keep_ratio)
    del cfg.tta_pipeline[1]["transforms"][2]  # loads the ground truth
    views = Compose(cfg.tta_pipeline)({"img_path": str(IMAGE_PATH)})
    expected = SoftTTAModel(model).test_step(pseudo_collate([views]))[0].seg_logits.data
    if len(expected) > 1:
        expected = to_probabilities(expected)
    actual = predictor.predict(IMAGE).probabilities[-len(expected) :]
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_tta_on_openvino_ignores_cached_static_model():
    single_view = library.load(ONNX_MODEL, engine="openvino")(IMAGE)
    actual, expected = (
        library.load(ONNX_MODEL, engine=engine, tta=True) for engine in ("openvino", "onnxruntime")
    )
    assert actual.engine.is_scalable and expected.engine.is_scalable
    np.testing.assert_allclose(actual(IMAGE).astype(int), expected(IMAGE), atol=1)
    assert (actual(IMAGE) != single_view).any()


def test_tta_only_flips_if_the_input_size_is_fixed(caplog):
    baseline, augmented = (library.load(STORED / "udun.onnx", tta=tta) for tta in (False, True))
    assert "flips but no scales" in caplog.text
    original, flipped = (baseline.predict(IMAGE[:, ::step]).probabilities for step in (1, -1))
    expected = (original + flipped[..., ::-1]) / 2
    np.testing.assert_allclose(augmented.predict(IMAGE).probabilities, expected, atol=1e-6)


def test_tta_averages_at_a_bounded_size(monkeypatch):
    predictor = make_predictor(5, tta=True)
    expected = predictor(IMAGE)
    monkeypatch.setattr(masks, "MAX_LOGIT_ELEMENTS", 5 * expected.size // 2)
    assert 0 < (predictor(IMAGE) != expected).mean() < 0.1


def test_tta_is_part_of_the_cache_key(tmp_path):
    save_image(tmp_path / "in" / "a.png", IMAGE)
    arguments, output = (ONNX_MODEL, [tmp_path / "in"], tmp_path, "soft"), tmp_path / "a.png"
    assert library.predict_files(*arguments).written == [output]
    run_cli("predict", ONNX_MODEL, tmp_path / "in", "-o", tmp_path, "--save", "soft", "--tta")
    np.testing.assert_array_equal(read_array(output), library.load(ONNX_MODEL, tta=True)(IMAGE))
    assert library.predict_files(*arguments, tta=True).skipped == [output]
    assert library.predict_files(*arguments).written == [output]
