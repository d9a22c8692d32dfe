# Not in the paper: a stronger backbone, Muon, and a centerline loss. See docs/results.md.
_base_ = "./udun_r50_1xb8-48e_dis5k-1024x1024.py"

classifiers = [dict(name=name) for name in ("conv_seg", "trunk_seg", "structure_seg")]
model = dict(
    pretrained="timm/convnext_tiny.fb_in22k",
    backbone=dict(backbone=dict(_delete_=True, type="TimmBackbone", model_name="convnext_tiny")),
    decode_head=dict(
        loss_decode=[
            dict(type="SoftBCELoss", loss_weight=0.5),
            dict(type="SoftIoULoss"),
            dict(type="CentreLineLoss", loss_weight=3.25),
        ],
        # Start by predicting background, or a short run leaves nonzero probability there.
        init_cfg=dict(type="Normal", std=0.1, bias=-4, override=classifiers),
    ),
)
optim_wrapper = dict(
    _delete_=True,
    type="OptimWrapper",
    optimizer=dict(type="MuonAdamW", lr=3e-2, weight_decay=0.05),
    paramwise_cfg=dict(custom_keys={"backbone.classifiers": dict(lr_mult=0.005, muon=False)}),
    clip_grad=dict(max_norm=1),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, begin=0, end=4, convert_to_iter_based=True),
    dict(type="PolyLR", power=1, begin=4, end=48, convert_to_iter_based=True),
]
