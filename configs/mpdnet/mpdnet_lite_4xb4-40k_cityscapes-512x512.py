# Not in the paper: MobileNetV3 and one narrow path, for a CPU. See docs/results.md.
_base_ = "./mpdnet_plus_4xb4-40k_cityscapes-512x512.py"

paths = dict(paths=1, channels=32)
model = dict(
    pretrained="timm/mobilenetv3_large_100.ra_in1k",
    backbone=dict(_delete_=True, type="TimmBackbone", model_name="mobilenetv3_large_100"),
    # On a small crop, the paper's dilation rates of 12 and 18 would sample only padding.
    neck=dict(paths, aspp_channels=96, rates=(1, 2, 4)),
    # The finest feature map already sums the others, and upsampling their logits is slow.
    decode_head=dict(paths, in_index=(0,)),
    auxiliary_head=None,
)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.1))))
