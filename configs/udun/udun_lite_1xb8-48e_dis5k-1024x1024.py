# Not in the paper: udun_plus, made light enough for a CPU. See docs/results.md.
_base_ = "./udun_plus_1xb8-48e_dis5k-1024x1024.py"

# Half the channels, and no layers at full input resolution.
widths = dict(trunk_channels=32, structure_channels=16, detail_channels=None)
model = dict(
    # It has neither SiLU nor squeeze-excite, which are slow on a CPU.
    pretrained="timm/efficientnet_lite0.ra_in1k",
    backbone=dict(backbone=dict(model_name="efficientnet_lite0")),
    neck=widths,
    decode_head=widths,
)
optim_wrapper = dict(
    optimizer=dict(lr=2e-2, weight_decay=0.01),
    paramwise_cfg=dict(custom_keys={"backbone.classifiers": dict(lr_mult=0.04)}),
)
