# The Cityscapes recipe, shortened for CamVid's 367 images. It is not in the paper.
_base_ = [
    "../_base_/models/mpdnet_r50.py",
    "../_base_/datasets/camvid.py",
    "../_base_/schedules/poly_40k.py",
    "../_base_/default_runtime.py",
]
custom_imports = dict(imports=["mpdnet"])

model = dict(data_preprocessor=dict(size=(352, 352)), decode_head=dict(num_classes=11))
train_dataloader = dict(batch_size=16)
param_scheduler = [dict(type="PolyLR", power=0.9, begin=0, end=6000, by_epoch=False)]
train_cfg = dict(max_iters=6000, val_interval=1000)
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=1000, save_best="mIoU"))
