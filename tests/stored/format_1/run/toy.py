amp = False
auto_scale_lr = None
cross_entropy = dict(avg_non_ignore=True, type='CrossEntropyLoss')
custom_imports = dict(imports=[
    'fineseg.parts',
    'mpdnet',
])
dataset = dict(
    data_root='data/cityscapes',
    seg_map_suffix='_gtFine_labelIds.png',
    type='CityscapesDataset')
default_hooks = dict(
    checkpoint=dict(
        by_epoch=False,
        interval=1,
        max_keep_ckpts=2,
        save_best=None,
        type='AtomicCheckpointHook'),
    logger=dict(interval=50, log_metric_by_epoch=False, type='LoggerHook'),
    pictures=dict(type='PicturesHook'),
    visualization=dict(type='SegVisualizationHook'))
default_scope = 'mmseg'
env_cfg = dict(
    cudnn_benchmark=True,
    dist_cfg=dict(backend='nccl'),
    mp_cfg=dict(mp_start_method='fork', opencv_num_threads=0))
file_ids = [
    7,
    8,
    11,
    12,
    13,
    17,
    19,
    20,
    21,
    22,
    23,
    24,
    25,
    26,
    27,
    28,
    31,
    32,
    33,
]
load_from = None
load_labels = dict(
    file_ids=[
        7,
        8,
        11,
        12,
        13,
        17,
        19,
        20,
        21,
        22,
        23,
        24,
        25,
        26,
        27,
        28,
        31,
        32,
        33,
    ],
    type='LoadLabels')
log_level = 'INFO'
log_processor = dict(by_epoch=False)
model = dict(
    auxiliary_head=dict(
        channels=4,
        edge_width=1,
        in_channels='backbone',
        loss_decode=dict(
            avg_non_ignore=True,
            loss_name='loss_edge',
            loss_weight=0.4,
            type='CrossEntropyLoss'),
        norm_cfg=dict(type='SyncBN'),
        type='EdgeHead'),
    backbone=dict(
        base_channels=4,
        depth=18,
        norm_cfg=dict(type='SyncBN'),
        stem_channels=4,
        type='ResNet'),
    data_preprocessor=dict(
        bgr_to_rgb=True,
        mean=[
            123.675,
            116.28,
            103.53,
        ],
        size=(
            64,
            64,
        ),
        size_divisor=None,
        std=[
            58.395,
            57.12,
            57.375,
        ],
        type='SegDataPreProcessor'),
    decode_head=dict(
        channels=6,
        loss_decode=dict(avg_non_ignore=True, type='CrossEntropyLoss'),
        loss_path=dict(
            avg_non_ignore=True, loss_weight=0.1, type='CrossEntropyLoss'),
        num_classes=3,
        paths=2,
        type='MPDHead'),
    neck=dict(
        aspp_channels=8,
        channels=6,
        in_channels='backbone',
        lateral=dict(type='SeparableLateral'),
        norm_cfg=dict(type='SyncBN'),
        paths=2,
        type='MultiPathNeck'),
    pretrained=None,
    test_cfg=dict(mode='whole'),
    train_cfg=dict(),
    type='Segmentor')
norm_cfg = dict(type='SyncBN')
optim_wrapper = dict(optimizer=dict(lr=0.03, type='Adam'), type='OptimWrapper')
param_scheduler = [
    dict(begin=0, by_epoch=False, end=2, power=0.9, type='PolyLR'),
]
quiet = True
randomness = dict(seed=0)
resume = True
runner_type = 'FineRunner'
scoring_pipeline = [
    dict(type='LoadPhoto'),
    dict(keep_ratio=True, scale=(
        1536,
        768,
    ), type='Resize'),
    dict(
        file_ids=[
            7,
            8,
            11,
            12,
            13,
            17,
            19,
            20,
            21,
            22,
            23,
            24,
            25,
            26,
            27,
            28,
            31,
            32,
            33,
        ],
        type='LoadLabels'),
    dict(type='PackInputs'),
]
test_cfg = dict(type='TestLoop')
test_dataloader = dict(
    batch_size=1,
    dataset=dict(
        classes=(
            'none',
            'a',
            'b',
        ),
        data_root='/data/flat',
        ignored=(0, ),
        palette=(
            (
                50,
                90,
                200,
            ),
            (
                240,
                60,
                50,
            ),
            (
                255,
                215,
                40,
            ),
        ),
        pipeline=[
            dict(type='LoadPhoto'),
            dict(keep_ratio=True, scale=(
                96,
                72,
            ), type='Resize'),
            dict(type='LoadLabels'),
            dict(type='PackInputs'),
        ],
        split='val',
        type='FolderDataset'),
    num_workers=0,
    persistent_workers=False,
    pin_memory=False,
    sampler=dict(shuffle=False, type='DefaultSampler'))
test_evaluator = dict(type='IoUMetric')
test_pipeline = [
    dict(type='LoadPhoto'),
    dict(keep_ratio=True, scale=(
        96,
        72,
    ), type='Resize'),
    dict(type='PackInputs'),
]
train_cfg = dict(max_iters=2, type='IterBasedTrainLoop', val_interval=1)
train_dataloader = dict(
    batch_size=2,
    dataset=dict(
        classes=(
            'none',
            'a',
            'b',
        ),
        data_root='/data/flat',
        ignored=(0, ),
        palette=(
            (
                50,
                90,
                200,
            ),
            (
                240,
                60,
                50,
            ),
            (
                255,
                215,
                40,
            ),
        ),
        pipeline=[
            dict(type='LoadPhoto'),
            dict(type='LoadLabels'),
            dict(
                keep_ratio=True,
                ratio_range=(
                    0.4,
                    1.5,
                ),
                scale=(
                    96,
                    72,
                ),
                type='RandomResize'),
            dict(crop_size=(
                64,
                64,
            ), type='RandomCrop'),
            dict(prob=0.5, type='RandomFlip'),
            dict(type='PackInputs'),
        ],
        split='train',
        type='FolderDataset'),
    num_workers=0,
    persistent_workers=False,
    pin_memory=False,
    sampler=dict(shuffle=True, type='InfiniteSampler'))
train_pipeline = [
    dict(type='LoadPhoto'),
    dict(type='LoadLabels'),
    dict(
        keep_ratio=True,
        ratio_range=(
            0.4,
            1.5,
        ),
        scale=(
            96,
            72,
        ),
        type='RandomResize'),
    dict(crop_size=(
        64,
        64,
    ), type='RandomCrop'),
    dict(prob=0.5, type='RandomFlip'),
    dict(type='PackInputs'),
]
tta_model = dict(type='SoftTTAModel')
tta_pipeline = [
    dict(type='LoadPhoto'),
    dict(
        transforms=[
            [
                dict(keep_ratio=True, scale=(
                    72,
                    54,
                ), type='Resize'),
                dict(keep_ratio=True, scale=(
                    96,
                    72,
                ), type='Resize'),
                dict(keep_ratio=True, scale=(
                    120,
                    90,
                ), type='Resize'),
            ],
            [
                dict(prob=0.0, type='RandomFlip'),
                dict(prob=1.0, type='RandomFlip'),
            ],
            [
                dict(type='LoadLabels'),
            ],
            [
                dict(type='PackInputs'),
            ],
        ],
        type='TestTimeAug'),
]
val_cfg = None
val_dataloader = None
val_evaluator = None
vis_backends = [
    dict(type='LocalVisBackend'),
]
visualizer = dict(
    name='visualizer',
    type='SegLocalVisualizer',
    vis_backends=[
        dict(type='LocalVisBackend'),
    ])
work_dir = 'run'
