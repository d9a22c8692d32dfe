# Not in the paper: R-18 with 3×3 laterals, and Muon with OHEM. See docs/results.md.
_base_ = "./mpdnet_r18_4xb4-40k_cityscapes-512x512.py"

model = dict(
    # 3×3 laterals learn rare classes sooner, and narrower paths offset most of their cost.
    neck=dict(channels=48, lateral=dict(type="PlainLateral")),
    decode_head=dict(
        channels=48, sampler=dict(type="OHEMPixelSampler", thresh=0.7, min_kept=10_000)
    ),
)
optim_wrapper = dict(
    optimizer=dict(_delete_=True, type="MuonAdamW", lr=2e-2, weight_decay=0.05),
    paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.05), decode_head=dict(muon=False))),
    clip_grad=dict(max_norm=1),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, begin=0, end=2000, by_epoch=False),
    dict(type="PolyLR", power=0.9, begin=2000, end=40_000, by_epoch=False),
]
