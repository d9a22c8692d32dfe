import pytest
import timm
import torch
from mmseg.registry import MODELS
from safetensors.torch import save_file

from fineseg.errors import UserError
from fineseg.models import JoinedBackbone, Segmentor, TimmBackbone, ViTBackbone
from fineseg.models.pretrained import load_pretrained

SMALL_CNN = {"type": "TimmBackbone", "model_name": "test_resnet"}
SMALL_VIT = {"type": "ViTBackbone", "model_name": "test_vit", "blocks": [[3, 6], [6]]}


@pytest.mark.parametrize("name", ["test_vit", "test_vit2", "test_vit3"])  # class token, registers
@torch.no_grad()
def test_features_match_timm_at_native_size(name):
    torch.manual_seed(0)
    backbone = ViTBackbone(name).eval()
    vit = backbone.timm_model
    for token in (vit.cls_token, vit.reg_token):
        if token is not None:
            token.normal_()
    image = torch.randn(2, 3, *vit.patch_embed.img_size)
    expected = vit.forward_intermediates(
        image, [backbone.blocks[2][0] - 1], norm=True, intermediates_only=True
    )
    assert torch.allclose(backbone(image)[2], expected[0], atol=1e-5)


def test_feature_strides_at_any_input_size():
    features = ViTBackbone("test_vit")(torch.zeros(1, 3, 70, 131))
    assert [feature.shape[2:] for feature in features] == [(18, 33), (9, 17), (5, 9), (3, 5)]


def test_joined_backbone_loads_both_children_and_freezes_context(tmp_path):
    sources, state_dicts = {}, {}
    for child, cfg in {"detail": SMALL_CNN, "context": SMALL_VIT}.items():
        state_dicts[child] = timm.create_model(cfg["model_name"]).state_dict()
        sources[child] = str(tmp_path / f"{child}.safetensors")
        save_file(state_dicts[child], sources[child])
    backbone = JoinedBackbone(SMALL_CNN, SMALL_VIT).eval()
    load_pretrained(backbone, sources)
    assert torch.equal(backbone.context.timm_model.pos_embed, state_dicts["context"]["pos_embed"])
    assert torch.equal(
        backbone.detail.timm_model.conv1[0].weight, state_dicts["detail"]["conv1.0.weight"]
    )

    image = torch.randn(1, 3, 70, 131)
    detail, context, joined = backbone.detail(image), backbone.context(image), backbone(image)
    assert torch.equal(joined[2], detail[2])
    assert torch.equal(joined[3], torch.cat([detail[3], context[0]], 1))
    assert torch.equal(joined[4], torch.cat([detail[4], context[1]], 1))
    assert detail[4].requires_grad and not context[1].requires_grad


def test_segmentor_loads_both_children_with_resnet_detail(tmp_path):
    resnet = {"type": "ResNet", "depth": 18, "stem_channels": 4, "base_channels": 4}
    state_dicts = {
        "detail": MODELS.build(resnet).state_dict(),
        "context": timm.create_model("test_vit").state_dict(),
    }
    sources = {child: str(tmp_path / f"{child}.safetensors") for child in state_dicts}
    for child, path in sources.items():
        save_file(state_dicts[child], path)
    backbone = {"type": "JoinedBackbone", "detail": resnet, "context": SMALL_VIT}
    head = {"type": "FCNHead", "in_channels": 4, "in_index": 0, "channels": 4, "num_classes": 3}
    model = Segmentor(backbone, head, pretrained=sources)
    model.init_weights()
    assert torch.equal(model.backbone.detail.conv1.weight, state_dicts["detail"]["conv1.weight"])
    assert torch.equal(
        model.backbone.context.timm_model.pos_embed, state_dicts["context"]["pos_embed"]
    )


@pytest.mark.parametrize(
    ("build", "hint"),
    [
        (lambda: TimmBackbone("test_vit"), "ViTBackbone"),
        (lambda: ViTBackbone("resnet18"), "TimmBackbone"),
        (lambda: ViTBackbone("test_vit", blocks=[[0], [6]]), "blocks 1 to 6"),
        (lambda: ViTBackbone("test_vit", blocks=[[12]]), "blocks 1 to 6"),
    ],
)
def test_invalid_arguments_raise_with_hint(build, hint):
    with pytest.raises(UserError, match=hint):
        build()
