# Native resolution (`--own-scale`) as a config, so that `fineseg compare` can include it.
_base_ = "./udun_plus_1xb8-48e_dis5k-1024x1024.py"

model = dict(test_cfg=dict(mode="tiled"))

train_pipeline = _base_.train_pipeline
train_pipeline[2:4] = [dict(type="RandomCrop", crop_size=(512, 512))]
test_pipeline = [dict(type="LoadPhoto"), dict(type="PackInputs")]
scoring_pipeline = [dict(type="LoadImageFromFile"), dict(type="LoadMask"), dict(type="PackInputs")]
tta_pipeline = _base_.tta_pipeline
tta_pipeline[1]["transforms"][0] = [
    dict(type="Resize", scale_factor=factor, keep_ratio=True) for factor in (0.75, 1.0, 1.25)
]
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(pipeline=scoring_pipeline))
test_dataloader = val_dataloader
