# Table 2: 768×768 crops, tested at 1024×2048.
_base_ = [
    "../_base_/models/mpdnet_r50.py",
    "../_base_/datasets/cityscapes_768x768.py",
    "../_base_/schedules/poly_40k.py",
    "../_base_/default_runtime.py",
]
custom_imports = dict(imports=["mpdnet"])

model = dict(data_preprocessor=dict(size=(768, 768)))
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=2000, save_best="mIoU"))
