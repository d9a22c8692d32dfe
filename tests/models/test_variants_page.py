"""Runs every example in docs/variants.md."""

import re
import sys
from pathlib import Path

import pytest
import torch
from mmengine.dataset import pseudo_collate
from mmengine.model import revert_sync_batchnorm
from mmseg.registry import DATASETS, MODELS

from fineseg.catalog import load_config
from toys import ROOT, generate_sample, run_cli, save_image, write_split

PAGE = (ROOT / "docs" / "variants.md").read_text()
EXAMPLES = re.findall(r"```python\n# (.*?)\n(.*?)```", PAGE, re.S)
CONFIG_EXAMPLES = [(title.split(), code) for title, code in EXAMPLES if title.startswith("fineseg")]
OTHER_EXAMPLES = {title: code for title, code in EXAMPLES if not title.startswith("fineseg")}


@pytest.fixture(autouse=True)
def write_datasets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("my_parts.py").write_text(OTHER_EXAMPLES["my_parts.py"])
    for split in ("cracks/train", "cracks/val", "DIS5K/DIS-TR"):
        write_split(Path("data", split), 2)
    for seed, split in enumerate(("camvid/train", "camvid/val")):
        write_split(Path("data", split), 2, classes=3, seed=10 * seed)
    yield
    if sys.modules.pop("my_parts", None):
        del MODELS.module_dict["ResidualAggregation"]


def write_config(command, code):
    run_cli(*command[1:], "-o", "my.py")
    Path("my.py").write_text(Path("my.py").read_text() + code)


def test_every_example_is_collected():
    assert len(EXAMPLES) == PAGE.count("```python")
    assert set(OTHER_EXAMPLES) == {"my_parts.py", "with mmseg"}


@pytest.mark.parametrize(
    ("command", "code"), CONFIG_EXAMPLES[1:], ids=range(1, len(CONFIG_EXAMPLES))
)
def test_example_parameters_get_gradients(command, code):
    write_config(command, code)
    cfg = load_config("my.py", {"model.pretrained": None})
    cfg.model.data_preprocessor.update(size=None, size_divisor=1)
    for step in cfg.train_dataloader.dataset.pipeline:
        step.update(dict.fromkeys(step.keys() & {"scale", "crop_size"}, (128, 128)))
    model = revert_sync_batchnorm(MODELS.build(cfg.model))
    expected_types = set(re.findall(r'type="(?:mmpretrain\.)?(\w+)"', code)) - {
        "SyncBN",
        "OHEMPixelSampler",
    }
    assert expected_types <= {type(module).__name__ for module in model.modules()}

    dataset = DATASETS.build(cfg.train_dataloader.dataset)
    batch = model.data_preprocessor(pseudo_collate([dataset[0], dataset[1]]), True)
    model.parse_losses(model(**batch, mode="loss"))[0].backward()
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)
    assert next(p for p in model.backbone.parameters() if p.requires_grad).grad.any()


def test_dataset_example_trains_and_mmseg_predicts():
    write_config(*CONFIG_EXAMPLES[0])
    narrow_options = [
        f"model.backbone.backbone.{key}=4" for key in ("stem_channels", "base_channels")
    ]
    worker_options = [f"{split}_dataloader.num_workers=0" for split in ("train", "val")]
    cfg_options = ("--cfg-options", "model.pretrained=None", *narrow_options, *worker_options)
    run_cli("train", "my.py", "--steps", 1, "--batch", 2, *cfg_options)
    save_image(Path("image.jpg"), generate_sample(0)[0])
    variables = {}
    exec(OTHER_EXAMPLES["with mmseg"], variables)
    assert variables["ids"].shape == (72, 96)
    assert list(variables["inferencer"].model.dataset_meta["classes"]) == ["background", "crack"]


def test_feature_map_table_matches_models():
    def describe_features(module, inputs):
        outputs = module.eval()(inputs)
        assert type(outputs) is tuple
        return outputs, [256 // x.shape[2] for x in outputs], [x.shape[1] for x in outputs]

    def read_documented_strides(name):
        rows = re.search(rf"\| `{name}` \| 0.*\n(\| \|.*\n)*", PAGE)[0].splitlines()
        return [int(stride) for row in rows for stride in row.split("|")[4].split(",")]

    udun, mpdnet = (MODELS.build(load_config(name).model) for name in ("udun_r18", "mpdnet_r18"))
    image, stages = torch.zeros(1, 3, 256, 256), [64, 128, 256, 512]
    backbone_features, *actual = describe_features(udun.backbone, image)
    assert actual == [read_documented_strides("DualSizeBackbone"), [3, 64, *stages, 64, *stages]]
    assert describe_features(udun.neck, backbone_features)[1:] == (
        read_documented_strides("UnionEncoder"),
        [64] * 5 + [32] * 5 + [16],
    )
    assert describe_features(mpdnet.neck, backbone_features[2:6])[1:] == (
        read_documented_strides("MultiPathNeck"),
        [256] * 4 + stages,
    )
