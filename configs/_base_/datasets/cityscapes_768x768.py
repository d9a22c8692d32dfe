# 768×768 crops, tested at the native resolution of 1024×2048.
_base_ = "./cityscapes.py"

train_pipeline = _base_.train_pipeline
train_pipeline[3]["crop_size"] = (768, 768)
test_pipeline = _base_.test_pipeline
test_pipeline[1]["scale"] = (2048, 1024)
scoring_pipeline = _base_.scoring_pipeline
scoring_pipeline[1]["scale"] = (2048, 1024)
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(pipeline=scoring_pipeline))
test_dataloader = val_dataloader
