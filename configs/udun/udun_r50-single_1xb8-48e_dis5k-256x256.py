# Table 5: a single 256×256 input.
_base_ = "./udun_r50_1xb8-48e_dis5k-1024x1024.py"

model = dict(backbone=dict(dual=False))

train_pipeline = _base_.train_pipeline
train_pipeline[3]["scale"] = (256, 256)
test_pipeline = _base_.test_pipeline
test_pipeline[1]["scale"] = (256, 256)
scoring_pipeline = _base_.scoring_pipeline
scoring_pipeline[1]["scale"] = (256, 256)
tta_pipeline = _base_.tta_pipeline
tta_pipeline[1]["transforms"][0] = [dict(type="Resize", scale=(n, n)) for n in (192, 256, 320)]
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(pipeline=scoring_pipeline))
test_dataloader = val_dataloader
