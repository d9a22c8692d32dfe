"""The contract that the model of every config, and every backbone type, must satisfy."""

import copy

import numpy as np
import pytest
import torch
from mmcv.transforms import Compose
from mmengine.dataset import pseudo_collate
from mmengine.model import revert_sync_batchnorm
from mmseg.registry import MODELS

from fineseg.catalog import list_builtin_configs, load_config
from fineseg.checkpoint.from_config import build_metadata
from fineseg.checkpoint.io import save_weights
from fineseg.engine.pipelines import InputSizes, set_test_pipelines, set_train_pipeline
from fineseg.inference.export import export
from fineseg.inference.loading import load
from toys import generate_sample, save_image

ODD_SIZE = (131, 157)
HEIGHT, WIDTH = 120, 250
SAMPLE_COUNT = 8
BACKBONES = {
    "mmpretrain": {
        "type": "mmpretrain.ConvNeXt",
        "arch": {"depths": [1, 1, 1, 1], "channels": [8, 16, 24, 32]},
        "out_indices": (0, 1, 2, 3),
        "gap_before_final_norm": False,
    },
    "timm": {"type": "TimmBackbone", "model_name": "convnext_atto"},
    "timm-five-levels": {"type": "TimmBackbone", "model_name": "mobilenetv3_small_050"},
    "vit": {"type": "ViTBackbone", "model_name": "test_vit", "frozen": False},
}


@pytest.fixture(scope="module")
def run_pipeline(tmp_path_factory):
    """Return a function that runs a pipeline on an image whose values are its coordinates."""
    directory, cache = tmp_path_factory.mktemp("ramp"), {}
    rows, columns = np.indices((HEIGHT, WIDTH), np.uint8)
    paths = {
        "img_path": str(save_image(directory / "image.png", np.dstack([rows, columns, rows]))),
        "seg_map_path": str(save_image(directory / "mask.png", 0 * rows)),
    }

    def run_pipeline(steps, sample_count=1):
        if (key := repr((steps, sample_count))) not in cache:  # most configs share their pipelines
            np.random.seed(0)
            pipeline = Compose(copy.deepcopy(steps))
            samples = (pipeline({**paths, "seg_fields": []}) for _ in range(sample_count))
            cache[key] = [sample["inputs"] for sample in samples]
        return cache[key]

    return run_pipeline


def measure_scale(image):
    """Return the vertical and horizontal scale of `image` relative to the source image."""
    vertical, horizontal = image[0, :, image.shape[2] // 2], image[1, image.shape[1] // 2]
    return [
        1 / abs(np.polyfit(range(len(ramp)), ramp.numpy(), 1)[0]) for ramp in (vertical, horizontal)
    ]


def check_scales(cfg, run_pipeline):
    """Assert that training, evaluation and the weights metadata use the same image scale."""
    size = build_metadata(cfg).preprocessing.get_input_size(HEIGHT, WIDTH)
    loaders = (cfg.val_dataloader, cfg.test_dataloader)
    for steps in (cfg.test_pipeline, *(loader.dataset.pipeline for loader in loaders)):
        assert run_pipeline(steps)[0].shape[1:] == size

    test_scale = np.divide(size, (HEIGHT, WIDTH))
    views = np.array([view.shape[1:] for view in run_pipeline(cfg.tta_pipeline)[0]])
    assert (views.min(0) < size).all() and (views.max(0) > size).all()
    crops = run_pipeline(cfg.train_dataloader.dataset.pipeline, SAMPLE_COUNT)
    train_scales = np.array([measure_scale(crop) for crop in crops]) / test_scale
    # RandomTrim removes up to 1/8, which upscales by up to 8/7.
    assert (train_scales.min(0) < 1.15).all() and (train_scales.max(0) > 0.98).all()
    if padded_size := cfg.model.data_preprocessor.get("size"):
        assert max(max(crop.shape[1:]) for crop in crops) == max(padded_size)


def check_contract(cfg, directory):
    """Assert that the model trains and predicts, and return the path of its weights."""
    is_binary = build_metadata(cfg).is_binary
    image, labels = generate_sample(0, ODD_SIZE)
    paths = {
        "img_path": str(save_image(directory / "image.png", image)),
        "seg_map_path": str(
            save_image(directory / "mask.png", labels * 255 if is_binary else labels)
        ),
    }
    cfg.model.merge({"pretrained": None, "data_preprocessor": {"size": None, "size_divisor": 1}})
    set_train_pipeline(cfg, is_binary, InputSizes(ODD_SIZE[::-1], 131))
    test_pipeline = set_test_pipelines(cfg, is_binary, ODD_SIZE[::-1], keep_ratio=not is_binary)
    cfg.test_dataloader.dataset.pipeline = test_pipeline
    torch.manual_seed(0)
    model = revert_sync_batchnorm(MODELS.build(cfg.model))
    model.init_weights()

    batch = pseudo_collate([Compose(cfg.train_pipeline)({**paths, "seg_fields": []}) for _ in "ab"])
    loss, _ = model.parse_losses(model(**model.data_preprocessor(batch, True), mode="loss"))
    loss.backward()
    assert loss.isfinite()
    trainable = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    assert [name for name, grad in trainable.items() if grad is None] == []
    assert all(grad.isfinite().all() for grad in trainable.values())

    with torch.no_grad():
        result = model.eval().test_step(pseudo_collate([Compose(test_pipeline)(paths)]))[0]
    save_weights(directory / "w.safetensors", model.state_dict(), build_metadata(cfg))
    predicted = load(directory / "w.safetensors", "cpu", engine="torch")(image)
    if is_binary:
        seg_output = result.seg_logits.data
        probability = seg_output[0] if len(seg_output) == 1 else seg_output.softmax(0)[1]
        assert np.abs(predicted - 255 * probability.numpy()).mean() < 0.6
    else:
        assert (predicted == result.pred_sem_seg.data[0].numpy()).mean() > 0.999
    return directory / "w.safetensors"


@pytest.mark.parametrize("name", list_builtin_configs())
def test_builtin_config_satisfies_contract(name, tmp_path, run_pipeline):
    cfg = load_config(name)
    if "module" in cfg.model:  # a TTA wrapper of a model that is tested separately
        assert cfg.model.module == load_config(name.replace("-ms", "")).model
        assert cfg.test_dataloader.dataset.pipeline == cfg.tta_pipeline
        assert type(MODELS.build(cfg.model)).__name__ == "SoftTTAModel"
    else:
        check_scales(cfg, run_pipeline)
        check_contract(cfg, tmp_path)


@pytest.mark.parametrize("steps", ["train_dataloader.dataset.pipeline.3", "test_pipeline.1"])
def test_scale_mismatch_is_detected(steps, run_pipeline):
    with pytest.raises(AssertionError):
        check_scales(load_config("udun_r18", {f"{steps}.scale": (768, 768)}), run_pipeline)


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("network", ["udun_r18", "mpdnet_r18"])
def test_other_backbones_train_and_export(network, backbone, tmp_path, torchscript_exporter):
    key = "model.backbone.backbone" if network.startswith("udun") else "model.backbone"
    cfg = load_config(network, {key: {"_delete_": True, **BACKBONES[backbone]}})
    assert export(check_contract(cfg, tmp_path), tmp_path / "model.onnx").difference < 1e-3
