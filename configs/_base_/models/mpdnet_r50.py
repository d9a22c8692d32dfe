norm_cfg = dict(type="SyncBN")  # plain BN, unless there are several GPUs
cross_entropy = dict(type="CrossEntropyLoss", avg_non_ignore=True)
model = dict(
    type="Segmentor",
    pretrained="timm/resnet50.tv_in1k",
    data_preprocessor=dict(
        type="SegDataPreProcessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
        size=(512, 512),
    ),
    backbone=dict(type="ResNet", depth=50, norm_cfg=norm_cfg),
    neck=dict(
        type="MultiPathNeck",
        in_channels="backbone",
        paths=4,
        channels=64,
        lateral=dict(type="SeparableLateral"),
        norm_cfg=norm_cfg,
    ),
    # The paper does not specify α or β. fineseg uses 0.1 and 0.4.
    decode_head=dict(
        type="MPDHead",
        num_classes=19,
        paths=4,
        channels=64,
        loss_decode=cross_entropy,
        loss_path=dict(cross_entropy, loss_weight=0.1),
    ),
    auxiliary_head=dict(
        type="EdgeHead",
        in_channels="backbone",
        channels=64,
        edge_width=1,
        loss_decode=dict(cross_entropy, loss_weight=0.4, loss_name="loss_edge"),
        norm_cfg=norm_cfg,
    ),
    train_cfg=dict(),
    test_cfg=dict(mode="whole"),
)
