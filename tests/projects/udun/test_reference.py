"""UDUN against reference outputs of the authors' code."""

import runpy

import cv2
import numpy as np
import pytest
import torch

from fineseg.catalog import load_config
from fineseg.checkpoint.from_config import build_metadata
from fineseg.checkpoint.io import build_model, load_model
from fineseg.demo import DATA_ROOT
from fineseg.models.deploy import encode_decode, fuse_segmentor
from toys import ROOT, get_cli_error, read_array, run_cli
from udun import authors
from udun.labels import decouple_trunk_and_structure

REFERENCE = ROOT / "tests" / "reference"
seeded = runpy.run_path(str(REFERENCE / "udun" / "seeded.py"))


@pytest.fixture(scope="module")
def converted_weights(tmp_path_factory):
    directory = tmp_path_factory.mktemp("authors")
    torch.save(seeded["state_dict"](), directory / "model-48")
    run_cli("convert", directory / "model-48", "-o", directory / "udun.safetensors")
    return directory / "udun.safetensors"


@torch.no_grad()
def test_outputs_and_fused_mask_match_reference(converted_weights):
    model, image = load_model(converted_weights)[0], seeded["network_input"]()
    expected = np.load(REFERENCE / "udun" / "forward.npz")
    logits = model.decode_head.compute_all_logits(model.extract_feat(image))
    sampled = np.s_[0, 0, ::11, ::11]
    assert np.abs(logits.trunk.numpy() - expected["trunk"]).max() < 1e-4
    assert np.abs(logits.structure[sampled].numpy() - expected["structure"]).max() < 1e-4
    assert np.abs(logits.mask[sampled].numpy() - expected["mask"]).max() < 1e-4

    fused = fuse_segmentor(model)
    assert not any("BatchNorm" in type(module).__name__ for module in fused.modules())
    assert (encode_decode(fused, image) - logits.mask).abs().max() < 1e-4


@torch.no_grad()
def test_predict_matches_published_pipeline(converted_weights, tmp_path):
    image_path = next((DATA_ROOT / "val" / "im").iterdir())
    rgb = cv2.imread(str(image_path))[..., ::-1].astype(np.float32)
    normalized = (rgb - np.float32([124.55, 118.90, 102.94])) / np.float32([56.77, 55.97, 57.50])
    image = torch.from_numpy(cv2.resize(normalized, (1024, 1024))).permute(2, 0, 1)[None]
    logits = load_model(converted_weights)[0](image)
    logits = torch.nn.functional.interpolate(logits, rgb.shape[:2], mode="bilinear")
    expected = (logits[0, 0].sigmoid() * 255).round().numpy()

    run_cli("predict", converted_weights, image_path, "-o", tmp_path, "--save", "soft")
    difference = np.abs(read_array(tmp_path / f"{image_path.stem}.png") - expected)
    assert expected.std() > 10
    assert difference.mean() <= 0.5
    assert difference.max() <= 4


def test_half_precision_checkpoint_converts_to_fp32():
    full = seeded["state_dict"]()
    half = {f"module.{k}": v.half() if v.is_floating_point() else v for k, v in full.items()}
    assert authors.matches_state_dict(half)
    torch.testing.assert_close(
        authors.remap_state_dict(half), authors.remap_state_dict(full), atol=1e-3, rtol=1e-3
    )


def test_incomplete_checkpoint_error_names_missing_key(tmp_path):
    state = seeded["state_dict"]()
    del state["linear.3.weight"]
    torch.save(state, tmp_path / "a.pth")
    message = get_cli_error("convert", tmp_path / "a.pth", "-o", tmp_path / "a.safetensors")
    assert "decode_head.conv_seg.weight is missing" in message
    assert not (tmp_path / "a.safetensors").exists()


@pytest.mark.parametrize(
    ("name", "millions"), [("r18", 12.33), ("r34", 22.45), ("r50", 25.05), ("r50-unshared", 48.65)]
)
def test_parameter_counts_match_paper(name, millions):
    cfg = load_config(f"udun_{name}_1xb8-48e_dis5k-1024x1024")
    model = build_model(build_metadata(cfg), None, ROOT)
    assert sum(p.numel() for p in model.parameters()) / 1e6 == pytest.approx(millions, rel=0.015)


@pytest.mark.parametrize("name", ["shapes", "vessels"])
def test_labels_match_reference(name):
    mask, *expected = (
        read_array(REFERENCE / "labels" / f"{name}_{part}.png")
        for part in ("mask", "trunk", "structure")
    )
    np.testing.assert_array_equal(decouple_trunk_and_structure(mask), expected)


@pytest.mark.parametrize("value", [0, 255])
def test_empty_or_full_mask_is_all_trunk(value):
    trunk, structure = decouple_trunk_and_structure(np.full((9, 7), value, np.uint8))
    assert (trunk == value).all()
    assert not structure.any()
