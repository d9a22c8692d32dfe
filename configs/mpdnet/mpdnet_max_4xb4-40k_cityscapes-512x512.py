# Not in the paper: mpdnet_lite, combined with a frozen DINOv2. See docs/results.md.
_base_ = "./mpdnet_lite_4xb4-40k_cityscapes-512x512.py"

model = dict(
    pretrained=dict(
        _delete_=True,
        detail=_base_.model.pretrained,
        context="timm/vit_small_patch14_dinov2.lvd142m",
    ),
    backbone=dict(
        _delete_=True,
        type="JoinedBackbone",
        detail=_base_.model.backbone,
        context=dict(
            type="ViTBackbone", model_name="vit_small_patch14_dinov2", blocks=[[9, 12], [12]]
        ),
    ),
    neck=dict(paths=2),
    decode_head=dict(paths=2, in_index=(0, 1, 2, 3)),
)
