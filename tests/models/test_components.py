import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from mmseg.registry import MODELS
from safetensors.torch import save_file
from torch import nn

from fineseg.catalog import load_config
from fineseg.errors import UserError
from fineseg.models import TimmBackbone, postprocess
from fineseg.models.deploy import fuse_conv_bn, to_channels_last
from fineseg.models.layers import pad_symmetric_to_multiple
from fineseg.models.pretrained import load_pretrained
from fineseg.ops import masks
from fineseg.ops.argmax import resize_and_argmax
from fineseg.ops.masks import BLEND_WIDTH
from udun.backbone import FEATURE_NAMES


class ConvBNPairs(nn.Module):
    """One fusible Conv-BN pair that is called twice, and three pairs that are not fusible."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(3, 3, 3, padding=1) for _ in range(4))
        self.norms = nn.ModuleList(nn.BatchNorm2d(3) for _ in range(4))
        for norm in self.norms:
            for tensor in (norm.running_mean, norm.running_var, norm.weight.data, norm.bias.data):
                tensor.uniform_(0.5, 2)

    def forward(self, x):
        for _ in range(2):
            x = self.norms[0](self.convs[0](x))
        read_twice = self.convs[1](x)
        x = self.norms[1](read_twice) + read_twice
        x = self.norms[2](self.convs[2](x).relu_())
        return self.norms[3](self.convs[3](x)) + self.norms[3](x)


def test_fusion_skips_outputs_with_other_consumers():
    torch.manual_seed(0)
    model, x = ConvBNPairs().eval(), torch.randn(2, 3, 9, 9)
    expected = model(x)
    fused = fuse_conv_bn(model, lambda module: module(x[:1, :, :4]))
    assert [type(norm) is nn.Identity for norm in fused.norms] == [True, False, False, False]
    torch.testing.assert_close(fused(x), expected)
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize(
    ("channels", "trainable", "converted"), [(16, True, True), (15, False, True), (15, True, False)]
)
def test_unsafe_model_is_not_converted_to_channels_last(channels, trainable, converted):
    model = nn.Sequential(nn.Conv2d(3, channels, 3), nn.Conv2d(channels, 8, 1, stride=2))
    weight = to_channels_last(model.requires_grad_(trainable))[0].weight
    assert weight.is_contiguous(memory_format=torch.channels_last) == converted


@pytest.mark.parametrize("seed", range(12))
def test_argmax_implementations_match_resized_argmax(seed, monkeypatch):
    rng, align_corners = np.random.default_rng(seed), seed % 3 == 0
    logits = torch.tensor(rng.normal(size=rng.integers(1, 9, 3)), dtype=torch.float32)
    size = rng.integers(1, 40, 2).tolist()
    resized = F.interpolate(logits[None], size, mode="bilinear", align_corners=align_corners)
    expected = resized[0].argmax(0)
    np.testing.assert_array_equal(resize_and_argmax(logits.numpy(), size, align_corners), expected)
    monkeypatch.setattr(masks, "MAX_LOGIT_ELEMENTS", 2 * size[0] * size[1])
    assert torch.equal(postprocess.compute_chunked_argmax(logits, size, align_corners), expected)


def test_logits_size_is_limited():
    height, width = masks.limit_logits_size((4000, 6000), 150)
    assert 0.99 * masks.MAX_LOGIT_ELEMENTS < 150 * height * width <= masks.MAX_LOGIT_ELEMENTS
    assert masks.limit_logits_size((1024, 2048), 19) == (1024, 2048)


@torch.no_grad()
@pytest.mark.parametrize("suffix", [".safetensors", ".pth"])
def test_torchvision_weights_load_into_both_branches(tmp_path, suffix):
    reference, path = torchvision.models.resnet18().eval(), tmp_path / f"imagenet{suffix}"
    (save_file if suffix == ".safetensors" else torch.save)(reference.state_dict(), path)
    options = {"model.pretrained": str(path), "model.backbone.shared": False}
    model = MODELS.build(load_config("udun_r18", options).model)
    model.init_weights()
    image = torch.randn(1, 3, 128, 128)
    features = dict(zip(FEATURE_NAMES, model.eval().backbone(image), strict=True))
    layers = nn.Sequential(*reference.children())
    small = F.interpolate(image, 32, mode="bilinear", align_corners=True)
    torch.testing.assert_close(features["HR1"], layers[:3](image))
    torch.testing.assert_close(features["LR5"], layers[:8](small))


def test_timm_weights_load_into_feature_model(tmp_path):
    import timm

    reference = timm.create_model("convnext_atto").eval()
    save_file(reference.state_dict(), tmp_path / "w.safetensors")
    backbone = MODELS.build({"type": "TimmBackbone", "model_name": "convnext_atto"}).eval()
    load_pretrained(backbone, str(tmp_path / "w.safetensors"))
    image = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(backbone(image)[-1], reference.forward_features(image))


@pytest.mark.parametrize(
    ("architecture", "depth", "message"),
    [
        ("resnet18", 34, "keys are missing or of the wrong shape"),
        ("resnet34", 18, "deeper backbone"),
    ],
)
def test_mismatched_pretrained_weights_raise(tmp_path, architecture, depth, message):
    save_file(getattr(torchvision.models, architecture)().state_dict(), tmp_path / "w.safetensors")
    backbone = MODELS.build({"type": "ResNetWithStem", "depth": depth})
    with pytest.raises(UserError, match=message):
        load_pretrained(backbone, str(tmp_path / "w.safetensors"))


@pytest.mark.parametrize(
    ("source", "message"), [("weights/r18.pth", "does not exist"), ("a/b", "Cannot download a/b")]
)
def test_unavailable_pretrained_weights_raise(source, message):
    with pytest.raises(UserError, match=message):
        load_pretrained(nn.Identity(), source)


def test_thin_parts_loss_weights_lines_only():
    loss, logits = MODELS.build({"type": "ThinPartsLoss", "window": 5}), torch.zeros(1, 1, 40, 40)
    line, square = torch.zeros(2, 1, 40, 40)
    line[:, 20, 10:30], square[:, 10:30, 10:30] = 1, 1
    # Along the line, 5 of 25 pixels are filled; towards each end, 4 and then 3.
    weights = 16 * (1 - 10 / 25) + 2 * (1 - 8 / 25) + 2 * (1 - 6 / 25)
    assert loss(logits, line).item() == pytest.approx(np.log(2) * weights / 20)
    assert loss(logits, square).item() < 0.003
    assert loss(logits, 255 * line).item() == 0


@pytest.mark.parametrize("size", [(1, 1), (2, 5), (8, 9), (13, 16)])
def test_symmetric_padding_matches_numpy(size):
    x = torch.rand(2, 3, *size)
    expected = np.pad(x, [(0, 0), (0, 0), *((0, -side % 8) for side in size)], "symmetric")
    np.testing.assert_array_equal(pad_symmetric_to_multiple(x, 8), expected)


@pytest.mark.parametrize("channels", [1, 2])
def test_segmentor_blends_tiles_as_probabilities(channels, monkeypatch):
    model = MODELS.build(load_config("udun_r18", {"model.test_cfg.mode": "tiled"}).model)
    tile_logits = iter([10.0, -2.0])

    def predict_constant(window, metas):
        logits = torch.zeros(1, channels, *window.shape[2:])
        logits[:, -1] = next(tile_logits)
        return logits

    monkeypatch.setattr(model, "encode_decode", predict_constant)
    model.out_channels = channels
    logits = model.inference(torch.zeros(1, 0, 1500, 3000), [{}])[0, :, 0]
    probability = logits[0].sigmoid() if channels == 1 else logits.softmax(0)[1]
    blended = probability[(probability < 0.9999) & (probability > 0.1193)]
    blend_weight = (torch.arange(BLEND_WIDTH) + 0.5) / BLEND_WIDTH
    tile_probabilities = torch.tensor([10.0, -2.0]).sigmoid()
    torch.testing.assert_close(
        blended, tile_probabilities[0].lerp(tile_probabilities[1], blend_weight)
    )


@pytest.mark.parametrize("name", ["efficientnet_lite0", "mobilenetv3_large_100"])
def test_timm_norm_act_layers_are_fused(name):
    torch.manual_seed(0)
    model, images = TimmBackbone(name).train(), torch.randn(4, 3, 64, 64)
    with torch.no_grad():
        for _ in range(20):  # running statistics that differ from the identity
            model(images)
        expected = model.eval()(images)
    fused = fuse_conv_bn(model, lambda module: module(images[:1]))
    assert not any(isinstance(module, nn.BatchNorm2d) for module in fused.modules())
    torch.testing.assert_close(fused(images), expected, atol=1e-3, rtol=1e-3)
