# HRNet-W48, as in the UDUN paper's Table 1: from scratch, with no `lr_mult` on the backbone.
_base_ = [
    "../_base_/datasets/dis5k.py",
    "../_base_/schedules/triangle_48e.py",
    "../_base_/default_runtime.py",
]

norm_cfg = dict(type="SyncBN")
data_preprocessor = dict(
    type="SegDataPreProcessor",
    mean=[123.675, 116.28, 103.53],
    std=[58.395, 57.12, 57.375],
    bgr_to_rgb=True,
    size_divisor=1,
)
widths = (48, 96, 192, 384)
model = dict(
    type="Segmentor",
    data_preprocessor=data_preprocessor,
    backbone=dict(
        type="HRNet",
        norm_cfg=norm_cfg,
        extra=dict(
            stage1=dict(
                num_modules=1,
                num_branches=1,
                block="BOTTLENECK",
                num_blocks=(4,),
                num_channels=(64,),
            ),
            stage2=dict(
                num_modules=1,
                num_branches=2,
                block="BASIC",
                num_blocks=(4,) * 2,
                num_channels=widths[:2],
            ),
            stage3=dict(
                num_modules=4,
                num_branches=3,
                block="BASIC",
                num_blocks=(4,) * 3,
                num_channels=widths[:3],
            ),
            stage4=dict(
                num_modules=3,
                num_branches=4,
                block="BASIC",
                num_blocks=(4,) * 4,
                num_channels=widths,
            ),
        ),
    ),
    decode_head=dict(
        type="FCNHead",
        in_channels=widths,
        in_index=(0, 1, 2, 3),
        input_transform="resize_concat",
        channels=sum(widths),
        kernel_size=1,
        num_convs=1,
        concat_input=False,
        dropout_ratio=0,
        num_classes=2,
        norm_cfg=norm_cfg,
    ),
    train_cfg=dict(),
    test_cfg=dict(mode="whole"),
)
optim_wrapper = dict(paramwise_cfg=None)
default_hooks = dict(checkpoint=dict(interval=1, save_best="maxF"))
